import itertools

import pytest

from tests.support import machines, planning
from tests.support.machines import G, M
from tests.support.planning import problems
from tuned_epyc.host import reconciler
from tuned_epyc.host.drivers import hugepages as driver
from tuned_epyc.host.keeper import Keeper
from tuned_epyc.machine import memory
from tuned_epyc.policy.settings import Hugepages

MACHINE = machines.epyc()


def plan(lines, machine=MACHINE, **facts):
    return planning.plan(f"[epyc_hugepages]\nsize=1G\n{lines}", machine, **facts)


def counts(planned):
    return {pool.node: pool.count for pool in planned.of(Hugepages)}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("", {}),
        ("per_node=16", {0: 16, 1: 16}),
        ("per_node=16\nnodes=1-N", {1: 16}),
        ("per_node=16.5G\nnode.1=4", {0: 16, 1: 4}),
        ("per_node=80%\nnodes=1", {1: 51}),
        ("per_node=2\nnodes=l3:0", {0: 2}),
        ("node.1=4", {1: 4}),
    ],
)
def test_amounts(lines, expected):
    assert (counts(plan(lines)), problems(plan(lines))) == (expected, "")


def test_nodes_without_memory_or_cpus():
    machine = machines.with_nodes(machines.epyc(2, 2), {0: {"memory": 0}, 3: {"memory": 0}, 7: {}})
    assert counts(plan("per_node=4", machine)) == {1: 4, 2: 4}
    assert counts(plan("per_node=4\nnodes=1, 7", machine)) == {1: 4, 7: 4}
    assert "node 0 has no memory here; nodes 1-2,7 do" in problems(plan("node.0=4", machine))


@pytest.mark.parametrize(
    ("lines", "message", "expected"),
    [
        (
            "per_node=61\nnode.1=60",
            "node 0: 61 x 1G needs 61G more, but the node can spare 60.8G",
            {1: 60},
        ),
        ("node.0=40\n[small]\ntype=epyc_hugepages\nnode.0=30G", "40 x 1G and 15360 x 2M", {}),
        (
            "node.0=4\n[again]\ntype=epyc_hugepages\nsize=1GB\nnode.0=5",
            "sets the 1G pages on node 0 too",
            {0: 4},
        ),
        ("per_node=512M", "less than one 1G page", {}),
        ("per_node=4\nnode.1=many", "node.1='many'", {}),
        (
            "node.0=65400M\nkeep_free=0\n[b]\ntype=epyc_hugepages\nnode.0=900M\nkeep_free=0",
            "keep 256M free",
            {},
        ),
    ],
)
def test_what_cannot_be_given(lines, message, expected):
    assert message in problems(plan(lines))
    assert counts(plan(lines)) == expected


def test_headroom_is_what_is_available_now():
    assert counts(plan("per_node=8", page_room={0: 11 * G, 1: 12 * G})) == {1: 8}


def test_earlier_pages_count_and_are_never_taken():
    machine = machines.with_nodes(MACHINE, {0: {"hugepages": {G: 10}}, 1: {"hugepages": {G: 10}}})
    assert counts(plan("per_node=4", machine, original_pages={(1, G): 2})) == {0: 10, 1: 4}


def test_a_mistake_releases_no_page():
    machine = machines.with_nodes(MACHINE, {n: {"hugepages": {G: 8}} for n in (0, 1)})
    facts = {"original_pages": {(0, G): 0, (1, G): 0}, "previous": plan("per_node=8")}
    for lines in ("per_nod=8", "per_node=8 gigs", "per_node=63"):
        assert counts(plan(lines, machine, **facts)) == {0: 8, 1: 8}
    assert counts(plan("", machine, **facts)) == {}


def writes(host):
    return [
        (change[1].split("/", 5)[5], change[2]) for change in host.changes if change[0] == "write"
    ]


def test_a_shortfall_is_compacted_and_tried_again(host):
    host.grants = {0: [3, 8], 1: [3]}
    applied, notes, *_ = planning.apply(host, plan("per_node=8"))
    assert [finding.actual for finding in reconciler.check(host, applied.settings)] == ["8", "3"]
    [note] = notes
    assert note.message.startswith("node 1: 3 of 8 1G pages") and "epyc-boot" in note.message
    assert writes(host).count(("node1/compact", "1")) == driver.COMPACTIONS


def test_large_pages_go_first(host):
    planning.apply(
        host,
        planning.plan(
            "[epyc_hugepages]\nnode.0=4\n[b]\ntype=epyc_hugepages\nsize=1G\nnode.0=1", MACHINE
        ),
    )
    assert ["1048576kB" in path for path, _ in writes(host)] == [True, False]


def test_memory_that_went_since_planning_is_not_taken(host):
    planned = plan("node.0=32")
    host.put({"/sys/devices/system/node/node0/meminfo": f"Node 0 MemFree: {10 * G >> 10} kB"})
    planning.apply(host, planned)
    assert memory.persistent_pages(host, 0, G) == 6


def test_a_slow_reservation_goes_on_after_its_deadline(host, monkeypatch):
    clock, said = itertools.count(0, 10), []
    monkeypatch.setattr(driver.time, "monotonic", lambda: next(clock))
    keeper = Keeper(host, planning.profile("[epyc_hugepages]\nsize=1G\nper_node=32"), said.append)
    keeper.apply()
    assert said[0].message == "node 0: 8 of 32 1G pages so far"
    assert "with daemon=0 no more pages are reserved" in said[-1].message
    for _ in range(14):
        keeper.keep_up()
    assert [finding.actual for finding in keeper.verify()[0]] == ["32", "32"]


def test_later_rounds_leave_a_fragmented_node_alone(host, monkeypatch):
    clock = itertools.count(0, 2)
    monkeypatch.setattr(driver.time, "monotonic", lambda: next(clock))
    host.grants = {0: [0]}
    keeper = planning.start(host, "[epyc_hugepages]\nsize=1G\nper_node=48")
    rounds = sum(1 for _ in iter(keeper.keep_up, False))
    assert rounds > 1 and memory.persistent_pages(host, 1, G) == 48
    assert writes(host).count(("node0/compact", "1")) == driver.COMPACTIONS


def test_a_slow_reservation_that_gets_nowhere_ends(host, monkeypatch):
    clock = itertools.count(0, 10)
    monkeypatch.setattr(driver.time, "monotonic", lambda: next(clock))
    host.grants = {0: [0]}
    assert not planning.apply(host, plan("node.0=8")).pending.keys


def test_pages_that_turned_surplus_return_at_no_cost():
    facts = {"page_room": {0: 11 * G, 1: 11 * G}, "surplus_pages": {(0, G): 51, (1, G): 20}}
    assert counts(plan("per_node=80%", **facts)) == {0: 51}


def test_available_memory_leaves_out_the_watermarks(host):
    info = {
        "MemFree": 1024,
        "Active(file)": 512,
        "Inactive(file)": 256,
        "SReclaimable": 128,
        "Shmem": 9,
    }
    host.put(
        {
            "/sys/devices/system/node/node1/meminfo": "".join(
                f"Node 1 {k}: {v << 10} kB\n" for k, v in info.items()
            ),
            "/proc/zoneinfo": "Node 1, zone Normal\n  pages free 5\n        high     2560\n    cpu: 0\n   high:  7\n",
        }
    )
    assert memory.available(host)[1] == (1024 + 512 + 256 + 64 - 10) * M


@pytest.mark.parametrize("nodes", [",", "5-N"])
def test_a_list_of_no_nodes_is_not_read_as_empty(nodes):
    assert "nodes" in problems(plan(f"per_node=1\nnodes={nodes}"))
