import errno
import random
import shutil
from collections import Counter

import pytest

from tests.support import machines, planning
from tests.support.kernel import KERNEL_THREAD
from tests.support.machines import with_device
from tests.support.planning import failures, problems, start
from tuned_epyc.host import reconciler
from tuned_epyc.host.drivers.base import State
from tuned_epyc.host.keeper import Keeper
from tuned_epyc.machine import source
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.policy.pending import Cause
from tuned_epyc.policy.settings import Route, SuspendedIrqbalance

STEER = "[epyc_partition]\nisolation=steer\n"


def plan(lines, machine, **facts):
    return planning.plan(f"[epyc_irq]\n{lines}", machine, **facts)


def targets(planned, name):
    return [pack(route.cpus) for route in planned.of(Route) if route.device_name == name]


def test_queues_go_over_l3s_then_cores_then_siblings():
    planned = plan("", with_device(machines.epyc(), "eth0", 1, 16))
    assert targets(planned, "eth0") == ["4", "6", "5", "7", "12", "14", "13", "15"] * 2


@pytest.mark.parametrize("seed", range(20))
def test_devices_share_their_node_evenly(seed):
    rng, machine = random.Random(seed), machines.epyc(2, 4, 2, 3)
    for number in range(12):
        machine = with_device(
            machine, f"eth{number}", rng.choice([0, 5]), rng.randint(1, 30), managed=number > 9
        )
    routes = [route for route in plan("", machine).of(Route) if not route.managed]
    groups = [[r for r in routes if r.device == d.address] for d in machine.devices]
    groups += [[r for r in routes if r.allowed == node.cpus] for node in machine.nodes]
    for group in filter(None, groups):
        load = Counter(min(route.cpus) for route in group)
        assert load.keys() <= group[0].allowed
        assert max(load.values()) - min(load[cpu] for cpu in group[0].allowed) <= 1


@pytest.mark.parametrize(
    ("lines", "node", "cpus"),
    [
        ("spread=none", 3, "6-7"),
        ("spread=none\n" + STEER, 3, "6"),
        ("spread=none\ncpus=numa:0 numa:2", 3, "4-5"),
        ("spread=none\nnode=1", 3, "2-3"),
        ("spread=none\nnode=any", 3, "0-7"),
        ("spread=none\ncpus=1,7", None, "1,7"),
        ("spread=none\ncpus=pool:isolated\n" + STEER, 0, "1"),
        ("spread=none", 9, "4-5"),
    ],
)
def test_where_an_irq_goes(lines, node, cpus):
    machine = machines.with_nodes(machines.epyc(2, 2, 1, threads=1), {9: {"distances": {2: 14}}})
    assert targets(plan(lines, with_device(machine, "eth0", node, 1)), "eth0") == [cpus]


def test_which_section_owns_a_device(small_machine):
    machine = with_device(small_machine, "gpu", 0, 1, "vfio-pci")
    machine = with_device(machine, "mlx5_0", 0, 1, "mlx5_core")

    def owners(*sections):
        text = "".join(f"[s{n}]\ntype=epyc_irq\n{lines}\n" for n, lines in enumerate(sections))
        return {route.device_name: route.section for route in plan(text, machine).of(Route)}

    assert owners("match=* !nvme", "match=eth1, mlx5_*", "match=ice\ncpus=none") == {
        "eth1": "s1",
        "mlx5_0": "s1",
        "nvme0n1": "epyc_irq",
    }
    assert owners("match=!eth*", "match=04:00.0") == {
        "eth0": "epyc_irq",
        "eth1": "epyc_irq",
        "nvme0n1": "s0",
        "gpu": "s1",
        "mlx5_0": "s0",
    }


def test_hands_off_leaves_irqbalance_alone(small_machine):
    assert plan("", small_machine).of(SuspendedIrqbalance)
    assert plan("cpus=None", small_machine).settings == ()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("match=eth0 eth7", "'eth7' finds no device"),
        ("node=5", "there is no node 5"),
        ("cpus=pool:a", "the layout has housekeeping"),
    ],
)
def test_problems(small_machine, lines, message):
    assert message in problems(plan(lines, small_machine))


