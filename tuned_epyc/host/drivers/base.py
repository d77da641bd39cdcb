"""What every driver does: journal, write, check and restore."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from tuned_epyc.errors import HostError, WaitingError
from tuned_epyc.host.journal import Journal, JournalError, JournalPart
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.machine.sysfs import offline_cpus, online_cpus
from tuned_epyc.policy.pending import EVERYTHING, Cause, Pending
from tuned_epyc.policy.plan import Remark
from tuned_epyc.policy.settings import Setting

_WAITING = ".waiting"  # This part of the journal has what an unfinished restore has left.
S = TypeVar("S", bound=Setting)


class State(enum.Enum):
    OK = "ok"
    DRIFT = "drift"
    FIXED = "fixed"  # The kernel will not move it.
    REBOOT = "reboot"
    RESTART = "restart"  # A service gets it at its next start.
    UNREADABLE = "unreadable"


class Finding(NamedTuple):
    setting: Setting
    state: State
    actual: str
    cause: str = ""

    @classmethod
    def of(cls, setting: Setting, holds: bool, actual: object, cause: str = "") -> Finding:
        return cls(setting, State.OK if holds else State.DRIFT, str(actual), "" if holds else cause)

    def __str__(self) -> str:
        cause = f" ({self.cause})" if self.cause else ""
        return f"{self.setting.label}: wanted {self.setting.wanted}, actual {self.actual}{cause}"

    @property
    def passes(self) -> bool:
        return self.state in (State.OK, State.FIXED)


class Context:
    """The drivers share this during one apply, check or rollback."""

    def __init__(self, host: Host, pending: Pending = EVERYTHING) -> None:
        self.host = host
        self.causes = pending.causes
        self.is_update = Cause.APPLY not in pending.causes  # It runs in the background.
        self._journal = Journal(host)
        self.systemd = Systemd(host)
        self.notes: list[Remark] = []
        self.failures: list[Remark] = []  # These fail verify, and are tried again.
        self.unfinished: list[str] = []  # The keys of the settings that need another round.

    def journal_of(self, driver: Driver[Any], name: str) -> JournalPart:
        assert name.removesuffix(_WAITING) in (
            driver.name,
            *driver.other_parts,
            *driver.shared_parts,
        ), "a driver reads only its own journal"
        return self._journal.part(name)

    @cached_property
    def online(self) -> CpuSet:
        return online_cpus(self.host)

    def wait_for_offline(self, lacking: CpuSet) -> None:
        """Some kernel interfaces drop the CPUs that are offline from what is written."""
        if offline := cpuset.pack(lacking & offline_cpus(self.host)):
            raise WaitingError(f"CPUs {offline} are offline", offline)

    def restorable(self, original: str) -> CpuSet:
        """The kernel refuses an affinity with no online CPU."""
        cpus = cpuset.parse(original)
        return cpus if cpus & self.online else self.online


class Driver(Generic[S]):
    """A subclass gives apply, check, and either restore or a release of its own."""

    name: ClassVar[str]  # Its part of the journal. Stored journals depend on it.
    other_parts: ClassVar[tuple[str, ...]] = ()
    shared_parts: ClassVar[tuple[str, ...]] = ()  # These belong to another driver.
    handles: ClassVar[tuple[type[Setting], ...]]
    needs_all_settings: ClassVar[bool] = False  # Even when only one of them has changed.

    def __init__(self, context: Context) -> None:
        self.context = context
        self.host = context.host
        self.journal = context.journal_of(self, self.name)

    @classmethod
    def survey(cls, host: Host) -> object:
        """Gives what its plugin's policy must know of the hardware, if anything."""
        return None

    def apply(self, settings: Sequence[S]) -> list[S]:
        """Journals the originals, then writes. Returns settings that the kernel made it amend."""
        raise NotImplementedError

    def restore(self, key: str, original: Any) -> None:
        """Must be safe to repeat, and safe when the write never happened.

        WaitingError says that the rest must wait, and keeps the original in the journal.
        """
        raise NotImplementedError

    def check(self, setting: S) -> Finding:
        """Compares the setting with the kernel, and never writes."""
        raise NotImplementedError

    def release(self, kept: Sequence[S]) -> None:
        """Restores what the journal holds and these settings do not need."""
        stale, restored = self.stale(kept), []
        waiting = self.context.journal_of(self, self.name + _WAITING)
        waiting.forget(waiting.originals.keys() - stale.keys())
        left = {}
        for key, original in stale.items():
            with self.attempt("rollback", f"restore {key}"):
                # What someone else has set since the rollback is theirs.
                if key not in waiting.originals or waiting.originals[key] == self.value_of(key):
                    try:
                        self.restore(key, original)
                    except WaitingError:
                        left[key] = self.value_of(key)
                        continue
                restored.append(key)
        waiting.forget([*restored, *(k for k in left if left[k] != waiting.originals.get(k))])
        waiting.remember(left, must_save=False)
        self.journal.forget(restored)

    @property
    def is_waiting(self) -> bool:
        return bool(self.context.journal_of(self, self.name + _WAITING).originals)

    def value_of(self, key: str) -> str:
        """A driver whose restore can wait gives the value that the kernel has now."""
        raise NotImplementedError

    @property
    def originals(self) -> Mapping[str, Any]:
        return self.journal.originals

    def stale(self, kept: Sequence[S]) -> dict[str, Any]:
        keys = {setting.key for setting in kept}
        return {key: value for key, value in self.originals.items() if key not in keys}

    def note(self, section: str, message: str) -> None:
        self.context.notes.append(Remark(section, message))

    @contextmanager
    def attempt(self, section: str, what: str, *, must_succeed: bool = False) -> Iterator[None]:
        """One refusal does not stop the rest. check reports what it leaves wrong.

        must_succeed is for a step that no check covers, and that is harmless to repeat unasked.
        """
        try:
            yield
        except JournalError:
            raise
        except (OSError, HostError) as error:
            remark = Remark(section, f"cannot {what}: {getattr(error, 'strerror', None) or error}")
            (self.context.failures if must_succeed else self.context.notes).append(remark)


class ValueDriver(Driver[S]):
    """Serves settings that stand alone. A subclass gives snapshot, write, restore and check."""

    def snapshot(self, setting: S) -> Any:
        """Gives what restore will need, as JSON values."""
        raise NotImplementedError

    def write(self, setting: S) -> S | None:
        """Makes it true, unless it is. Returns an amended setting if the kernel forced one."""
        raise NotImplementedError

    def apply(self, settings: Sequence[S]) -> list[S]:
        originals = {}
        for setting in settings:
            if setting.key not in self.originals:
                with self.attempt(setting.section, f"read {setting.label}"):
                    originals[setting.key] = self.snapshot(setting)
        self.journal.remember(originals)
        amended = []
        for setting in settings:
            if setting.key in self.originals:
                with self.attempt(setting.section, f"set {setting.label} to {setting.wanted}"):
                    amended.append(self.write(setting))
        return [setting for setting in amended if setting]
