"""IRQ routing while devices change."""

import pytest

from tests.emulator.shapes import (
    E1000E_NIC,
    E1000E_PCI,
    ODD_NODES,
    REMAPPED,
    VIRTIO_NIC,
    VIRTIO_PCI,
)

from .expect import NODE0, NODE1, e1000e_queues, is_spread, virtio_queues


def without(irqs, queues):
    return {name: cpus for name, cpus in irqs.items() if name not in queues}


def rebind(driver, address):
    folder = f"/sys/bus/pci/drivers/{driver}"
    return f"echo {address} >{folder}/unbind; echo {address} >{folder}/bind; udevadm settle"


@pytest.mark.sampled("bullseye", "trixie")
def test_devices_are_followed_and_no_other_irq_moves(server):
    server.run(f"ip link set {E1000E_NIC} down; {rebind('e1000e', E1000E_PCI)}")
    server.activate("epyc-throughput")
    # An administrator's own change, which no event of another device may undo.
    server.run(f"echo 13 >/proc/irq/{server.irq_number('rtc0')}/smp_affinity_list")
    settled = server.get("irqs")
    assert e1000e_queues(settled) == {}

    def expect(queues_of, cpus):
        irqs = server.eventually("irqs", lambda irqs: is_spread(queues_of(irqs), cpus))
        assert (
            without(irqs, queues_of(irqs)).items() >= without(settled, queues_of(settled)).items()
        )
        settled.clear()
        settled.update(irqs)

    server.run(f"ip link set {E1000E_NIC} up")
    expect(e1000e_queues, NODE1)
    server.run(rebind("virtio-pci", VIRTIO_PCI))
    expect(virtio_queues, NODE0)
    server.plug_nvme()
    irqs = server.eventually("irqs", lambda irqs: irqs["nvme0q0"] in [[cpu] for cpu in NODE1])
    assert irqs.items() >= settled.items()
    [error] = server.verify_errors().splitlines()
    assert "(rtc0): wanted" in error
    # The routes of a new daemon are those that grew here, not a fresh spread.
    server.run("systemctl restart tuned")
    assert without(server.get("irqs"), ["rtc0"]) == without(irqs, ["rtc0"])
    server.verify()


@pytest.mark.sampled("bookworm")
def test_a_reconfigured_nic_is_routed_again(server):
    server.activate("epyc-throughput")
    routed = server.get("irqs")
    queue = next(iter(virtio_queues(routed)))
    # Many drivers set affinities of their own at a new MTU. This one does not, so we stand in.
    server.run(
        f"echo 12 >/proc/irq/{server.irq_number(queue)}/smp_affinity_list; ip link set {VIRTIO_NIC} mtu 1400"
    )
    server.eventually("irqs", lambda irqs: irqs == routed)


@pytest.mark.sampled("trixie")
def test_a_reset_that_keeps_the_irq_numbers_is_followed(server):
    server.plug_nvme()
    server.activate("epyc-throughput")
    routed, number = server.get("irqs")["nvme0q0"], server.irq_number("nvme0q0")
    server.run("""
        systemctl kill -s STOP tuned; echo 1 >/sys/class/nvme/nvme0/reset_controller
        udevadm settle
    """)
    assert server.irq_number("nvme0q0") == number and server.get("irqs")["nvme0q0"] != routed
    server.run("systemctl kill -s CONT tuned")
    server.eventually("irqs", lambda irqs: irqs["nvme0q0"] == routed)


@pytest.mark.sampled("trixie")
def test_names_resolve_to_devices_and_a_missing_one_fails_verify(server):
    server.plug_nvme()
    server.run(f"""
        ip link add bond7 type bond; ip link set {VIRTIO_NIC} down; ip link set {VIRTIO_NIC} master bond7
        ip link add link bond7 name vlan5 type vlan id 5
        ip link add br5 type bridge; ip link set vlan5 master br5
    """)
    server.child(
        "epyc-throughput",
        """
        [bridge]
        type=epyc_irq
        match=br5
        cpus=l3:1
        [disks]
        type=epyc_irq
        match=nvme0n1
        cpus=l3:0
        spread=none
        [feed]
        type=epyc_irq
        match=feed0
        node=0
        """,
    )
    assert "[feed] match: 'feed0' finds no device" in server.profile("mine")
    assert "'feed0' finds no device" in server.verify_errors()
    irqs = server.get("irqs")
    assert is_spread(virtio_queues(irqs), [4, 5, 6, 7])
    assert irqs["nvme0q0"] == [0, 1, 2, 3]
    assert is_spread(e1000e_queues(irqs), NODE1)
    server.run(
        f"ip link set {E1000E_NIC} down; ip link set {E1000E_NIC} name feed0; ip link set feed0 up"
    )
    server.eventually("irqs", lambda irqs: is_spread(e1000e_queues(irqs, "feed0"), NODE0))
    server.verify()
    assert server.run("tuned-epyc cpus os=br5") == "0-7"


