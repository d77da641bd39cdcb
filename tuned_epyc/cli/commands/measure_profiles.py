"""tuned-epyc measure profiles runs a command under two profiles in turn, and compares them."""

from __future__ import annotations

import signal
import statistics
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial

from tuned_epyc.cli import inputs
from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.cli.rendering import progress, text
from tuned_epyc.cli.starting.binding import is_installed
from tuned_epyc.errors import HostError, InputError, quote
from tuned_epyc.host import guardian
from tuned_epyc.host.service_files import ACTIVE_PROFILE
from tuned_epyc.host.system import Host
from tuned_epyc.observe.measure import comparison, trial_run
from tuned_epyc.observe.measure.comparison import CONFIDENCE, NEGLIGIBLE, Change
from tuned_epyc.observe.measure.trial_run import Run
from tuned_epyc.policy import values

_MOST_ROUNDS = 1000


def main(arguments: Namespace) -> int:
    names, command = [arguments.first, arguments.second], arguments.command
    rounds = parse_flag(
        "--rounds", arguments.rounds, partial(values.whole_number, least=2, most=_MOST_ROUNDS)
    )
    metric = (
        parse_flag("--metric", arguments.metric, trial_run.parse_metric)
        if arguments.metric
        else None
    )
    if not command or not is_installed(command[0]):
        lead = f"{quote(command[0])}: command not found; " if command else ""
        raise InputError(f"{lead}write tuned-epyc measure profiles A B -- COMMAND")
    host = inputs.host_for_root(arguments)
    _check_known(host, names)
    found, order = _saved_choice(host), comparison.order(rounds)
    runs: list[list[Run]] = [[], []]
    for number in (signal.SIGTERM, signal.SIGHUP):  # An exception also ends the user's command.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with guardian.afterwards(["tuned-adm", *found]) as pipe, progress.shown("Comparing") as show:
        for step, side in enumerate([order[0], *order]):
            show(step / (len(order) + 1))
            _switch(names[side], pipe, verifies=not arguments.no_verify)
            run = trial_run.once(host, command, metric)
            runs[side] += [run] if step else []  # The first run fills the caches.
    if _saved_choice(host) != found:
        raise HostError(f"TuneD has not gone back; run tuned-adm {' '.join(found)}")
    change = comparison.change(*([run.value for run in own] for own in runs))
    verdict = _verdict(names, change, is_time=not metric)
    if arguments.json:
        listed = [
            {"name": name, "runs": [run._asdict() for run in own]} for name, own in zip(names, runs)
        ]
        figures = {"confidence": CONFIDENCE, "change": change._asdict(), "differs": change.is_real}
        text.print_json({"profiles": listed, **figures, "verdict": verdict})
    else:
        print(
            text.table([*_rows(names, runs, "VALUE" if metric else "SECONDS")]),
            text.wrap(verdict),
            sep="\n\n",
        )
    return 0


def _check_known(host: Host, names: Sequence[str]) -> None:
    try:
        known = host.call_tuned("profiles")
    except HostError:
        raise HostError("TuneD is not running; run systemctl start tuned") from None
    for name in names:
        if not name.split() or not {*name.split()} <= {*known}:
            raise InputError(f"{quote(name)} is no profile; see tuned-adm list")


def _saved_choice(host: Host) -> list[str]:
    """Gives the words that make tuned-adm choose as it has now."""
    if not (active := host.get(ACTIVE_PROFILE).split()):
        return ["off"]
    return (
        ["auto_profile"] if host.get("/etc/tuned/profile_mode") == "auto" else ["profile", *active]
    )


def _switch(name: str, pipe: int, *, verifies: bool) -> None:
    """It always applies, so that each run follows a switch. The way back waits for tuned-adm."""
    ask = partial(subprocess.run, capture_output=True, text=True, check=False, pass_fds=[pipe])
    if (done := ask(["tuned-adm", "profile", *name.split()])).returncode:
        raise HostError(f"cannot switch to {name}: {(done.stdout + done.stderr).strip()}")
    if verifies and ask(["tuned-adm", "verify"]).returncode:
        raise HostError(
            f"{name} fails verify, so it is not all in force; fix that, or add --no-verify"
        )


def _rows(
    names: Sequence[str], runs: Sequence[Sequence[Run]], unit: str
) -> Iterator[tuple[str, ...]]:
    yield "PROFILE", unit, "RANGE", "CPU MOVES", "PAGE MOVES", "REMOTE PAGES"
    for name, own in zip(names, runs):
        results, *counters = zip(*own)
        means = (
            "-" if None in counts else f"{statistics.fmean(counts):.0f}" for counts in counters
        )
        yield (
            name,
            f"{statistics.fmean(results):.5g}",
            f"{min(results):.4g}-{max(results):.4g}",
            *means,
        )


def _verdict(names: Sequence[str], change: Change, *, is_time: bool) -> str:
    interval = f"{change.low:+.1%} to {change.high:+.1%}, with {CONFIDENCE:.0%} confidence"
    if not change.is_real and change.high - change.low > 4 * NEGLIGIBLE:
        return f"No difference is shown ({interval}). More --rounds would narrow that range."
    if not change.is_real:
        return f"No difference: {names[1]} against {names[0]} is {interval}."
    word = ("more" if change.estimate > 0 else "less") + (" time" if is_time else "")
    verb = "takes" if is_time else "gives"
    return f"{names[1]} {verb} {abs(change.estimate):.1%} {word} than {names[0]} ({interval})."
