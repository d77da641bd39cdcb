"""Prints what a plan would do to running work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tuned_epyc.cli.rendering.text import BOLD, GREEN, RED, YELLOW, paint, wrap
from tuned_epyc.errors import counted, some
from tuned_epyc.observe.impact import Impact


def print_impacts(impacts: Sequence[Impact], *, each: bool) -> None:
    print("\n" + paint("Impact on this host", BOLD))
    if not impacts:
        print(
            wrap(
                "nothing that runs would move, and nothing would stop starting",
                "  none     ",
                GREEN,
            )
        )
    alike = defaultdict(list)
    for effect, kind, name, detail in impacts:
        alike[effect, kind, detail].append(name)
    for (effect, kind, detail), names in alike.items():
        listed = some(names, len(names) if each else 8)
        subject = (
            f"{counted(len(names), kind)} ({listed})" if len(names) > 1 else f"{kind} {listed}"
        )
        text = f"{listed if effect in ('unknown', 'reload') else subject}: {detail}"
        print(wrap(text, f"  {effect:<8} ", RED if effect == "fails" else YELLOW))
