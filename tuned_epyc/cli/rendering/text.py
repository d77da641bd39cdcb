"""Text and JSON on standard output."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from tuned_epyc.machine.cpuset import pack

JSON_VERSION = 1
RED, GREEN, YELLOW, BLUE, MAGENTA, CYAN, BOLD = "31", "32", "33", "34", "35", "36", "1"


def width() -> int:
    """A pipe gets the same text from any terminal."""
    columns = os.get_terminal_size().columns if sys.stdout.isatty() else 0
    return min(120, max(40, columns or 80))


def paint(text: str, colour: str) -> str:
    wanted = (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    return f"\033[{colour}m{text}\033[0m" if wanted and colour else text


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def printable(name: str) -> str:
    """Any user can put a terminal's control codes into the name of a cgroup or a task."""
    return "".join(letter if letter.isprintable() else "?" for letter in name)


def wrap(text: str, lead: str = "", colour: str = "") -> str:
    """Later lines start under the text. A long CPU list breaks after a comma."""
    words = [(word, len(word)) for word in re.findall(r"[^ ,]*[ ,]+|[^ ,]+", text)]
    return flow(words, lead, colour)


def flow(pieces: Iterable[tuple[str, int]], lead: str, colour: str = "") -> str:
    """Fills lines with pieces, each given with its visible length."""
    lines, used, limit = [paint(lead, colour)], len(lead), width()
    for piece, length in pieces:
        if used > len(lead) and used + length - (len(piece) - len(piece.rstrip())) > limit:
            lines.append(" " * len(lead))
            used = len(lead)
        lines[-1] += piece
        used += length
    return "\n".join(line.rstrip() for line in lines)


def bar(share: float, length: int) -> str:
    """Anything above nothing is visible."""
    return "#" * max(share > 0, round(share * length))


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([paint(lines[0], BOLD), *lines[1:]])


def print_json(document: Mapping[str, object]) -> None:
    """CPU sets become packed lists."""
    import json

    print(json.dumps({"version": JSON_VERSION, **document}, indent=2, default=pack))
