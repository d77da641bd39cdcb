"""Plans from a few lines of profile text."""

import configparser
import textwrap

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
