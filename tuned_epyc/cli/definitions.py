"""The command line. --help, the man page and shell completion all come from it."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tuned_epyc import __version__

DESCRIPTION = "Tune an AMD EPYC server by its real shape, with TuneD."
EXIT_STATUS = "0 fine, 1 drift or findings, 2 bad usage or input, 3 no EPYC profile is active."


class Argument:
    def __init__(self, name: str, help: str, **details: Any) -> None:  # noqa: A002
        self.name, self.help, self.details = name, help, details


class _Once(argparse.Action):
    """A second value would silently take the place of the first."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{flag} is given twice; only plan takes several")
        setattr(namespace, self.dest, value)


def _not_blank(text: str) -> str:
    """A shell variable that is not set must not pass for an option that was left out."""
    if not text.strip():
        raise argparse.ArgumentTypeError("the value is empty; give one, or leave the option out")
    return text


class Command(NamedTuple):
    help: str
    arguments: tuple[Argument, ...]


def _flag(name: str, text: str) -> Argument:
    return Argument(name, text, action="store_true")


def _repeated(name: str, metavar: str, text: str) -> Argument:
    return Argument(name, f"{text}; may be repeated", metavar=metavar, action="append", default=[])


_GROUPS = {"measure": "measure noise, memory bandwidth or two profiles on this host"}
_JSON = _flag("--json", "print JSON")
_ALL = _flag("--all", "list every setting on a line of its own")
_MACHINE = Argument(
    "--machine",
    "an lstopo XML file, or a directory with sys/ and proc/",
    metavar="PATH",
    action=_Once,
)
_NO_GPUS = _flag("--no-gpus", "ignore the GPUs, for a job that uses none")
_PLANNING = (
    _repeated("--set", "VAR=VALUE", "override a variable of the profile"),
    Argument("--variables", "read this variables file, not the profile's", metavar="FILE"),
    _repeated("--profile-dir", "DIR", "look for profiles here too"),
    _JSON,
)
_LAYOUT = (
    Argument("--profile", "use this profile's layout, not the active one", metavar="PROFILE"),
    _MACHINE,
    *_PLANNING,
)

