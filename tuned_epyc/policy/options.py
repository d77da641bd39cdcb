"""Declares options, and reads a section's text against them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tuned_epyc.errors import InputError, UnknownNameError, quote, suggestion
from tuned_epyc.policy.plan import Section
from tuned_epyc.policy.values import clean

T = TypeVar("T")


@dataclass(frozen=True)
class Option(Generic[T]):
    """A name with a dot, such as pool.NAME, stands for a family of options."""

    name: str
    parse: Callable[[str], T]
    default: str
    help: str
    check_member: Callable[[str], object] = str  # Refuses a wrong NAME in family.NAME.
    fails_alone: bool = False  # A mistake in it leaves the rest of its section good.

    @property
    def stem(self) -> str:
        return self.name.partition(".")[0]

    def read(self, name: str, text: str) -> T | None:
        """The value, or None where neither the text nor a default sets one."""
        try:
            if member := name.partition(".")[2]:
                self.check_member(member)
            value = clean(text) or self.default
            return self.parse(value) if value else None
        except InputError as error:
            raise error.about(f"{name}={quote(text)}") from None


def _unknown(section: Section, written: str, name: str, known: Sequence[Option[Any]]) -> InputError:
    if name == "enabled":
        line = f"{written}={quote(section.options[written])}"
        return InputError(f"{line}: TuneD knows only enabled=true and enabled=false, in lower case")
    hint = suggestion(name, (option.name for option in known))
    return UnknownNameError(f"{quote(written)} is no option of {section.plugin}; {hint}")


class Options:
    """Parses the options of one section. A policy is given only those without mistakes."""

    def __init__(self, section: Section, known: Sequence[Option[Any]]) -> None:
        self.section = section.name
        self.mistakes: list[InputError] = []
        self._values: dict[str, Any] = {}
        by_stem = {option.name.partition(".")[:2]: option for option in known}
        for written, text in section.options.items():
            stem, dot, member = written.partition(".")
            name, option = stem.lower() + dot + member, by_stem.get((stem.lower(), dot))
            if not option or (dot and not member):
                self.mistakes.append(_unknown(section, written, name, known))
                continue
            try:
                self._values[name] = option.read(written, text)
            except InputError as error:
                self._values[name] = error
                self.mistakes += [] if option.fails_alone else [error]

    def get(self, option: Option[T], member: str = "") -> T | None:
        """An option that fails alone raises its mistake here."""
        name = f"{option.stem}.{member}" if member else option.name
        value: T | None = self._values[name] if name in self._values else option.read(name, "")
        if isinstance(value, InputError):
            raise value
        return value

    def __getitem__(self, option: Option[T]) -> T:
        """An option that has a default always has a value."""
        value = self.get(option)
        assert value is not None
        return value

    def assume(self, family: Option[T], member: str, value: T) -> None:
        """Acts as if the section had this line."""
        self._values[f"{family.stem}.{member}"] = value

    def members(self, family: Option[T]) -> list[str]:
        """Gives the NAME of each family.NAME that is set, rightly or not."""
        names = (name.partition(".") for name, value in self._values.items() if value is not None)
        return [member for stem, _, member in names if stem == family.stem and member]