def test_more_irqs_than_vectors_are_named():
    planned = plan("cpus=0-1", with_device(machines.epyc(), "eth0", 0, 1400))
    assert Counter(targets(planned, "eth0")) == {"0": 200, "1": 200}
    assert "1000 IRQs of eth0 (500, 501" in problems(planned)


def test_a_full_node_spills_to_the_nearest_housekeeping_and_stays_there():
    machine = with_device(machines.epyc(2, 2, threads=1), "eth0", 3, 300)
    planned = plan("cpus=housekeeping\n" + STEER, machine)
    assert Counter(targets(planned, "eth0")) == {"12": 200, "8": 100}
    assert not planned.problems and "100 IRQs of eth0 go to other nodes" in str(planned.notes)
    again = plan(
        "cpus=housekeeping\n" + STEER, with_device(machine, "eth1", 2, 150), previous=planned
    )
    assert targets(again, "eth0") == targets(planned, "eth0")
    assert Counter(targets(again, "eth1")) == {"8": 100, "0": 50}


def test_an_exclusion_that_finds_nothing_is_said(small_machine):
    planned = plan("match=* !eht0", small_machine)
    assert not planned.problems and "'eht0' finds no device" in str(planned.notes)


def test_a_link_that_goes_down_and_up_unseen_keeps_its_originals(host):
    before = host.state()
    keeper = Keeper(host, planning.profile("[epyc_irq]"), pytest.fail)
    keeper.apply()
    actions = {f"/sys/kernel/irq/{100 + n}/actions": f"eth0-{n}" for n in range(3)}
    host.put(dict.fromkeys(actions, ""))
    keeper.keep_up(Cause.RECHECK)
    host.put(actions)
    keeper.keep_up()
    assert host.read("/proc/irq/101/smp_affinity_list") == "2"
    host.put(dict.fromkeys(actions, ""))
    reconciler.restore(host)
    assert host.state() == before


def test_2800_irqs_on_768_cpus(make_host):
    machine = machines.epyc(2, 1, 12, 16)
    for number in range(20):
        machine = with_device(machine, f"eth{number}", number % 2, 140)
    host = make_host(machine)
    applied, notes, *_ = planning.apply(host, plan("", machine))
    assert not notes and all(finding.passes for finding in reconciler.check(host, applied.settings))
    assert len(host.irq_load()) == 768 and set(host.irq_load().values()) == {3, 4}
    assert sum(change[0] == "save" for change in host.changes) == 2


@pytest.mark.parametrize("number", [errno.EIO, errno.EPERM, errno.EINVAL])
def test_an_irq_that_the_kernel_manages_is_reported_and_passes(host, small_machine, number):
    host.refusing_irqs = {101: number}
    host.put({"/sys/kernel/irq/101/chip_name": "VMD-MSI"})
    applied, notes, *_ = planning.apply(host, plan("", small_machine))
    states = Counter(finding.state for finding in reconciler.check(host, applied.of(Route)))
    assert (states, notes, reconciler.restore(host)) == ({State.OK: 5, State.FIXED: 3}, [], [])


@pytest.mark.parametrize("number", [errno.EACCES, errno.EPERM])
def test_a_security_policy_is_not_taken_for_the_kernel(host, small_machine, number):
    before = host.state()
    host.denied, host.denial = "/proc/irq", number
    applied, notes, *_ = planning.apply(host, plan("", small_machine))
    states = Counter(finding.state for finding in reconciler.check(host, applied.of(Route)))
    assert (states, len(notes)) == ({State.DRIFT: 6, State.FIXED: 2}, 6)
    host.denied = ()
    planning.apply(host, applied)
    host.denied = "/proc/irq"
    assert len(reconciler.restore(host)) == 6
    host.denied = ()
    assert (reconciler.restore(host), host.state()) == ([], before)


