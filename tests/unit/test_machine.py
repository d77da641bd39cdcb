import gzip
import random
import re

import pytest

from tests.support import debian, machines, planning
from tests.support.machines import G, link, put
from tuned_epyc.errors import InputError
from tuned_epyc.machine import lstopo, source, zen
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.machine.model import Device, Irq
from tuned_epyc.policy import selectors
from tuned_epyc.policy.settings import Route

# Sockets, nodes, L3s and CPUs.
SHAPES = {
    "naples-2x7551.xml": (2, 8, 16, 128),
    "genoa-2x9354.xml": (2, 2, 16, 128),
    "turin-2x9555-nps4.xml": (2, 8, 16, 256),
    "vm-rome-7452-azure-d96a.xml": (2, 12, 12, 96),
    "vm-milan-160sockets-ovh.xml": (160, 1, 160, 160),
    "cpuid-genoa-2x9654.v3.xml": (2, 1, 24, 384),
    "sysfs-naples-2x7451.tar.gz": (2, 8, 16, 96),
    "sysfs-odd-no-l3-buggy-numa.tar.bz2": (2, 8, 0, 8),
    "sysfs-odd-offline-cpu0-node0.tar.bz2": (2, 1, 2, 17),
    "sysfs-odd-offline-cpus.tar.bz2": (4, 1, 4, 12),
    "sysfs-xeon-cpuless-nodes.tar.xz": (2, 8, 2, 112),
}


@pytest.mark.parametrize("name", SHAPES)
def test_real_shapes(real_file, name):
    machine = source.load(str(real_file(name)))
    assert (
        tuple(map(len, (machine.packages, machine.nodes, machine.l3s, machine.cpus)))
        == SHAPES[name]
    )


def test_real_details(real_file):
    def load(name):
        return source.load(str(real_file(name)))

    naples, turin = load("naples-2x7551.xml"), load("turin-2x9555-nps4.xml")
    assert [naples.nodes[0].distance(n) for n in (0, 1, 4)] == [10, 16, 32]
    assert [turin.nodes[5].distance(n) for n in (5, 4, 0)] == [10, 12, 32]
    assert (zen.generation(turin.processor).march, zen.numa_mode(turin)) == ("znver5", "NPS4")
    assert zen.numa_mode(load("vm-rome-7452-azure-d96a.xml")) == "L3 as NUMA"
    assert {device.node for device in load("vm-milan-7r13-aws-hpc6a.xml").devices} == {None}
    assert [node.id for node in load("sysfs-odd-sparse-nodes.tar.bz2").nodes] == [
        0,
        1,
        2,
        33,
        34,
        45,
        72,
        73,
    ]
    assert "spans nodes" in load("sysfs-xeon-cpuless-nodes.tar.xz").warnings[0]
    assert "several nodes claim" in load("sysfs-odd-no-l3-buggy-numa.tar.bz2").warnings[0]
    assert "are in no node" in load("sysfs-odd-offline-cpu0-node0.tar.bz2").warnings[-1]


def test_a_tree_reads_back_as_the_machine_that_wrote_it(small_machine, tmp_path):
    read = source.load(str(machines.write_tree(small_machine, tmp_path)))
    assert (
        read._replace(
            devices=tuple(d._replace(epoch="", allocation=0, links=()) for d in read.devices)
        )
        == small_machine
    )


def lstopo_file(*flags):
    shape = "pack:2 [numa(memory=8GiB)] l3:2 core:2 pu:2"
    return debian.hwloc("lstopo-no-graphics", "-i", shape, "--of", "xml", *flags).stdout


@pytest.mark.parametrize("flags", [(), ("--export-xml-flags", "1")])
def test_lstopo_formats(flags):
    text = lstopo_file(*flags)
    machine = lstopo.parse(text.encode())
    assert [pack(l3) for l3 in machine.l3s] == ["0-3", "4-7", "8-11", "12-15"]
    assert [(pack(node.cpus), node.memory) for node in machine.nodes] == [
        ("0-7", 8 * G),
        ("8-15", 8 * G),
    ]
    for saved in ("\n\n" + text, "\ufeff" + text.replace("\n", "\r\n")):
        assert lstopo.parse(saved.encode()) == machine


