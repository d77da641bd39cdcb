"""The one planner. An apply, a restart, a boot and every event get their Plan from make_plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tuned_epyc.errors import ConflictError, InputError, UnknownNameError
from tuned_epyc.machine.cpuset import union
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy import boot, cache, hugepages, irq, numa, partition, power, rivals, selectors
from tuned_epyc.policy.draft import Draft
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.plan import NO_PLAN, Facts, Layout, Plan, Problem, Profile, Remark, Section


class Policy(NamedTuple):
    options: Sequence[Option[Any]]
    plan: Callable[[Draft, Sequence[Options]], None]
    is_single: bool = False  # A profile may have only one such section.


# The partition goes first, since the others may name its pools.
POLICIES: Mapping[str, Policy] = {
    "epyc_partition": Policy(partition.OPTIONS, partition.plan, is_single=True),
    "epyc_numa": Policy(numa.OPTIONS, numa.plan),
    "epyc_hugepages": Policy(hugepages.OPTIONS, hugepages.plan),
    "epyc_irq": Policy(irq.OPTIONS, irq.plan),
    "epyc_power": Policy(power.OPTIONS, power.plan),
    "epyc_cache": Policy(cache.OPTIONS, cache.plan),
}


def default_layout(machine: Machine) -> Layout:
    return Layout("none", selectors.auto_core(machine))


def make_plan(profile: Profile, machine: Machine, facts: Facts, previous: Plan = NO_PLAN) -> Plan:
    """A section that is wrong, or whose edit does not fit, is planned as it last was."""
    problems = list(_mistakes(profile, previous))
    while True:
        wrong = dict.fromkeys(problem.section for problem in problems)
        sections = _last_good_sections(profile, previous, wrong)
        draft = _draft(profile, sections, machine, facts, previous)
        if not (misfits := _first_misfit(draft, profile, wrong)):
            break
        problems += misfits
    problems += [problem for problem in draft.problems if problem.section not in wrong]
    notes = [
        *profile.notes,
        *(Remark("machine", warning) for warning in machine.warnings),
        *draft.notes,
        *rivals.find(profile.stock, draft.settings),
        *(
            Remark(section.name, "it keeps its earlier settings until the problem is fixed")
            for section in sections
            if section.name in wrong
        ),
    ]
    return Plan(
        profile.name,
        draft.layout,
        tuple(draft.settings),
        tuple(dict.fromkeys(problems)),
        tuple(notes),
        sections,
        previous.variables if profile.refusal else profile.variables,
        draft.allotments,
        draft.dormant,
        draft.last_found,
    )


def moved_by_repack(plan: Plan, machine: Machine) -> list[str]:
    """Gives the roles that repack would move, or none while CPUs or devices are missing."""
    own = tuple(section for section in plan.sections if section.plugin == "epyc_partition")
    fresh = make_plan(Profile(plan.profile, own), machine, Facts())
    roles = plan.layout.whole_roles
    if fresh.problems or not union(roles.values()) <= machine.cpus:
        return []
    return [role for role, cpus in fresh.layout.whole_roles.items() if roles.get(role) != cpus]


def _draft(
    profile: Profile, sections: Sequence[Section], machine: Machine, facts: Facts, previous: Plan
) -> Draft:
    unedited = {section.name for section in sections if section in previous.sections}
    layout, allotments, dormant = default_layout(machine), previous.allotments, previous.dormant
    draft = Draft(
        profile.name,
        machine,
        facts,
        previous,
        layout,
        allotments,
        dormant,
        unedited,
        profile.taken_over,
    )
    for plugin, policy in POLICIES.items():
        parsed = (Options(s, policy.options) for s in sections if s.plugin == plugin)
        # What another release stored as good may not be good to this one.
        own = [options for options in parsed if not options.mistakes]
        if own or any(section.plugin == plugin for section in profile.taken_over):
            policy.plan(draft, own)
    boot.plan(draft)
    return draft


def _mistakes(profile: Profile, previous: Plan) -> Iterator[Problem]:
    """These would be wrong on any machine."""
    if profile.refusal:
        message = f"{profile.refusal}. The last good tuning stays until that is fixed"
        yield Problem.of("variables", InputError(message))
        return
    for section in profile.sections:
        for error in Options(section, POLICIES[section.plugin].options).mistakes:
            yield Problem.of(section.name, error)
    untyped = [s._replace(plugin=p) for s in profile.untyped if (p := _likeliest_plugin(s))]
    for section in untyped:
        message = f"it names no plugin, so it is skipped; add type={section.plugin} to it"
        yield Problem.of(section.name, UnknownNameError(message))
        # With a slip in its name, its lines are missing from the section that a parent has too.
        for now in (s for s in profile.sections if s.plugin == section.plugin):
            had = next(
                (old.options for old in previous.sections if old.name == now.name), now.options
            )
            if any(had.get(option) != now.options.get(option) for option in section.options):
                message = f"[{section.name}] may be meant for it; fix that name"
                yield Problem.of(now.name, UnknownNameError(message))
    for plugin in (plugin for plugin, policy in POLICIES.items() if policy.is_single):
        names = [s.name for s in (*profile.sections, *untyped) if s.plugin == plugin]
        for name in names if len(names) > 1 else ():
            message = f"only one {plugin} section is allowed; merge [{'], ['.join(names)}]"
            yield Problem.of(name, ConflictError(message))


def _likeliest_plugin(section: Section) -> str | None:
    stems = {name.partition(".")[0].lower() for name in section.options}
    shared = {
        plugin: len(stems & {option.stem for option in policy.options})
        for plugin, policy in POLICIES.items()
    }
    return max(shared, key=shared.__getitem__) if any(shared.values()) else None


def _last_good_sections(
    profile: Profile, previous: Plan, wrong: Collection[str]
) -> tuple[Section, ...]:
    if profile.refusal:
        return previous.sections
    earlier = {section.name: section for section in previous.sections}
    chosen = {s.name: s for s in (*profile.sections, *profile.untyped) if s.name in wrong}
    kept = [old for section in chosen.values() for old in _predecessors(section, profile, previous)]
    good = (earlier.get(s.name) if s.name in wrong else s for s in profile.sections)
    return tuple({section.name: section for section in (*filter(None, good), *kept)}.values())


def _predecessors(section: Section, profile: Profile, previous: Plan) -> list[Section]:
    """A section follows the one of its name or, if it is new, those that the edit removed."""
    if same := [old for old in previous.sections if old.name == section.name]:
        return same
    names = {present.name for present in profile.sections}
    plugin = section.plugin if section.plugin in POLICIES else _likeliest_plugin(section)
    removed = (old for old in previous.sections if old.name not in names)
    return [old for old in removed if old.plugin == plugin and profile.name == previous.profile]


def _first_misfit(draft: Draft, profile: Profile, wrong: Collection[str]) -> list[Problem]:
    """Gives the problems of the first section that was better before its edit.

    Those of later sections may only follow from these.
    """
    edited = {
        section.name
        for section in (() if profile.refusal else profile.sections)
        if section.name not in wrong
        and _predecessors(section, profile, draft.previous) not in ([], [section])
    }
    first = next((p.section for p in draft.problems if p.section in edited and not p.line), None)
    return [problem for problem in draft.problems if problem.section == first]
