"""The errors that users see. Each message names the cause and the way out."""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar, TypeVar

E = TypeVar("E", bound="EpycError")


class EpycError(Exception):
    """Anything that is reported as a message, not as a traceback."""

    code: ClassVar[str] = "failure"  # Stored plans and --json show it.
    awaits = ""

    def about(self: E, subject: str) -> E:
        """Puts the option that it concerns before the message."""
        self.args = (f"{subject}: {self}",)
        return self


class InputError(EpycError):
    """A value or a file that could be right on no machine."""

    code = "wrong-value"


class UnknownNameError(InputError):
    code = "unknown-name"


class ConflictError(InputError):
    """Two parts of a profile contradict each other."""

    code = "conflict"


class FitError(EpycError):
    """A well-formed request that this machine cannot meet."""

    code = "does-not-fit"


class WaitingError(FitError):
    """The request can be met once a device or some CPUs are there, or once work has ended."""

    code = "waiting"

    def __init__(self, message: str, awaits: str) -> None:
        super().__init__(message)
        self.awaits = awaits


class HostError(EpycError):
    """The running system refused something."""


class InactiveError(EpycError):
    """The request needs an EPYC profile, and none is active."""

    def __init__(self, advice: str = "run tuned-adm profile epyc-NAME") -> None:
        super().__init__(f"no EPYC profile is active; {advice}")


class ProblemsError(EpycError):
    """Another tool would be given CPUs or pages that the profile does not really have."""

    def __init__(self, profile: str, problems: Iterable[object]) -> None:
        lines = "".join(f"\n  {problem}" for problem in problems)
        super().__init__(f"fix the problems of {profile} first:{lines}")


def quote(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


def some(names: Iterable[object], most: int = 8) -> str:
    """A list that is short enough for a message."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest or "none"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def closest(wrong: str, names: Iterable[str], likeness: float = 0) -> str | None:
    """Gives the name that was most likely meant, if one is that much alike, from 0 to 1."""
    import difflib  # Only mistakes pay for this import.

    return next(iter(difflib.get_close_matches(wrong[:80], list(names), 1, likeness)), None)


def suggestion(wrong: str, names: Iterable[str]) -> str:
    return f"did you mean {closest(wrong, names)}?"
