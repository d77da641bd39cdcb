"""From the sections of a profile to a Plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tuned_epyc.machine.model import Machine
from tuned_epyc.policy import boot, hugepages, irq, numa, partition, selectors
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.plan import Draft, Facts, Layout, Plan, Section


class Policy(NamedTuple):
    options: Sequence[Option[Any]]
    plan: Callable[[Draft, Sequence[Options]], None]


# The partition goes first, since the others may name its pools.
POLICIES: Mapping[str, Policy] = {
    "epyc_partition": Policy(partition.OPTIONS, partition.plan),
    "epyc_numa": Policy(numa.OPTIONS, numa.plan),
    "epyc_hugepages": Policy(hugepages.OPTIONS, hugepages.plan),
    "epyc_irq": Policy(irq.OPTIONS, irq.plan),
}


def default_layout(machine: Machine) -> Layout:
    return Layout("none", selectors.auto_core(machine))


def make_plan(profile: str, sections: Sequence[Section], machine: Machine, facts: Facts) -> Plan:
    draft = Draft(machine, facts, default_layout(machine))
    for warning in machine.warnings:
        draft.note("machine", warning)
    for plugin in POLICIES:
        _add(draft, plugin, sections)
    boot.plan(draft)
    return draft.finish(profile)


def replan(plan: Plan, sections: Sequence[Section], machine: Machine, facts: Facts) -> Plan:
    """A fresh plan, with those problems of the old one that came from no section."""
    fresh, names = make_plan(plan.profile, sections, machine, facts), {s.name for s in sections}
    others = (problem for problem in plan.problems if problem.section not in names)
    return replace(fresh, problems=tuple(dict.fromkeys([*fresh.problems, *others])))


def reroute(plan: Plan, sections: Sequence[Section], machine: Machine) -> Plan:
    """The same plan for today's devices and online CPUs. Pools and pages stay as they are."""
    routing = {section.name for section in sections if section.plugin == "epyc_irq"}
    draft = Draft(
        machine,
        Facts(previous=plan),
        plan.layout,
        settings=[setting for setting in plan.settings if setting.section not in routing],
        problems=[problem for problem in plan.problems if problem.section not in routing],
        notes=[note for note in plan.notes if note.section not in routing],
    )
    _add(draft, "epyc_irq", sections)
    return draft.finish(plan.profile)


def _add(draft: Draft, plugin: str, sections: Sequence[Section]) -> None:
    policy = POLICIES[plugin]
    if own := [Options(draft, s, policy.options) for s in sections if s.plugin == plugin]:
        policy.plan(draft, own)
