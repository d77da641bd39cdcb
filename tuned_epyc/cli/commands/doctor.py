"""tuned-epyc doctor reports what works against the tuning."""

from __future__ import annotations

import os
from argparse import Namespace
from functools import partial
from itertools import chain

from tuned_epyc.cli import inputs, planning
from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.cli.rendering import text
from tuned_epyc.cli.rendering.text import BOLD, RED, YELLOW, paint, wrap
from tuned_epyc.errors import EpycError, InputError, some
from tuned_epyc.host.system import Host
from tuned_epyc.machine.source import read_machine
from tuned_epyc.observe.doctor import competitors, pcie, platform, pools, tuning, vms, workload
from tuned_epyc.observe.doctor.exam import Advice, Exam
from tuned_epyc.plugins import locate
from tuned_epyc.policy import values


def main(arguments: Namespace) -> int:
    seconds = parse_flag(
        "--seconds",
        arguments.seconds,
        partial(values.whole_number, least=1, most=values.MAX_SECONDS),
    )
    host = Host()
    exam = Exam(host, read_machine(host), inputs.active_plan(), {}, seconds)
    _ask_tuned(exam)
    findings = examine(exam)
    if arguments.json:
        text.print_json({"findings": [f._asdict() for f in findings], "unread": exam.unread})
    else:
        print(render(findings, exam.unread))
    return 1 if findings else 0


def _ask_tuned(exam: Exam) -> None:
    try:
        locate.make_importable()
        from tuned_epyc.plugins import internals, loader

        exam.missing_in_tuned = internals.missing()
        if exam.plan:
            exam.cpu_options = loader.stock_options(exam.plan.profile, "cpu")
            profile = loader.load(exam.plan.profile, exam.machine)
            exam.saved = planning.plan_here(profile, exam.machine)
    except EpycError as error:
        # An ordinary user may just be unable to read it.
        if isinstance(error, InputError) and os.geteuid() == 0:
            exam.saved = error
        elif exam.plan:
            exam.unread.append(f"the profile ({error})")


def examine(exam: Exam) -> list[Advice]:
    findings: list[Advice] = []
    topics = (
        competitors.CHECKS,
        vms.CHECKS,
        platform.CHECKS,
        pcie.CHECKS,
        workload.CHECKS,
        pools.CHECKS,
        tuning.CHECKS,
    )
    for check in chain(*topics):
        try:
            findings += check(exam)
        except (OSError, EpycError) as error:
            exam.unread.append(getattr(error, "filename", None) or str(error))
    return findings


def render(findings: list[Advice], unread: list[str]) -> str:
    blocks = [
        "\n".join(
            [
                wrap(finding.summary, f"{finding.id}: ", RED),
                wrap(finding.evidence, "  evidence: "),
                wrap(finding.remedy, "  remedy:   "),
            ]
        )
        for finding in findings
    ] or [paint("No findings.", BOLD)]
    if unread:
        blocks.append(wrap(f"{some(unread)}; root may see more", "Could not read ", YELLOW))
    return "\n\n".join(blocks)
