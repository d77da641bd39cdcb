"""Draws one row for the plan of each machine."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from tuned_epyc.cli.rendering.text import RED, printable, table, wrap
from tuned_epyc.errors import counted
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy.plan import Plan
from tuned_epyc.policy.settings import Hugepages
from tuned_epyc.policy.values import format_size


class Row(NamedTuple):
    path: str
    figures: tuple[str, ...] = ("-",) * 5
    problems: tuple[str, ...] = ()

    @classmethod
    def of(cls, path: str, machine: Machine, plan: Plan) -> Row:
        layout, pages = plan.layout, sum(pool.size * pool.count for pool in plan.of(Hugepages))
        figures = (
            str(len(machine.nodes)),
            str(len(machine.cpus)),
            str(len(layout.housekeeping)) if layout.pools else "-",
            " ".join(f"{name}={len(cpus)}" for name, cpus in layout.pools.items()) or "-",
            format_size(pages) if pages else "-",
        )
        return cls(path, figures, tuple(map(str, plan.problems)))


def draw(rows: Sequence[Row]) -> str:
    short = [os.path.basename(row.path.rstrip("/")) for row in rows]
    names = [*map(printable, short if len({*short}) == len(short) else (row.path for row in rows))]
    cells: list[Sequence[str]] = [
        ("MACHINE", "NODES", "CPUS", "HOUSEKEEPING", "CPUS OF POOLS", "HUGEPAGES", "RESULT")
    ]
    for name, row in zip(names, rows):
        result = counted(len(row.problems), "problem") if row.problems else "ok"
        cells.append((name, *row.figures, result))
    problems = [
        wrap(f"{name}: {text}", "problem  ", RED)
        for name, row in zip(names, rows)
        for text in row.problems
    ]
    return "\n".join([table(cells), *[""] * bool(problems), *problems])
