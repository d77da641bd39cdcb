"""What has happened to a host since its plan was last made true."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Cause(enum.Flag):
    NONE = 0
    APPLY = enum.auto()  # TuneD applies the profile, which disturbs every setting.
    CPU_HOTPLUG = enum.auto()
    NEW_KERNEL_THREAD = enum.auto()
    IRQBALANCE_START = enum.auto()
    CPUSET_CHANGE = enum.auto()  # The partition broke, or the cpuset controller went on or off.
    NEW_PIN = enum.auto()  # It matters only on a kernel that erases pins.
    UNIT_CHANGE = enum.auto()  # A unit that the plan concerns has started or ended.
    RECHECK = enum.auto()  # Nothing is known to be disturbed, but the plan may differ now.


@dataclass(frozen=True)
class Pending:
    causes: Cause = Cause.NONE
    devices: frozenset[str] = frozenset()  # The addresses of those that were reset.
    keys: frozenset[str] = frozenset()  # These settings need another round.

    def __bool__(self) -> bool:
        return self != Pending()

    def __or__(self, other: Pending) -> Pending:
        return Pending(
            self.causes | other.causes,
            self.devices | other.devices,
            self.keys | other.keys,
        )


EVERYTHING = Pending(Cause.APPLY)
