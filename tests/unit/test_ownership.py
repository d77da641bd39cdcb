"""The tuning never outlives its owner, and the daemon's own health is part of verify."""

import errno
import shutil
import socket
import threading
from unittest.mock import Mock, patch

import pytest

from tests.support.machines import G, link
from tuned_epyc.host import events, journal, plans
from tuned_epyc.host.rollback import FINISHER
from tuned_epyc.host.system import STATE_FOLDER
from tuned_epyc.machine import memory
from tuned_epyc.plugins import hooks
from tuned_epyc.policy.pending import Cause

FULL = "[variables]\nepyc_isolation=confine\nepyc_hugepages_per_node=2"


class StillWaitingError(Exception):
    pass


@pytest.fixture
def before(host, daemon, child):
    state = host.state()
    child(FULL, "epyc-latency")
    daemon.switch("mine")
    return state


@pytest.fixture
def finish(host, monkeypatch):
    """Runs the finisher for a few rounds, and says whether it has ended."""

    def run(tuned_state="active"):
        host.systemd.units["tuned.service"] = {"ActiveState": tuned_state}
        monkeypatch.setattr("time.sleep", Mock(side_effect=[None] * 5 + [StillWaitingError]))
        try:
            hooks.finish(host)
        except StillWaitingError:
            return False
        return True

    return run


def test_a_crash_and_then_a_stock_profile(host, daemon, etc, before):
    tuned = host.state()
    daemon.crash()
    hooks.after_stop(host)
    hooks.before_start(host)
    assert host.state() == tuned
    (etc / "active_profile").write_text("balanced\n")
    hooks.before_start(host)
    assert host.state() == before


@pytest.mark.parametrize("is_late", [False, True])
def test_a_stop_that_overtakes_a_restart(host, daemon, finish, before, is_late):
    host.systemd.jobs["tuned.service"] = "restart"
    daemon.stop()
    if is_late:
        hooks.after_stop(host)
        assert host.systemd.started == [FINISHER] and not finish()
        del host.systemd.jobs["tuned.service"]
        assert finish("inactive")
    else:
        host.systemd.jobs["tuned.service"] = "stop"
        hooks.after_stop(host)
    assert host.state() == before


@pytest.mark.parametrize("calls_before", range(4))
def test_a_stop_may_replace_the_restart_between_any_two_calls(
    host, daemon, finish, before, calls_before
):
    jobs, calls = host.systemd.jobs, []
    jobs["tuned.service"] = "restart"
    daemon.stop()

    def replace_job():
        if len(calls) == calls_before:
            jobs["tuned.service"] = "stop"
        calls.append(None)

    with patch.object(host.systemd, "_be_there", replace_job):
        hooks.after_stop(host)
    jobs.clear()
    if FINISHER in host.systemd.started:
        assert finish("inactive")
    assert host.state() == before


def test_the_hooks_leave_a_shutdown_and_a_live_owner_alone(host, daemon, finish, before):
    tuned = host.state()
    assert finish()
    daemon.shut_down()
    host.systemd.jobs["tuned.service"], host.systemd.state = "stop", "stopping"
    hooks.after_stop(host)
    assert host.state() == tuned


def test_a_profile_that_no_longer_loads_stays_until_another_is_chosen(
    host, daemon, child, finish, before
):
    tuned = host.state()
    child("", "no-such-parent")
    daemon.restart()
    assert host.systemd.started == [FINISHER] and not finish() and host.state() == tuned
    daemon.switch("balanced")
    assert finish() and host.state() == before


def test_the_finisher_waits_for_offline_cpus(host, daemon, finish, before):
    host.set_online("0-7")
    daemon.event(Cause.CPU_HOTPLUG)
    daemon.off()
    assert host.systemd.started == [FINISHER] and not finish()
    host.set_online("0-15")
    assert finish() and host.state() == before


