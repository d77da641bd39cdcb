"""A plan and its findings, as text and as JSON."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tuned_epyc.cli.rendering.text import BOLD, CYAN, GREEN, RED, YELLOW, paint, wrap
from tuned_epyc.errors import counted, some
from tuned_epyc.host.drivers.base import Finding, State
from tuned_epyc.machine.cpuset import pack, union
from tuned_epyc.policy.plan import Plan
from tuned_epyc.policy.settings import Hugepages, PoolService, Queues, Route, Setting
from tuned_epyc.policy.values import format_size

_COLOURS = {State.OK: GREEN, State.DRIFT: RED, State.FIXED: CYAN}


def print_changes(
    plan: Plan, findings: Sequence[Finding], restored: list[str], *, each: bool
) -> None:
    print(_heading(plan))
    for group in _grouped(findings, None if each else _by_device):
        print(_change(group))
    if restored:
        print(wrap(some(restored, len(restored) if each else 8), _lead("restore"), YELLOW))
    _print_remarks(plan)


def print_states(plan: Plan, findings: Sequence[Finding], *, each: bool) -> None:
    print(_heading(plan))
    for group in _grouped(findings, None if each else _by_kind):
        finding = group[0]
        text = _summary(group) if finding.passes else str(finding)
        if finding.passes and finding.cause and isinstance(finding.setting, (PoolService, Queues)):
            text += f" ({finding.cause})"
        print(wrap(text, _lead(finding.state.value), _COLOURS.get(finding.state, YELLOW)))
    _print_remarks(plan)


def _lead(word: str) -> str:
    return f"  {word:<8} "


def _heading(plan: Plan) -> str:
    return paint(wrap(f"{plan.profile}, with isolation={plan.layout.isolation}"), BOLD)


def _print_remarks(plan: Plan) -> None:
    for word, colour, remarks in (("note", YELLOW, plan.notes), ("problem", RED, plan.problems)):
        for remark in remarks:
            print(wrap(str(remark), _lead(word), colour))


def _by_device(finding: Finding) -> object:
    route = finding.setting
    if isinstance(route, PoolService):
        return route.pool, finding.passes
    if not isinstance(route, Route):
        return None
    # Serial ports, bridges and the like have no name that users know.
    is_named = route.device_name != route.device
    return route.device if is_named else (route.section, route.reason), route.managed


def _by_kind(finding: Finding) -> object:
    setting = finding.setting
    if finding.passes and isinstance(setting, Route):
        return setting.section, finding.state
    if finding.passes and isinstance(setting, PoolService):
        return setting.pool, finding.cause
    return setting.size if finding.passes and isinstance(setting, Hugepages) else None


def _grouped(
    findings: Sequence[Finding], key: Callable[[Finding], object] | None
) -> Iterable[list[Finding]]:
    groups = defaultdict(list)
    for finding in findings:
        groups[(key and key(finding)) or finding.setting.key].append(finding)
    return groups.values()


def _of(group: Sequence[Finding], kind: type[Any]) -> list[Any]:
    return [finding.setting for finding in group if isinstance(finding.setting, kind)]


def _label(group: Sequence[Finding]) -> str:
    if len(group) == 1:
        return group[0].setting.label
    if pools := _of(group, Hugepages):
        nodes = pack(frozenset(pool.node for pool in pools))
        return f"{format_size(pools[0].size)} pages on nodes {nodes}"
    if services := _of(group, PoolService):
        return some(service.name for service in services)
    names = list(dict.fromkeys(route.device_name for route in _of(group, Route)))
    return f"{len(group)} IRQs of {names[0] if len(names) == 1 else counted(len(names), 'device')}"


def _wanted(group: Sequence[Finding]) -> str:
    routes = _of(group, Route)
    if routes and not routes[0].managed:
        return pack(union(route.cpus for route in routes))
    wanted = [finding.setting.wanted for finding in group]
    return wanted[0] if len(set(wanted)) == 1 else ", ".join(wanted)


def _summary(group: Sequence[Finding]) -> str:
    return f"{_label(group)}: {_wanted(group)}"


def _change(group: Sequence[Finding]) -> str:
    first = group[0]
    if isinstance(first.setting, Route) and first.setting.managed:
        return wrap(_summary(group), _lead(State.FIXED.value), CYAN)
    if all(finding.passes for finding in group):
        return wrap(f"{_summary(group)} ({first.setting.reason})", _lead("keep"), GREEN)
    before = some(dict.fromkeys(finding.actual for finding in group), 3).replace(", ", " / ")
    change = f"{before} -> {_wanted(group)}" if first.actual else _wanted(group)
    if before == _wanted(group) and first.cause:
        change = f"{before} anew, since {first.cause}"
    return wrap(f"{_label(group)}: {change} ({first.setting.reason})", _lead("set"), YELLOW)


def document(plan: Plan, findings: Sequence[Finding]) -> dict[str, object]:
    layout = plan.layout
    return {
        "profile": plan.profile,
        "isolation": layout.isolation,
        "housekeeping": layout.housekeeping,
        "pools": layout.pools,
        "settings": [
            {
                "plugin": setting.plugin,
                "section": setting.section,
                "name": setting.label,
                "wanted": setting.wanted,
                "actual": actual or None,
                "state": state.value,
                "reason": setting.reason,
                "cause": cause or None,
                **dict(_particulars(setting)),
            }
            for setting, state, actual, cause in findings
        ],
        "problems": [
            {"section": section, "code": code, "message": message, "awaits": awaits or None}
            for section, code, message, awaits, _ in plan.problems
        ],
        "notes": [note._asdict() for note in plan.notes],
    }


def _particulars(setting: Setting) -> Iterator[tuple[str, object]]:
    if isinstance(setting, Route):
        yield from {"irq": setting.irq, "device": setting.device}.items()
    elif isinstance(setting, Hugepages):
        yield from {"node": setting.node, "size": setting.size}.items()
