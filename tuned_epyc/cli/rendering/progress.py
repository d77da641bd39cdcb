"""Shows on a terminal how far a measurement has come."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from tuned_epyc.cli.rendering.text import bar


@contextlib.contextmanager
def shown(what: str) -> Iterator[Callable[[float], None]]:
    """The result takes the share that is done."""

    def write(text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)

    try:
        yield lambda done: write(f"{what} [{bar(done, 30):<30}] {done:.0%}")
    finally:
        write("")
