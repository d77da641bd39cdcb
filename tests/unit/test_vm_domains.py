"""vm --into changes placement and nothing else, and counts all that other domains hold."""

import json
import random
from xml.etree import ElementTree

import pytest

from tests.support import machines
from tests.support.domains import cells, cpus_at, domain, nodes, pins
from tests.support.machines import G, write_tree
from tuned_epyc.cli.main import main
from tuned_epyc.host import libvirt

PROFILE = "--profile", "epyc-virtual-host"
CONFINE = *PROFILE, "--set", "epyc_isolation=confine"
PAGES = *PROFILE, "--set", "epyc_hugepages_per_node=16"
ADDRESS = "domain='0x0000' bus='0xc1' slot='0x00' function='0x0'"
GPU = f"<hostdev mode='subsystem' type='pci'><source><address {ADDRESS}/></source>%s</hostdev>"
FUNCTION = f"<interface type='hostdev'><source><address type='pci' {ADDRESS}/></source></interface>"
MACVTAP = "<interface type='direct'><source dev='eth1' mode='passthrough'/></interface>"
EXPANDERS = "<controller type='pci' index='0' model='pcie-root'/>" + "".join(
    f"<controller type='pci' index='{n + 1}' model='pcie-expander-bus'>"
    f"<target busNr='{200 + 20 * n}'><node>{n}</node></target></controller>"
    for n in (0, 1)
)
DIMM = (
    "<maxMemory slots='4' unit='GiB'>64</maxMemory><devices><memory model='dimm'>"
    "<source><nodemask>1</nodemask></source>"
    "<target><size unit='GiB'>1</size><node>0</node></target></memory></devices>"
)
REALTIME = "<cputune><vcpusched vcpus='0-3' scheduler='fifo' priority='1'/></cputune>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Two nodes of 64G, with CPUs 0-15 and 16-31 in L3s of 4 cores. Node 1 has a device."""
    machine = machines.epyc(l3s=4, cores=4, threads=1)
    machine = machines.with_device(machine, "eth1", 1, 0, address="0000:c1:00.0")
    return "--machine", write_tree(machine, tmp_path_factory.mktemp("server"))


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (folder := tmp_path / "domains").mkdir(exist_ok=True)
        path = folder / f"{ElementTree.fromstring(text).findtext('name')}.xml"
        path.write_text(text)
        return path

    return save


@pytest.fixture
def into(place, server, saved):
    return lambda text, *words: place(*server, "--into", saved(text), *words)[0]


@pytest.fixture
def report(command, server):
    return lambda *words: json.loads(command("vm", "--json", *server, *words))["vms"]


@pytest.mark.parametrize("device", [GPU % "", FUNCTION, MACVTAP])
def test_a_vm_goes_to_the_node_of_its_device(into, device):
    placed = into(domain(f"<devices>{device}</devices>"))
    assert (nodes(placed), pins(placed)) == ("1", [20, 21, 22, 23])


def test_a_vm_says_why_it_is_not_beside_its_device(report, saved):
    path = saved(domain(f"<devices>{GPU % ''}</devices>"))
    [vm] = report("--into", path, "--cpus", "numa:0")
    assert "away from a device on node 1" in vm["notes"][0]
    [vm] = report("--into", saved(path.read_text().replace("0xc1", "0xc2")))
    assert "0000:c2:00.0: this machine does not have it" in vm["notes"][0]


def test_a_device_chooses_among_the_cpus_of_vms(place, server):
    words = *server, *PROFILE, "--vcpus", 1, "--memory", "1G", "--count", 15, "--cpus"
    for selector in ("pci=0000:c1:00.0", "os=eth1"):
        placed = place(*words, selector)
        assert {cpu for vm in placed for cpu in pins(vm)} == set(range(17, 32))


def test_cells_stay_and_each_follows_the_devices_of_its_bus(into):
    port = "<controller type='pci' index='3' model='pcie-root-port'><address type='pci' bus='1'/></controller>"
    gpu = GPU % "<address type='pci' bus='0x03'/>"
    placed = into(
        domain(f"{cells(('0-1', 1), ('2-3', 3))}<devices>{EXPANDERS}{port}{gpu}</devices>")
    )
    assert [(c.get("cpus"), c.get("memory")) for c in placed.iter("cell")] == [
        ("0-1", "1"),
        ("2-3", "3"),
    ]
    assert placed.find("numatune/memnode[@cellid='0']").get("nodeset") == "1"


