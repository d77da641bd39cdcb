"""tuned-epyc doctor reports what works against the tuning."""

from __future__ import annotations

import os
from argparse import Namespace
from functools import partial
from itertools import chain

from tuned_epyc.cli import inputs
from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.cli.rendering import text
from tuned_epyc.cli.rendering.text import BOLD, RED, YELLOW, paint, wrap
from tuned_epyc.errors import EpycError, InputError, some
from tuned_epyc.host import reconciler
from tuned_epyc.host.system import Host
from tuned_epyc.machine.source import read_machine
from tuned_epyc.observe.doctor import competitors, platform, tuning, vms, workload
from tuned_epyc.observe.doctor.exam import Advice, Exam
from tuned_epyc.plugins import locate
from tuned_epyc.policy import planner, values

MAX_SECONDS = 3600


def main(arguments: Namespace) -> int:
    seconds = parse_flag(
        "--seconds", arguments.seconds, partial(values.whole_number, least=1, most=MAX_SECONDS)
    )
    host = Host()
    exam = Exam(host, read_machine(host), inputs.active_plan(), {}, seconds)
    if exam.plan:
        _read_profile(exam, exam.plan.profile)
    findings = examine(exam)
    if arguments.json:
        text.print_json({"findings": [f._asdict() for f in findings], "unread": exam.unread})
    else:
        print(render(findings, exam.unread))
    return 1 if findings else 0


def _read_profile(exam: Exam, profile: str) -> None:
    try:
        locate.make_importable()
        from tuned_epyc.plugins import loader

        exam.cpu_options = loader.stock_options(profile, "cpu")
        sections = loader.load_sections(profile, exam.machine)
        exam.saved = planner.make_plan(
            profile, sections, exam.machine, reconciler.gather_facts(exam.host)
        )
    except EpycError as error:
        # An ordinary user may just be unable to read it.
        if isinstance(error, InputError) and os.geteuid() == 0:
            exam.saved = error
        else:
            exam.unread.append(f"the profile ({error})")


def examine(exam: Exam) -> list[Advice]:
    findings: list[Advice] = []
    topics = competitors.CHECKS, vms.CHECKS, platform.CHECKS, workload.CHECKS, tuning.CHECKS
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
