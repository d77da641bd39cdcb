"""Draws what has interrupted a pool."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from tuned_epyc.cli.rendering.text import BOLD, GREEN, YELLOW, bar, paint, printable, table, wrap
from tuned_epyc.errors import counted
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.observe.measure.gaps import Gaps
from tuned_epyc.observe.measure.noise import PoolNoise

_COLUMNS = {
    "tick": "TICKS",
    "timer": "TIMERS",
    "ipi": "IPIS",
    "device": "DEVICES",
    "kernel": "KERNEL",
    "task": "TASKS",
}
_MOST_CPUS, _MOST_SOURCES = 8, 12


def draw(noise: PoolNoise, seconds: float, *, each: bool) -> Iterator[str]:
    yield paint(wrap(f"Pool {noise.pool}, CPUs {pack(noise.cpus)}, in {seconds:g} s"), BOLD)
    if not noise.sources:
        yield paint("Nothing interrupted it.", GREEN)
        return
    counts = Counter[tuple[int, str]]()
    for cause, by_cpu in noise.sources:
        counts.update({(cpu, cause.kind): count for cpu, count in by_cpu.items()})
    totals = {cpu: sum(counts[cpu, kind] for kind in _COLUMNS) for cpu in sorted(noise.cpus)}
    shown = sorted(sorted(totals, key=lambda cpu: -totals[cpu])[: None if each else _MOST_CPUS])
    rows = [
        (
            str(cpu),
            *(str(counts[cpu, kind]) for kind in _COLUMNS),
            bar(totals[cpu] / max(totals.values()), 24),
        )
        for cpu in shown
    ]
    yield table([("CPU", *_COLUMNS.values(), ""), *rows])
    if hidden := len(totals) - len(shown):
        yield f"and {counted(hidden, 'quieter CPU')}; see --all"
    yield ""
    by_remedy = defaultdict(list)
    for source in noise.sources[: None if each else _MOST_SOURCES]:
        by_remedy[source.cause.remedy, source.cause.is_avoidable].append(source)
    for (remedy, is_avoidable), sources in by_remedy.items():
        for source in sources:
            where = f"CPU{'s' * (len(source.by_cpu) > 1)} {pack(frozenset(source.by_cpu))}"
            yield wrap(f"{printable(source.cause.name)}, on {where}", f"{source.total:>8}  ", BOLD)
        lead, colour = ("fix: ", YELLOW) if is_avoidable else ("no fix: ", "")
        yield wrap(remedy, " " * 10 + lead, colour)
    if not each and len(noise.sources) > _MOST_SOURCES:
        yield f"and {counted(len(noise.sources) - _MOST_SOURCES, 'more source')}; see --all"


def histogram(gaps: Gaps) -> Iterator[str]:
    """Both axes are logarithmic, or the rare long gaps would not show."""
    yield paint(f"Gaps that {gaps.tool} saw; the longest was {gaps.longest} us", BOLD)
    counts = Counter[int]()
    for gap, count in gaps.counts.items():
        counts[max(0, gap - 1).bit_length()] += count
    scale = math.log1p(max(counts.values(), default=1))
    for step in range(max(counts, default=-1) + 1):
        label = f"over {1 << step - 1} us" if step == 10 else f"up to {1 << step} us"
        drawn = bar(math.log1p(counts[step]) / scale, 40)
        yield f"{label:>14} {counts[step]:>12}  {drawn}".rstrip()