COMMANDS = {
    "topology": Command("draw sockets, nodes, L3s, cores and devices by role", _LAYOUT),
    "cpus": Command(
        "print the CPUs that a selector or an amount names",
        (
            Argument(
                "selector",
                "such as numa:all.l3:0, or 8 cores spread",
                metavar="SELECTOR",
                nargs="+",
            ),
            _flag("--mask", "print a hexadecimal mask, as the kernel's files take it"),
            *_LAYOUT,
        ),
    ),
    "plan": Command(
        "show what the epyc sections of a profile would do",
        (
            Argument("profile", "names, or a profile's directory", metavar="PROFILE", nargs="*"),
            _ALL,
            Argument(
                "--machine",
                "lstopo XML files, directories with sys/ and proc/, or a directory of either",
                metavar="PATH",
                nargs="+",
                action="extend",
            ),
            *_PLANNING,
        ),
    ),
    "status": Command(
        "give the verdict of tuned-adm verify, with its reasons",
        (
            _ALL,
            _flag("--prometheus", "print metrics for node_exporter's textfile collector"),
            Argument(
                "--output", "with --prometheus: replace this file in one step", metavar="FILE"
            ),
            _JSON,
        ),
    ),
    "ps": Command(
        "show the units, containers and VMs in each pool, with their load and memory",
        (
            _flag("--all", "list all of them, not only what fits on a screen"),
            _flag(
                "--monitor-quiet", "read the cache counters of quiet pools too, which wakes them"
            ),
            Argument(
                "--seconds", "measure the load this long (default: 0.3)", metavar="N", default="0.3"
            ),
            _JSON,
        ),
    ),
    "repack": Command(
        "show how a fresh layout would move the pools, and with --yes move them",
        (_flag("--yes", "move them"), _flag("--all", "name everything that would move"), _JSON),
    ),
    "doctor": Command(
        "find what on this host works against the tuning",
        (
            Argument(
                "--seconds", "watch counters this long (default: 1)", metavar="N", default="1"
            ),
            _JSON,
        ),
    ),
    "measure noise": Command(
        "count what interrupts each pool, and say what would stop it",
        (
            Argument("--pool", "watch only this pool", metavar="NAME"),
            Argument("--seconds", "watch this long (default: 10)", metavar="N", default="10"),
            _flag("--gaps", "then run oslat or rtla there as long, and draw its histogram"),
            _flag("--force", "run --gaps even in a pool that has work"),
            _flag("--all", "list every CPU and every source"),
            _JSON,
        ),
    ),
    "measure bandwidth": Command(
        "measure the memory bandwidth of a core, an L3 and each node, packed and spread",
        (
            Argument("--seconds", "for each figure (default: 0.5)", metavar="N", default="0.5"),
            Argument(
                "--cpus", "measure on these (default: the largest idle pool)", metavar="SELECTOR"
            ),
            Argument("--pool", "compare packed and spread at this pool's size", metavar="NAME"),
            Argument("--cores", "compare them at this size (default: one L3)", metavar="N"),
            _flag("--force", "use pools that have work too"),
            _JSON,
        ),
    ),
    "measure profiles": Command(
        "run a command under two profiles in turn, and say whether they differ",
        (
            Argument("first", "the profile to compare with", metavar="PROFILE"),
            Argument("second", "the profile to judge", metavar="PROFILE"),
            Argument("--rounds", "runs under each profile (default: 6)", metavar="N", default="6"),
            Argument(
                "--metric",
                "compare the number that this finds in the output, not the time",
                metavar="REGEX",
            ),
            _flag("--no-verify", "go on if a profile fails verify"),
            _JSON,
            Argument("command", "after --", metavar="COMMAND", nargs="*"),
        ),
    ),
    "run": Command(
        "start a command in a pool, on chosen CPUs, or as one rank of a job",
        (
            Argument("--pool", "join this pool's slice", metavar="NAME"),
            Argument(
                "--cpus", "run on these CPUs, or on an amount such as 4 cores", metavar="SELECTOR"
            ),
            _flag("--rank", "under mpirun, srun or torchrun: take this rank's cores, GPU and NIC"),
            _NO_GPUS,
            Argument("--memory", "the memory policy", choices=["local", "bind", "interleave"]),
            Argument("command", "after --", metavar="COMMAND", nargs=argparse.REMAINDER),
        ),
    ),
    "vm": Command(
        "print libvirt XML that places VMs by the layout",
        (
            Argument("--vcpus", "for each VM (default: as in --into)", metavar="N"),
            Argument(
                "--memory", "for each VM, such as 64G (default: as in --into)", metavar="SIZE"
            ),
            Argument("--count", "place this many VMs (default: 1)", metavar="K", default="1"),
            Argument(
                "--cpus", "choose from these (default: the isolated CPUs)", metavar="SELECTOR"
            ),
            Argument(
                "--name", "of the VM, numbered if there are several (default: vm)", metavar="NAME"
            ),
            Argument(
                "--into",
                "place these domains together and print them; a directory means its XML files",
                metavar="FILE",
                nargs="+",
                action="extend",
            ),
            Argument("--output-dir", "write NAME.xml for each VM here", metavar="DIR"),
            _repeated(
                "--avoid", "PATH", "keep clear of this domain, or this directory of domains, too"
            ),
            _flag("--ignore-domains", "do not keep clear of the domains that libvirt has"),
            _flag("--spread", "take equal parts of all nodes and L3s, for memory bandwidth"),
            _flag("--no-hugepages", "use ordinary memory, even where pages are reserved"),
            *_LAYOUT,
        ),
    ),
    "export": Command(
        "print the layout in another tool's terms",
        (
            Argument(
                "tool",
                "the tool to print for",
                choices=["openmp", "ranks", "slurm", "gres", "kubelet", "nova"],
            ),
            Argument("--cpus", "the CPUs for work (default: the pools)", metavar="SELECTOR"),
            Argument("--ranks", "for ranks: how many run on this host", metavar="N"),
            Argument(
                "--socket",
                "what Slurm takes for a socket (default: package)",
                choices=["package", "numa", "l3"],
            ),
            Argument("--name", "Slurm's name for the node (default: this host's)", metavar="NAME"),
            _NO_GPUS,
            *_LAYOUT,
        ),
    ),
    "install": Command(
        "put the plugins and profiles where this host's TuneD looks",
        (
            Argument("--root", "for packagers: only copy the files, under here", metavar="DIR"),
            Argument(
                "--site-dir",
                "the directory with the tuned package (default: this host's)",
                metavar="DIR",
            ),
            _repeated(
                "--profile-dir",
                "DIR",
                "where the profiles go (default: where this host's TuneD looks)",
            ),
        ),
    ),
    "uninstall": Command(
        "restore the host, and remove what install put there",
        (_flag("--keep-files", "for packagers: only leave the profile and restore the host"),),
    ),
    "restore": Command("undo the tuning without TuneD's help", ()),
}


def parse(words: Sequence[str]) -> argparse.Namespace:
    verb = next((n for n in (" ".join(words[:2]), *words[:1]) if n in COMMANDS), "")
    if verb != "measure profiles" or "--" not in words:
        return _parser(verb).parse_args(words)
    # argparse would drop a second "--" from the user's command.
    arguments = _parser(verb).parse_args(words[: words.index("--")])
    arguments.command = words[words.index("--") + 1 :]
    return arguments


def _parser(verb: str) -> argparse.ArgumentParser:
    """Setting up the commands that are not being run would cost more than most take."""
    # argparse makes formatters during the setup too, and their width costs a rank a slow import.
    made: list[argparse.ArgumentParser] = []

    def new(
        make: Callable[..., argparse.ArgumentParser], name: str, **texts: str
    ) -> argparse.ArgumentParser:
        made.append(make(name, formatter_class=partial(argparse.HelpFormatter, width=80), **texts))
        return made[-1]

    parser = new(
        argparse.ArgumentParser,
        "tuned-epyc",
        description=DESCRIPTION,
        epilog=f"Exit status: {EXIT_STATUS}",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    groups = {"": parser.add_subparsers(dest="group", required=True, metavar="COMMAND")}
    for name in [verb] if verb else COMMANDS:
        command, (group, _, word) = COMMANDS[name], name.rpartition(" ")
        if group not in groups:
            own = new(groups[""].add_parser, group, help=_GROUPS[group], description=_GROUPS[group])
            groups[group] = own.add_subparsers(dest="what", required=True, metavar="WHAT")
        sub = new(groups[group].add_parser, word, help=command.help, description=command.help)
        sub.set_defaults(verb=name)
        for argument in command.arguments:
            added = sub.add_argument(argument.name, help=argument.help, **argument.details)
            added.type = _not_blank if added.option_strings else None
    for own in made:
        own.formatter_class = argparse.HelpFormatter
    return parser
