"""The errors that users see. Each message names the cause and the way out."""

from __future__ import annotations

from collections.abc import Iterable


class EpycError(Exception):
    """Anything that is reported as a message, not as a traceback."""


class InputError(EpycError):
    """A value or a file that could be right on no machine."""


class FitError(EpycError):
    """A well-formed request that this machine cannot meet."""


class HostError(EpycError):
    """The running system refused something."""


class InactiveError(EpycError):
    """The request needs an EPYC profile, and none is active."""

    def __init__(self) -> None:
        super().__init__("no EPYC profile is active; run tuned-adm profile epyc-NAME")


def quote(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


def some(names: Iterable[object], most: int = 8) -> str:
    """A list that is short enough for a message."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest or "none"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def suggestion(wrong: str, names: Iterable[str]) -> str:
    import difflib  # Only mistakes pay for this import.

    return f"did you mean {difflib.get_close_matches(wrong[:80], list(names), 1, 0)[0]}?"
