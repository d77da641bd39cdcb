"""Where the saved profile, the applied plan and the kernel have come apart."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from tuned_epyc.errors import EpycError, some
from tuned_epyc.host import reconciler, tenants
from tuned_epyc.host.drivers.base import State
from tuned_epyc.observe.doctor.exam import Advice, Exam
from tuned_epyc.policy.plan import Plan
from tuned_epyc.policy.settings import Slice


def unapplied(exam: Exam) -> Iterator[Advice]:
    if not exam.plan or not exam.saved:
        return
    if isinstance(exam.saved, EpycError):
        yield Advice(
            "refused",
            "the profile no longer loads, so verify will fail after a restart or a boot",
            str(exam.saved),
            f"fix it, and run tuned-adm profile {exam.plan.profile}",
        )
    elif changed := {label for label, _ in _wants(exam.plan) ^ _wants(exam.saved)}:
        yield Advice(
            "unapplied",
            "the profile or the machine has changed since the profile was applied",
            f"applying it now would change {some(sorted(changed))}",
            f"read the plan, and run tuned-adm profile {exam.plan.profile}",
        )


def _wants(plan: Plan) -> set[tuple[str, str]]:
    """A problem counts by its section, since its figures change by the minute."""
    problems = {(f"what is left out of [{p.section}]", "") for p in plan.problems}
    return problems | {(setting.label, setting.wanted) for setting in plan.settings}


def problems(exam: Exam) -> Iterator[Advice]:
    if exam.plan and exam.plan.problems:
        yield Advice(
            "problem",
            "a part of the profile is not applied, so verify fails",
            some(exam.plan.problems, 2),
            f"fix it, and run tuned-adm profile {exam.plan.profile}",
        )


def drift(exam: Exam) -> Iterator[Advice]:
    findings = reconciler.check(exam.host, exam.plan.settings) if exam.plan else []
    if exam.plan and (drifted := [f.setting.label for f in findings if f.state is State.DRIFT]):
        yield Advice(
            "drift",
            "the kernel does not have all that the profile wants",
            f"tuned-epyc status shows drift in {some(drifted)}",
            f"stop what changes it, and run tuned-adm profile {exam.plan.profile}",
        )
    if waiting := [f.setting.label for f in findings if f.state is State.RESTART]:
        yield Advice(
            "unit-restart",
            "services wait for a restart to enter their pools",
            f"tuned-epyc status shows that for {some(waiting)}",
            f"when it suits you, run systemctl restart {' '.join(map(shlex.quote, waiting[:8]))}",
        )


def stray_slices(exam: Exam) -> Iterator[Advice]:
    pools = [setting.name for setting in exam.plan.of(Slice)] if exam.plan else []
    if pools and (names := tenants.unknown_pools(exam.host, pools)):
        yield Advice(
            "stray-slice",
            "services outside any pool run on the CPUs of the pools",
            f"they run in {some(names)}, but the pools are {some(pools[1:])}",
            "restart them if their pool was removed, or else fix their Slice= first",
        )


def changed_tuned(exam: Exam) -> Iterator[Advice]:
    for loss in exam.missing_in_tuned:
        summary = "this TuneD lacks a part that the plugins rely on"
        yield Advice("tuned-changed", summary, loss, "update tuned-epyc, or use an older TuneD")


CHECKS = (changed_tuned, unapplied, problems, drift, stray_slices)