def test_cells_on_one_node_share_an_l3_that_holds_them(into):
    assert pins(into(domain(cells(("0-1", 2), ("2-3", 2))), "--cpus", "2-7")) == [4, 5, 6, 7]


def test_a_balloon_stays(into):
    ballooned = "<memory unit='GiB'>32</memory><currentMemory unit='GiB'>4</currentMemory>"
    for words in ((), ("--memory", "16G")):
        current = into(domain(memory=ballooned), *words).find("currentMemory")
        assert (current.text, current.get("unit")) == ("4", "GiB")


def test_hugepages_stay_and_those_that_are_missing_are_said(report, saved):
    pages = "<memoryBacking><hugepages><page size='1' unit='G' nodeset='0'/></hugepages></memoryBacking>"
    path = saved(domain(pages + cells(("0-3", 4), more="memAccess='shared'")))
    [vm] = report(*PROFILE, "--into", path)
    assert '<page size="1" unit="G" nodeset="0" />' in vm["xml"] and vm["page_size"] == G
    assert "needs 4 1G pages, and none are reserved" in vm["notes"][0]


def test_a_memory_limit_keeps_its_margin(into):
    limited = domain("<memtune><hard_limit unit='GiB'>5</hard_limit></memtune>")
    assert into(limited, "--memory", "16G").findtext("memtune/hard_limit") == str(17 << 20)


def test_memory_may_be_given_in_cells_alone(report, saved):
    [vm] = report("--into", saved(domain(cells(("0-3", 4)), memory="")))
    assert [cell["memory"] for cell in vm["cells"]] == [4 * G]


def test_a_memory_device_is_counted_and_moves_with_its_cell(into, report, saved):
    text = domain(cells(("0-3", 3)) + DIMM)
    assert into(text, "--cpus", "numa:0").findtext("devices/memory/source/nodemask") == "0"
    assert report("--into", saved(text))[0]["cells"][0]["memory"] == 4 * G


def test_under_confine_real_time_vcpus_do_not_starve_the_emulator(into):
    placed = into(domain("<iothreads>1</iothreads>" + REALTIME), *CONFINE)
    emulator = cpus_at(placed, "cputune/emulatorpin")
    assert len(emulator) == 1 and emulator.isdisjoint([*pins(placed), 0, 16])
    assert cpus_at(placed, "cputune/iothreadpin") == emulator
    assert placed.find("cputune/vcpusched").get("vcpus") == "0-3"


@pytest.mark.parametrize(
    ("body", "words", "message"),
    [
        ("<memoryBacking><source type='anonymous'/></memoryBacking>", PAGES, "<source type="),
        ("<vcpus><vcpu id='0' enabled='yes'/></vcpus>", ("--vcpus", 2), "<vcpus> gives the state"),
        (cells(("0-3", 3)) + DIMM.replace("dimm", "virtio-mem"), PAGES, "the <block> of its"),
        (cells(("0-3", 3)) + DIMM, ("--memory", "100G"), "<maxMemory> is 64G"),
        (cells(("0-1", 2), ("2-3", 2)), ("--vcpus", 1), "2 <cell> elements need a vCPU each"),
        (
            "<cputune><cachetune vcpus='0'><cache id='7' level='3' type='both' size='1'/></cachetune></cputune>",
            (),
            "<cachetune> names host caches",
        ),
    ],
)
def test_what_cannot_be_carried_along_is_refused_by_name(
    command, server, saved, body, words, message
):
    assert message in command("vm", *server, "--into", saved(domain(body)), *words, status=2)


def test_changes_are_listed_and_comments_and_order_survive(server, saved, capsys):
    text = "<!-- before -->" + domain(
        "<!-- inside --><on_crash>destroy</on_crash><clock offset='utc'/>"
    )
    assert main(["vm", *map(str, server), "--into", str(saved(text))]) == 0
    out, err = capsys.readouterr()
    marks = "before", "<name>", "<os>", "inside", "<on_crash>", "<clock"
    assert sorted(marks, key=out.index) == [*marks]
    assert "db: <numatune/memory>: none -> mode=strict nodeset=0" in err and "clock" not in err


@pytest.mark.parametrize(
    "tuning",
    [
        "<emulatorpin cpuset='4-7'/>",
        "<emulatorpin cpuset='0'/><iothreadpin iothread='1' cpuset='4-8,^8'/>",
        "<vcpupin vcpu='0' cpuset='4-7'/>",
    ],
)
def test_every_kind_of_pin_is_avoided(place, server, saved, tuning):
    other = saved(domain(f"<iothreads>1</iothreads><cputune>{tuning}</cputune>"))
    [vm] = place(*server, "--avoid", other.parent, "--vcpus", 8, "--memory", "4G", "--cpus", "4-15")
    assert pins(vm) == [*range(8, 16)]


