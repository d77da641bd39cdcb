"""One apply of a profile. Our plugins share it, since their sections make one plan."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from tuned import consts
from tuned.plugins.base import log

from tuned_epyc.errors import EpycError, HostError, InputError
from tuned_epyc.host import rollback
from tuned_epyc.host.bus import ConnectedHost
from tuned_epyc.host.drivers.base import State
from tuned_epyc.host.keeper import Keeper
from tuned_epyc.plugins import internals, loader, locate, successor
from tuned_epyc.plugins.internals import Variables
from tuned_epyc.policy.plan import Problem, Profile, Section
from tuned_epyc.policy.settings import BootArguments


def say(message: object) -> None:
    """Logs at the only level that tuned-adm profile prints."""
    log.log(consts.LOG_LEVEL_CONSOLE, "tuned-epyc: %s", _as_text(message))


def _as_text(message: object) -> str:
    """A link's name need not be UTF-8, and neither the log nor D-Bus takes anything else."""
    return str(message).encode(errors="backslashreplace").decode()


class Session:
    active: ClassVar[Session | None] = None

    def __init__(self) -> None:
        self.sections: list[Section] = []
        self._thread = threading.current_thread()
        self._host = ConnectedHost()
        self._problems: list[Problem] = []
        self._keeper: Keeper | None = None
        self._defined: Variables | None = None
        self._profile_name = ""
        with self._guard("read the [cpu] sections"):
            if loaded := internals.profile_being_applied():
                loader.take_over_cpu_options(loaded)

    @classmethod
    def join(cls) -> Session:
        """TuneD starts a thread for each apply. One that died has closed nothing."""
        if not cls.active or cls.active._thread is not threading.current_thread():
            if cls.active:
                cls.active.close()
            cls.active = cls()
        return cls.active

    def add(self, section: Section, variables: Variables) -> None:
        self.sections.append(section)
        self._defined = variables

    def fail(self, error: EpycError) -> None:
        """Makes verify fail until the next apply."""
        problem = Problem.of("tuned-epyc", error)
        if problem not in self._problems:
            self._problems.append(problem)
            say(problem)

    def boot_arguments(self) -> str:
        """The stock bootloader plugin asks before we apply. Asking fixes no plan."""
        with self._guard("plan"):
            plan = self._keeper.plan if self._keeper else self._new_keeper().preview()
            return " ".join(setting.wanted for setting in plan.of(BootArguments))
        return ""

    def apply(self, *, watch: bool) -> None:
        with self._guard("apply"):
            for loss in internals.missing():
                say(f"{loss}; look for a newer tuned-epyc")
            self._keeper = self._new_keeper()
            self._keeper.apply(watch=watch)

    def verify(self) -> bool:
        findings, problems = self._keeper.verify() if self._keeper else ([], [])
        problems = list(dict.fromkeys([*problems, *self._problems]))
        for problem in problems:
            log.error("verify: failed: %s", _as_text(problem))
        for finding in findings:
            if not finding.passes:
                log.error("verify: failed: [%s] %s", finding.setting.section, _as_text(finding))
        # A line for each IRQ would rotate TuneD's log on a large machine.
        if fixed := [finding.setting.label for finding in findings if finding.state is State.FIXED]:
            log.info("verify: the kernel manages %s", ", ".join(fixed))
        log.info(
            "verify: passed: %d tuned-epyc settings", sum(f.state is State.OK for f in findings)
        )
        return bool(self._keeper) and not problems and all(finding.passes for finding in findings)

    def unapply(self, depth: bool | int) -> None:
        self.close()
        with self._guard("roll back"):
            try:
                kept, is_left, is_guess = successor.handover(self._host, self._profile_name, depth)
            except (HostError, InputError):  # Nothing is released on a guess.
                rollback.finish_later(self._host)
                return
            for failure in rollback.run(self._host, kept, is_left=is_left):
                say(failure)
            if is_guess:
                rollback.finish_later(self._host)

    def close(self) -> None:
        """Undoes nothing: with daemon=0 it comes straight after apply."""
        if self._keeper:
            self._keeper.stop()
        if Session.active is self:
            Session.active = None

    def _new_keeper(self) -> Keeper:
        if (loaded := internals.profile_being_applied()) and self._defined:
            profile = loader.profile_of(loaded, self.sections, self._defined)
        else:
            profile = Profile(locate.saved_profile(), tuple(self.sections))
        self._profile_name = profile.name
        return Keeper(self._host, profile, say)

    @contextmanager
    def _guard(self, what: str) -> Iterator[None]:
        """TuneD would only log an exception, and then pass verify."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            if not isinstance(error, EpycError):
                log.error("%s", traceback.format_exc())
            self.fail(HostError(f"cannot {what}: {error}"))