def test_a_full_cpu_passes_its_irqs_on_until_none_is_left(host, small_machine):
    host.free_vectors = {0: 0, 1: 0, 2: 1, 3: 1}
    applied, [note], *_ = planning.apply(host, plan("match=eth0\ncpus=0-3", small_machine))
    assert "IRQ 102 (eth0-2)" in note.message and "CPUs 0-3 have no free vector" in note.message
    findings = reconciler.check(host, applied.of(Route))
    assert [(f.actual, f.passes) for f in findings] == [("2", True), ("3", True), ("0-15", False)]


def test_an_effective_cpu_outside_the_set_fails_once_interrupts_arrive(host, small_machine):
    host.put(
        {"/proc/irq/100/effective_affinity_list": 7, "/sys/kernel/irq/100/per_cpu_count": "0,50"}
    )
    applied, _, *_ = planning.apply(host, plan("", small_machine))
    host.put({"/sys/kernel/irq/100/per_cpu_count": "0,53"})
    assert reconciler.check(host, applied.of(Route))[0].passes
    host.put({"/sys/kernel/irq/100/per_cpu_count": "0,150,"})
    assert "wanted 0, actual 7 (the kernel delivers it outside" in str(
        reconciler.check(host, applied.of(Route))[0]
    )


@pytest.mark.parametrize("spread", ["core", "none"])
def test_what_a_write_showed_outlasts_a_device_event(host, spread):
    host.refusing_irqs = {101: errno.EIO}
    host.put({"/proc/irq/100/effective_affinity_list": 7, "/sys/kernel/irq/100/per_cpu_count": 50})
    keeper = Keeper(host, planning.profile(f"[epyc_irq]\nspread={spread}"), pytest.fail)
    keeper.apply()
    keeper.keep_up(Cause.RECHECK)
    assert [str(finding) for finding in keeper.verify()[0] if not finding.passes] == []


def replace_device(host, old, new):
    for irq in old.irqs:
        shutil.rmtree(host.path(f"/proc/irq/{irq.number}"))
    for link in (f"/sys/bus/pci/devices/{old.address}", f"/sys/class/net/{old.names[0]}"):
        host.remove(link)
    shutil.rmtree(host.path(f"/sys/devices/pci0000:00/{old.address}"))
    if new:
        machines.write_device(new, host.root, "0-15")


def test_more_queues_are_routed_and_nothing_else_is_written(host, small_machine):
    keeper = Keeper(host, planning.profile("[epyc_irq]"), pytest.fail)
    keeper.apply()
    host.put({"/proc/irq/103/smp_affinity_list": 2})
    eth0 = small_machine.devices[0]
    more = tuple(eth0.irqs[0]._replace(number=200 + n, vector=str(n)) for n in range(5))
    replace_device(host, eth0, eth0._replace(irqs=more))
    host.changes.clear()
    keeper.keep_up()  # The poll finds it, with no event.
    written = {
        change[1].split("/")[3]: change[2] for change in host.changes if change[0] == "write"
    }
    assert written == {"200": "0", "201": "2", "202": "1", "203": "3", "204": "8"}
    assert [str(f) for f in keeper.verify()[0] if not f.passes] == [
        "IRQ 103 (eth1-0): wanted 4, actual 2"
    ]
    host.changes.clear()
    keeper.keep_up(Cause.RECHECK)
    assert host.changes == []


def test_rollback_gives_no_device_the_value_of_another(host, small_machine):
    host.put({"/proc/irq/100/smp_affinity_list": 9})
    planning.apply(host, plan("", small_machine))
    eth0 = small_machine.devices[0]
    replace_device(host, eth0, None)
    machines.write_device(eth0._replace(address="0000:09:00.0"), host.root, "5")
    reconciler.restore(host)
    assert host.read("/proc/irq/100/smp_affinity_list") == "5"


def test_a_late_device_gets_the_pool_and_the_routes_that_awaited_it(host, small_machine):
    text = STEER + "pool.feed=1 l3 in os=eth7\n[epyc_irq]\nmatch=eth7\ncpus=pool:feed"
    keeper = Keeper(host, planning.profile(text), lambda _: None)
    keeper.apply()
    assert "'os=eth7' selects nothing" in problems(keeper.plan)
    machines.write_device(with_device(small_machine, "eth7", 1, 1).devices[-1], host.root, "0-15")
    keeper.keep_up(Cause.RECHECK)
    findings, remaining = keeper.verify()
    assert not remaining and all(finding.passes for finding in findings)
    assert host.pool_cpus("feed") == "6-7,14-15"
    assert (
        host.read("/proc/irq/108/smp_affinity_list"),
        host.systemd.irqbalance["ActiveState"],
    ) == (
        "6",
        "inactive",
    )


