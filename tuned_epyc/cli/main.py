"""The entry point. It turns every error into a message and an exit status."""

from __future__ import annotations

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from tuned_epyc.cli import definitions
from tuned_epyc.errors import EpycError, InactiveError, ProblemsError

PROBLEMS, BAD_INPUT, INACTIVE = 1, 2, 3


def main(words: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    arguments = definitions.parse(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A link's name need not be UTF-8.
    try:
        name = arguments.verb.replace(" ", "_")
        command = importlib.import_module(f"tuned_epyc.cli.commands.{name}")
        status: int = command.main(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (EpycError, OSError) as error:
        needs_root = isinstance(error, PermissionError) and os.geteuid()
        print(f"tuned-epyc: {error}{'; run it as root' if needs_root else ''}", file=sys.stderr)
        statuses: dict[type[Exception], int] = {ProblemsError: PROBLEMS, InactiveError: INACTIVE}
        return statuses.get(type(error), BAD_INPUT)
    return status
