"""Amounts of CPUs: spread, shares, and so many in each L3, node or socket."""

import json
import random

import pytest

from tests.support import machines
from tests.support.planning import plan, problems
from tuned_epyc.machine import source, zen
from tuned_epyc.machine.cpuset import pack, union
from tuned_epyc.machine.model import Processor
from tuned_epyc.policy import allocation
from tuned_epyc.policy.plan import NO_PLAN
from tuned_epyc.policy.settings import Knob

MACHINE = machines.epyc(2, 2, 2, 4, threads=1)
ROME = Processor("AMD EPYC 7702", "AuthenticAMD", 0x17, 0x31)


def pool(request, previous=NO_PLAN, more=""):
    return plan(f"[epyc_partition]\nisolation=steer\npool.a={request}\n{more}", MACHINE, previous)


@pytest.mark.parametrize("seed", range(60))
def test_parts_differ_by_at_most_one_core_wherever_free_cores_allow(seed):
    rng = random.Random(seed)
    machine = machines.random_machine(rng)._replace(processor=rng.choice([ROME, machines.MILAN]))
    free = rng.sample(machine.cores, rng.randint(1, len(machine.cores)))
    count = rng.randint(1, len(free))
    first = allocation.take_spread(machine, union(free), rng.randint(0, count))
    taken = {
        *first,
        *allocation.take_spread(
            machine, union(free) - union(first), count - len(first), union(first)
        ),
    }
    assert len(taken) == count and taken <= {*free}

    def assert_even(parts):
        got = [sum(core <= cpus for core in taken) for cpus in parts]
        room = [sum(core <= cpus for core in free) for cpus in parts]
        assert all(own >= max(got) - 1 or own == most for own, most in zip(got, room))

    dies = zen.dies(machine)
    assert_even([node.cpus for node in machine.nodes])
    for node in (node for node in machine.nodes if node.cpus):
        assert_even([union(d.cpus for d in die) for die in dies if die[0].node == node.id])
    for die in dies:
        assert_even([domain.cpus for domain in die])


def test_on_rome_each_die_gets_a_core_before_any_gets_two():
    machine = machines.epyc(1, 1, 4, 2, threads=1)._replace(processor=ROME)
    assert pack(union(allocation.take_spread(machine, machine.cpus, 2))) == "0,4"


@pytest.mark.parametrize(
    ("request_text", "cpus"),
    [
        ("4 cores", "4-7"),
        ("2 cores spread", "1,17"),
        ("4 Cores  SPREAD in package:1", "17,20,25,28"),
        ("4 cores in package:1 spread", "17,20,25,28"),
        ("2 l3 spread", "4-7,20-23"),
        ("25%", "4-7,12-15"),
        ("12.5 % in package:1", "20-21"),
        ("1 core per l3 in package:0", "1,4,9,12"),
        ("2 cores per socket spread", "1,9,17,25"),
        ("1 l3 per numa in package:0", "4-7,12-15"),
    ],
)
def test_pools_and_commands_take_the_same_words(make_host, daemon, command, request_text, cpus):
    assert pack(pool(request_text).layout.pools["a"]) == cpus
    make_host(MACHINE)
    daemon.switch("epyc-virtual-host")
    assert command("cpus", request_text) == cpus + "\n"
    assert (
        json.loads(command("export", "nova", "--json", "--cpus", request_text))["values"][
            "cpu_dedicated_set"
        ]
        == cpus
    )


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ("5 cores spread", "11 cores spread"),
        ("1 core per l3", "2 cores per l3"),
        ("10% spread", "50% spread"),
    ],
)
def test_an_edit_only_adds_or_gives_up(small, large):
    first = pool(small)
    grown = pool(large, first)
    assert first.layout.pools["a"] < grown.layout.pools["a"] == pool(large).layout.pools["a"]
    shrunk = pool(small, grown).layout.pools["a"]
    assert shrunk < grown.layout.pools["a"] and len(shrunk) == len(first.layout.pools["a"])


def test_spread_leaves_whole_l3s_to_the_pools_that_need_them():
    planned = pool("1 core per l3", more="pool.b=1 l3")
    assert not planned.problems and len(planned.layout.pools["a"]) == 7
    assert pack(pool("4 cores spread", pool("4 cores")).layout.pools["a"]) == "1,9,17,25"