def test_every_page_size_of_another_domain_is_counted(command, server, saved):
    pages = "<page size='2' unit='M' nodeset='0'/><page size='1' unit='G' nodeset='1'/>"
    bound = "".join(f"<memnode cellid='{n}' mode='strict' nodeset='{n}'/>" for n in (0, 1))
    body = (
        f"<memoryBacking><hugepages>{pages}</hugepages></memoryBacking><numatune>{bound}</numatune>"
    )
    other = saved(domain(body + cells(("0-1", 16), ("2-3", 16))))
    words = "vm", *server, *PAGES, "--avoid", other, "--vcpus", 2, "--memory", "16G", "--cpus"
    assert "do not fit" in command(*words, "numa:1", status=2)
    assert "<hugepages>" in command(*words, "numa:0")


def test_the_unbound_memory_of_another_domain_is_counted(command, server, saved):
    other = saved(domain(memory="<memory unit='GiB'>100</memory>"))
    words = "vm", *server, "--vcpus", 2, "--memory", "40G"
    assert command(*words) and "do not fit" in command(*words, "--avoid", other, status=2)


@pytest.mark.parametrize(("vcpus", "dies", "cores"), [(4, 1, 4), (6, 2, 3), (9, 3, 3), (12, 3, 4)])
def test_a_guest_is_shown_equal_parts_of_its_l3s(place, server, vcpus, dies, cores):
    [vm] = place(*server, "--vcpus", vcpus, "--memory", "1G", "--cpus", "4-15")
    shape = vm.find("cpu/topology")
    assert (int(shape.get("dies", 1)), int(shape.get("cores"))) == (dies, cores)
    assert [cpu // 4 for cpu in pins(vm)] == [1 + n // cores for n in range(vcpus)]


@pytest.mark.parametrize("model", ["intel", "amd"])
def test_apic_ids_decide_on_the_iommu_and_its_model_stays(command, saved, tmp_path, model):
    words = "vm", "--machine", write_tree(machines.epyc(l3s=12, cores=6), tmp_path / "genoa")
    words += (
        "--cpus",
        "all",
        "--into",
        saved(domain(f"<devices><iommu model='{model}'/></devices>")),
    )
    assert "intremap" not in command(*words, "--vcpus", 144)
    placed = ElementTree.fromstring(command(*words, "--vcpus", 216))  # Its last id is 395.
    [iommu] = placed.iter("iommu")
    assert (iommu.get("model"), iommu.find("driver").get("intremap")) == (model, "on")


def test_the_largest_domain_is_placed_first(report, saved):
    paths = [saved(domain(name=name, vcpus=n)) for name, n in (("a", 2), ("b", 2), ("c", 16))]
    vms = report("--into", *paths, "--cpus", "0-19")
    assert [[cell["node"] for cell in vm["cells"]] for vm in vms] == [[1], [1], [0]]
    assert not any("scattered" in note for vm in vms for note in vm["notes"])


def test_a_scattered_vm_is_said(report):
    [vm] = report("--vcpus", 4, "--memory", "1G", "--cpus", "14-17")
    assert [note.split(",")[0] for note in vm["notes"]] == [
        "is scattered over 2 L3s",
        "is scattered over 2 nodes",
        "shares CPUs 16 with housekeeping",
    ]


def pinned(*cpus):
    listed = "".join(f"<vcpupin vcpu='{n}' cpuset='{cpu}'/>" for n, cpu in enumerate(cpus))
    return f"<cputune>{listed}</cputune>"


def test_a_domain_that_was_pinned_well_by_hand_stays(into):
    assert pins(into(domain(pinned(24, 25, 26, 27)))) == [24, 25, 26, 27]


def test_a_small_domain_makes_way_for_one_with_a_device(report, saved):
    large = saved(domain(f"<devices>{GPU % ''}</devices>", "large", 14))
    vms = report("--into", saved(domain(pinned(20, 21), "small", 2)), large)
    assert [[cell["node"] for cell in vm["cells"]] for vm in vms] == [[0], [1]]


def test_a_running_domain_that_was_defined_anew_holds_both_places(host, place):
    for folder, cpus in (("/etc", (2, 10)), ("/run", (3, 11))):
        host.put({f"{folder}/libvirt/qemu/db.xml": domain(pinned(*cpus), vcpus=2)})
    assert pins(place("--vcpus", 2, "--memory", "1G", "--cpus", "1-3,9-11")[0]) == [1, 9]
    assert {claim.cpus for claim in libvirt.claims(host)} == {
        frozenset({2, 10}),
        frozenset({3, 11}),
    }


def test_the_memory_of_a_running_domain_counts_once(host, command):
    for folder, size in (("/etc", 70_000), ("/run", 70_002)):
        text = domain(memory=f"<memory unit='M'>{size}</memory>")
        host.put({f"{folder}/libvirt/qemu/db.xml": text})
    assert "<vcpupin" in command("vm", "--vcpus", 2, "--memory", "20G")


def test_a_pin_to_every_cpu_is_none(place, server, saved):
    other = saved(domain(pinned("0-31"), vcpus=1))
    assert pins(place(*server, "--avoid", other, "--vcpus", 4, "--memory", "1G")[0]) == [4, 5, 6, 7]


def test_an_emulator_keeps_clear_of_other_vcpus_on_housekeeping(place, server, saved):
    other = saved(domain(pinned(0), vcpus=1))
    [vm] = place(*server, "--avoid", other, "--vcpus", 2, "--memory", "1G", "--cpus", "numa:0")
    assert cpus_at(vm, "cputune/emulatorpin") == {16}


def test_new_cells_hold_whole_pages_that_are_still_to_be_reserved(command, report, saved, server):
    pages = "<memoryBacking><hugepages><page size='1' unit='G'/></hugepages></memoryBacking>"
    words = "--into", saved(domain(pages, vcpus=24)), "--memory"
    assert sorted(cell["memory"] for cell in report(*words, "5G")[0]["cells"]) == [2 * G, 3 * G]
    assert "no whole number of 1G pages" in command("vm", *server, *words, "4608M", status=2)


def test_more_vcpus_get_the_scheduler_and_their_share_of_the_quota(into):
    each = "".join(f"<vcpusched vcpus='{n}' scheduler='fifo' priority='1'/>" for n in range(4))
    quota = "<global_quota>400000</global_quota>"
    placed = into(domain(f"<cputune>{quota}{each}</cputune>"), "--vcpus", 8)
    assert [sched.get("vcpus") for sched in placed.iter("vcpusched")] == ["0", "1", "2", "3-7"]
    assert placed.findtext("cputune/global_quota") == "800000"


def test_a_split_keeps_the_first_cell_beside_the_devices_of_its_bus(into):
    bus = EXPANDERS[: EXPANDERS.rindex("<controller")] + GPU % "<address type='pci' bus='1'/>"
    placed = into(domain(f"{cells(('0-23', 4))}<devices>{bus}</devices>", vcpus=24))
    assert [node.get("nodeset") for node in placed.iter("memnode")] == ["1", "0"]


def test_interleaved_cells_get_no_l3_for_each_vcpu(into):
    placed = into(domain(cells(("0,2,4,6", 2), ("1,3,5,7", 2)), vcpus=8))
    assert placed.find("cpu/topology").attrib == {"sockets": "1", "cores": "8", "threads": "1"}


def test_distances_that_are_not_the_hosts_are_said(report, saved):
    far = "<distances><sibling id='0' value='10'/><sibling id='1' value='32'/></distances></cell>"
    text = domain(cells(("0-1", 2), ("2-3", 2)).replace("/>", f">{far}", 1))
    assert "keeps its <distances>" in report("--into", saved(text))[0]["notes"][-1]


def test_a_comment_in_a_value_adds_nothing_to_it(command, server, saved):
    path = saved(domain(memory="<memory unit='GiB'>4<!-- was 8 --></memory>"))
    assert ">4<!-- was 8 --></memory>" in command("vm", *server, "--into", path)


@pytest.mark.parametrize("seed", range(20))
def test_placing_placed_domains_again_changes_nothing(report, saved, seed):
    rng = random.Random(seed)
    bodies = ["", REALTIME, f"<devices>{GPU % ''}</devices>", cells(("0-1", 1), ("2-3", 3))]
    words = rng.choice([(), PROFILE, CONFINE, PAGES])
    paths = [
        saved(domain(rng.choice(bodies), f"vm{n}", rng.randint(4, 6)))
        for n in range(rng.randint(1, 3))
    ]
    first = report(*words, "--into", *paths)
    taken = [cpu for vm in first for cell in vm["cells"] for cpu in cell["cpus"]]
    assert len(taken) == len(set(taken))
    again = report(*words, "--into", *(saved(vm["xml"]) for vm in first))
    assert [(vm["xml"], vm["changes"]) for vm in again] == [(vm["xml"], []) for vm in first]
