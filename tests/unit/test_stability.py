"""What is placed stays placed, and a mistake changes nothing."""

import json
from pathlib import Path

import pytest

from tests.support import machines, planning
from tests.support.kernel import CGROUPS
from tests.support.planning import plan, problems
from tuned_epyc.host import plans
from tuned_epyc.machine import memory
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.policy.pending import Cause
from tuned_epyc.policy.settings import Route

GOOD = """[epyc_partition]
isolation=confine
pool.feed=1 core in os=eth1
pool.db=2 cores
memory.db=bind
[epyc_numa]
ksm=on
[epyc_hugepages]
per_node=2
nodes=1
[feed_irqs]
type=epyc_irq
match=eth1
cpus=pool:feed
"""
STEER = "[epyc_partition]\nisolation=steer\nhousekeeping=core:0\n"
WIDE = machines.epyc(2, 1, 3, 4, threads=1)  # L3s 0-3, 4-7 and 8-11 on the first socket.


@pytest.fixture
def host(make_host, small_machine):
    return make_host(small_machine, "6.12")


@pytest.fixture
def working(host, daemon, child):
    """A database and a feed run in their pools. Gives the host's state."""
    child(GOOD, "epyc-virtual-host")
    daemon.switch("mine")
    host.start_service(200, "db", "epyc-db.slice")
    host.start_service(201, "feed", "epyc-feed.slice")
    assert daemon.verify(), daemon.errors
    daemon.said.clear()
    return host.state()


def after(*edits, machine=WIDE):
    """The pools once each of these has been applied in turn, and the last one's problems."""
    planned = plan("", machine)
    for lines in edits:
        planned = plan(STEER + lines, machine, planned)
    pools = {n: pack(cpus) for n, cpus in planned.layout.pools.items() if n != "isolated"}
    return pools, problems(planned)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("db=2 cores", "db=20 cores", "pool.db: it has CPUs 2-3,10-11 and, to grow, asked for 18"),
        ("db=2 cores", "db=2 coers", "pool.db='2 coers'"),
        ("db=2 cores", "db=6-7", "pool.db: CPUs 6 are already in pool feed"),
        ("pool.db", "pol.db", "'pol.db' is no option"),
        ("pool.db", "pool.bd", "memory.db: there is no such pool"),
        ("os=eth1", "os=eht1", "'os=eht1' selects nothing"),
        ("isolation", "isolaton", "did you mean isolation?"),
        ("=confine", "=confin", "write none, steer, evict or confine"),
        ("=confine", "=none", "pools need isolation"),
        ("=confine", "=steer\nhousekeeping=os=eth9", "'os=eth9' selects nothing"),
        ("=confine", "=steer\nhousekeeping=numa:0", "are already in pool db"),
        ("memory.db", "memory.bd", "there is no such pool"),
        ("[epyc_partition]", "[epic_partition]", "add type=epyc_partition"),
        ("[epyc_partition]", "[pools]\ntype=epyc_partition", "only one epyc_partition section"),
        ("[epyc_partition]", "[epyc_partition]\nenabled=ture", "enabled='ture': TuneD knows only"),
        ("[epyc_hugepages]", "[epyc_hugepages]\nenabled=yes", "enabled='yes': TuneD knows only"),
        ("ksm=on", "ksm=on\nenabled=", "enabled='': TuneD knows only"),
        ("type=epyc_irq", "type=epyc_irq\nenabled=TRUE", "enabled='TRUE': TuneD knows only"),
        ("type=epyc_irq", "type=epyc_irq\nEnabled=false", "Enabled='false': TuneD knows only"),
        ("[epyc_hugepages]", "[epic_hugepages]", "may be meant for it"),
        ("[epyc_numa]", "[epyc numa]", "add type=epyc_numa"),
        ("ksm=on", "kms=on\nbalancing=off", "did you mean ksm?"),
        ("ksm=on", "ksm=on\n[more]\ntype=epyc_numa\nksm=off", "[epyc_numa] sets it too"),
        ("nodes=1", "node=1", "'node' is no option"),
        ("nodes=1", "nodes=0,7", "node 7 has no memory"),
        ("per_node=2", "per_node=99%", "ask for less"),
        ("match=", "mach=", "did you mean match?"),
        ("match=", "devices=", "'devices' is no option"),
        ("match=eth1", "match=eht1", "'eht1' finds no device"),
        ("pool:feed", "pool:fed", "'pool:fed' selects nothing"),
        ("type=epyc_irq", "typ=epyc_irq", "add type=epyc_irq"),
        ("type=epyc_irq", "type=epyc_numa", "is no option of epyc_numa"),
        ("[feed_irqs]", "[renamed]\nspred=none", "did you mean spread?"),
    ],
)
@pytest.mark.parametrize("event", ["switch", "restart"])
def test_a_mistake_changes_nothing(host, daemon, child, working, old, new, message, event):
    child(GOOD.replace(old, new), "epyc-virtual-host")
    daemon.switch("mine") if event == "switch" else daemon.restart()
    assert message in str(daemon.said).replace("\\'", "'")
    daemon.event(Cause.RECHECK)
    assert host.state() == working and not daemon.verify()
    child(GOOD, "epyc-virtual-host")
    daemon.switch("mine")
    assert host.state() == working and daemon.verify()


