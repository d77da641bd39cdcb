"""Sets of CPU or node numbers, and the kernel's two ways to write them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache

from tuned_epyc.errors import InputError, quote

CpuSet = frozenset[int]
NO_CPUS: CpuSet = frozenset()
MAX_CPUS = 8192

_NUMBER = r"([0-9]+|n)"
_RANGE = re.compile(rf"{_NUMBER}(?:-{_NUMBER}(?::{_NUMBER}/{_NUMBER})?)?")


def union(sets: Iterable[CpuSet]) -> CpuSet:
    return NO_CPUS.union(*sets)


def number(digits: str) -> int:
    if len(digits) > 9 or int(digits) >= MAX_CPUS:
        raise InputError(f"{quote(digits)} is past the limit: numbers run from 0 to {MAX_CPUS - 1}")
    return int(digits)


@lru_cache(maxsize=256)
def parse(text: str, last: int = MAX_CPUS - 1) -> CpuSet:
    """Reads a list such as 0-7,128-135, 4-N or 0-15:2/4, where N stands for last."""
    cpus: set[int] = set()
    for part in set(text.lower().split(",")) - {""}:
        match = _RANGE.fullmatch(part)
        if not match:
            raise InputError(f"{quote(part)} is no CPU or range; write 0-7,16, 4-N or 0-15:2/4")
        texts = match[1], match[2] or match[1], match[3] or "1", match[4] or "1"
        first, end, used, group = (last if text == "n" else number(text) for text in texts)
        if first > end and texts[1] != "n":
            raise InputError(f"{quote(part)} runs backwards; write the lower number first")
        if not 0 < used <= group:
            raise InputError(f"{quote(part)} must use from 1 to {group} of each group of {group}")
        if used == group:
            cpus.update(range(first, end + 1))
        else:
            cpus.update(cpu for cpu in range(first, end + 1) if (cpu - first) % group < used)
    return frozenset(cpus)


def runs(cpus: Iterable[int]) -> list[tuple[int, int]]:
    """Gives the first and last number of each unbroken run."""
    found: list[tuple[int, int]] = []
    for cpu in sorted(cpus):
        first = found.pop()[0] if found and found[-1][1] == cpu - 1 else cpu
        found.append((first, cpu))
    return found


@lru_cache(maxsize=256)
def pack(cpus: CpuSet) -> str:
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in runs(cpus))


def parse_mask(text: str) -> CpuSet:
    """Reads 32-bit hexadecimal groups, as the kernel and hwloc write them."""
    groups = text.split(",")
    if len(groups) > MAX_CPUS // 32:
        raise InputError(f"a CPU mask is past the limit of {MAX_CPUS} CPUs")
    cpus = []
    for position, group in enumerate(reversed(groups)):
        bits = int(group or "0", 16) & 0xFFFFFFFF
        while bits:
            cpus.append(32 * position + (bits & -bits).bit_length() - 1)
            bits &= bits - 1
    return frozenset(cpus)


def from_bytes(bits: bytes) -> CpuSet:
    """Reads a cpu_set_t, as systemd sends it."""
    return frozenset(n for n in range(8 * len(bits)) if bits[n // 8] >> n % 8 & 1)


def to_bytes(cpus: CpuSet) -> bytes:
    return sum(1 << cpu for cpu in cpus).to_bytes(max(cpus, default=-1) // 8 + 1, "little")


def mask(cpus: CpuSet) -> str:
    bits = sum(1 << cpu for cpu in cpus)
    shifts = range(max(cpus, default=0) // 32 * 32, -1, -32)
    return ",".join(f"{bits >> shift & 0xFFFFFFFF:08x}" for shift in shifts)