def test_damaged_xml_gives_a_machine_or_our_error(tmp_path):
    rng, text, path = random.Random(5), lstopo_file(), tmp_path / "machine.xml"
    spots = [match.span(1) for match in re.finditer('="([^"]*)"', text)]
    refused = 0
    for _ in range(600):
        start, end = rng.choice(spots)
        junk = rng.choice(
            ["", "-1", "x", "0x0", "9" * 30, "<", "PU", "NUMANode", "0xf...f", "nan", "0xff," * 300]
        )
        path.write_text(text[:start] + junk + text[end:])
        try:
            machine = source.load(str(path))
            planning.plan(
                "[epyc_partition]\nisolation=steer\n[epyc_hugepages]\nper_node=1", machine
            )
        except InputError:
            refused += 1
    assert 50 < refused < 550


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not well-formed"),
        (b"<domain/>", "no lstopo file"),
        (b'<!DOCTYPE a [<!ENTITY b "c">]><a/>', "entities"),
        (b"<a>" * 100 + b"</a>" * 100, "nests past the limit"),
        (None, "past the limit of 32 MiB"),
    ],
)
def test_files_that_are_refused(tmp_path, content, message):
    with open(tmp_path / "file", "wb") as file:
        file.truncate(1 << 33) if content is None else file.write(content)
    with pytest.raises(InputError, match=message):
        source.load(str(tmp_path / "file"))


def test_stacked_devices_resolve_to_hardware(small_machine, tmp_path):
    root, virtual = machines.write_tree(small_machine, tmp_path), "sys/devices/virtual"
    for upper, lowers in {"bond0": ["eth0", "eth1"], "vlan5": ["bond0"], "br0": ["vlan5"]}.items():
        link(root, f"sys/class/net/{upper}", f"{virtual}/net/{upper}")
        put(root, {f"{virtual}/net/{upper}/lower_{lower}": "" for lower in lowers})
    link(root, "sys/class/nvme/nvme0", "sys/devices/pci0000:00/0000:03:00.0/nvme/nvme0")
    link(root, "sys/class/block/nvme7n1", f"{virtual}/nvme-subsystem/nvme-subsys7/nvme7n1")
    link(root, "sys/class/block/dm-0", f"{virtual}/block/dm-0")
    put(
        root,
        {
            f"{virtual}/nvme-subsystem/nvme-subsys7/nvme0": "",
            f"{virtual}/block/dm-0/slaves/nvme7n1": "",
            f"{virtual}/block/dm-0/dm/name": "data",
        },
    )
    names = [set(device.names) for device in source.load(str(root)).devices]
    assert names == [
        {"eth0", "bond0", "vlan5", "br0"},
        {"eth1", "bond0", "vlan5", "br0"},
        {"nvme0", "nvme0n1", "nvme7n1", "dm-0", "data"},
    ]


def test_a_volume_on_a_partition_of_a_multipath_disk(small_machine, tmp_path):
    root, subsystem = (
        machines.write_tree(small_machine, tmp_path),
        "sys/devices/virtual/nvme-subsystem/s",
    )
    link(root, "sys/class/nvme/nvme0", "sys/devices/pci0000:00/0000:03:00.0/nvme/nvme0")
    link(root, "sys/class/block/nvme7n1p2", f"{subsystem}/nvme7n1/nvme7n1p2")
    link(root, "sys/class/block/dm-0", "sys/devices/virtual/block/dm-0")
    put(root, {f"{subsystem}/nvme0": "", "sys/class/block/nvme7n1p2/partition": 2})
    put(root, {"sys/class/block/dm-0/slaves/nvme7n1p2": ""})
    assert "dm-0" in source.load(str(root)).devices[2].names