@pytest.mark.parametrize(
    "text",
    [
        "[epyc_partition]\nisolation=confine\nhousekeping=0",
        "[epyc_partition]\nisolation=confine\nmemory.a=bind",
        "[epyc_irq]\nmach=eth0\ncpus=7",
        "[epyc_hugepages]\nper_node=8\nnode=1",
        "[epyc_numa]\nksm=on\nbalancng=off",
    ],
)
def test_a_wrong_section_that_had_no_settings_gets_none(small_machine, text):
    planned = plan(text, small_machine)
    assert planned.settings == () and len(planned.problems) == 1


@pytest.mark.parametrize("word", ["false", "False", "0", "NO", "'off'"])
def test_a_section_can_be_turned_off(host, daemon, child, working, word):
    child(GOOD.replace("ksm=on", f"ksm=on\nenabled={word}"), "epyc-virtual-host")
    daemon.switch("mine")
    assert daemon.verify() and host.get("/sys/kernel/mm/ksm/run") == "0"


def test_a_slip_in_the_name_of_a_pool_in_use_moves_no_work(host, daemon, child, working):
    child(GOOD.replace(".db", ".bd"), "epyc-virtual-host")
    for _ in range(2):
        daemon.restart()
        assert host.affinity(200) == {2, 3, 10, 11} and not daemon.verify()
    assert "pool.db is gone from the profile" in str(daemon.errors)
    host.put({f"{CGROUPS}/epyc.slice/epyc-db.slice/cgroup.events": "populated 0"})
    daemon.restart()
    assert "db" not in plans.applied(host).layout.pools


def test_the_work_of_a_removed_pool_reaches_no_other_pool(host, daemon, child, working):
    child(GOOD.replace("pool.db=2 cores\nmemory.db=bind\n", ""), "epyc-virtual-host")
    daemon.switch("mine")
    assert host.affinity(200) == plans.applied(host).layout.pools["isolated"] >= {2, 3, 10, 11}


def test_a_renamed_nic_moves_no_pool_and_no_irq(host, daemon, working):
    host.remove("/sys/class/net/eth1")
    machines.link(host.root, "sys/class/net/lan", "sys/devices/pci0000:00/0000:02:00.0/net/lan")
    for happen in (lambda: daemon.event(Cause.RECHECK), daemon.restart):
        happen()
        assert host.state() == working and not daemon.verify()
        awaited = {(p.section, p.code, p.awaits) for p in plans.applied(host).problems}
        assert awaited == {
            ("epyc_partition", "waiting", "os=eth1"),
            ("feed_irqs", "waiting", "eth1"),
        }


def test_a_pool_whose_cpus_go_offline_keeps_them_and_its_node(host, daemon, working):
    layout = plans.applied(host).layout
    host.set_online("0-1,4-5,7-9,12-13,15")
    for happen in (lambda: daemon.event(Cause.CPU_HOTPLUG), daemon.restart):
        happen()
        assert plans.applied(host).layout == layout
        assert host.read(f"{CGROUPS}/epyc.slice/epyc-db.slice/cpuset.mems") == "0"
        assert host.cpus("/proc/irq/103/smp_affinity_list") <= layout.housekeeping
    host.set_online("0-15")
    daemon.event(Cause.CPU_HOTPLUG)
    assert host.state() == working and daemon.verify()


