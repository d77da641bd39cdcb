"""Rolls the tuning back, and hands what cannot be undone yet to a service that waits."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from tuned_epyc.errors import HostError
from tuned_epyc.host import journal, plans, reconciler
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.policy.plan import Remark

FINISHER = "tuned-epyc-finish.service"


def run(host: Host, keep: Collection[str] = (), *, is_left: bool = False) -> list[Remark]:
    """is_left says that the administrator chose to do without the profile. Returns the failures."""
    failures = reconciler.restore(host, keep)
    if is_left:
        plans.forget_tuning(host)
    if not keep:
        finish_later(host)
    return failures


def finish_later(host: Host) -> None:
    systemd = Systemd(host)
    if host.exists(journal.JOURNAL) and systemd.is_running:
        with contextlib.suppress(HostError):  # The journal stays, for tuned-epyc restore.
            systemd.ask_to_start(FINISHER)
