"""systemd runs these beside TuneD, so that no tuning outlives its owner.

No plugin of ours runs when TuneD starts with a stock profile after a crash, or when a stop
overtakes a restart. And a rollback may have to wait for CPUs that are offline.
"""

from __future__ import annotations

import contextlib
import math
import sys
import time

from tuned_epyc.errors import EpycError, HostError, InputError
from tuned_epyc.host import journal, plans, reconciler, rollback
from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import TUNED_UNIT, Systemd
from tuned_epyc.machine.sysfs import online_cpus
from tuned_epyc.plugins import loader, locate, successor

_LONGEST_PAUSE = 64


def before_start(host: Host) -> None:
    """Ours must be gone before a stock profile takes the values for its originals."""
    plan, chosen = plans.applied(host), locate.saved_profile()
    if plan and (chosen or locate.rolls_back_on_exit()):
        with contextlib.suppress(InputError):  # TuneD will apply nothing. finish waits for more.
            _carry_out(host, successor.handover_to(chosen, plan.profile))
    rollback.finish_later(host)


def after_stop(host: Host) -> None:
    """Without a job it was a crash, and the next start takes the tuning over."""
    job = Systemd(host).activity(TUNED_UNIT).job
    if job == "stop":
        _end_with_tuned(host)
    elif job:
        rollback.finish_later(host)  # A stop can still replace that job.


def finish(host: Host) -> None:
    """Runs until the tuning has an owner, or is gone."""
    online, pause, due = online_cpus(host), 1, 0.0
    while host.exists(journal.JOURNAL):
        if plans.is_applied(host):
            if _is_settled(host):
                return
        elif time.monotonic() >= due or online != online_cpus(host):
            online = online_cpus(host)
            time.sleep(0.5)  # Older kernels update their cpusets a moment after CPU hotplug.
            has_failed = reconciler.restore(host, unless_applied=True)
            due = time.monotonic() + pause if has_failed else math.inf
            pause = min(2 * pause, _LONGEST_PAUSE)
            continue
        time.sleep(1)


def _is_settled(host: Host) -> bool:
    state, job = Systemd(host).activity(TUNED_UNIT)
    if job:
        return False
    if state == "inactive":
        return not _end_with_tuned(host)
    if state != "active":
        return bool(state == "failed")
    with contextlib.suppress(HostError, InputError):
        # With none although one is saved, TuneD could not load it. That mistake changes nothing.
        if active := host.call_tuned("active_profile"):
            if loader.plugins_used(active):
                return True
            _carry_out(host, successor.Handover(is_left=True))
        elif not locate.saved_profile():
            return not _end_with_tuned(host)
    return False


def _end_with_tuned(host: Host) -> bool:
    """Restores, and says so, unless TuneD itself would leave its tuning in place."""
    if not locate.rolls_back_on_exit() or Systemd(host).is_shutting_down():
        return False
    _carry_out(host, successor.Handover())
    return True


def _carry_out(host: Host, handover: successor.Handover) -> None:
    for failure in rollback.run(host, handover.kept_plugins, is_left=handover.is_left):
        print(f"tuned-epyc: {failure}", file=sys.stderr)


if __name__ == "__main__":
    locate.make_importable()
    try:
        {"before-start": before_start, "after-stop": after_stop, "finish": finish}[sys.argv[1]](
            Host()
        )
    except EpycError as error:
        sys.exit(f"tuned-epyc: {error}")
