"""tuned-epyc run. Each step replaces this process, so the command is the caller's own child."""

from __future__ import annotations

import os
import signal
import sys
from argparse import Namespace

from tuned_epyc.cli.starting import binding
from tuned_epyc.errors import InputError, quote
from tuned_epyc.host.tasks import environment_of
from tuned_epyc.machine.tree import Tree

NOT_FOUND = 127


def main(arguments: Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if (
        not command
        or (arguments.pool and arguments.cpus)
        or not (arguments.pool or arguments.cpus or arguments.rank)
    ):
        raise InputError(
            "say where to run it with --pool NAME, --cpus SELECTOR or --rank, and then write "
            "-- COMMAND; --pool and --cpus cannot be combined"
        )
    if not binding.is_installed(command[0]):
        print(f"tuned-epyc: {quote(command[0])}: command not found", file=sys.stderr)
        return NOT_FOUND
    environment = environment_of(Tree(), "self")  # Python may add to its own.
    if arguments.rank:
        from tuned_epyc.cli.starting import rank

        command = rank.prepare(arguments, command, environment)
    else:
        from tuned_epyc.cli.starting import pool

        command = pool.prepare(arguments, command)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
        signal.signal(number, signal.SIG_DFL)
    return os.execvpe(command[0], command, environment)