@pytest.mark.parametrize(
    ("edits", "pools"),
    [
        (["pool.b=4 cores", "pool.a=1 l3\npool.b=4 cores"], {"a": "8-11", "b": "4-7"}),
        (
            ["pool.a=2 cores\npool.b=1 l3", "pool.a=6 cores\npool.b=1 l3"],
            {"a": "1-2,4-7", "b": "8-11"},
        ),
        (["pool.a=1 l3\npool.b=1 l3", "pool.b=1 l3"], {"b": "8-11"}),
        (["pool.a=1 l3\npool.b=6 cores", "pool.b=3 Cores"], {"b": "12-14"}),
        (["pool.a=4 cores", "pool.a=2 cores\npool.b=4-5"], {"a": "6-7", "b": "4-5"}),
        (["pool.a=2 cores", "pool.b=1 l3\npool.a=1 l3"], {"a": "4-7", "b": "8-11"}),
        (["pool.a=1 l3\npool.b=1 l3", "pool.bb=1 l3", "pool.b=1 l3"], {"b": "8-11"}),
        (["pool.a=1 l3", "pool.b=l3:1", "pool.b=l3:1\npool.a=1 l3"], {"a": "8-11", "b": "4-7"}),
        (["pool.a=1 l3", "", "pool.a=1 l3\npool.b=l3:1"], {"a": "8-11", "b": "4-7"}),
        (["pool.a=2 cores", "pool.a=2 cores in package:1"], {"a": "12-13"}),
        (["pool.a=4-7\npool.b=8-11", "pool.a=8-11\npool.b=4-7"], {"a": "8-11", "b": "4-7"}),
    ],
)
def test_an_edit_moves_only_what_it_must(edits, pools):
    assert after(*edits) == (pools, "")


def test_a_new_pool_that_names_anothers_cpus_does_not_fit():
    pools, said = after("pool.a=4 cores", "pool.b=l3:1\npool.a=5 cores")
    assert pools == {"a": "4-8"} and "pool.b: CPUs 4-7 are already in pool a" in said


def test_what_a_refused_edit_would_have_freed_is_not_given_away():
    pools, said = after("pool.a=4-7\npool.b=8-11", "pool.a=8-9\npool.b=8-11\npool.c=4-5")
    assert pools == {"a": "4-7", "b": "8-11"} and "pool.a:" in said and "pool.c:" in said


def test_a_pool_waits_for_its_offline_cpus_to_shrink():
    placed = plan(STEER + "pool.a=4 cores", WIDE)
    short = plan(
        STEER + "pool.a=3 cores", machines.epyc(2, 1, 3, 4, threads=1, offline={6, 7}), placed
    )
    assert short.layout == placed.layout and short.problems[0].awaits == "6-7"
    assert plan(STEER + "pool.a=3 cores", WIDE, short).layout.pools["a"] == {4, 5, 6}


@pytest.mark.parametrize("nodes", ["all", "numa:last", "pool:db"])
def test_a_node_keeps_its_pages_while_its_cpus_are_offline(host, nodes):
    text = f"[epyc_hugepages]\nper_node=2\nnodes={nodes}\n{STEER}pool.db=core:2 core:6"
    keeper = planning.start(host, text)
    host.set_online("0-3,8-11")
    keeper.keep_up(Cause.CPU_HOTPLUG)
    assert memory.persistent_pages(host, 1, 2 << 20) == 2


@pytest.mark.parametrize("line", ["pool.late=2 coers", "pool.late=os=eth7", ""])
def test_the_service_of_a_pool_without_cpus_reaches_no_other_pool(host, line):
    keeper = planning.start(host, f"{STEER}pool.db=1 l3\n{line}")
    host.start_service(200, "late", "epyc-late.slice")
    if not line:
        assert "epyc-late.slice is no pool" in str(planning.failures(keeper))
        keeper.keep_up()
    assert host.affinity(200) == keeper.plan.layout.pools["isolated"]


