"""Parses the value of a flag, and names both in the error."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from tuned_epyc.errors import InputError, quote

T = TypeVar("T")


def parse_flag(name: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text.strip())
    except InputError as error:
        raise InputError(f"{name} {quote(text)}: {error}") from None
