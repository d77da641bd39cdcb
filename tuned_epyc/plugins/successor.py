"""Decides what a rollback leaves in place for the profile that comes next.

TuneD rolls everything back at each restart and switch. Released 1G pages may never come back,
and an opened partition disturbs what runs in it. So what the next apply will own stays, and
that apply changes only the difference.
"""

from __future__ import annotations

from typing import NamedTuple

from tuned_epyc.errors import InputError
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import TUNED_UNIT, Systemd
from tuned_epyc.plugins import internals, loader, locate
from tuned_epyc.policy.planner import POLICIES


class Handover(NamedTuple):
    kept_plugins: frozenset[str] = frozenset()
    is_left: bool = False  # The administrator has chosen to do without our plugins.
    is_guess: bool = False  # The finisher must check what TuneD really does.


KEEP_ALL = Handover(frozenset(POLICIES))


def handover(host: Host, profile: str, rollback: bool | int) -> Handover:
    """Raises HostError if systemd is away, and InputError if the successor does not load."""
    systemd = Systemd(host)
    if (chosen := internals.profile_being_switched_to()) is not None:
        try:
            return handover_to(locate.with_post_loaded(chosen), profile)
        except InputError:
            return KEEP_ALL  # TuneD will refuse it, and apply this profile again.
    if internals.is_turning_off():
        return Handover(is_left=True)
    # TuneD asks for a soft rollback at a shutdown, and also when its own systemctl fails.
    if (
        not internals.is_full_rollback(rollback)
        and systemd.is_running
        and systemd.is_shutting_down()
    ):
        return KEEP_ALL
    if internals.is_reloading() or (
        systemd.is_running and systemd.activity(TUNED_UNIT).job == "restart"
    ):
        return handover_to(locate.saved_profile(), profile)
    return Handover()


def handover_to(successor: str, profile: str) -> Handover:
    used = loader.plugins_used(successor) if successor.split() else frozenset()
    if successor.split() and not used:
        try:
            loader.check_assertions(successor)
        except InputError:  # As for cpu-partitioning without its CPUs, this profile comes back.
            return Handover(KEEP_ALL.kept_plugins - {"epyc_numa"}, is_guess=True)
    # Another profile's stock [sysctl] may set the NUMA knobs, and must find their originals.
    return Handover(used if successor == profile else used - {"epyc_numa"}, is_left=not used)