def test_a_slip_in_a_pools_name_outlasts_a_boot(
    host, make_host, small_machine, daemon, child, working
):
    child(GOOD.replace(".db", ".bd"), "epyc-virtual-host")
    daemon.shut_down()
    booted = make_host(small_machine, "6.12")
    booted.put({plans.REMEMBERED: host.read(plans.REMEMBERED)})
    booted.systemd.units["epyc-db.slice"] = {"RequiredBy": ["db.service"]}
    daemon.start()
    assert booted.pool_cpus("db") == "2-3,10-11" and not daemon.verify()


@pytest.mark.parametrize(
    "lines", ["match=eth* !eth0\ncpus=7", "match=eth0\ncpus=none\n[rest]\ntype=epyc_irq"]
)
@pytest.mark.parametrize("slip", ["typo", "rename"])
def test_a_device_that_was_left_alone_stays_so(host, lines, slip):
    planning.start(host, f"[epyc_irq]\n{lines}")
    if slip == "rename":
        host.remove("/sys/class/net/eth0")
        machines.link(
            host.root, "sys/class/net/eth9", "sys/devices/pci0000:00/0000:01:00.0/net/eth9"
        )
    planning.start(
        host, f"[epyc_irq]\n{lines.replace('eth0', 'eht0') if slip == 'typo' else lines}"
    )
    assert host.read("/proc/irq/100/smp_affinity_list") == "0-15"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("own.conf", "own.cnof", "is missing"),
        ("[variables]", "[varaibles]", "did you mean variables?"),
        ("include", "inclde", "did you mean include?"),
    ],
)
def test_a_slip_around_the_variables_file_changes_nothing(
    host, daemon, child, etc, old, new, message
):
    (etc / "own.conf").write_text("epyc_isolation=confine\nepyc_hugepages_per_node=2")
    child(text := f"[variables]\ninclude={etc}/own.conf")
    daemon.switch("mine")
    tuned = host.state()
    child(text.replace(old, new))
    assert message in daemon.attempt("mine")
    daemon.restart()
    assert host.state() == tuned and not daemon.verify()


def test_a_stock_profile_that_is_refused_releases_nothing(host, daemon, child, working):
    child(
        "[variables]\ndir=${f:exec:false}\ncheck=${f:assertion:it has CPUs:a:b}",
        "balanced",
        "stock",
    )
    host.changes.clear()
    assert "it has CPUs" in daemon.attempt("stock")
    assert not any("hugepages" in str(change) or "cpuset" in str(change) for change in host.changes)
    assert host.state() == working


@pytest.mark.parametrize("obstacle", ["systemd", "disk"])
def test_an_edit_that_cannot_be_carried_out_opens_nothing(host, monkeypatch, obstacle):
    monkeypatch.setattr("tuned_epyc.host.systemd.ABSENCE_SECONDS", -1)
    confine = "[epyc_partition]\nisolation=confine\nhousekeeping="
    planning.start(host, confine + "0")
    host.systemd.absences, host.is_full = 999 * (obstacle == "systemd"), obstacle == "disk"
    keeper = planning.start(host, confine + "0-1")
    assert host.affinity(100) == {0} and keeper.plan.failures
    host.systemd.absences, host.is_full = 0, False
    keeper.keep_up()
    assert (host.affinity(100), planning.failures(keeper)) == ({0, 1}, [])


def boot(make_host, daemon, old, machine):
    daemon.shut_down()
    host = make_host(machine, "6.12")
    host.put({plans.REMEMBERED: old.read(plans.REMEMBERED)})
    daemon.start()
    return host


@pytest.fixture
def grown(host, daemon, child):
    """Pool b lies where it does only because pool a once was there."""
    for lines in ("pool.a=1 l3\npool.b=1 l3", "pool.b=1 l3"):
        child(f"[epyc_partition]\n{lines}", "epyc-virtual-host")
        daemon.switch("mine")
    assert plans.applied(host).layout.pools["b"] == {6, 7, 14, 15}


@pytest.mark.parametrize("absence", ["off", "stop", "balanced", "epyc-hpc", "epyc-latency", "boot"])
def test_the_layout_is_remembered(host, make_host, small_machine, daemon, grown, absence):
    if absence == "boot":
        host = boot(make_host, daemon, host, small_machine)
    else:
        getattr(daemon, absence)() if hasattr(daemon, absence) else daemon.switch(absence)
        daemon.switch("mine")
    assert plans.applied(host).layout.pools["b"] == {6, 7, 14, 15}


