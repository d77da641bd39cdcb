"""Stores the applied plan for this boot, and what the next boot must remember of it."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tuned_epyc.errors import EpycError, HostError
from tuned_epyc.host import plan_format, service_files
from tuned_epyc.host.journal import JournalError
from tuned_epyc.host.system import APPLIED_PLAN, Host
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.model import Machine
from tuned_epyc.machine.shape import Shape
from tuned_epyc.machine.tree import CPU_FOLDER, Tree
from tuned_epyc.policy.plan import NO_PLAN, Plan, Remark
from tuned_epyc.policy.settings import Route

REMEMBERED = "/var/lib/tuned-epyc/layout.json"


def is_applied(tree: Tree) -> bool:
    return tree.exists(APPLIED_PLAN)


def applied(tree: Tree) -> Plan | None:
    if not is_applied(tree):
        return None
    with _reading(APPLIED_PLAN, "apply the profile again with tuned-adm profile"):
        return plan_format.decode(json.loads(tree.read(APPLIED_PLAN)))


def save_applied(host: Host, plan: Plan) -> None:
    try:
        _save(host, APPLIED_PLAN, plan_format.encode(plan))
    except OSError as error:
        raise JournalError(
            f"cannot write {APPLIED_PLAN}: {error.strerror}; make room there"
        ) from None


def previous(
    tree: Tree, profile: str, machine: Machine, say: Callable[[Remark], None] = lambda _: None
) -> Plan:
    """The next plan follows the applied one or, after a stop or a boot, the remembered one."""
    with contextlib.suppress(HostError):
        if plan := applied(tree):
            return plan
    try:
        plan, shape = _remembered(tree, profile)
    except HostError as error:
        say(Remark("layout", str(error)))
        return NO_PLAN
    if not shape or shape.is_like(_shape(tree, machine)):
        return plan
    if plan.allotments:
        say(Remark("layout", "the machine has another shape now, so the pools are placed afresh"))
    return replace(plan, layout=NO_PLAN.layout, settings=(), allotments={}, dormant={})


def last_good(tree: Tree, profile: str) -> Plan | None:
    """This plan stands in for a profile that is wrong when TuneD starts."""
    with contextlib.suppress(HostError):
        plan = applied(tree) or _remembered(tree, profile)[0]
        return plan if plan.sections else None
    return None


def remember(host: Host, plan: Plan, machine: Machine) -> None:
    """IRQs and links are numbered anew at a boot, so their settings are left out."""
    lasting = tuple(setting for setting in plan.settings if setting.plugin != Route.plugin)
    _save_remembered(host, replace(plan, settings=lasting), _shape(host, machine))


def forget_tuning(host: Host) -> None:
    """Once a profile is left on purpose, no mistake may bring it back. Its layout stays."""
    with contextlib.suppress(OSError):  # The generator ignores them under another profile.
        service_files.keep_for_boot(host, {})
    with contextlib.suppress(HostError):
        plan, shape = _remembered(host, None)
        if shape:
            _save_remembered(host, plan, shape)


def _remembered(tree: Tree, profile: str | None) -> tuple[Plan, Shape | None]:
    """Another profile gets only the CPUs of each role."""
    if not tree.exists(REMEMBERED):
        return NO_PLAN, None
    with _reading(REMEMBERED, "the pools are placed afresh, so check what is pinned to them"):
        document = json.loads(tree.read(REMEMBERED))
        plan, (present, levels) = plan_format.decode(document), document["shape"]
        shape = Shape(cpuset.parse(present), tuple(tuple(map(cpuset.parse, n)) for n in levels))
    places = replace(NO_PLAN, allotments=plan.allotments, dormant=plan.dormant)
    return plan if plan.profile == profile else places, shape


def _save_remembered(host: Host, plan: Plan, shape: Shape) -> None:
    document = {**plan_format.encode(replace(plan, problems=(), notes=())), "shape": shape}
    try:
        _save(host, REMEMBERED, document)
    except OSError as error:
        raise HostError(
            f"cannot write {REMEMBERED}: {error.strerror}. The pools may move at the next boot; "
            "make that directory writable"
        ) from None


def _shape(tree: Tree, machine: Machine) -> Shape:
    return Shape.of(machine, tree.cpus(f"{CPU_FOLDER}/present"))


def _save(host: Host, path: str, document: dict[str, Any]) -> None:
    text = json.dumps(document, default=cpuset.pack)
    if host.get(path) != text:
        host.save(path, text + "\n")


@contextlib.contextmanager
def _reading(path: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, EpycError):
        raise HostError(f"{path} cannot be read; {advice}") from None
