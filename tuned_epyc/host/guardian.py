"""Has a separate process clean up after this one, even if this one is killed."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Iterator, Sequence


@contextlib.contextmanager
def afterwards(command: Sequence[str]) -> Iterator[int]:
    """The command runs once the block has ended, and each process that was given the result.

    The result is the descriptor of a pipe, which the kernel closes however its holders end.
    """
    script = 'trap "" HUP INT TERM; read _; exec "$@" >/dev/null'
    guardian = subprocess.Popen(
        ["sh", "-c", script, "tuned-epyc", *command], stdin=subprocess.PIPE, start_new_session=True
    )
    assert guardian.stdin
    try:
        yield guardian.stdin.fileno()
    finally:
        guardian.stdin.close()
        guardian.wait()
