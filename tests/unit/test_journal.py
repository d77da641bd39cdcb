"""Crashes, a damaged journal and a full disk, on a fake kernel."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from tests.support import machines
from tests.support.kernel import Killed
from tests.support.planning import failures, start
from tuned_epyc.host import journal, plans, reconciler
from tuned_epyc.host.system import APPLIED_PLAN, STATE_FOLDER
from tuned_epyc.policy.pending import Cause
from tuned_epyc.policy.settings import Knob

MACHINE = machines.with_nodes(
    machines.with_device(machines.epyc(2, 1, 2, 1, threads=1), "eth0", 1, 2),
    {0: {"hugepages": {2 << 20: 4}}},
)
REST = "[epyc_numa]\nbalancing=off\n[epyc_hugepages]\nnode.0=16\n[epyc_irq]\n"
FIRST = REST + "[epyc_partition]\nisolation=confine\npool.db=1 core"
SECOND = "[epyc_hugepages]\nnode.0=8\n[epyc_partition]\nisolation=confine\nhousekeeping=1"


@pytest.fixture
def host(make_host):
    return make_host(MACHINE)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("prepare", "action"),
    [
        (None, lambda host: start(host, FIRST)),
        (FIRST, lambda host: start(host, SECOND)),
        (FIRST, reconciler.restore),
    ],
    ids=["apply", "switch", "rollback"],
)
def test_a_kill_after_any_single_change_loses_nothing(make_host, prepare, action, restarts):
    for survived in range(1000):
        host = make_host(MACHINE)
        before = host.state()
        if prepare:
            start(host, prepare)
        host.dies_after = len(host.changes) + survived
        try:
            action(host)
            break
        except Killed:
            host.dies_after = None
        if restarts:
            assert not failures(start(host, FIRST)), host.changes
        assert reconciler.restore(host) == []
        assert host.state() == before, host.changes
        assert host.entries(STATE_FOLDER) == ["lock"]
        shutil.rmtree(host.root)
    assert 20 < survived < 999


def test_a_slice_that_is_no_pool_fails_verify(host):
    keeper = start(host, FIRST)
    host.add_thread(200, "typo", {3}, "/epyc.slice/epyc-bd.slice")
    causes = [finding.cause for finding in keeper.verify()[0] if not finding.passes]
    assert causes and all("epyc-bd.slice is no pool" in cause for cause in causes)


def test_a_second_apply_and_verify_change_nothing(host):
    start(host, FIRST)
    host.changes.clear()
    keeper = start(host, FIRST)
    assert not failures(keeper)
    assert [change for change in host.changes if change[0] in ("write", "systemd")] == []
    host.changes.clear()
    keeper.verify()
    assert host.changes == []


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:40], "is damaged"),
        (lambda text: text.replace("0-3", "0-2"), "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "from a newer tuned-epyc"),
    ],
)
def test_a_damaged_journal_stops_every_change(host, damage, message):
    start(host, FIRST)
    damaged = damage(host.read(journal.JOURNAL))
    host.put({journal.JOURNAL: damaged})
    before = host.state()
    assert message in str(start(host, SECOND).verify()[1])
    with pytest.raises(journal.JournalError, match=message):
        reconciler.restore(host)
    assert (host.state(), host.read(journal.JOURNAL)) == (before, damaged.strip())


def test_a_full_disk_stops_an_apply_but_no_rollback(host):
    before = host.state()
    host.is_full = True
    assert "No space left on device" in str(start(host, FIRST).verify()[1])
    assert host.state() == before
    host.is_full = False
    start(host, FIRST)
    host.is_full = True
    assert reconciler.restore(host) == []
    assert host.state() == before and not host.exists(journal.JOURNAL)


def test_only_root_can_write_the_state_whatever_the_umask(host):
    umask = os.umask(0)
    try:
        start(host, FIRST)
    finally:
        os.umask(umask)
    paths = STATE_FOLDER, journal.JOURNAL, APPLIED_PLAN, journal.LOCK
    assert [host.stat(path).st_mode & 0o777 for path in paths] == [0o755, 0o644, 0o644, 0o600]


def test_the_applied_plan_reads_back_whole(host):
    keeper = start(host, FIRST + "\nboot=on\nmemory.db=bind\npool.late=os=eth7")
    assert plans.applied(host) == keeper.plan


def test_a_journal_of_format_1_restores_everything(host):
    """The file is what release 0.1.0 stores. It must never be regenerated."""
    before = host.state()
    start(host, FIRST)
    host.symlink("/run/systemd/system/irqbalance.service", "/dev/null")
    host.systemd.call("Reload")
    stored = Path(__file__).with_name("stored") / "journal-1.json"
    host.put({journal.JOURNAL: json.dumps(json.loads(stored.read_text()))})
    assert reconciler.restore(host) == []
    assert host.state() == before


def test_a_plan_of_format_1_loads(host):
    """The file is what release 0.1.0 stores. It must never be regenerated."""
    stored = Path(__file__).with_name("stored") / "plan-1.json"
    host.put({APPLIED_PLAN: stored.read_text()})
    loaded = plans.applied(host)
    assert loaded.layout.roles == {"housekeeping": {0, 2}, "pool:db": {1}, "pool:isolated": {3}}
    assert len(loaded.settings) == len(json.loads(stored.read_text())["settings"])
    assert [knob.is_met_by("2") for knob in loaded.of(Knob)] == [True]


def test_the_files_of_format_2_open_whole(host):
    """They are what release 0.2.1 stores, and must never be regenerated."""
    before, plan = host.state(), start(host, FIRST).plan
    files = {journal.JOURNAL: "journal", APPLIED_PLAN: "plan", plans.REMEMBERED: "layout"}
    stored = Path(__file__).with_name("stored")
    host.put({path: (stored / f"{name}-2.json").read_text() for path, name in files.items()})
    assert [s.wanted for s in plans.applied(host).settings] == [s.wanted for s in plan.settings]
    assert reconciler.restore(host) == [] and host.state() == before
    assert plans.previous(host, plan.profile, MACHINE).allotments == plan.allotments != {}


def test_an_event_in_the_middle_of_a_restore_waits_for_it(host, monkeypatch):
    before, keeper = host.state(), start(host, FIRST)
    event = threading.Thread(target=keeper.keep_up, args=[Cause.CPU_HOTPLUG])
    remove, waited = host.remove, []

    def interrupted(name):
        if name == APPLIED_PLAN:
            event.start()
            event.join(0.5)
            waited.append(event.is_alive())
        remove(name)

    monkeypatch.setattr(host, "remove", interrupted)
    assert reconciler.restore(host) == []
    event.join()
    assert (waited, host.state()) == ([True], before)
