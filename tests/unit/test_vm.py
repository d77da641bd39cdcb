import random
from xml.etree import ElementTree

import pytest

from tests.support import machines
from tests.support.domains import pins
from tests.support.machines import G, M, write_tree
from tuned_epyc.errors import FitError
from tuned_epyc.host import libvirt
from tuned_epyc.policy import planner
from tuned_epyc.workloads.vms import spare_memory
from tuned_epyc.workloads.vms.model import Bank, Demand, GuestCell
from tuned_epyc.workloads.vms.placer import Placer, Room

EXISTING = """<domain type="kvm" xmlns:qemu="http://libvirt.org/schemas/domain/qemu/1.0">
  <name>db</name>
  <!-- keep me -->
  <memory unit="GiB">4</memory>
  <memoryBacking><locked/></memoryBacking>
  <vcpu cpuset="0-1">4</vcpu>
  <cputune><shares>2048</shares><vcpupin vcpu="0" cpuset="1,9"/></cputune>
  <numatune><memory mode="strict" nodeset="0"/></numatune>
  <os><type arch="x86_64" machine="q35">hvm</type></os>
  <cpu mode="custom"><model>EPYC</model>
    <numa><cell id="0" cpus="0-3" memory="4" unit="GiB" memAccess="shared"/></numa>
  </cpu>
  <qemu:commandline><qemu:arg value="-s"/></qemu:commandline>
</domain>"""


@pytest.fixture(scope="module")
def milan(tmp_path_factory):
    return write_tree(machines.two_7713s(), tmp_path_factory.mktemp("milan"))


def cores(*spans):
    return [cpu for span in spans for core in span for cpu in (core, core + 128)]


def test_one_vm_on_the_whole_machine(place, milan):
    [vm] = place("--machine", milan, "--vcpus", 256, "--memory", "200G", "--cpus", "all")
    assert pins(vm) == cores(range(128)) and pins(vm)[:3] == [0, 128, 1]
    assert vm.find("cpu/topology").attrib == {
        "sockets": "2",
        "dies": "8",
        "cores": "8",
        "threads": "2",
    }
    assert [(c.get("cpus"), c.get("memory")) for c in vm.iter("cell")] == [
        ("0-127", "104857600"),
        ("128-255", "104857600"),
    ]
    assert [sibling.get("value") for sibling in vm.iter("sibling")] == ["10", "32", "32", "10"]
    assert [node.get("nodeset") for node in vm.find("numatune")] == ["0-1", "0", "1"]
    assert vm.find("cpu/feature").get("name") == "topoext" and vm.find("devices/iommu") is not None


def test_housekeeping_is_kept_back(place, milan):
    [vm] = place("--machine", milan, "--vcpus", 240, "--memory", "200G")
    assert pins(vm) == cores(range(4, 64), range(68, 128))
    assert vm.find("cputune/emulatorpin").get("cpuset") == "0-3,64-67,128-131,192-195"


@pytest.mark.parametrize("count", [2, 4, 16])
def test_equal_vms_fill_the_machine_in_order(place, milan, count):
    each = 128 // count
    vms = place(
        "--machine",
        milan,
        "--vcpus",
        2 * each,
        "--memory",
        "16G",
        "--count",
        count,
        "--cpus",
        "all",
    )
    assert [*map(pins, vms)] == [cores(range(n * each, (n + 1) * each)) for n in range(count)]
    assert [vm.find("numatune/memory").get("nodeset") for vm in vms] == sorted("01" * (count // 2))
    assert all(vm.find("cpu/numa") is None for vm in vms)


def test_memory_decides_the_node_too(place, milan):
    vms = place("--machine", milan, "--vcpus", 4, "--memory", "200G", "--count", 2)
    assert [vm.find("numatune/memory").get("nodeset") for vm in vms] == ["0", "1"]
    [wide] = place("--machine", milan, "--vcpus", 4, "--memory", "400G")
    assert len(wide.findall("cpu/numa/cell")) == 2


def test_under_confine_a_vm_joins_its_pool(place, command, milan):
    planned = (
        "--machine",
        milan,
        "--profile",
        "epyc-virtual-host",
        "--set",
        "epyc_isolation=confine",
    )
    [vm] = place(*planned, "--set", "epyc_hugepages_per_node=8", "--vcpus", 3, "--memory", "8G")
    assert vm.findtext("resource/partition") == "/epyc/isolated"
    assert (pins(vm), vm.find("cputune/emulatorpin").get("cpuset")) == ([8, 9, 10], "8-10,136-138")
    assert vm.find("memoryBacking/hugepages/page").get("size") == "1048576"
    assert "both pool CPUs and housekeeping" in command(
        "vm", *planned, "--vcpus", 16, "--memory", "1G", "--cpus", "l3:0", status=2
    )


def test_into_keeps_all_else(place, command, host, tmp_path):
    (tmp_path / "db.xml").write_text(EXISTING)
    host.put({"/etc/libvirt/qemu/db.xml": EXISTING})
    [vm] = place("--into", tmp_path / "db.xml")
    assert pins(vm) == [2, 10, 3, 11] and "cpuset" not in vm.find("vcpu").attrib
    text = command("vm", "--into", tmp_path / "db.xml")
    for kept in (
        "<!-- keep me -->",
        "<locked />",
        "<shares>2048<",
        "<model>EPYC<",
        'memAccess="shared"',
        "<qemu:arg ",
    ):
        assert kept in text
    (tmp_path / "db.xml").write_text(text)
    assert command("vm", "--into", tmp_path / "db.xml") == text


def test_fewer_vcpus_take_their_pins_and_schedulers_along(make_host, place, command, tmp_path):
    host = make_host(machines.with_nodes(machines.epyc(), {0: {"hugepages": {G: 6}}}))
    tuning = "<iothreadpin iothread='1' cpuset='7'/><vcpusched vcpus='3' scheduler='batch'/>"
    tuning += "<vcpusched vcpus='1-2' scheduler='idle'/>"
    text = EXISTING.replace("<cputune>", f"<iothreads>1</iothreads><cputune>{tuning}")
    (tmp_path / "db.xml").write_text(text)
    [vm] = place("--into", tmp_path / "db.xml", "--vcpus", 2)
    assert [child.tag for child in vm.find("memoryBacking")] == ["locked", "hugepages"]
    assert vm.find("cputune/iothreadpin").get("cpuset") == "0,8"
    assert [sched.get("vcpus") for sched in vm.iter("vcpusched")] == ["1"]
    host.put({"/etc/libvirt/qemu/db.xml": ElementTree.tostring(vm, "unicode")})
    assert [claim.cpus for claim in libvirt.claims(host)] == [set(pins(vm))]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<os>", "<devices><memory model='dimm'/></devices><os>", "must fit in one node"),
        ("q35", "pc", "need a q35 machine"),
    ],
)
def test_into_refuses_what_would_go_wrong(command, milan, tmp_path, old, new, message):
    (tmp_path / "db.xml").write_text(EXISTING.replace(old, new))
    words = "--machine", milan, "--into", tmp_path / "db.xml", "--vcpus", 256, "--cpus", "all"
    assert message in command("vm", *words, status=2)


