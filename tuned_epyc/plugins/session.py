"""One apply of a profile. Our plugins share it, since their sections make one plan."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from tuned import consts
from tuned.plugins.base import log

from tuned_epyc.errors import EpycError
from tuned_epyc.host import reconciler
from tuned_epyc.host.bus import ConnectedHost
from tuned_epyc.host.drivers.base import State
from tuned_epyc.host.keeper import Keeper
from tuned_epyc.plugins import locate, successor
from tuned_epyc.policy.options import MESSAGE
from tuned_epyc.policy.plan import Remark, Section
from tuned_epyc.policy.settings import BootArguments

REFUSAL = f"{MESSAGE}refusal"


def say(message: object) -> None:
    """The only log level that tuned-adm profile prints."""
    log.log(consts.LOG_LEVEL_CONSOLE, "tuned-epyc: %s", message)


class Session:
    active: ClassVar[Session | None] = None

    def __init__(self) -> None:
        self.sections: list[Section] = []
        self._thread = threading.current_thread()
        self._host = ConnectedHost()
        self._problems: list[Remark] = []
        self._keeper: Keeper | None = None

    @classmethod
    def join(cls) -> Session:
        """TuneD starts a thread for each apply. One that died has closed nothing."""
        if not cls.active or cls.active._thread is not threading.current_thread():
            if cls.active:
                cls.active.close()
            cls.active = cls()
        return cls.active

    def fail(self, problem: Remark) -> None:
        """Makes verify fail until the next apply."""
        if problem not in self._problems:
            self._problems.append(problem)
            say(problem)

    def boot_arguments(self) -> str:
        """The stock bootloader plugin asks before we apply. Asking fixes no plan."""
        with self._guard("plan"):
            plan = (self._keeper or self._new_keeper()).plan
            return " ".join(setting.wanted for setting in plan.of(BootArguments))
        return ""

    def apply(self, *, watch: bool) -> None:
        with self._guard("apply"):
            self._keeper = self._new_keeper()
            if watch:
                with self._guard("watch for devices"):
                    self._keeper.watch()
            self._keeper.apply(self._problems)

    def verify(self) -> bool:
        findings, problems = self._keeper.verify() if self._keeper else ([], [])
        problems = list(dict.fromkeys([*problems, *self._problems]))
        for problem in problems:
            log.error("verify: failed: %s", problem)
        for finding in findings:
            if not finding.passes:
                log.error("verify: failed: [%s] %s", finding.setting.section, finding)
        # A line for each IRQ would rotate TuneD's log on a large machine.
        if fixed := [finding.setting.label for finding in findings if finding.state is State.FIXED]:
            log.info("verify: the kernel manages %s", ", ".join(fixed))
        log.info(
            "verify: passed: %d tuned-epyc settings", sum(f.state is State.OK for f in findings)
        )
        return bool(self._keeper) and not problems and all(finding.passes for finding in findings)

    def unapply(self, rollback: bool | int) -> None:
        keep = frozenset[str]()
        profile = self._keeper.plan.profile if self._keeper else ""
        self.close()
        with self._guard("tell what comes next"):
            keep = successor.plugins_to_keep(self._host, profile, rollback)
        with self._guard("roll back"):
            for failure in reconciler.restore(self._host, keep):
                say(failure)

    def close(self) -> None:
        """Undoes nothing: with daemon=0 it comes straight after apply."""
        if self._keeper:
            self._keeper.stop()
        if Session.active is self:
            Session.active = None

    def _new_keeper(self) -> Keeper:
        keeper = Keeper(self._host, locate.saved_profile(), self.sections, say)
        if refusal := next((s.options[REFUSAL] for s in self.sections if REFUSAL in s.options), ""):
            keeper.hold(f"{refusal}. The earlier tuning stays until that is mended")
        return keeper

    @contextmanager
    def _guard(self, what: str) -> Iterator[None]:
        """TuneD would only log an exception, and then pass verify."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            if not isinstance(error, EpycError):
                log.error("%s", traceback.format_exc())
            self.fail(Remark("tuned-epyc", f"cannot {what}: {error}"))
