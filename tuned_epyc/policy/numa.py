"""epyc_numa: balancing, zone reclaim and page merging. A new knob is one row of the table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tuned_epyc.errors import ConflictError, InputError
from tuned_epyc.policy import values
from tuned_epyc.policy.draft import Draft
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.settings import Knob, Unwatched

_AUTO = "auto"
_CACHE_AWARE = "/sys/kernel/debug/sched/llc_balancing"


class _Row(NamedTuple):
    option: Option[Any]  # It gives a switch, a number or a word.
    paths: tuple[str, ...]
    foreign_bits: int = 0
    needs_numa: bool = False
    is_off_if_absent: bool = False

    @property
    def label(self) -> str:
        name = self.paths[0].removeprefix("/proc/sys/").removeprefix("/sys/kernel/mm/")
        name = name.removeprefix("/sys/kernel/debug/")
        return name.replace("/", ".")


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


def _cache_knob(name: str, file: str, text: str) -> _Row:
    return _Row(Option(name, values.whole_number, "", text), (f"{_CACHE_AWARE}/{file}",))


def _switch_or_auto(text: str) -> bool | str:
    try:
        return _AUTO if text.lower() == _AUTO else values.switch(text)
    except InputError:
        raise InputError("write on, off, or auto") from None


BALANCING: Option[bool | str] = Option(
    "balancing", _switch_or_auto, "", "on, off or auto: move pages and tasks towards each other"
)
CACHE_BALANCING: Option[bool | str] = Option(
    "cache_balancing",
    _switch_or_auto,
    "",
    "on, off, or auto for off while balancing is off: draw a process's threads into one L3",
)
ZONE_RECLAIM = _switch("zone_reclaim", "reclaim on the local node before using another")
KSM = _switch("ksm", "merge equal pages; off unmerges nothing")

_TABLE = (
    _Row(
        BALANCING,
        ("/proc/sys/kernel/numa_balancing",),
        foreign_bits=~1,  # The other bit is memory tiering.
        needs_numa=True,
        is_off_if_absent=True,
    ),
    _Row(ZONE_RECLAIM, ("/proc/sys/vm/zone_reclaim_mode",), needs_numa=True, is_off_if_absent=True),
    _scan("scan_delay_ms", "How long a new task runs before its memory is scanned"),
    _scan("scan_period_min_ms", "The shortest time between two scans of a task"),
    _scan("scan_period_max_ms", "The longest time between two scans of a task"),
    _scan("scan_size_mb", "How much of a task's memory one scan covers"),
    _Row(CACHE_BALANCING, (f"{_CACHE_AWARE}/enabled",), is_off_if_absent=True),
    _cache_knob("cache_aggr_tolerance", "aggr_tolerance", "How large a process may be to be drawn"),
    _cache_knob("cache_overaggr_pct", "overaggr_pct", "How busy an L3 may be to take more threads"),
    _cache_knob("cache_imb_pct", "imb_pct", "How much busier than another a preferred L3 may be"),
    # Before ksm: the kernel refuses this one while pages are merged.
    _Row(
        _switch("ksm_merge_across_nodes", "merge pages of different nodes"),
        ("/sys/kernel/mm/ksm/merge_across_nodes",),
        needs_numa=True,
        is_off_if_absent=True,
    ),
    _Row(KSM, ("/sys/kernel/mm/ksm/run",), is_off_if_absent=True),
)
OPTIONS = tuple(row.option for row in _TABLE)
# A stock [sysctl] must not set these too.
SYSCTLS = {row.label: row.option for row in _TABLE if row.paths[0].startswith("/proc/sys/")}


def plan(draft: Draft, sections: Sequence[Options]) -> None:
    earlier = {knob.name: knob.section for knob in draft.previous.of(Knob)}
    for row in _TABLE:
        setters = {o.section: v for o in sections if (v := o.get(row.option)) is not None}
        if row.option is CACHE_BALANCING:
            setters = _with_auto_settled(draft, sections, setters)
        if not setters:
            continue
        owner = max(setters, key=lambda section: section == earlier.get(row.label))
        draft.settings.append(_knob(owner, row, setters.pop(owner), len(draft.machine.nodes)))
        for other in setters:
            draft.problem(
                other, ConflictError(f"{row.option.name}: [{owner}] sets it too; keep one")
            )


def _with_auto_settled(
    draft: Draft, sections: Sequence[Options], setters: dict[str, object]
) -> dict[str, object]:
    """Turns auto off with NUMA balancing, which alone tells that a process outgrows an L3.

    It also interrupts each busy CPU once a second, so a quiet pool turns it off unless it is set.
    """
    if chosen := {section: value for section, value in setters.items() if value != _AUTO}:
        return chosen
    is_blind = any(options.get(BALANCING) is False for options in sections)
    owners = [*(own.section for own in draft.of(Unwatched)), *(setters if is_blind else ())]
    return dict.fromkeys(owners[:1], False) if draft.facts.has_cache_balancing else {}


def _knob(section: str, row: _Row, value: object, nodes: int) -> Knob:
    optional = (value is False and row.is_off_if_absent) or (row.needs_numa and nodes == 1)
    said = written = str(value)
    if value == _AUTO:  # A PREEMPT_RT kernel has no balancing.
        written, optional = "1", True
    elif isinstance(value, bool):
        said, written = ("on", "1") if value else ("off", "0")
    reason = f"{row.option.name}={said}"
    return Knob(section, reason, row.label, row.paths, written, row.foreign_bits, optional)