def test_a_synthetic_nic_stands_for_its_virtual_function(small_machine, tmp_path):
    root = machines.write_tree(small_machine, tmp_path)
    link(root, "sys/class/net/eth9", "sys/devices/LNXSYSTM:00/VMBUS:01/000d3a/net/eth9")
    link(root, "sys/class/net/br0", "sys/devices/virtual/net/br0")
    put(root, {"sys/class/net/eth9/lower_eth1": "", "sys/class/net/br0/lower_eth9": ""})
    machine = source.load(str(root))
    for name in ("eth9", "br0"):
        assert selectors.parse(f"os={name}").select(machine) == machine.nodes[1].cpus


@pytest.mark.parametrize("number", [255, 103])
def test_an_idle_device_takes_no_other_devices_irq(small_machine, tmp_path, number):
    eth1 = small_machine.devices[1]
    eth1 = eth1._replace(irqs=(eth1.irqs[0]._replace(number=number),))
    idle = Device("0000:00:01.0", 0, small_machine.cpus, drivers=("vfio-pci",))
    root = machines.write_tree(small_machine._replace(devices=(idle, eth1)), tmp_path)
    put(root, {f"sys/bus/pci/devices/{idle.address}/irq": number})
    put(root, {"sys/kernel/irq/103/chip_name": "IR-PCI-MSIX-0000:02:00.0"})
    assert [len(device.irqs) for device in source.load(str(root)).devices] == [0, 1]


@pytest.mark.parametrize(
    ("model", "generation"), [(0xCF, 6), (0xD0, 5), (0xD7, 5), (0xD8, 6), (0xEF, 6)]
)
def test_the_late_models_of_family_1a(model, generation):
    assert zen.generation(machines.MILAN._replace(family=0x1A, model=model)).zen == generation


def devices_of(listing, machine):
    """Turns /proc/interrupts into devices. Older kernels give the PCI address within hwirq."""
    found = {}
    for number, chip, hwirq, name in re.findall(
        r"(?m)^ *(\d+):.*PCI-MSI(\S*) +(\d+)-edge +(\S.*)$", listing
    ):
        rid = int(hwirq) >> 11
        address = chip.partition("-")[2] or f"0000:{rid >> 8:02x}:{rid >> 3 & 31:02x}.{rid & 7}"
        found.setdefault(address, []).append(Irq(int(number), hwirq, name.strip()))
    for index, (address, irqs) in enumerate(found.items()):
        words = " ".join(irq.name for irq in irqs)
        names = {
            *re.findall(r"(?:ice|i40e|iavf)-(en\w+)-TxRx", words),
            *re.findall(r"(nvme\d+)q0", words),
        }
        drivers = re.findall(r"ice|i40e|iavf|mlx5|nvme|megasas", words)[:1]
        yield Device(
            address,
            index % 2,
            machine.nodes[index % 2].cpus,
            tuple(names),
            tuple(drivers),
            tuple(irqs),
        )


@pytest.mark.parametrize(
    ("name", "match", "owned"),
    [
        ("interrupts-xeon112-ice-nvme.txt.gz", "ens3f0", r"ice-ens3f0-|0000:4b:00\.0"),
        ("interrupts-xeon104-mlx5-nvme.txt.gz", "mlx5 !19:00.1", r"mlx5.*0000:19:00\.0"),
    ],
)
def test_real_interrupt_listings(real_file, tmp_path, name, match, owned):
    machine = machines.epyc(l3s=2, cores=8)
    devices = tuple(devices_of(gzip.decompress(real_file(name).read_bytes()).decode(), machine))
    machine = source.load(str(machines.write_tree(machine._replace(devices=devices), tmp_path)))
    plan = planning.plan(f"[epyc_irq]\n[nic]\ntype=epyc_irq\nmatch={match}\ncpus=l3:0", machine)
    routes = plan.of(Route)
    assert not plan.problems
    assert len({route.key for route in routes}) == sum(len(d.irqs) for d in devices) > 1000
    assert {r.name for r in routes if r.section == "nic"} == {
        r.name for r in routes if re.search(owned, r.name)
    }
    assert {r.name for r in routes if r.managed} == {
        r.name for r in routes if re.match(r"nvme\d+q[1-9]", r.name)
    }
