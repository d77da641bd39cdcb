"""Transmit maps and NAPI threads stay beside the IRQs of their queues."""

import random

import pytest

from tests.support import machines
from tests.support.kernel import KERNEL_THREAD
from tests.support.planning import failures, plan, start
from tuned_epyc.host import reconciler
from tuned_epyc.machine import source
from tuned_epyc.machine.cpuset import mask, parse, parse_mask, union
from tuned_epyc.machine.model import Link
from tuned_epyc.policy.pending import Cause
from tuned_epyc.policy.settings import Route, TransmitMaps

ETH0 = "/sys/class/net/eth0"
STEER = "[epyc_partition]\nisolation=steer\n"


def with_nic(machine, names, queues, senders):
    machine = machines.with_device(machine, "nic0", 0, len(names))
    nic = machine.devices[-1]
    irqs = tuple(irq._replace(name=name) for irq, name in zip(nic.irqs, names))
    nic = nic._replace(irqs=irqs, links=(Link("nic0", 9, queues, frozenset(senders), False),))
    return machine._replace(devices=(*machine.devices[:-1], nic))


def pairs(planned, name):
    """The senders of each transmit queue, and the CPUs of its IRQ."""
    homes = {route.name: route.cpus for route in planned.of(Route)}
    [setting] = planned.of(TransmitMaps)
    return [(parse(cpus), homes[name.format(queue)]) for queue, cpus in enumerate(setting.maps)]


def test_every_queue_of_an_mlx5_completes_in_its_senders_l3(real_file):
    genoa, name = source.load(str(real_file("genoa-2x9354.xml"))), "mlx5_comp{}@pci:0000:81:00.0"
    names = ["mlx5_async0@pci:0000:81:00.0", *map(name.format, range(63))]
    planned = plan("[epyc_irq]", with_nic(genoa, names, 63, sorted(genoa.nodes[0].cpus)[:63]))
    assert sum(any(s | home <= l3 for l3 in genoa.l3s) for s, home in pairs(planned, name)) == 63


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("ice-nic0-TxRx-{}", ["ice-0000:01:00.0:misc"]),
        ("virtio1-output.{}", ["virtio1-config", "virtio1-input.0", "virtio1-input.1"]),
        ("nic0-tx-{}", ["nic0-rx-0", "nic0-rx-1", "nic0"]),
        ("nic0-rxtx-{}", ["nic0-event-2"]),
        ("nic0-Tx-Rx-{}", ["ena-mgmnt@pci:0000:01:00.0"]),
        ("nic0-{}", []),
    ],
)
def test_the_names_that_drivers_give(name, others):
    machine = with_nic(machines.epyc(), [*others, name.format(1), name.format(0)], 2, {15})
    assert all(home <= senders for senders, home in pairs(plan("[epyc_irq]", machine), name))


@pytest.mark.parametrize("seed", range(30))
def test_every_sender_keeps_a_queue_and_the_nearest_one(seed):
    rng = random.Random(seed)
    machine, queues = machines.random_machine(rng), rng.randint(2, 40)
    senders = set(rng.sample(sorted(machine.cpus), rng.randint(1, len(machine.cpus))))
    machine = with_nic(machine, [f"nic0-TxRx-{n}" for n in range(queues)], queues, senders)
    found = pairs(plan("[epyc_irq]\n" + rng.choice(["", STEER]), machine), "nic0-TxRx-{}")
    homes = union(home for _, home in found)
    assert union(own for own, _ in found) == senders | homes
    for l3 in (l3 for l3 in machine.l3s if l3 & homes):
        assert all(home <= l3 for own, home in found if own & l3)


def test_maps_that_are_off_or_cannot_be_paired_stay():
    off = plan("[epyc_irq]", with_nic(machines.epyc(), ["nic0-0", "nic0-1"], 2, ()))
    unnamed = plan("[epyc_irq]", with_nic(machines.epyc(), ["nic0", "nic0"], 2, {1}))
    assert not off.of(TransmitMaps) and not off.notes
    assert not unnamed.of(TransmitMaps) and "its XPS maps stay" in str(unnamed.notes)


def test_maps_are_journalled_verified_and_follow_a_reset(host):
    files = [f"{ETH0}/queues/tx-{queue}/xps_cpus" for queue in range(3)]
    drivers_own = {
        f"{ETH0}/ifindex": 2,
        **{f: mask(frozenset([9 + n])) for n, f in enumerate(files)},
    }
    host.put(drivers_own)
    before = host.state()
    keeper = start(host, "[epyc_irq]")
    paired = [{0}, {2, 10, 11}, {1, 9}]
    assert [parse_mask(host.read(file)) for file in files] == paired and failures(keeper) == []
    host.put(drivers_own)
    assert "XPS maps of eth0: wanted 3 beside their IRQs" in str(failures(keeper))
    host.put({f"{ETH0}/carrier_up_count": 2})
    keeper.keep_up(Cause.RECHECK)
    assert [parse_mask(host.read(file)) for file in files] == paired
    assert (reconciler.restore(host), host.state()) == ([], before)


@pytest.mark.parametrize(("text", "cpus"), [("", [0, 2, 1]), (STEER, [0, 8, 0])])
def test_napi_threads_follow_their_irqs(host, text, cpus):
    keeper = start(host, "[epyc_irq]\n" + text)
    host.put({f"{ETH0}/threaded": 1})
    for thread, napi in ((70, 8195), (71, 8194), (72, 8193)):
        host.add_thread(thread, f"napi/eth0-{napi}", host.affinity(2), "", KERNEL_THREAD)
    keeper.keep_up()
    assert [host.affinity(n) for n in (72, 71, 70)] == [{cpu} for cpu in cpus] and not failures(
        keeper
    )
    host.set_affinity(71, {4})
    assert "napi/eth0-8194 (71) may run elsewhere" in str(failures(keeper))
    assert (reconciler.restore(host), host.affinity(70)) == ([], host.cpus_online)


def test_a_sender_gets_its_queue_back_after_it_was_offline():
    planned = plan("", machines.epyc())
    for offline, mapped in (((), range(16)), (range(8, 16), range(8)), ((), range(8))):
        machine = with_nic(machines.epyc(offline=offline), ["nic0-0", "nic0-1"], 2, mapped)
        planned = plan("[epyc_irq]", machine, planned)
    assert union(senders for senders, _ in pairs(planned, "nic0-{}")) == set(range(16))
