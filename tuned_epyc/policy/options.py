"""Declares options, and reads a section's text against them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tuned_epyc.errors import FitError, InputError, quote, suggestion
from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.policy.plan import AlreadyReportedError, Draft, Section
from tuned_epyc.policy.selectors import Selector
from tuned_epyc.policy.values import clean

T = TypeVar("T")
# "=[SECTION]" is no option, but a problem that loading found there. Users cannot write that name.
MESSAGE = "="


@dataclass(frozen=True)
class Option(Generic[T]):
    """A name with a dot, such as pool.NAME, stands for a family of options."""

    name: str
    parse: Callable[[str], T]
    default: str
    help: str

    def read(self, name: str, text: str) -> T | None:
        """The value, or None where neither the text nor a default sets one."""
        try:
            value = clean(text) or self.default
            return self.parse(value) if value else None
        except InputError as error:
            raise InputError(f"{name}={quote(text)}: {error}") from None


class Options:
    """The parsed options of one section. Mistakes go to the draft as problems."""

    def __init__(self, draft: Draft, section: Section, known: Sequence[Option[Any]]) -> None:
        self.section = section.name
        self._draft = draft
        self._values: dict[str, Any] = {}
        self._wrong: set[str] = set()
        by_stem = {option.name.partition(".")[:2]: option for option in known}
        for written, text in section.options.items():
            stem, dot, member = written.partition(".")
            name = stem.lower() + dot + member
            if written.startswith(MESSAGE):
                draft.problem(written.strip(f"{MESSAGE}[]"), text)
                continue
            with draft.skipping(self.section):
                if (stem.lower(), dot) not in by_stem or (dot and not member):
                    hint = suggestion(name, (option.name for option in known))
                    raise InputError(f"{quote(written)} is no option of {section.plugin}; {hint}")
                self._wrong.add(name)
                self._values[name] = by_stem[stem.lower(), dot].read(written, text)
                self._wrong.remove(name)

    def get(self, option: Option[T], member: str = "") -> T | None:
        name = f"{option.name.partition('.')[0]}.{member}" if member else option.name
        if name in self._wrong:
            raise AlreadyReportedError
        value: T | None = self._values[name] if name in self._values else option.read(name, "")
        return value

    def __getitem__(self, option: Option[T]) -> T:
        """For an option that has a default."""
        value = self.get(option)
        assert value is not None
        return value

    def members(self, family: Option[T]) -> list[str]:
        """The NAME of each family.NAME that is set, rightly or not."""
        prefix = family.name.partition(".")[0] + "."
        names = [name for name, value in self._values.items() if value is not None]
        found = (name for name in [*names, *sorted(self._wrong)] if name.startswith(prefix))
        return [name[len(prefix) :] for name in found]

    def select(self, name: str, selector: Selector) -> CpuSet:
        try:
            return selector.select(self._draft.machine, self._draft.layout.roles)
        except FitError as error:
            raise FitError(f"{name}: {error}") from None
