"""tuned-epyc doctor."""

from __future__ import annotations

from argparse import Namespace
from functools import partial

from tuned_epyc.cli import output, subject
from tuned_epyc.cli.output import BOLD, RED, YELLOW, paint, wrap
from tuned_epyc.errors import EpycError, some
from tuned_epyc.host.doctor import competitors, platform, workload
from tuned_epyc.host.doctor.exam import Advice, Exam
from tuned_epyc.host.system import Host
from tuned_epyc.machine.source import read_machine
from tuned_epyc.plugins import locate
from tuned_epyc.policy import values

MAX_SECONDS = 3600


def doctor(arguments: Namespace) -> int:
    seconds = subject.option(
        "--seconds", arguments.seconds, partial(values.whole_number, least=1, most=MAX_SECONDS)
    )
    host = Host()
    exam = Exam(host, read_machine(host), subject.active_plan(), {}, seconds)
    if exam.plan:
        try:
            locate.make_importable()
            from tuned_epyc.plugins import loader

            exam.cpu_options = loader.stock_options(exam.plan.profile, "cpu")
        except EpycError as error:
            exam.unread.append(f"the profile ({error})")
    findings = examine(exam)
    if arguments.json:
        output.print_json({"findings": [f._asdict() for f in findings], "unread": exam.unread})
    else:
        print(render(findings, exam.unread))
    return 1 if findings else 0


def examine(exam: Exam) -> list[Advice]:
    findings: list[Advice] = []
    for check in (*competitors.CHECKS, *platform.CHECKS, *workload.CHECKS):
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
