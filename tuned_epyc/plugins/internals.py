"""What TuneD is in the middle of.

TuneD tells a function nothing of the profile that it is loading, and a plugin nothing of why it
is being rolled back. Both are in the arguments of calls that are still running. This is the one
place that looks, and each user has a safe answer for when the call is not found.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any


def in_this_thread(module: str, function: str) -> Mapping[str, Any] | None:
    """The local variables of the innermost such call."""
    return _find([sys._getframe()], module, function)


def in_any_thread(module: str, function: str) -> Mapping[str, Any] | None:
    return _find(sys._current_frames().values(), module, function)


def _find(
    stacks: Iterable[FrameType | None], module: str, function: str
) -> Mapping[str, Any] | None:
    for innermost in stacks:
        frame = innermost
        while frame:
            if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
                return dict(frame.f_locals)
            frame = frame.f_back
    return None
