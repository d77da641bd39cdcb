"""tuned-epyc install returns once TuneD runs the new code, or says that it does not."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from tuned_epyc.errors import HostError
from tuned_epyc.host.system import STATE_FOLDER
from tuned_epyc.plugins import install, unit_files

PLACES = install.Places(Path("/usr/lib/site"), [Path("/usr/lib/tuned")])


@pytest.fixture
def clock(host, monkeypatch):
    """TuneD has used the plugins, and its restart is over at clock.end, in clock.state."""
    clock = SimpleNamespace(now=0, end=0, state="active", monotonic=lambda: clock.now)

    def sleep(_):
        clock.now += 1
        if clock.now >= clock.end:
            host.systemd.jobs.clear()
            host.systemd.units["tuned.service"]["ActiveState"] = clock.state

    clock.sleep = sleep
    monkeypatch.setattr("tuned_epyc.host.systemd.time", clock)
    host.make_folder(STATE_FOLDER)
    host.systemd.units["tuned.service"] = {"DropInPaths": [unit_files.DROP_IN]}
    host.systemd.jobs["tuned.service"] = "restart"
    return clock


def test_it_waits_as_long_as_systemd_lets_a_restart_take(host, clock):
    clock.end = 180
    install.install(host, PLACES)
    assert (host.systemd.started, clock.now) == (["tuned.service"], 180)


@pytest.mark.parametrize(
    ("end", "state", "cause"),
    [(5, "failed", "see systemctl status"), (9999, "activating", "see systemctl list-jobs")],
)
def test_a_restart_that_fails_or_hangs_is_reported(host, clock, end, state, cause):
    clock.end, clock.state = end, state
    with pytest.raises(HostError, match=f"TuneD still needs a restart: .*{cause}"):
        install.install(host, PLACES)
    assert host.exists(unit_files.DROP_IN)


def test_a_tuned_that_had_crashed_is_left_alone(host, clock):
    host.systemd.units["tuned.service"]["ActiveState"] = "failed"
    install.install(host, PLACES)
    assert host.systemd.started == []
