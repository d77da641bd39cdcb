"""vm beside pools: which CPUs --cpus gives, and that each pin is inside the VM's slice."""

import json
import os
import random
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support import machines
from tests.support.domains import cpus_at, domain, pins
from tuned_epyc.machine.cpuset import parse
from tuned_epyc.workloads.vms.reading import slice_of

HOUSEKEEPING = parse("0,16,32,48")
VMS = "pool.vms=l3:1\n"  # CPUs 4-7,36-39.
IN_POOL = VMS + "units.vms=machine.slice\n"
REALTIME = "<cputune><vcpusched vcpus='0-1' scheduler='fifo' priority='1'/></cputune>"
GPU = (
    "<devices><hostdev mode='subsystem' type='pci'><source>"
    "<address domain='0x0000' bus='0xc1' slot='0x00' function='0x0'/></source></hostdev></devices>"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Two nodes of 16 cores in L3s of 4, siblings +32. Node 1 has a device."""
    machine = machines.with_device(
        machines.epyc(l3s=4, cores=4), "eth1", 1, 0, address="0000:c1:00.0"
    )
    return "--machine", machines.write_tree(machine, tmp_path_factory.mktemp("server"))


@pytest.fixture
def flags(server, child, tmp_path):
    """Gives the words that place a domain under a profile with these lines."""

    def words(isolation, lines="", text=None):
        child(f"[epyc_partition]\nisolation={isolation}\n{lines}", "epyc-virtual-host")
        (tmp_path / "db.xml").write_text(text or domain(vcpus=2), encoding="utf-8")
        return *server, "--profile", "mine", "--into", tmp_path / "db.xml"

    return words


@pytest.mark.parametrize("isolation", ["steer", "evict", "confine"])
def test_vms_go_to_the_pool_of_machine_slice(place, flags, command, isolation):
    [vm] = place(*flags(isolation, IN_POOL))
    assert pins(vm) == [4, 36] and cpus_at(vm, "cputune/emulatorpin") == {4, 36}
    assert vm.find("resource") is None
    [vm] = place(*flags(isolation, IN_POOL), "--cpus", "pool:isolated")
    assert slice_of(vm) == "epyc-isolated.slice"
    refusal = command("vm", *flags(isolation, IN_POOL), "--cpus", "housekeeping", status=2)
    assert "keeps machine.slice in a pool" in refusal


def test_a_partition_below_the_right_slice_stays(place, flags):
    text = domain("<resource><partition>/machine/production</partition></resource>")
    [vm] = place(*flags("confine", IN_POOL, text))
    assert slice_of(vm) == "machine-production.slice"


@pytest.mark.parametrize("seed", range(30))
def test_every_pin_is_inside_the_slice_and_a_second_call_changes_nothing(
    command, flags, server, seed
):
    rng = random.Random(seed)
    isolation = rng.choice(["steer", "evict", "confine"])
    more = ["units.vms=machine.slice", "balance.vms=off", "threads.vms=1", "threads.isolated=1"]
    lines = VMS + "\n".join(line for line in more if rng.random() < 0.4)
    text = domain(rng.choice(["", REALTIME]), vcpus=2)
    cpus = rng.choice(["pool:vms", "pool:isolated", "numa:0", "3 cores in pool:vms", "numa:1"])

    def placed(text):
        words = *flags(isolation, lines, text), "--cpus", cpus
        return json.loads(command("vm", "--json", *words))["vms"][0]

    xml = placed(text)["xml"]
    vm, plan = ElementTree.fromstring(xml), json.loads(command("plan", "mine", *server, "--json"))
    pools = {name: parse(own) for name, own in plan["pools"].items()}
    reach = {f"epyc-{name}.slice": own for name, own in pools.items()}
    if "units." in lines:
        reach["machine.slice"] = pools["vms"]
    elif isolation != "confine":
        reach["machine.slice"] = HOUSEKEEPING | pools["isolated"]
        reach["machine.slice"] |= frozenset() if "balance" in lines else pools["vms"]
    assert {*pins(vm), *cpus_at(vm, "cputune/emulatorpin")} <= reach[slice_of(vm)]
    assert placed(xml)["changes"] == []


@pytest.mark.parametrize("cpus", ["pool:vms", "l3:1", "2 cores in pool:vms"])
def test_a_pool_of_single_threads_gives_each_vcpu_a_core(place, flags, cpus):
    [vm] = place(*flags("confine", VMS + "threads.vms=1"), "--cpus", cpus)
    assert pins(vm) == [4, 5] and vm.find("cpu/topology").get("threads") == "1"


@pytest.mark.parametrize("isolation", ["none", "steer", "confine"])
def test_a_selector_gives_the_cpus_of_other_work_last(place, flags, isolation):
    [vm] = place(*flags(isolation, text=domain(vcpus=6)), "--cpus", "numa:1")
    assert HOUSEKEEPING.isdisjoint(pins(vm)) and min(pins(vm)) > 16


def test_taking_the_cpus_of_other_work_is_reported(command, flags):
    words = flags("steer", "pool.db=l3:1", domain(vcpus=32))
    [vm] = json.loads(command("vm", "--json", *words, "--cpus", "numa:0"))["vms"]
    assert [note.split(", ")[0] for note in vm["notes"] if "shares" in note] == [
        "shares CPUs 0,32 with housekeeping",
        "shares CPUs 4-7,36-39 with pool:db",
    ]


def test_an_amount_comes_from_free_cores_beside_the_device(place, flags, tmp_path):
    words = *flags("steer", text=domain(GPU, vcpus=8)), "--cpus", "4 cores"
    [first] = place(*words)
    first.find("name").text = "other"
    (tmp_path / "other.xml").write_bytes(ElementTree.tostring(first))
    [second] = place(*words, "--avoid", tmp_path / "other.xml")
    assert (pins(first)[::2], pins(second)[::2]) == ([20, 21, 22, 23], [24, 25, 26, 27])


def test_a_saved_domain_is_private(command, flags, tmp_path):
    command("vm", *flags("steer"), "--output-dir", tmp_path / "placed")
    assert (tmp_path / "placed/db.xml").stat().st_mode & 0o777 == 0o600


def test_the_xml_is_utf8_in_any_locale(server, tmp_path):
    (tmp_path / "db.xml").write_bytes(domain("<title>B\u00fcro \u20ac</title>").encode())
    words = [sys.executable, "-m", "tuned_epyc", "vm", *server, "--into", tmp_path / "db.xml"]
    printed = subprocess.check_output(words, env={**os.environ, "PYTHONIOENCODING": "latin-1"})
    assert ElementTree.fromstring(printed).findtext("title") == "B\u00fcro \u20ac"


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        (domain(name=""), (), "db.xml': its domain has no <name>"),
        (domain(memory=""), (), "db has no <memory>"),
        (domain("<iothreads>two</iothreads>"), (), "db.xml': <iothreads> is 'two'"),
        (domain(), ("--cpus", "100% in numa:1"), "CPUs 16,48 are for other work; ask for less"),
        (domain(vcpus=64), (), "--cpus, such as pool:vms or pool:isolated"),
        (domain(), ("--output-dir", __file__), "choose another --output-dir"),
    ],
)
def test_errors_name_the_cause_and_the_way_out(command, flags, text, more, message):
    assert message in command("vm", *flags("steer", VMS, text), *more, status=2)
