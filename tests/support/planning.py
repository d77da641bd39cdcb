"""Plans, and applies on a fake kernel, from a few lines of profile text."""

import configparser
import textwrap

from tuned_epyc.host import reconciler
from tuned_epyc.host.keeper import Keeper
from tuned_epyc.policy.plan import NO_PLAN, Facts, Profile, Section
from tuned_epyc.policy.planner import make_plan


def profile(text):
    parser = configparser.ConfigParser(interpolation=None, delimiters="=")
    parser.optionxform = str
    parser.read_string(textwrap.dedent(text))
    options = {name: dict(parser[name]) for name in parser.sections()}
    return Profile("test", tuple(Section(n, own.pop("type", n), own) for n, own in options.items()))


def plan(text, machine, previous=NO_PLAN, **facts):
    return make_plan(profile(text), machine, Facts(**facts), previous)


def apply(host, planned):
    return reconciler.converge(host, NO_PLAN, planned)


def problems(planned):
    return "\n".join(map(str, planned.problems))


def start(host, text, say=lambda remark: None):
    keeper = Keeper(host, profile(text), say)
    keeper.apply()
    return keeper


def failures(keeper):
    findings, remarks = keeper.verify()
    return [*(str(finding) for finding in findings if not finding.passes), *map(str, remarks)]