def test_pages_without_a_size_have_the_hosts_default(host):
    domain = EXISTING.replace("<locked/>", "<hugepages/>")
    host.put({"/etc/libvirt/qemu/db.xml": domain, "/proc/meminfo": "Hugepagesize:  1048576 kB"})
    assert [claim.banks for claim in libvirt.claims(host)] == [(Bank(4 * G, G, {0}),)]


def test_other_domains_keep_their_cpus_and_pages(make_host, place, command):
    host = make_host(
        machines.with_nodes(machines.epyc(), {n: {"hugepages": {G: 6}} for n in (0, 1)})
    )
    backing = "<hugepages><page size='1' unit='G'/></hugepages>"
    host.put({"/etc/libvirt/qemu/db.xml": EXISTING.replace("<locked/>", backing)})
    assert pins(place("--vcpus", 2, "--memory", "2G", "--cpus", "numa:0 ~core:0")[0]) == [2, 10]
    assert place("--vcpus", 2, "--memory", "3G")[0].find("numatune/memory").get("nodeset") == "1"
    odd = command("vm", "--vcpus", 2, "--memory", "512M", status=2)
    assert "512M is no whole number of 1G pages" in odd
    refusal = command("vm", "--vcpus", 2, "--memory", "9G", status=2)
    assert (
        "node 0: 2 cores (2-3,10-11), 2G in 1G pages; node 1: 3 cores (5-7,13-15), 6G in 1G pages"
        in refusal
    )
    assert place("--vcpus", 2, "--memory", "9G", "--no-hugepages")[0].find("memoryBacking") is None


def test_a_name_stays_text(place, host):
    assert place("--vcpus", 2, "--memory", "1G", "--name", "a<b&c")[0].findtext("name") == "a<b&c"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--vcpus 0 --memory 1G", "--vcpus '0': write a whole number from 1 to 8192"),
        ("--vcpus 2 --memory 4096", "--memory '4096': write a size with its unit"),
        ("--vcpus 2", "give --vcpus and --memory"),
        ("--vcpus 2 --memory 1G --count 7", "vm7: 2 vCPUs (1 core) with 1G do not fit"),
        ("--into /dev/null", "not well-formed"),
        ("--into web1", "there is no file 'web1'; write one with virsh dumpxml"),
    ],
)
def test_refusals(host, command, words, message):
    assert message in command("vm", *words.split(), status=2)


@pytest.mark.parametrize("seed", range(60))
def test_placements_never_overlap_or_overdraw(seed):
    rng = random.Random(seed)
    machine = machines.random_machine(rng)
    layout, spare = (
        planner.default_layout(machine),
        spare_memory.after_claims(machine, {}, None, []),
    )
    placer, used = Placer(Room(machine, layout, machine.cpus, spare)), set()
    for _ in range(8):
        vcpus, memory = rng.randint(1, max(1, len(machine.cpus) // 3)), rng.randint(2, 90000) * M
        try:
            cell = GuestCell(tuple(range(vcpus)), (Bank(memory, None),))
            placement = placer.improve(Demand("vm", (cell,)), None, frozenset())
        except FitError:
            continue
        assert (len(set(placement.cpus)), placement.memory) == (vcpus, memory)
        touched = {core for core in machine.cores if core & set(placement.cpus)}
        assert len(touched) * placement.threads == vcpus and not touched & used
        used |= touched
        for cell in placement.cells:
            spare[cell.node, 0] -= cell.memory
            assert cell.cpus and set(cell.cpus) <= machine.node_by_id[cell.node].cpus
            assert cell.memory > 0 and spare[cell.node, 0] > -2 * M