@pytest.mark.sampled("bookworm")
def test_rollback_follows_the_device_when_numbers_are_reused(quiet_server):
    server = quiet_server
    irqs = server.get("irqs")
    owners = {
        **dict.fromkeys(virtio_queues(irqs), "1-2"),
        **dict.fromkeys(e1000e_queues(irqs), "9-10"),
    }
    numbers = {name: server.irq_number(name) for name in owners}
    server.run(
        "; ".join(
            f"echo {cpus} >/proc/irq/{numbers[name]}/smp_affinity_list"
            for name, cpus in owners.items()
        )
    )
    before = server.get("irqs")
    server.profile("epyc-latency")
    # Both come back before the daemon looks, the later one first, so they swap numbers.
    first, second = ("virtio-pci", VIRTIO_PCI), ("e1000e", E1000E_PCI)
    if numbers[min(virtio_queues(irqs))] > numbers[min(e1000e_queues(irqs))]:
        first, second = second, first
    server.run(f"""
        systemctl kill -s STOP tuned; cd /sys/bus/pci/drivers
        echo {first[1]} >{first[0]}/unbind; echo {second[1]} >{second[0]}/unbind
        echo {second[1]} >{second[0]}/bind; echo {first[1]} >{first[0]}/bind
        udevadm settle; ip link set {E1000E_NIC} up; systemctl kill -s CONT tuned
    """)
    server.eventually("irqs", lambda irqs: is_spread(e1000e_queues(irqs), [8, 9, 10, 11]))
    assert {server.irq_number(name) for name in e1000e_queues(irqs)} & {
        numbers[name] for name in virtio_queues(irqs)
    } or {server.irq_number(name) for name in virtio_queues(irqs)} & {
        numbers[name] for name in e1000e_queues(irqs)
    }
    server.off()
    assert server.get("irqs") == before


@pytest.mark.sampled("bullseye")
def test_a_link_that_was_down_keeps_its_originals(quiet_server):
    server = quiet_server
    before = server.state("irqs")
    server.profile("epyc-throughput")
    server.run(f"ip link set {E1000E_NIC} down; sleep 2; ip link set {E1000E_NIC} up")
    server.eventually("irqs", lambda irqs: is_spread(e1000e_queues(irqs), NODE1))
    server.off()
    server.assert_restored(before)
    # This guest has no interrupt remapping, so a move may still be waiting as the link goes down.
    server.profile("epyc-throughput")
    server.run(f"ip link set {E1000E_NIC} down; tuned-adm off; ip link set {E1000E_NIC} up")
    server.run("tuned-epyc restore")
    server.assert_restored(before)


@pytest.mark.sampled("bullseye")
def test_a_device_that_came_during_steering_gets_the_original_default(quiet_server):
    server = quiet_server
    server.profile("epyc-latency")
    server.plug_nvme()
    server.eventually("irqs", lambda irqs: irqs["nvme0q0"] in ([8], [9], [10], [11]))
    server.off()
    assert server.get("irqs")["nvme0q0"] in (NODE0, NODE1, NODE0 + NODE1)


@pytest.mark.sampled("bookworm")
def test_nodes_without_memory_or_cpus(boot, release):
    server = boot(release, ODD_NODES)
    server.variables("epyc-hpc", hugepages_per_node=8)
    server.activate("epyc-hpc")
    assert server.get("pages")["2M"] == {"0": 8, "2": 8, "3": 8}
    [device] = [d for d in server.json("topology")["devices"] if d["address"] == E1000E_PCI]
    home = int(server.run(f"cat /sys/bus/pci/devices/{E1000E_PCI}/numa_node"))
    assert device["node"] == home
    node_cpus = server.run(f"tuned-epyc cpus numa:{home}").split("-")
    assert is_spread(
        e1000e_queues(server.get("irqs")), range(int(node_cpus[0]), int(node_cpus[1]) + 1)
    )
    server.child("epyc-hpc", "[epyc_hugepages]\nnode.4=3\nnode.1=2")
    assert "node 1 has no memory here; nodes 0,2-4 do" in server.profile("mine")
    assert "node 1 has no memory" in server.verify_errors()
    assert server.get("pages")["2M"] == {"0": 8, "2": 8, "3": 8}
    server.child("epyc-hpc", "[epyc_hugepages]\nnode.4=3")
    server.activate("mine")
    assert server.get("pages")["2M"] == {"0": 8, "2": 8, "3": 8, "4": 3}
    assert [finding["id"] for finding in server.json("doctor")["findings"]] == ["memoryless-node"]
    server.off()
    assert server.get("pages")["2M"] == {}


def test_more_irqs_than_a_cpu_has_vectors(boot):
    server = boot("trixie", REMAPPED)
    server.run("systemctl stop irqbalance")
    requested = "cat /proc/irq/*/smp_affinity_list"
    before = server.run(requested)

    def delivered_to():
        irqs = "$(ls /sys/bus/pci/devices/0000:82:00.0/msi_irqs)"
        return server.run(
            f"for n in {irqs}; do cat /proc/irq/$n/effective_affinity_list; done"
        ).split()

    # Each node has one CPU for housekeeping.
    assert "IRQs of 0000:82:00.0 go to other nodes" in server.profile("epyc-latency")
    server.verify()
    cpus = delivered_to()
    assert set(cpus) == {"0", "2"} and cpus.count("0") > len(cpus) / 2 == 128
    server.variables("epyc-latency", irq_cpus=0)
    assert "did not fit on CPUs 0" in server.profile("epyc-latency")
    assert delivered_to() == cpus
    server.off()
    said = server.profile("epyc-latency")
    assert "did not fit on CPUs 0" in said and "CPUs 0 have no free vector" in said
    assert "did not fit on CPUs 0" in server.verify_errors()
    server.off()
    assert server.run(requested) == before