@pytest.mark.parametrize("machine", [machines.epyc(2, 2, 1, 2), machines.epyc(2, 1, 4, 2)])
def test_another_shape_discards_the_layout(host, make_host, daemon, grown, machine):
    host = boot(make_host, daemon, host, machine)
    assert "another shape" in str(daemon.said)
    fresh = plan("[epyc_partition]\nisolation=steer\npool.b=1 l3", machine)
    assert plans.applied(host).layout == fresh.layout


def test_a_damaged_memory_is_reported_and_replaced(host, daemon, grown):
    daemon.off()
    host.put({plans.REMEMBERED: "{"})
    daemon.switch("mine")
    assert "layout.json cannot be read" in daemon.said[-1] and daemon.verify()
    assert json.loads(host.read(plans.REMEMBERED))["allotments"]


def test_repack(golden, host, daemon, command, grown, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 0)
    monkeypatch.setattr("subprocess.run", lambda words, **_: daemon.switch(" ".join(words[2:])))
    host.start_service(200, "db", "epyc-b.slice")
    before = host.state()
    assert "a fresh layout would give other CPUs to pool:b" in command("status")
    shown = command("repack")
    golden("repack", shown)
    daemon.restart()
    assert host.state() == before
    command("repack", "--yes")
    assert host.affinity(200) == {2, 3, 10, 11} and "fresh" not in command("status")
    assert command("repack") == "A fresh layout would be the same.\n"


def test_repack_refuses_to_drop_a_pool(host, command, working):
    host.remove("/sys/class/net/eth1")
    assert "'os=eth1' selects nothing" in command("repack", status=1)


@pytest.mark.parametrize(
    "typo", ["epyc_isolaton=none", "epyc_thp=nevr", "mine=${f:epyc_cpus:os=gone}\nepyc_thp=always"]
)
def test_a_bad_variable_at_a_boot_gets_the_last_good_tuning(
    host, make_host, small_machine, daemon, etc, typo
):
    variables = etc / "epyc-latency-variables.conf"
    variables.write_text("epyc_isolation=confine\nepyc_hugepages_per_node=2\nepyc_thp=madvise")
    daemon.switch("epyc-latency")
    good = plans.applied(host)
    variables.write_text(typo)
    for _ in range(2):
        host = boot(make_host, daemon, host, small_machine)
        assert plans.applied(host).settings == good.settings and not daemon.verify()
        assert "The last good tuning stays" in daemon.errors[-1]
        assert daemon.expand("${_epyc_thp}") == "madvise"


def test_a_mistake_does_not_bring_back_a_profile_that_was_left(host, daemon, child, working):
    daemon.off()
    child(GOOD.replace("=confine", "=ster"), "epyc-virtual-host")
    daemon.switch("mine")
    assert plans.applied(host).layout.isolation == "none"


@pytest.mark.parametrize("typo", ["", "\ntypo=1\n"])
@pytest.mark.parametrize("online", ["0-3", "0,2-3"])
def test_an_upgrade_from_format_1_moves_nothing(make_host, typo, online):
    """The stored plan has db on CPU 1. Without it, this profile gives db CPU 1 only by chance."""
    host = make_host(machines.with_device(machines.epyc(2, 1, 2, 1, threads=1), "eth0", 1, 2))
    stored = (Path(__file__).with_name("stored") / "plan-1.json").read_text()
    swapped = stored.replace('"db": "1", "isolated": "3"', '"db": "3", "isolated": "1"')
    partition = "[epyc_partition]\nisolation=confine\npool.db=1 core\nboot=on"
    parts = partition, "[epyc_numa]\nbalancing=off", "[epyc_hugepages]\nnode.0=16", "[epyc_irq]"
    host.set_online(online)
    for text in (stored, swapped):
        host.put({plans.APPLIED_PLAN: text})
        old = plans.applied(host)
        new = planning.start(host, "\n".join(part + typo for part in parts)).plan
        assert new.layout == old.layout and bool(new.problems) == bool(typo)
        wanted = [(s.label, s.wanted.partition(" irqaffinity")[0]) for s in new.settings]
        assert [pair for pair in wanted if "slice" not in pair[0]] == [
            (s.label, s.wanted) for s in old.settings if "slice" not in s.label
        ]
        assert [r.cpus for r in new.of(Route)] == [{2}, {2}]
