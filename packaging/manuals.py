"""Writes the man pages and the bash completion into a folder, from the definitions of --help."""

import argparse
import configparser
import sys
from pathlib import Path

from tuned_epyc import __version__
from tuned_epyc.cli.definitions import COMMANDS, DESCRIPTION, EXIT_STATUS, Argument
from tuned_epyc.plugins.locate import bundled_profiles
from tuned_epyc.policy.planner import POLICIES
from tuned_epyc.policy.variables import VARIABLES


def roff(text: str) -> str:
    return r"\&" + text.replace("\\", r"\e").replace("-", r"\-")


def entry(term: str, text: str) -> str:
    return f".TP\n\\fB{roff(term)}\\fR\n{roff(text)}"


def page(name: str, section: int, summary: str, body: list[str]) -> str:
    title = f'.TH {name.upper()} {section} "" "tuned-epyc {__version__}"'
    return "\n".join([title, ".SH NAME", f"{name} \\- {summary}", *body, ""])


def usage(argument: Argument) -> str:
    value = argument.details.get("metavar") or "|".join(argument.details.get("choices", []))
    many = argument.details.get("nargs") in ("+", argparse.REMAINDER)
    flag = argument.name if argument.name.startswith("-") else ""
    return f"{flag} {value}{'...' if many else ''}".strip()


def command_page() -> str:
    body = [".SH SYNOPSIS", roff("tuned-epyc COMMAND [OPTION...]"), ".SH DESCRIPTION", DESCRIPTION]
    body += [".SH COMMANDS"]
    for name, command in COMMANDS.items():
        body += [f".SS {name}", roff(command.help[0].upper() + command.help[1:] + ".")]
        body += [entry(usage(argument), argument.help) for argument in command.arguments]
    body += ['.SH "EXIT STATUS"', EXIT_STATUS]
    body += ['.SH "SEE ALSO"', roff("tuned-profiles-epyc(7), tuned-adm(8), hwloc-calc(1)")]
    return page("tuned-epyc", 1, "inspect and use the tuning of an AMD EPYC server", body)


def profiles_page() -> str:
    body = [".SH PROFILES"]
    for path in sorted(bundled_profiles().glob("*/tuned.conf")):
        profile = configparser.ConfigParser(interpolation=None)
        profile.read(path)
        body.append(entry(path.parent.name, profile["main"]["summary"]))
    body += [".SH VARIABLES", roff("Each profile reads /etc/tuned/PROFILE-variables.conf.")]
    body += [entry(name, option.help) for name, option in VARIABLES.items()]
    body += [".SH PLUGINS"]
    for name, policy in POLICIES.items():
        body.append(f".SS [{name}]")
        for option in policy.options:
            default = f" (default: {option.default})" if option.default else ""
            body.append(entry(option.name, option.help + default))
    body += ['.SH "SEE ALSO"', roff("tuned-epyc(1), tuned.conf(5), tuned-profiles(7)")]
    return page("tuned-profiles-epyc", 7, "TuneD profiles and plugins for AMD EPYC", body)


def completion() -> str:
    profiles = [path.parent.name for path in sorted(bundled_profiles().glob("*/tuned.conf"))]
    verbs = dict.fromkeys(name.split()[0] for name in COMMANDS)
    measures = [name.split()[1] for name in COMMANDS if " " in name]
    values, words = [], []
    for name, command in COMMANDS.items():
        offered = ["--help"]
        for argument in command.arguments:
            choices = argument.details.get("choices", [])
            choices = profiles if argument.details.get("metavar") == "PROFILE" else choices
            if not argument.name.startswith("-"):
                offered += choices
                continue
            offered.append(argument.name)
            if choices or "metavar" in argument.details:
                values.append(f'        "{name} {argument.name}") words="{" ".join(choices)}" ;;')
        words.append(f'        "{name} "*) words="{" ".join(offered)}" ;;')
    return "\n".join(
        [
            "_tuned_epyc() {",
            f'    local words="{" ".join(verbs)} --help --version" verb=${{COMP_WORDS[1]}}',
            '    [[ $verb = measure ]] && ((COMP_CWORD > 2)) && verb+=" ${COMP_WORDS[2]}"',
            '    ((COMP_CWORD > 1)) && case "$verb ${COMP_WORDS[COMP_CWORD - 1]}" in',
            f'        "measure measure") words="{" ".join(measures)}" ;;',
            *values,
            *words,
            "    esac",
            '    mapfile -t COMPREPLY < <(compgen -W "$words" -- "${COMP_WORDS[COMP_CWORD]}")',
            "}",
            "complete -o default -F _tuned_epyc tuned-epyc",
            "",
        ]
    )


if __name__ == "__main__":
    share = Path(sys.argv[1])
    for place, content in {
        "man/man1/tuned-epyc.1": command_page(),
        "man/man7/tuned-profiles-epyc.7": profiles_page(),
        "bash-completion/completions/tuned-epyc": completion(),
    }.items():
        (share / place).parent.mkdir(parents=True, exist_ok=True)
        (share / place).write_text(content)
