"""No profile costs anyone a CPU or a pin, reloads systemd, or leaves anything behind."""

import errno
import pkgutil
import shutil
from unittest.mock import patch

import pytest

from tests.support import machines
from tests.support.kernel import CGROUPS, KERNEL_THREAD, refuse
from tests.support.planning import failures, start
from tuned_epyc.host import journal, reconciler
from tuned_epyc.policy.pending import Cause

PROFILES = ["epyc-throughput", "epyc-hpc", "epyc-virtual-host", "epyc-latency"]
STEER = "[epyc_partition]\nisolation=steer\n"
CONFINE = "[epyc_partition]\nisolation=confine\n"
ALL = set(range(16))


@pytest.fixture(params=["6.1", "6.12"])
def host(request, make_host, small_machine, monkeypatch):
    monkeypatch.setattr("time.thread_time", lambda: 0)  # Every poll may scan for pins.
    return make_host(small_machine, request.param)


def hotplug(host, keeper, online):
    host.set_online(online)
    keeper.keep_up(Cause.CPU_HOTPLUG)


@pytest.mark.parametrize("name", [*PROFILES, "mine"])
def test_no_reload_and_no_cpuset_that_nobody_uses(host, daemon, child, name):
    before = host.state()
    child(CONFINE, "epyc-latency")
    daemon.switch(name)
    assert daemon.verify() and host.has_cpusets == (name == "mine")
    daemon.off()
    assert ("systemd", "Reload") not in host.changes and host.state() == before


def test_a_slice_that_systemd_loaded_before_the_profile_gets_its_cpus(host):
    host.start_service(200, "early", "epyc-db.slice")
    before = host.state()
    assert failures(start(host, STEER + "pool.db=1 core")) == [] and host.affinity(200) == {2, 10}
    assert (reconciler.restore(host), host.state()) == ([], before)


def test_verify_reads_a_slice_that_nobody_uses_yet(host):
    keeper = start(host, STEER)
    host.systemd.units["epyc-isolated.slice"] = {}
    assert "its AllowedCPUs= was changed" in str(failures(keeper))
    host.remove("/run/systemd/system/epyc.slice.d/zz-tuned-epyc.conf")
    assert "it has no drop-in" in str(failures(keeper))


def test_from_confine_to_steer_the_cpusets_go(host):
    start(host, CONFINE)
    assert failures(start(host, STEER)) == [] and not host.has_cpusets


def test_pins_outlast_the_first_service_in_a_pool_and_hotplug(host):
    keeper = start(host, STEER)
    host.set_affinity(100, {3, 11})
    keeper.keep_up()
    host.start_service(200, "db", "epyc-isolated.slice")
    keeper.keep_up()
    assert [host.affinity(n) for n in (100, 101)] == [{3, 11}, {0}]
    host.set_affinity(101, ALL)  # Its owner unpins it.
    keeper.keep_up()
    for online in ("0-7", "0-15"):
        hotplug(host, keeper, online)
    assert [host.affinity(n) for n in (100, 101, 102)] == [{3, 11}, ALL, {15}]


def test_run_saves_the_pins_that_the_daemon_has_not_seen(host, command, monkeypatch):
    keeper = start(host, STEER)
    host.add_thread(0, "tuned-epyc", ALL, "/user.slice")
    host.set_affinity(100, {3, 11})
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr("tuned_epyc.cli.starting.pool._scope", lambda _: [])
    monkeypatch.setattr(
        "os.execvpe", lambda *_: host.start_service(200, "db", "epyc-isolated.slice") or 0
    )
    command("run", "--pool", "pool:isolated", "--", "true")
    assert "--pool 'db': there is no such pool" in command("run", "--pool", "db", "true", status=2)
    keeper.keep_up()
    assert host.affinity(100) == {3, 11}


@pytest.mark.parametrize("text", [STEER, CONFINE])
@pytest.mark.parametrize("is_used", [False, True])
def test_a_rollback_while_cpus_are_offline_costs_nobody_one(host, text, is_used):
    before = host.state()[1]
    keeper = start(host, text)
    if is_used:
        host.start_service(200, "db", "epyc-isolated.slice")
        keeper.keep_up()
    hotplug(host, keeper, "0-7")
    assert reconciler.restore(host) == [] and host.affinity(100) == set(range(8))
    host.set_online("0-15")
    assert reconciler.restore(host) == [] and not host.exists(journal.JOURNAL)
    assert {n: host.affinity(n) for n in before} == before and not host.has_cpusets


def test_cpus_that_were_offline_all_along_come_back_too(make_host, small_machine):
    host = make_host(small_machine, "6.12")
    host.set_online("0-7")
    start(host, CONFINE)
    assert reconciler.restore(host) == [] and not host.exists(journal.JOURNAL)
    host.set_online("0-15")
    assert host.affinity(100) == ALL


