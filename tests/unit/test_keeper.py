"""What the daemon does between applies, and after a mistake, on a fake kernel."""

import re

import pytest

from tests.support import machines
from tests.support.kernel import KERNEL_THREAD
from tests.support.planning import failures, start
from tuned_epyc.host import reconciler
from tuned_epyc.machine import memory
from tuned_epyc.policy import numa, values
from tuned_epyc.policy.options import Option
from tuned_epyc.policy.pending import Cause, Pending
from tuned_epyc.policy.planner import POLICIES, Policy

STEER = "[epyc_partition]\nisolation=steer\n"


def plug_in_eth7(host, keeper, machine):
    machines.write_device(
        machines.with_device(machine, "eth7", 1, 1).devices[-1], host.root, "0-15"
    )
    keeper.keep_up(Cause.RECHECK)


def test_a_cpu_that_missed_a_new_layout_joins_it_on_its_return(host):
    host.set_online("0-14")
    keeper = start(host, STEER)
    for cpus in ("0-13", "0-13,15", "0-15"):
        host.set_online(cpus)
        keeper.keep_up(Cause.CPU_HOTPLUG)
    assert host.pool_cpus("isolated") == "1-3,5-7,9-11,13-15"


def test_a_cpu_that_goes_shifts_no_pool_even_with_a_problem_open(host):
    keeper = start(host, STEER + "pool.db=1 core\npool.feed=os=eth7")
    layout = keeper.plan.layout
    host.set_online("0-1,3-9,11-15")
    keeper.keep_up(Cause.CPU_HOTPLUG)
    assert keeper.plan.layout == layout and layout.pools["db"] == {2, 10}


@pytest.mark.parametrize(
    "text",
    [
        STEER + "housekeeping=numa:0\npool.feed=os=eth7",
        STEER + "housekeeping=os=eth7",
        "[epyc_hugepages]\nper_node=8\nnodes=os=eth7",
    ],
)
def test_whatever_awaited_a_device_gets_it(host, small_machine, text):
    keeper = start(host, text)
    assert "'os=eth7' selects nothing" in str(failures(keeper))
    plug_in_eth7(host, keeper, small_machine)
    assert keeper.plan.settings and failures(keeper) == []


def test_a_late_pool_takes_only_what_is_free(host, small_machine):
    text = STEER + "housekeeping=numa:0\npool.feed=1 l3 in os=eth7\npool.db=1 core"
    keeper = start(host, text)
    plug_in_eth7(host, keeper, small_machine)
    assert keeper.plan.layout.pools == {"feed": {6, 7, 14, 15}, "db": {4, 12}, "isolated": {5, 13}}


def test_a_thread_that_could_not_be_moved_fails_verify_until_it_is(host):
    keeper = start(host, STEER)
    host.add_thread(500, "xfsaild", host.cpus_online, "", KERNEL_THREAD)
    host.is_full = True
    keeper.keep_up()
    assert "No space left on device" in str(failures(keeper))
    host.is_full = False
    keeper.keep_up()
    assert (host.affinity(500), failures(keeper)) == ({0, 4, 8, 12}, [])


def test_a_device_that_came_while_the_disk_was_full_is_routed_later(host, small_machine):
    keeper = start(host, "[epyc_irq]")
    host.is_full = True
    plug_in_eth7(host, keeper, small_machine)
    assert "No space left on device" in str(failures(keeper))
    host.is_full = False
    keeper.keep_up()
    assert len(host.cpus("/proc/irq/108/smp_affinity_list")) == 1 and failures(keeper) == []


def test_a_device_event_reserves_nothing_that_was_refused(host, small_machine):
    info = "/sys/devices/system/node/node0/meminfo"
    idle = host.read(info)
    host.put({info: re.sub(r"MemFree: \d+", "MemFree: 9", idle)})
    keeper = start(host, "[epyc_hugepages]\nsize=1G\nnode.0=80%")
    host.put({info: idle})
    plug_in_eth7(host, keeper, small_machine)
    assert memory.persistent_pages(host, 0, machines.G) == 0


def test_a_late_device_costs_no_other_pool_its_cpus(host, small_machine):
    pools = "pool.a=1 core in os=eth0\npool.feed=1 core in os=eth7\nmemory.feed=bind"
    keeper = start(host, STEER + pools)
    host.remove("/sys/class/net/eth0")
    plug_in_eth7(host, keeper, small_machine)
    assert host.pool_cpus("a") == "2,10"


def test_one_slice_can_be_written_again(host):
    keeper = start(host, STEER + "pool.db=1 core")
    host.start_service(200, "db", "epyc-db.slice")
    host.put({"/sys/fs/cgroup/epyc.slice/epyc-db.slice/cpuset.cpus": "7"})
    assert failures(keeper)
    reconciler.converge(host, keeper.plan, keeper.plan, Pending(keys=frozenset(["epyc-db.slice"])))
    assert failures(keeper) == []


def test_pages_stay_when_those_that_were_to_replace_them_do_not_fit(host):
    start(host, "[epyc_hugepages]\nsize=1G\nper_node=8")
    assert "ask for less" in str(failures(start(host, "[epyc_hugepages]\nsize=2M\nper_node=99%")))
    assert [memory.persistent_pages(host, node, machines.G) for node in (0, 1)] == [8, 8]


def test_a_knob_of_words_is_one_row_of_the_table(host, monkeypatch):
    path, option = (
        "/sys/kernel/mm/defrag",
        Option("defrag", values.one_of("always", "never"), "", ""),
    )
    monkeypatch.setattr(numa, "_TABLE", [numa._Row(option, (path,))])
    monkeypatch.setitem(POLICIES, "epyc_numa", Policy([option], numa.plan))
    host.put({path: "always [madvise] never"})
    assert failures(start(host, "[epyc_numa]\ndefrag=Never")) == []
    assert host.read(path) == "never"
    assert (reconciler.restore(host), host.read(path)) == ([], "madvise")


def test_the_latency_tracers_stay_on_their_cpus(host):
    names = {40: "osnoise/3", 41: "timerlat/3", 42: "hwlatd", 43: "khugepaged"}
    for thread, name in names.items():
        host.add_thread(thread, name, {3}, "", KERNEL_THREAD)
    assert not failures(start(host, "[epyc_partition]\nisolation=steer\nhousekeeping=0"))
    assert [host.affinity(thread) for thread in names] == [{3}, {3}, {3}, {0}]


@pytest.mark.parametrize(
    ("tickless", "holds"), [("1-15", True), ("2-15", False), ("(null)", False)]
)
def test_boot_arguments_count_only_if_the_kernel_took_them(host, tickless, holds):
    words = "nohz_full=1-15 rcu_nocbs=1-15 isolcpus=managed_irq,1-15 irqaffinity=0 skew_tick=1"
    words += (
        " tsc=nowatchdog rcupdate.rcu_normal_after_boot=1 rcutree.nohz_full_patience_delay=1000"
    )
    host.put({"/proc/cmdline": words, "/sys/devices/system/cpu/nohz_full": tickless})
    assert (failures(start(host, STEER + "housekeeping=0\nboot=on")) == []) == holds
