"""Plans, and applies on a fake kernel, from a few lines of profile text."""

import configparser
import textwrap

from tuned_epyc.host.keeper import Keeper
from tuned_epyc.policy.plan import Facts, Section
from tuned_epyc.policy.planner import make_plan


def sections(text):
    parser = configparser.ConfigParser(interpolation=None, delimiters="=")
    parser.optionxform = str
    parser.read_string(textwrap.dedent(text))
    options = {name: dict(parser[name]) for name in parser.sections()}
    return [Section(name, own.pop("type", name), own) for name, own in options.items()]


def plan(text, machine, **facts):
    return make_plan("test", sections(text), machine, Facts(**facts))


def problems(planned):
    return "\n".join(map(str, planned.problems))


def start(host, text, say=lambda remark: None):
    keeper = Keeper(host, "test", sections(text), say)
    keeper.apply()
    return keeper


def failures(keeper):
    findings, remarks = keeper.verify()
    return [*(str(finding) for finding in findings if not finding.passes), *map(str, remarks)]