def test_irqbalance_is_stopped_again_and_its_moves_are_undone(host):
    said = []
    keeper = start(host, "[epyc_irq]", said.append)
    host.systemd.start_irqbalance()
    host.put({"/proc/irq/100/smp_affinity_list": 7})
    assert "irqbalance: wanted suspended, actual running" in failures(keeper)
    keeper.keep_up()
    assert failures(keeper) == [] and "is stopped again" in said[0].message
    reconciler.restore(host)
    assert ("systemd", "Reload") not in host.changes


@pytest.mark.parametrize("later", ["", "ttyS0,other"])
def test_a_legacy_line_is_restored_whatever_its_handlers_are_by_then(host, later):
    actions, affinity = "/sys/kernel/irq/4/actions", "/proc/irq/4/smp_affinity_list"
    host.put({affinity: "3-9", actions: "ttyS0", "/sys/kernel/irq/4/hwirq": 4})
    keeper = start(host, "[epyc_irq]")
    assert host.read(affinity) != "3-9"
    host.put({actions: later})
    keeper.keep_up(Cause.RECHECK)
    assert (reconciler.restore(host), host.read(affinity)) == ([], "3-9")


@pytest.mark.parametrize(
    ("match", "names"), [("eth[!0]", {"eth1"}), ("eth[0,1] !eth[!0]", {"eth0"})]
)
def test_a_glob_may_exclude_characters(small_machine, match, names):
    assert {route.device_name for route in plan(f"match={match}", small_machine).of(Route)} == names


@pytest.mark.parametrize(("queues", "cpus"), [(16, {8, 72}), (17, {0, 8, 16, 24, 64, 72, 80, 88})])
def test_a_large_device_uses_its_sockets_housekeeping(queues, cpus):
    routes = plan(STEER, with_device(machines.epyc(2, 4, 1, 8), "eth0", 1, queues)).of(Route)
    assert {cpu for route in routes for cpu in route.cpus} == cpus


def test_63_queues_on_a_real_nps4_machine(real_file):
    machine = with_device(source.load(str(real_file("turin-2x9555-nps4.xml"))), "big0", 1, 63)
    assert max(Counter(targets(plan(STEER, machine), "big0")).values()) == 8


def test_verify_covers_the_thread_of_an_irq(host):
    host.add_thread(60, "irq/100-eth0-0", {9}, "", KERNEL_THREAD)
    keeper = start(host, "[epyc_irq]")
    assert (host.affinity(60), failures(keeper)) == ({0}, [])
    host.set_affinity(60, {0, 7})
    assert failures(keeper) == [
        "IRQ 100 (eth0-0): wanted 0, actual 0,7 (its thread may run on those CPUs)"
    ]


def test_confine_puts_back_the_threads_of_managed_irqs_or_reports_them(make_host, small_machine):
    host = make_host(small_machine, "6.12")
    for thread, irq, cpu in ((60, 106, 4), (61, 107, 7)):
        host.add_thread(thread, f"irq/{irq}-nvme0q1", {cpu}, "", KERNEL_THREAD)
        host.pins[thread] = host.cpus_online  # The kernel placed it, so it has no pin.
        host.put({f"/proc/irq/{irq}/smp_affinity_list": cpu})
    keeper = start(host, "[epyc_partition]\nisolation=confine\n[epyc_irq]")
    causes = [f.cause for f in keeper.verify()[0] if f.state is State.FIXED]
    assert host.affinity(60) == {4} and ["cannot be put" in cause for cause in causes] == [
        False,
        True,
    ]
    reconciler.restore(host)
    assert (host.affinity(60), host.affinity(61)) == ({4}, {7})