@pytest.mark.parametrize("release", ["5.10.0", "6.1.0"])
def test_confine_leaves_no_cpuset_where_the_controller_stays_on(make_host, small_machine, release):
    host = make_host(small_machine)
    host.put({"/proc/sys/kernel/osrelease": release})
    host.systemd.delegates_cpusets = True
    host.systemd.realize()
    before = host.state()
    assert failures(start(host, CONFINE)) == [] and host.affinity(100) == {0, 4, 8, 12}
    assert (reconciler.restore(host), host.state()) == ([], before)


def test_a_containers_own_cpuset_is_never_emptied(host):
    host.systemd.delegates_cpusets = True
    host.start_service(200, "container")
    start(host, STEER)
    host.start_service(201, "db", "epyc-isolated.slice")
    host.set_cpuset(own := f"{CGROUPS}/system.slice/container.service/cpuset.cpus", "2-3")
    assert reconciler.restore(host) == []
    assert (host.read(own), host.affinity(201)) == ("2-3", ALL)


def test_a_partition_that_breaks_is_made_anew(host):
    keeper = start(host, CONFINE)
    host.systemd.call("SetUnitProperties", "user.slice", True, [("AllowedCPUs", ("ay", b"\xff"))])
    assert host.affinity(100) == ALL
    keeper.keep_up()
    assert (host.affinity(100), failures(keeper)) == ({0, 4, 8, 12}, [])
    reconciler.restore(host)
    assert host.systemd.units["user.slice"] == {"AllowedCPUs": "0-7"}


def test_every_slice_is_limited_while_the_partition_cannot_be_valid(host):
    keeper = start(host, CONFINE)
    host.start_service(200, "container", "lxc")
    host.set_cpuset(f"{CGROUPS}/lxc/cpuset.cpus", "0-15")
    keeper.keep_up()
    assert host.affinity(100) == {0, 4, 8, 12} and "in the cpuset of lxc" in str(failures(keeper))


@pytest.mark.parametrize("is_seen", [False, True])
def test_kernel_threads_born_under_steering_get_every_cpu(host, is_seen):
    keeper = start(host, STEER)
    host.add_thread(500, "khugepaged", host.affinity(2), "", KERNEL_THREAD)
    host.add_thread(501, "kswapd1", {4, 12}, "", KERNEL_THREAD)
    host.add_thread(502, "bound", {4}, "", KERNEL_THREAD)
    if is_seen:
        keeper.keep_up()
    reconciler.restore(host)
    assert [host.affinity(n) for n in (500, 501, 502)] == [ALL, {4, 5, 6, 7, 12, 13, 14, 15}, {4}]


@pytest.mark.parametrize("routing", ["", "[epyc_irq]"])
def test_irqs_born_under_steering_get_the_original_default(host, small_machine, routing):
    host.put({"/proc/irq/100/smp_affinity_list": "0,4,8,12"})
    keeper = start(host, STEER + routing)
    late = machines.with_device(small_machine, "eth7", 1, 2).devices[-1]
    machines.write_device(late, host.root, "0,4,8,12")
    host.put({"/proc/irq/109/smp_affinity_list": "4,12", "/proc/irq/109/node": 1})
    keeper.keep_up(Cause.RECHECK)
    reconciler.restore(host)
    masks = [host.read(f"/proc/irq/{irq}/smp_affinity_list") for irq in (100, 108, 109)]
    assert masks == ["0,4,8,12", "0-15", "4-7,12-15"]


def test_the_original_of_the_workqueues_is_what_was_requested(host):
    path = "/sys/devices/virtual/workqueue/cpumask"
    host.put({path: "3fff", f"{path}_requested": "ffff"})
    start(host, STEER)
    host.put({f"{path}_requested": host.read(path)})
    reconciler.restore(host)
    assert host.read(path) == "ffff"


def test_confine_names_proxmox(host):
    said = []
    host.put({f"{CGROUPS}/{name}/cgroup.events": "populated 1" for name in ("qemu.slice", "lxc")})
    start(host, CONFINE, said.append)
    assert "qemu.slice (Proxmox's VMs), lxc (Proxmox's containers)" in said[0].message


def test_a_service_that_inherits_part_of_its_pool_fails_verify(make_host, small_machine):
    host, said = make_host(small_machine, "6.12"), []
    lines = "[Manager]\nCPUAffinity=15\nCPUAffinity=\n CPUAffinity = 0 1\nCPUAffinity=2-5"
    host.put({"/etc/systemd/system.conf.d/a.conf": lines})
    keeper = start(host, STEER + "housekeeping=0-3\npool.db=4-11", said.append)
    assert "CPUAffinity=0-5, so services in pool db get only CPUs 4-5" in str(said)
    assert failures(keeper) == []
    host.start_service(200, "db", "epyc-db.slice", inherited=range(6))
    assert "actual 4-5 (db.service inherited the CPUAffinity= of system.conf" in str(
        failures(keeper)
    )
    host.systemd.units["db.service"] = {"CPUAffinity": "4-5"}
    assert failures(keeper) == []


def test_a_thread_that_its_owner_has_unpinned_stays_so(host):
    start(host, STEER)
    host.set_affinity(102, ALL)
    reconciler.restore(host)
    assert host.affinity(102) == ALL


