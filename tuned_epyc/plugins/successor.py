"""Decides what a rollback leaves in place for the profile that comes next.

TuneD rolls everything back at each restart and switch. Released 1G pages may never come back,
and an opened partition disturbs what runs in it. So what the next apply will own stays, and
that apply changes only the difference.
"""

from __future__ import annotations

from tuned import consts

from tuned_epyc.errors import InputError
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.plugins import callers, loader, locate
from tuned_epyc.policy.planner import POLICIES

_CONTROLLER = "tuned.daemon.controller"
_EVERYTHING = frozenset(POLICIES)


def plugins_to_keep(host: Host, profile: str, rollback: bool | int) -> frozenset[str]:
    systemd = Systemd(host)
    # A bool before TuneD 2.21. Its soft rollback is 1 since, which equals True.
    if rollback != getattr(consts, "ROLLBACK_FULL", True) and systemd.is_running:
        return _EVERYTHING  # The host is shutting down.
    if switch := callers.in_any_thread(_CONTROLLER, "_switch_profile"):
        successor = locate.with_post_loaded(str(switch["profile_name"]))
    elif callers.in_any_thread(_CONTROLLER, "reload") or systemd.is_restarting("tuned.service"):
        successor = locate.saved_profile()
    else:
        successor = ""
    if not successor.split():
        return frozenset()
    try:
        used = loader.plugins_used(successor)
    except InputError:
        return _EVERYTHING  # TuneD will refuse it, and apply this profile again.
    # Another profile's stock [sysctl] may set the NUMA knobs, and must find their originals.
    return used if successor == profile else used - {"epyc_numa"}
