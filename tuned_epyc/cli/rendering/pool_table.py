"""Draws the table of tuned-epyc ps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tuned_epyc.cli.rendering.text import BOLD, RED, paint, printable, shorten, width, wrap
from tuned_epyc.errors import counted, some
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.observe.occupancy import ANYWHERE, Misplaced, PoolUsage, pinned_into
from tuned_epyc.policy.values import format_size

_SCREEN_LINES = 24
_MOST_MISPLACED, _MOST_OUTSIDE = 3, 4


def draw(pools: Sequence[PoolUsage], misplaced: Sequence[Misplaced], *, each: bool) -> str:
    shown = [pool for pool in pools if pool.users or pool.role != ANYWHERE]
    shown.sort(key=lambda pool: not pool.role.startswith("pool:"))
    ending = [
        wrap(f"{printable(name)} {detail}", "misplaced: ", RED)
        for _, name, detail in (misplaced if each else misplaced[:_MOST_MISPLACED])
    ]
    if not each and len(misplaced) > _MOST_MISPLACED:
        ending.append(f"and {len(misplaced) - _MOST_MISPLACED} more that are misplaced; see --all")
    most = max((len(pool.users) for pool in shown), default=0)
    for rows in [most] if each else range(min(most, _SCREEN_LINES), -1, -1):
        lines = [paint(_row("", "CPUS", "LOAD", "FREE", "MEMORY ON NODE"), BOLD)]
        lines += [line for pool in shown for line in _pool(pool, pools, rows, each=each)]
        table = "\n".join(lines + ending)
        if table.count("\n") + 1 < _SCREEN_LINES:
            break
    return table


def _pool(pool: PoolUsage, pools: Sequence[PoolUsage], rows: int, *, each: bool) -> Iterator[str]:
    figures = f"{pool.load:.1f}", str(len(pool.free))
    if pool.role == ANYWHERE and len(pools) > 1:
        figures = f"{sum(user.load for user in pool.users):.1f}", ""
    name = pool.role if rows or not pool.users else f"{pool.role} ({len(pool.users)})"
    yield paint(_row(name, pack(pool.cpus), *figures, _memory(pool.memory)), BOLD)
    counters = [] if pool.cache is None else [f"{format_size(pool.cache)} of L3"]
    counters += [] if pool.bandwidth is None else [f"{pool.bandwidth / 1e9:.1f} GB/s to memory"]
    if counters:
        yield f"  uses {' and '.join(counters)}"
    if not pool.role.startswith("pool:") and len(pools) > 1 and not each:
        rows = min(rows, _MOST_OUTSIDE)
    listed = pool.users if len(pool.users) <= rows else pool.users[: max(0, rows - 1)]
    for resident, load, memory in listed:
        kind, own = resident.workload.kind, printable(resident.workload.name)
        cpus = "" if resident.cpus == pool.cpus else pack(resident.cpus)
        yield _row(
            f"  {own if kind == 'unit' else f'{kind} {own}'}",
            cpus,
            f"{load:.1f}",
            "",
            _memory(memory),
        )
    if rows and (rest := pool.users[len(listed) :]):
        yield _row(
            f"  {counted(len(rest), 'other')}", "", f"{sum(u.load for u in rest):.1f}", "", ""
        )
    if pinned := [
        f"{printable(w.name)} on {pack(cpus)}" for w, cpus in pinned_into(pool.role, pools)
    ]:
        yield shorten(f"  pinned here: {some(pinned, 3)}", width())
    elif rows and not pool.users:
        yield "  (empty)"


def _row(name: str, cpus: str, load: str, free: str, memory: str) -> str:
    start = f"{shorten(name, 30):<30} {shorten(cpus, 16):<16} {load:>5} {free:>4}  "
    return (start + shorten(memory, max(12, width() - len(start)))).rstrip()


def _memory(by_node: Mapping[int, int]) -> str:
    """The largest part comes first, since the line may be cut."""
    parts = sorted(by_node.items(), key=lambda part: -part[1])
    return " ".join(f"{node}:{format_size(size)}" for node, size in parts if size >= 1 << 20)