def test_a_rollback_that_waits_for_cpus_respects_later_owners(make_host, small_machine):
    host = make_host(small_machine)
    host.put({"/proc/irq/100/smp_affinity_list": 9})
    start(host, STEER + "[epyc_irq]")
    host.set_online("0-7")
    reconciler.restore(host)
    host.set_affinity(2, {1})
    host.set_online("0-15")
    assert reconciler.restore(host) == [] and not host.exists(journal.JOURNAL)
    assert (host.affinity(2), host.affinity(30)) == ({1}, {0, 1, 2, 3, 8, 9, 10, 11})
    assert host.read("/proc/irq/100/smp_affinity_list") == "9"


def test_irqbalance_that_was_started_meanwhile_runs_afterwards(host):
    host.systemd.irqbalance["ActiveState"] = "inactive"
    keeper = start(host, "[epyc_irq]")
    host.systemd.start_irqbalance()
    keeper.keep_up()
    reconciler.restore(host)
    assert host.systemd.irqbalance["ActiveState"] == "active"


def test_a_cpuset_may_go_while_it_is_written(host):
    """systemd turns the controller off once the last limit is lifted, at a moment of its own."""
    before = host.state()
    start(host, CONFINE).stop()
    host.denied, host.denial = (f"{CGROUPS}/epyc.slice/epyc-isolated.slice/cpuset.",), errno.ENODEV
    assert reconciler.restore(host) == [] and host.state() == before


@pytest.mark.parametrize("isolation", ["none", "steer"])
def test_slices_that_a_switch_cannot_undo_fail_verify_until_they_are_undone(host, isolation):
    start(host, CONFINE).stop()
    host.denied = (CGROUPS,)
    keeper = start(host, f"[epyc_partition]\nisolation={isolation}")
    assert "cannot undo the slices" in str(failures(keeper))
    host.denied = ()
    keeper.keep_up()
    assert failures(keeper) == [] and host.affinity(100) == ALL


def test_run_confines_nothing_after_a_rollback(host):
    before = host.state()
    start(host, CONFINE).stop()
    reconciler.restore(host)
    reconciler.converge_slices(host)
    assert host.state() == before and not host.exists(journal.JOURNAL)


@pytest.mark.parametrize("step", ["lookout.read_machine", "pins._scan"])
def test_a_pool_that_starts_while_pins_are_saved_erases_none(make_host, small_machine, step):
    host = make_host(small_machine, "6.1")
    keeper = start(host, STEER)
    real = pkgutil.resolve_name(f"tuned_epyc.host.{step}")

    def after_a_start(*arguments):
        if 200 not in host.threads:
            host.start_service(200, "db", "epyc-isolated.slice")
        return real(*arguments)

    with patch(f"tuned_epyc.host.{step}", after_a_start):
        keeper.keep_up(Cause.NEW_PIN)
    keeper.keep_up()
    assert host.affinity(101) == {0}


def test_a_kernel_thread_may_end_during_an_apply(host, monkeypatch):
    host.add_thread(40, "nfsd", ALL, "", KERNEL_THREAD)
    start(host, STEER).stop()
    affinity = host.affinity

    def and_end(thread):
        if thread == 40:
            shutil.rmtree(host.path("/proc/40"), ignore_errors=True)
        return affinity(thread)

    monkeypatch.setattr(host, "affinity", and_end)
    assert failures(start(host, CONFINE)) == []


def test_a_kernel_thread_that_was_bound_since_is_left_alone(host):
    host.add_thread(40, "kthreadd", ALL, "", KERNEL_THREAD)
    start(host, STEER).stop()
    host.add_thread(40, "kworker/3:1", {3}, "", KERNEL_THREAD | 0x04000000)
    assert reconciler.restore(host) == [] and host.affinity(40) == {3}


def test_an_irq_that_is_freed_under_a_write_is_not_taken_for_managed(host, monkeypatch):
    write, refusals = host.write, [errno.EIO]

    def refuse_once(name, value):
        if name == "/proc/irq/100/smp_affinity_list" and refusals:
            refuse(refusals.pop())
        write(name, value)

    monkeypatch.setattr(host, "write", refuse_once)
    assert failures(start(host, "[epyc_irq]\ncpus=0-2"))
    assert failures(start(host, "[epyc_irq]\ncpus=0-2")) == []


def test_a_main_process_gets_the_affinity_of_system_conf_after_its_exec_start_pre(
    make_host, small_machine
):
    host = make_host(small_machine, "6.1")
    host.add_thread(1, "systemd", {0, 1}, "/init.scope")
    host.put({"/etc/systemd/system.conf": "CPUAffinity=0-1"})
    keeper = start(host, STEER + "pool.db=l3:1")
    host.start_service(200, "db", "epyc-db.slice")
    host.start_service(201, "late")
    host.make_folder("/run/systemd/units")
    host.symlink("/run/systemd/units/invocation:late.service", "id")
    host.systemd.units["late.service"] = {"SubState": "start-pre"}
    keeper.keep_up()
    host.start_service(202, "late")
    host.systemd.units["late.service"] = {"SubState": "running"}
    keeper.keep_up()
    assert host.affinity(202) == {0, 1}
