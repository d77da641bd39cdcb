"""Judges whether two series of paired results differ."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

CONFIDENCE = 0.99
NEGLIGIBLE = 0.01
# Student's t for that confidence, by degrees of freedom.
_T = {
    1: 63.657,
    2: 9.925,
    3: 5.841,
    4: 4.604,
    5: 4.032,
    6: 3.707,
    7: 3.499,
    9: 3.250,
    14: 2.977,
    29: 2.756,
}


class Change(NamedTuple):
    """These are shares of the first series' mean, by which the second is larger."""

    estimate: float
    low: float
    high: float

    @property
    def is_real(self) -> bool:
        return self.low > NEGLIGIBLE or self.high < -NEGLIGIBLE


def change(first: Sequence[float], second: Sequence[float]) -> Change:
    """The two runs of a round are compared with each other, so a slow drift cancels out."""
    differences = [b - a for a, b in zip(first, second)]
    base = abs(statistics.fmean(first)) or abs(statistics.fmean(second)) or 1
    t = _T[max(freedom for freedom in _T if freedom < len(differences))]
    mean, margin = (
        statistics.fmean(differences),
        t * statistics.stdev(differences) / math.sqrt(len(differences)),
    )
    return Change(mean / base, (mean - margin) / base, (mean + margin) / base)


def order(rounds: int) -> list[int]:
    """Gives 0 for the first profile and 1 for the second. Each goes first in every other round."""
    return [side ^ number % 2 for number in range(rounds) for side in (0, 1)]
