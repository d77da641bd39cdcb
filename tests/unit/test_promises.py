"""What the manual promises of restarts, switches and rollbacks, through TuneD's controller."""

import os

import pytest

from tests.support.kernel import CGROUPS
from tests.support.machines import G
from tuned_epyc.host.system import Variant
from tuned_epyc.machine import memory

FULL = "[variables]\nepyc_isolation=confine\nepyc_hugepages_per_node=2\n[epyc_partition]\npool.db=1 core"
BALANCING = "/proc/sys/kernel/numa_balancing"


@pytest.fixture(params=["6.1", "6.12"])
def host(request, make_host, small_machine):
    return make_host(small_machine, request.param)


@pytest.fixture
def tuned_fully(host, daemon, child):
    """Gives the state before."""
    before = host.state()
    child(FULL, "epyc-virtual-host")
    daemon.switch("mine")
    assert daemon.verify(), daemon.errors
    host.changes.clear()
    return before


def kernel_changes(host):
    return [change for change in host.changes if change[0] in ("write", "pin", "systemd")]


def pages(host):
    return memory.persistent_pages(host, 0, G)


@pytest.mark.parametrize("event", ["restart", "reload", "shut_down", "crash"])
def test_what_ends_in_the_same_profile_changes_nothing(host, daemon, tuned_fully, event):
    getattr(daemon, event)()
    daemon.start()
    assert [change for change in kernel_changes(host) if change[0] != "pin"] == []
    assert daemon.verify()
    daemon.off()
    assert host.state() == tuned_fully


@pytest.mark.parametrize("names", ["mine", "no-such-profile"])
def test_a_switch_that_ends_in_the_same_profile_changes_nothing(host, daemon, tuned_fully, names):
    daemon.attempt(names)
    assert [change for change in kernel_changes(host) if change[0] != "pin"] == []


def test_a_switch_to_another_of_ours_sets_only_the_knobs_anew(host, daemon, child, tuned_fully):
    child("", "mine", "other")
    daemon.switch("other")
    written = [change[1:] for change in kernel_changes(host) if change[0] != "pin"]
    assert written == [("/proc/sys/vm/zone_reclaim_mode", value) for value in "10"]


def test_a_switch_keeps_only_what_the_next_profile_will_own(host, daemon, child, tuned_fully):
    text = "[epyc_hugepages]\nuname_regex=Linux\nsize=1G\nper_node=2\n[epyc_partition]\nuname_regex=Plan9\n[epyc_irq]\nenabled=false"
    child(text, "balanced", "other")
    daemon.switch("other")
    assert not any("hugepages" in change[1] for change in host.changes if change[0] == "write")
    assert (pages(host), host.state()[1:]) == (2, tuned_fully[1:])


def test_a_post_loaded_profile_outlasts_a_switch(host, daemon, child, etc):
    child("[epyc_hugepages]\nsize=1G\nper_node=2", "balanced")
    (etc / "post_loaded_profile").write_text("mine\n")
    daemon.switch("powersave")
    host.changes.clear()
    daemon.switch("virtual-guest")
    assert (pages(host), kernel_changes(host)) == (2, [])


@pytest.mark.parametrize("leave", ["off", "stop", "stock"])
def test_leaving_restores_everything(host, daemon, tuned_fully, leave):
    daemon.switch("balanced") if leave == "stock" else getattr(daemon, leave)()
    assert host.state() == tuned_fully


def test_the_tiering_bit_stays(host, daemon):
    host.put({BALANCING: 3})
    daemon.switch("epyc-hpc")
    assert host.read(BALANCING) == "2" and daemon.verify()
    daemon.off()
    assert host.read(BALANCING) == "3"


@pytest.mark.parametrize("state", ["active", "inactive"])
def test_irqbalance_comes_back_as_it_was(host, daemon, state):
    host.systemd.irqbalance["ActiveState"] = state
    daemon.switch("epyc-hpc")
    assert host.systemd.irqbalance["ActiveState"] == "inactive"
    daemon.off()
    assert host.systemd.irqbalance["ActiveState"] == state


def test_an_administrators_allowed_cpus_still_narrow_and_come_back(host, daemon, child):
    host.systemd.call(
        "SetUnitProperties", "system.slice", True, [("AllowedCPUs", Variant("ay", b"\x3f"))]
    )
    before = host.state()
    child(FULL, "epyc-virtual-host")
    daemon.switch("mine")
    assert host.affinity(100) == {0, 4} and daemon.verify()
    daemon.off()
    assert host.affinity(100) == {0, 1, 2, 3, 4, 5} and host.state() == before


def test_kswapd_keeps_its_node(host, daemon):
    daemon.switch("epyc-virtual-host")
    assert (host.affinity(30), host.affinity(2)) == ({0, 8}, {0, 4, 8, 12})
    daemon.off()
    assert host.affinity(30) == {0, 1, 2, 3, 8, 9, 10, 11}


def test_a_reset_device_is_routed_again_and_no_other(host, daemon):
    daemon.switch("epyc-throughput")
    eth0, eth1 = (f"/proc/irq/{irq}/smp_affinity_list" for irq in (100, 103))
    host.put({eth0: "0-15", eth1: "0-15"})
    vector = host.path("/sys/bus/pci/devices/0000:01:00.0/msi_irqs/100")
    host.put({"/vector": "msix"})
    os.replace(host.path("/vector"), vector)  # Allocated anew, with the same number.
    daemon.event()
    assert (host.read(eth0), host.read(eth1)) == ("0", "0-15")


def test_confine_makes_a_partition_which_holds_new_slices(host, daemon, tuned_fully):
    state = f"{CGROUPS}/epyc.slice/cpuset.cpus.partition"
    host.start_service(200, "stranger", "novel.slice")
    assert (host.read(state), host.affinity(200)) == ("root", {0, 4, 8, 12})
    host.write(state, "member")
    assert not daemon.verify() and "the cpuset partition is member" in daemon.errors[-1]


def test_a_pin_on_a_pool_comes_back(host, daemon, tuned_fully):
    assert (host.affinity(101), host.affinity(102)) == ({0}, {0, 4, 8, 12})
    daemon.off()
    assert (host.affinity(101), host.affinity(102)) == ({0}, {15})
