"""Parsers for single values. Each returns the value or raises InputError."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tuned_epyc.errors import InputError
from tuned_epyc.machine.cpuset import MAX_CPUS

MAX_LENGTH = 32768
MAX_SECONDS = 3600
MAX_COUNT = (1 << 32) - 1

_DECIMAL = r"([0-9]{1,18}(?:\.[0-9]{1,9})?)"
_SIZE = re.compile(rf"{_DECIMAL} ?(?:([kmgt])(?:i?b)?|b)")
_SHARE = re.compile(rf"{_DECIMAL} ?%")
_ANSWERS = {
    **dict.fromkeys(["on", "yes", "true", "1"], True),
    **dict.fromkeys(["off", "no", "false", "0"], False),
}


def clean(text: str) -> str:
    """Drops quotes and spare spaces."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"the value is past the limit of {MAX_LENGTH} characters")
    return " ".join(re.sub("[\"'\u2018\u2019\u201c\u201d]", " ", text).split())


def switch(text: str) -> bool:
    if text.lower() not in _ANSWERS:
        raise InputError("write on or off (yes, true and 1, or no, false and 0, work too)")
    return _ANSWERS[text.lower()]


def is_off(text: str) -> bool:
    return not _ANSWERS.get(clean(text).lower(), True)


def one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in words:
            raise InputError(f"write {', '.join(words[:-1])} or {words[-1]}")
        return text.lower()

    return parse


def whole_number(text: str, least: int = 0, most: int = MAX_COUNT) -> int:
    if not re.fullmatch("[0-9]{1,10}", text) or not least <= int(text) <= most:
        raise InputError(f"write a whole number from {least} to {most}")
    return int(text)


def positive_number(text: str) -> int:
    return whole_number(text, least=1)


def seconds(text: str) -> float:
    if not re.fullmatch(_DECIMAL, text) or not 0.1 <= float(text) <= MAX_SECONDS:
        raise InputError(f"write a number of seconds from 0.1 to {MAX_SECONDS}")
    return float(text)


def quantity(text: str, units: Mapping[str, int], advice: str) -> int:
    """Reads a number with one of these units, each of which is so many of the result's."""
    match = re.fullmatch(rf"{_DECIMAL} ?(\S*)", text.lower())
    if not match or match[2] not in units:
        raise InputError(advice)
    return _times(match[1], units[match[2]])


def cpu_count(text: str) -> int:
    return whole_number(text, 1, MAX_CPUS)


def _times(decimal: str, factor: int) -> int:
    """Multiplies exactly, and rounds down."""
    whole, _, fraction = decimal.partition(".")
    return int(int(whole + fraction) * factor // 10 ** len(fraction))


def percentage(text: str) -> str:
    """It stays a decimal text, so that a share of anything is exact."""
    match = _SHARE.fullmatch(text)
    if not match or not 0 < float(match[1]) <= 100:
        raise InputError("write a share above 0% and up to 100%")
    return match[1]


def share_of(percent: str, total: int) -> int:
    return _times(percent, total) // 100


def size(text: str) -> int:
    """Gives bytes. Every unit is a power of 1024, as it is for the kernel."""
    match = _SIZE.fullmatch(text.lower())
    if not match:
        raise InputError("write a size with its unit, such as 512M, 16G or 1048576kB")
    return _times(match[1], 1 << 10 * " kmgt".index(match[2] or " "))


def page_size(text: str) -> int:
    found = size(text) if _SIZE.fullmatch(text.lower()) else 0
    if found.bit_length() < 17 or found & (found - 1):
        raise InputError("write a hugepage size, such as 2M or 1G")
    return found


def format_size(amount: int) -> str:
    """Writes a size exactly where a unit divides it, and else to one decimal."""
    for shift, unit in ((40, "T"), (30, "G"), (20, "M"), (10, "K")):
        if amount >> shift:
            return f"{amount / (1 << shift):.1f}".removesuffix(".0") + unit
    return f"{amount}B" if amount else "0"


class Amount(NamedTuple):
    """An amount of memory. Only one of the fields is set."""

    pages: int = 0
    size: int = 0
    percent: str = "0"

    def in_bytes(self, total: int, page: int = 0) -> int:
        return self.pages * page + self.size + share_of(self.percent, total)


def memory_amount(text: str) -> Amount:
    if _SIZE.fullmatch(text.lower()):
        return Amount(size=size(text))
    match = _SHARE.fullmatch(text)
    if not match or _times(match[1], 1) >= 100:
        raise InputError("write a size (16G) or a share below 100% (80%)")
    return Amount(percent=match[1])


def page_amount(text: str) -> Amount:
    try:
        return Amount(pages=whole_number(text)) if text.isdecimal() else memory_amount(text)
    except InputError:
        raise InputError("write pages (16), a size (16G) or a share below 100% (80%)") from None
