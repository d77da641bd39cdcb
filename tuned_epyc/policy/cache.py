"""epyc_cache: how much L3 cache and memory bandwidth a set of CPUs may use."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tuned_epyc.errors import ConflictError, FitError, InputError, counted
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.policy import selectors, values
from tuned_epyc.policy.draft import Draft
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.settings import CacheShare, Unwatched
from tuned_epyc.policy.values import Amount, format_size

GROUP_PREFIX = "epyc-"
MEGABYTES_A_STEP = 125  # AMD counts in eighths of a GB/s.
_USUAL_WAYS = 16  # Until resctrl is mounted, nothing tells.
_MOST_CLASSES = 15  # Every EPYC has 16, and the default group takes one.


def _parse_l3(text: str) -> Amount:
    if text.endswith("%"):
        return Amount(percent=values.percentage(text))
    try:
        if size := values.size(text):
            return Amount(size=size)
    except InputError:
        pass
    raise InputError("write a share (25%) or a size (8M) of each L3, above 0")


def _parse_bandwidth(text: str) -> int:
    advice = "write a rate above 0, such as 20GB/s or 500MB/s; AMD's limit is no percentage"
    if not (megabytes := values.quantity(text, {"gb/s": 1000, "mb/s": 1}, advice)):
        raise InputError(advice)
    return megabytes


CPUS = Option("cpus", selectors.parse, "", "The CPUs that it is for: a selector, such as pool:db")
L3 = Option("l3", _parse_l3, "", "A share (25%) or a size (8M) of each of its L3s")
EXCLUSIVE = Option("exclusive", values.switch, "off", "on takes that share from everyone else")
BANDWIDTH = Option("bandwidth", _parse_bandwidth, "", "Memory bandwidth in all, such as 20GB/s")
OPTIONS: tuple[Option[Any], ...] = (CPUS, L3, EXCLUSIVE, BANDWIDTH)


def plan(draft: Draft, sections: Sequence[Options]) -> None:
    for options, cpus in draft.claims(sections, CPUS):
        with draft.reporting(options.section):
            share = _share(draft, options, cpus)
            _check_room(draft, share)
            draft.settings.append(share)
    quiet = union(setting.cpus for setting in draft.of(Unwatched))
    if (shares := draft.of(CacheShare)) and any(l3 <= quiet for l3 in draft.machine.l3s):
        message = "while resctrl is mounted, the kernel wakes one CPU of each L3 every second"
        draft.note(shares[0].section, f"{message}, in quiet pools too")


def _share(draft: Draft, options: Options, cpus: CpuSet) -> CacheShare:
    section, amount, rate = options.section, options.get(L3), options.get(BANDWIDTH)
    l3s, words = [l3 for l3 in draft.machine.l3s if not l3.isdisjoint(cpus)], []
    if not l3s:
        raise FitError(f"CPUs {pack(cpus)} have no L3; remove this section")
    if options[EXCLUSIVE] and not amount:
        raise ConflictError("exclusive=on needs a share to keep, such as l3=25%")
    if amount:
        text = format_size(amount.size) if amount.size else f"{amount.percent}%"
        words += [f"l3={text}", *["exclusive"] * options[EXCLUSIVE]]
        if all(l3 <= cpus for l3 in l3s):
            message = "its CPUs own their L3s, so l3 protects nobody and can only slow them down"
            draft.note(section, f"{message}: the mask changes nothing for other work")
    steps = _steps(draft, rate, len(l3s)) if rate else 0
    words += [f"bandwidth={steps * len(l3s) * MEGABYTES_A_STEP / 1000:g}GB/s"] if steps else []
    return CacheShare(
        section,
        f"in {counted(len(l3s), 'L3')}",
        GROUP_PREFIX
        + re.sub(r"[^\w.-]", lambda match: f"%{ord(match[0]):x}", section[:64], flags=re.ASCII),
        cpus,
        ", ".join(words) or "counted, with no limit",
        percent=amount.percent if amount and not amount.size else "",
        size=amount.size if amount else 0,
        is_exclusive=options[EXCLUSIVE],
        steps=steps,
    )


def _steps(draft: Draft, megabytes: int, l3s: int) -> int:
    if draft.machine.processor.vendor not in ("AuthenticAMD", ""):
        raise FitError("bandwidth: only AMD processors limit it in GB/s; remove that line")
    if not (steps := int(megabytes / l3s / MEGABYTES_A_STEP + 0.5)):
        least = f"{l3s * MEGABYTES_A_STEP / 1000:g}GB/s"
        raise FitError(f"bandwidth: the least for {counted(l3s, 'L3')} is {least}; ask for more")
    return steps


def _check_room(draft: Draft, share: CacheShare) -> None:
    """Refuses a share that cannot fit beside our others. The driver minds other programs'."""
    shares = [*draft.of(CacheShare), share]
    if sum(own.limits_l3 or bool(own.steps) for own in shares) > _MOST_CLASSES:
        raise FitError(f"the processor has classes for only {_MOST_CLASSES} sections; merge some")
    for l3 in draft.facts.surveys.get(CacheShare.plugin, ()):
        ways = l3.ways or _USUAL_WAYS
        masks(shares, l3._replace(ways=ways), (1 << ways) - 1, 0)
    for l3 in draft.machine.l3s:
        kept = sum(float(own.percent or 0) for own in shares if own.is_exclusive and own.cpus & l3)
        if kept >= 100:
            message = f"exclusive shares would take {kept:g}% of the L3 of CPUs {pack(l3)}"
            raise FitError(f"{message}; leave some of it to other work")


class Cache(NamedTuple):
    """This is one L3 as resctrl shows it. A mask has one bit for each way."""

    cpus: CpuSet
    size: int
    ways: int


def ways_for(share: CacheShare, cache: Cache) -> int:
    if share.size > cache.size:
        raise FitError(f"l3: an L3 has only {format_size(cache.size)}; ask for less")
    part = share.size / cache.size if share.size else float(share.percent) / 100
    return max(1, int(part * cache.ways + 0.5))


def masks(
    shares: Sequence[CacheShare], cache: Cache, usual: int, foreign: int
) -> tuple[int, Mapping[str, int]]:
    """Gives what is left of the default group's usual mask, and the mask of each share.

    Exclusive shares come from the top, clear of the foreign groups. The others take turns below.
    """
    here = [share for share in shares if share.limits_l3 and share.cpus & cache.cpus]
    left, given = [1 << way for way in range(cache.ways)], {}
    for share in (share for share in here if share.is_exclusive):
        count, free = ways_for(share, cache), [way for way in left if not way & foreign]
        given[share.key] = sum(free[-count:])
        left = [way for way in left if not way & given[share.key]]
        if len(free) < count or not sum(left) & usual:
            raise FitError(
                f"exclusive: [{share.section}] needs {count} of the {cache.ways} ways of the L3 of "
                f"CPUs {pack(cache.cpus)}, which other groups do not leave; ask for less"
            )
    start = 0
    for share in (share for share in here if not share.is_exclusive):
        if (count := ways_for(share, cache)) > len(left):
            raise FitError(
                f"l3: exclusive shares leave only {len(left)} of {cache.ways} ways; ask for less"
            )
        start = start if start + count <= len(left) else 0
        given[share.key], start = sum(left[start : start + count]), start + count
    return usual & sum(left), given
