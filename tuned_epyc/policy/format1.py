"""A plan of format 1 has settings but no history. This works out sections that give them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tuned_epyc.errors import InputError
from tuned_epyc.machine.cpuset import pack, union
from tuned_epyc.policy.irq import MAX_PATTERNS
from tuned_epyc.policy.plan import LEFTOVER_POOL, Allotment, Plan, Problem, Remark, Section
from tuned_epyc.policy.settings import (
    POOLS_SLICE,
    BootArguments,
    Hugepages,
    KernelThreads,
    Knob,
    Route,
    Setting,
    Slice,
    pool_slice,
)


def with_history(plan: Plan, problems: Sequence[Remark]) -> Plan:
    options: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for setting in plan.settings:
        options[setting.section, setting.plugin].update(_options_for(setting, plan))
    for name in {route.section for route in plan.of(Route)}:
        options[name, "epyc_irq"] = _irq_options([r for r in plan.of(Route) if r.section == name])
    roles = plan.layout.roles if plan.layout.pools else {}
    return replace(
        plan,
        problems=tuple(Problem(section, InputError.code, text) for section, text in problems),
        sections=tuple(Section(*key, own) for key, own in options.items() if own),
        allotments={
            role: Allotment("", cpus, union(roles.values())) for role, cpus in roles.items()
        },
    )


def _options_for(setting: Setting, plan: Plan) -> Iterator[tuple[str, str]]:
    layout = plan.layout
    if isinstance(setting, Knob):
        name, _, value = setting.reason.partition("=")  # Format 1 gave the option as the reason.
        yield name, value
    elif isinstance(setting, Hugepages):
        yield "size", f"{setting.size >> 10}kB"
        yield "keep_free", f"{setting.keep_free}B"
        yield f"node.{setting.node}", str(setting.count)
    elif isinstance(setting, KernelThreads):
        yield "isolation", layout.isolation
        yield "housekeeping", pack(layout.housekeeping)
        named = (name for name in layout.pools if name != LEFTOVER_POOL)
        yield from ((f"pool.{name}", pack(layout.pools[name])) for name in named)
    elif isinstance(setting, Slice) and setting.nodes and setting.name != POOLS_SLICE:
        yield from ((f"memory.{n}", "bind") for n in layout.pools if pool_slice(n) == setting.name)
    elif isinstance(setting, BootArguments):
        yield "boot", "on"


def _irq_options(routes: Sequence[Route]) -> dict[str, str]:
    first = routes[0]
    globs = dict.fromkeys(re.sub("[ ,!]", "?", route.device) for route in routes)
    match = " ".join(globs) if len(globs) <= MAX_PATTERNS else "*"
    named = {"match": match, "cpus": pack(first.fallback)}
    # A section with node= has one set of CPUs for every device, and the others have no use for it.
    if len({route.allowed for route in routes}) == 1:
        named.update(cpus=pack(first.allowed), node="any")
    return {**named, "spread": "core" if first.spread else "none"}