@pytest.mark.parametrize("calls_before", range(0, 40, 3))
@pytest.mark.parametrize("action", ["switch", "restart", "off"])
def test_systemd_may_be_away_for_a_moment(host, daemon, child, monkeypatch, action, calls_before):
    before, be_there, calls = host.state(), host.systemd._be_there, []

    def leave_once():
        calls.append(None)
        host.systemd.absences += 7 * (len(calls) == calls_before + 1)
        be_there()

    child(FULL, "epyc-latency")
    daemon.start() if action == "switch" else daemon.switch("mine")
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(host.systemd, "_be_there", leave_once)
    host.changes.clear()
    daemon.switch("mine") if action == "switch" else getattr(daemon, action)()
    if action != "off":
        assert daemon.verify() and memory.persistent_pages(host, 0, G) == 2
        assert not any(
            "nr_hugepages" in c[1] and c[2] == "0" for c in host.changes if c[0] == "write"
        )
        daemon.off()
    assert host.state() == before


@pytest.mark.parametrize("has_polled", [False, True])
def test_a_deleted_journal_fails_verify_until_it_is_written_again(host, daemon, before, has_polled):
    shutil.rmtree(host.path(STATE_FOLDER))
    assert not daemon.verify() and "journal.json is gone" in daemon.errors[-1]
    if has_polled:
        daemon.event()
        assert daemon.verify()
    daemon.off()
    assert host.state() == before


def test_a_journal_that_is_lost_for_good_fails_verify(host, daemon, before):
    daemon.crash()
    host.remove(journal.JOURNAL)
    daemon.start()
    assert not daemon.verify() and "the original values are lost" in daemon.errors[-1]


def test_restore_is_not_taken_for_a_lost_journal(host, daemon, command, before, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 0)
    command("restore")
    daemon.event(Cause.CPU_HOTPLUG)
    assert host.state() == before and not plans.is_applied(host) and not daemon.verify()


def test_a_dead_watcher_fails_verify(daemon, before):
    assert daemon.verify()
    daemon.watcher.is_alive = False
    assert not daemon.verify() and "nothing follows devices" in daemon.errors[-1]


@pytest.mark.parametrize(
    ("path", "subsystem", "cause"),
    [
        (b"/devices/virtual/net/br-\xc3", b"net", Cause.NONE),
        (b"/devices/pci0000:00/0000:01:00.0/net/\xff", b"net", Cause.RECHECK),
        (b"/devices/virtual/block/loop3", b"block", Cause.NONE),
        (b"/devices/virtual/block/dm-3", b"block", Cause.RECHECK),
        (b"/devices/system/cpu/cpu3", b"cpu", Cause.CPU_HOTPLUG),
        (b"/module/xfs", b"module", Cause.NONE),
    ],
)
def test_which_events_matter(path, subsystem, cause):
    assert events.cause_of_uevent(b"add@x\0DEVPATH=%s\0SUBSYSTEM=%s\0" % (path, subsystem)) == cause


@pytest.mark.parametrize("error", [OSError(errno.ENOBUFS, "overflow"), OSError(), ValueError()])
def test_the_watcher_outlives_any_event(host, monkeypatch, error):
    pairs, heard = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(2)], threading.Event()
    monkeypatch.setattr(events, "_listen", Mock(side_effect=[ours for ours, _ in pairs]))
    monkeypatch.setattr(events, "cause_of_uevent", Mock(side_effect=error))
    watcher = events.Watcher(host, lambda cause: cause is Cause.RECHECK and heard.set())
    watcher.start()
    for _, kernel in pairs:
        with kernel:
            kernel.send(b"x")
    assert heard.wait(10) and watcher.is_alive
    watcher.stop()


def test_a_link_name_that_is_not_text_can_be_reported(host, daemon, child, command):
    link(host.root, "sys/class/net/\udcc3", "sys/devices/pci0000:00/0000:01:00.0/net/\udcc3")
    child("[epyc_irq]\nmatch=eth7")
    daemon.switch("mine")
    assert "\\udcc3" in daemon.said[0] and "\\udcc3" in command("topology")


def test_a_journal_that_a_switch_empties_does_not_come_back(host, daemon, etc):
    for name in ("epyc-hpc", "epyc-throughput"):
        (etc / f"{name}-variables.conf").write_text("epyc_irq_cpus=none")
        daemon.switch(name)
    assert daemon.said == []


def test_a_failure_that_lasts_is_said_once(host, daemon):
    host.put({"/var/lib/tuned-epyc": "a file"})
    daemon.switch("epyc-latency")
    for _ in range(3):
        daemon.event()
    assert len(daemon.said) == 1 and "layout.json" in daemon.said[0] and not daemon.verify()