@pytest.mark.parametrize(
    ("request_text", "message"),
    [
        ("0%", "above 0%"),
        ("101%", "up to 100%"),
        ("1 l3 per l3", "write per numa or per package"),
        ("4 cores per l3", "the l3 of CPUs 0-3: asked for 4 cores, with 3 free"),
        ("4 cores spraed", "is no amount; write N cores"),
    ],
)
def test_mistakes(request_text, message):
    assert message in problems(pool(request_text))


def test_a_spread_vm_gets_every_node_and_stays(place, tmp_path):
    machine = "--machine", machines.write_tree(machines.epyc(2, 2, 2, 4), tmp_path / "tree")
    [domain] = place("--spread", "--vcpus", 16, "--memory", "8G", *machine)
    pins = [int(pin.get("cpuset")) for pin in domain.iter("vcpupin")]
    assert len({cpu % 32 // 4 for cpu in pins}) == 8 and len(domain.findall("cpu/numa/cell")) == 4
    [again] = place("--spread", "--into", tmp_path / "vm.xml", *machine)
    assert [int(pin.get("cpuset")) for pin in again.iter("vcpupin")] == pins


def test_a_mask_and_optional_devices(host, command):
    assert command("cpus", "--mask", "os=eth[1]") == "0000f0f0\n"
    assert not plan("[epyc_irq]\nmatch=?ib* eth0", source.read_machine(host)).problems
    assert plan("[epyc_irq]\nmatch=ib* eth0", source.read_machine(host)).problems


@pytest.mark.parametrize(
    ("balancing", "can_be_set", "values"),
    [("off", True, ["0"]), ("on", True, []), ("off", False, [])],
)
def test_cache_aware_balancing_goes_off_with_numa_balancing(balancing, can_be_set, values):
    planned = plan(
        f"[epyc_numa]\nbalancing={balancing}\ncache_balancing=auto",
        MACHINE,
        has_cache_balancing=can_be_set,
    )
    assert [knob.value for knob in planned.of(Knob) if "llc" in knob.name] == values


def test_a_quiet_pool_turns_cache_aware_balancing_off():
    planned = plan(
        "[epyc_numa]\n[epyc_partition]\nisolation=steer\nquiet.isolated=on",
        MACHINE,
        has_cache_balancing=True,
    )
    assert [knob.value for knob in planned.of(Knob) if "llc" in knob.name] == ["0"]


def test_plan_prints_a_row_for_each_machine(tmp_path, command, capsys):
    for name, l3s in (("large", 4), ("small", 1)):
        machines.write_tree(machines.epyc(1, 1, l3s, 4), tmp_path / "fleet" / name)
    (tmp_path / "fleet/torn.xml").write_text("<topology")
    words = "plan", "epyc-latency", "--set", "epyc_housekeeping=l3:0-1"
    rows = command(*words, "--machine", tmp_path / "fleet", status=1).splitlines()
    assert [row.split()[0] for row in rows[1:4]] == ["large", "small", "torn.xml"]
    assert (
        rows[1].split()[1:] == ["1", "32", "16", "isolated=16", "-", "ok"]
        and "1 problem" in rows[3]
    )
    two = "--machine", tmp_path / "fleet/large", "--machine", tmp_path / "fleet/small"
    assert [own["pools"] for own in json.loads(command(*words, *two, "--json"))["machines"]] == [
        {"isolated": "8-15,24-31"},
        {},
    ]
    assert "isolation=steer" in command("plan", *two[:2], "epyc-latency")
    with pytest.raises(SystemExit):
        command("topology", *two)
    assert "given twice" in capsys.readouterr().err


def test_format_3_has_its_page_sizes_apart(tmp_path):
    sets = 'cpuset="0x1" os_index="0"'
    objects = f'<object type="Machine" {sets}><object type="NUMANode" {sets} local_memory="9999999999"/><object type="PU" {sets}/></object>'
    (tmp_path / "m.xml").write_text(
        f'<topology version="3.0">{objects}<info name="PageSizes" value="4096,2097152,1073741824"/></topology>'
    )
    assert source.load(str(tmp_path / "m.xml")).nodes[0].hugepages == {2 << 20: 0, 1 << 30: 0}
