"""Decides what a rollback leaves in place for the profile that comes next.

TuneD rolls everything back at each restart and switch. Released 1G pages may never come back,
and an opened partition disturbs what runs in it. So what the next apply will own stays, and
that apply changes only the difference.
"""

from __future__ import annotations

from typing import NamedTuple

from tuned_epyc.errors import InputError
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.plugins import internals, loader, locate
from tuned_epyc.policy.planner import POLICIES


class Handover(NamedTuple):
    kept_plugins: frozenset[str] = frozenset()
    is_left: bool = False  # The administrator has chosen to do without our plugins.


_EVERYTHING = Handover(frozenset(POLICIES))


def handover(host: Host, profile: str, rollback: bool | int) -> Handover:
    systemd = Systemd(host)
    if not internals.is_full_rollback(rollback) and systemd.is_running:
        return _EVERYTHING  # The host is shutting down.
    if (chosen := internals.profile_being_switched_to()) is not None:
        successor = locate.with_post_loaded(chosen)
    elif internals.is_turning_off():
        successor = ""
    elif internals.is_reloading() or systemd.is_restarting("tuned.service"):
        successor = locate.saved_profile()
    else:
        return Handover()
    try:
        used = loader.plugins_used(successor) if successor.split() else frozenset()
    except InputError:
        return _EVERYTHING  # TuneD will refuse it, and apply this profile again.
    # Another profile's stock [sysctl] may set the NUMA knobs, and must find their originals.
    return Handover(used if successor == profile else used - {"epyc_numa"}, is_left=not used)
