"""epyc_numa: balancing, zone reclaim and page merging. A new knob is one row of the table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tuned_epyc.errors import InputError
from tuned_epyc.policy import values
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.plan import Draft
from tuned_epyc.policy.settings import Knob


class _Row(NamedTuple):
    option: Option[int]
    paths: tuple[str, ...]
    foreign_bits: int = 0
    needs_numa: bool = False


def _switch(name: str, text: str) -> Option[int]:
    return Option(name, values.switch, "", f"on or off: {text}")


def _scan(name: str, text: str) -> _Row:
    """Linux 5.13 moved these from sysctl to debugfs."""
    parse = values.whole_number if name == "scan_delay_ms" else values.positive_number
    paths = (
        f"/proc/sys/kernel/numa_balancing_{name}",
        f"/sys/kernel/debug/sched/numa_balancing/{name}",
    )
    return _Row(Option(name, parse, "", text), paths)


BALANCING = _switch("balancing", "move pages and tasks towards each other")
ZONE_RECLAIM = _switch("zone_reclaim", "reclaim on the local node before using another")
KSM = _switch("ksm", "merge equal pages; off unmerges nothing")

_TABLE = (
    # The other bit is memory tiering.
    _Row(BALANCING, ("/proc/sys/kernel/numa_balancing",), foreign_bits=~1, needs_numa=True),
    _Row(ZONE_RECLAIM, ("/proc/sys/vm/zone_reclaim_mode",), needs_numa=True),
    _scan("scan_delay_ms", "How long a new task runs before its memory is scanned"),
    _scan("scan_period_min_ms", "The shortest time between two scans of a task"),
    _scan("scan_period_max_ms", "The longest time between two scans of a task"),
    _scan("scan_size_mb", "How much of a task's memory one scan covers"),
    # Before ksm: the kernel refuses this one while pages are merged.
    _Row(
        _switch("ksm_merge_across_nodes", "merge pages of different nodes"),
        ("/sys/kernel/mm/ksm/merge_across_nodes",),
        needs_numa=True,
    ),
    _Row(KSM, ("/sys/kernel/mm/ksm/run",)),
)
OPTIONS = tuple(row.option for row in _TABLE)


def plan(draft: Draft, sections: Sequence[Options]) -> None:
    for option, paths, foreign_bits, needs_numa in _TABLE:
        owner = None
        for options in sections:
            with draft.skipping(options.section, option.name):
                value = options.get(option)
                if value is None:
                    continue
                if owner:
                    raise InputError(f"[{owner}] sets it too; keep one")
                owner = options.section
                optional = value is False or (needs_numa and len(draft.machine.nodes) == 1)
                said = ("on" if value else "off") if isinstance(value, bool) else value
                name = paths[0].removeprefix("/proc/sys/").removeprefix("/sys/kernel/mm/")
                reason, label = f"{option.name}={said}", name.replace("/", ".")
                draft.settings.append(
                    Knob(owner, reason, label, paths, int(value), foreign_bits, optional)
                )
