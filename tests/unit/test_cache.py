"""epyc_cache and queues, on a fake resctrl and a fake NIC."""

import errno
import fcntl
import json
import random
from unittest.mock import patch

import pytest

from tests.support import machines
from tests.support.equipment import RESCTRL, EquippedHost
from tests.support.kernel import Killed
from tests.support.planning import failures, plan, problems, start
from tuned_epyc.errors import FitError
from tuned_epyc.host import reconciler, resctrl
from tuned_epyc.observe import occupancy
from tuned_epyc.policy import cache
from tuned_epyc.policy.pending import Cause
from tuned_epyc.policy.settings import CacheShare

FREE = "ffff 4096"


def section(lines, cpus="2,10,4,12", name="a"):
    return f"[{name}]\ntype=epyc_cache\ncpus={cpus}\n" + lines.replace(" ", "\n") + "\n"


@pytest.fixture
def host(make_host, small_machine):
    return make_host(small_machine, "6.12", EquippedHost)


def test_shares_sizes_and_rates_become_masks_and_steps(host):
    before = host.state()
    text = section("l3=25% exclusive=on bandwidth=20.1GB/s") + section("l3=6M", "3,11", "b")
    keeper = start(host, text)
    assert failures(keeper) == []
    assert host.schemata("epyc-a") == [FREE, "f000 80", "f000 80", FREE]
    assert host.schemata("epyc-b") == [FREE, "0007 4096", "0fff 4096", FREE]
    assert host.schemata() == [FREE, "0fff 4096", "0fff 4096", FREE]
    assert host.get(f"{RESCTRL}/epyc-a/cpus_list") == "2,4,10,12"
    host.changes.clear()
    assert failures(start(host, text)) == [] and not [c for c in host.changes if RESCTRL in c[1]]
    assert failures(start(host, section("bandwidth=9999GB/s"))) == []
    assert host.schemata("epyc-a") == host.schemata() == [FREE] * 4
    reconciler.restore(host)
    assert host.state() == before


def test_a_kill_after_any_change_loses_nothing(make_host):
    text = (
        section("l3=25% exclusive=on bandwidth=2GB/s", "1")
        + "[p]\ntype=epyc_power\ncpus=1\ngovernor=performance\nmax_freq=1GHz"
    )
    for survived in range(100):
        host = make_host(machines.epyc(1, 1, 1, 2, threads=1), "6.12", EquippedHost)
        before, host.dies_after = host.state(), survived
        try:
            start(host, text)
            break
        except Killed:
            host.dies_after = None
        if survived % 2:
            assert failures(start(host, text)) == [] and host.schemata("epyc-a") == ["f000 16"]
        reconciler.restore(host)
        assert host.state() == before
    assert 8 < survived < 99


def test_a_cpu_rejoins_its_group(host):
    keeper = start(host, section("bandwidth=8GB/s"))
    for online in ("0-9,11-15", "0-15"):
        host.set_online(online)
        keeper.keep_up(Cause.CPU_HOTPLUG)
        assert failures(keeper) == []
    assert host.get(f"{RESCTRL}/epyc-a/cpus_list") == "2,4,10,12"


def test_other_programs_keep_their_groups_ways_cpus_and_mount(host):
    start(host, section("l3=50%"))
    host.make_group(f"{RESCTRL}/vm")
    host.write(f"{RESCTRL}/vm/schemata", "L3:8=c000;4=c000")
    host.write(f"{RESCTRL}/vm/cpus_list", "12")
    theirs = host.schemata("vm")
    keeper = start(host, section("l3=25% exclusive=on"))
    assert host.schemata("epyc-a")[1] == "3c00 4096"
    assert "another program's group has CPUs 12" in failures(keeper)[0]
    reconciler.restore(host)
    assert (host.schemata("vm"), host.get(f"{RESCTRL}/vm/cpus_list")) == (theirs, "12")
    assert host.schemata() == [FREE] * 4


def test_an_exclusive_share_outlasts_a_later_group_and_a_wrong_edit(host):
    start(host, section("l3=8M exclusive=on"))
    host.make_group(f"{RESCTRL}/late")
    assert "late shares its ways" in failures(start(host, section("l3=8M exclusive=on")))[0]
    assert "an L3 has only 32M" in problems(start(host, section("l3=80M exclusive=on")).plan)
    assert (host.schemata("epyc-a")[1], host.schemata()[1]) == ("f000 4096", "0fff 4096")


def test_a_mount_that_was_there_stays_and_its_lock_is_respected(host, monkeypatch):
    host.mount("resctrl", RESCTRL)
    monkeypatch.setattr(resctrl, "LOCK_SECONDS", 0)
    with resctrl.locked(host, fcntl.LOCK_SH):
        keeper = start(host, section("l3=25%"))
        assert not host.exists(f"{RESCTRL}/epyc-a")
        assert "locked" in problems(keeper.plan)
    keeper.keep_up()
    assert failures(keeper) == []
    reconciler.restore(host)
    assert resctrl.is_mounted(host)


def test_classes_run_out_and_a_host_may_lack_resctrl(host, make_host):
    host.classes = 2
    keeper = start(host, section("l3=25%") + section("l3=25%", "0", "b"))
    assert ["classes have run out" in failure for failure in failures(keeper)] == [True]
    assert "has no resctrl" in failures(start(make_host(machines.epyc()), section("l3=25%")))[0]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("l3=0%", "above 0"),
        ("l3=0M", "above 0"),
        ("l3=ff", "a share (25%) or a size"),
        ("bandwidth=0GB/s", "above 0"),
        ("bandwidth=50%", "no percentage"),
        ("bandwidth=50MB/s", "the least for 2 L3s is 0.25GB/s"),
        ("exclusive=on", "needs a share"),
        ("l3=100% exclusive=on", "leave some of it"),
    ],
)
def test_mistakes(lines, message):
    planned = plan(section(lines), machines.epyc())
    assert message in problems(planned) and not planned.settings


def test_plan_says_when_a_mask_changes_nothing():
    assert "changes nothing" in str(plan(section("l3=25%", "l3:1"), machines.epyc()).notes)
    assert not plan(section("l3=25%"), machines.epyc()).notes


@pytest.mark.parametrize("seed", range(40))
def test_exclusive_ways_are_shared_with_nobody(seed):
    rng, cpus = random.Random(seed), frozenset({0})
    shares = [
        CacheShare("s", "", str(n), cpus, "", str(rng.randint(1, 40)), 0, rng.random() < 0.5)
        for n in range(rng.randint(1, 4))
    ]
    l3, foreign = (
        cache.Cache(cpus, 32 << 20, 16),
        rng.choice([0, rng.getrandbits(16) & rng.getrandbits(16)]),
    )
    try:
        default, given = cache.masks(shares, l3, 0xFFFF, foreign)
    except FitError:
        assert foreign or sum(cache.ways_for(share, l3) for share in shares) >= 16
        return
    assert default
    for share in shares:
        others = [default, foreign, *(mask for key, mask in given.items() if key != share.key)]
        assert bin(given[share.key]).count("1") == cache.ways_for(share, l3)
        assert not share.is_exclusive or not any(given[share.key] & mask for mask in others)


def test_ps_shows_the_counters_but_leaves_quiet_pools_alone(host, command, monkeypatch):
    pools = "[epyc_partition]\nisolation=steer\npool.a=2,10\npool.q=l3:3\nquiet.q=on\n"
    start(host, pools + section("", "pool:a"))
    own, whole = f"{RESCTRL}/mon_groups/epyc-a/mon_data/mon_L3_08", f"{RESCTRL}/mon_data/mon_L3_12"
    host.put({f"{own}/llc_occupancy": 3 << 20, f"{whole}/llc_occupancy": 5 << 20})
    monkeypatch.setattr(
        occupancy.time, "sleep", lambda _: host.put({f"{own}/mbm_total_bytes": 1 << 30})
    )

    def counted(*flags):
        return {pool["name"]: pool for pool in json.loads(command("ps", "--json", *flags))["pools"]}

    found = counted()
    assert (found["a"]["cache"], found["q"]["cache"]) == (3 << 20, None) and found["a"][
        "bandwidth"
    ] > 0
    assert counted("--monitor-quiet")["q"]["cache"] == 5 << 20
    assert "uses 3M of L3" in command("ps")


@pytest.fixture
def nic_host(make_host):
    host = make_host(machines.with_device(machines.epyc(), "eth0", 0, 8), "6.12", EquippedHost)
    host.give_channels("eth0", 8)
    return host


def test_a_restore_of_queues_that_was_refused_restarts_no_link_later(nic_host):
    host = nic_host
    start(host, "[epyc_irq]\nqueues=3").stop()
    with patch.object(host, "ask_link", side_effect=OSError(errno.EINVAL, "Invalid argument")):
        keeper = start(host, "[epyc_irq]")
    keeper.keep_up(Cause.RECHECK)
    assert host.channels["eth0"] == [8, 3]
    reconciler.restore(host)
    assert host.channels["eth0"] == [8, 8]


def test_queues_come_before_irqs_and_maps_and_change_only_once(nic_host):
    host, text = nic_host, "[epyc_irq]\nqueues=CPUs\ncpus=0-2"
    host.put({"/sys/class/net/eth0/queues/tx-0/xps_cpus": "0000f000"})
    before = host.state()
    keeper = start(host, text)
    assert failures(keeper) == [] and host.channels["eth0"] == [8, 3]
    kinds = [
        change[1].rpartition("/")[2]
        for change in host.changes
        if change[0] in ("write", "channels")
    ]
    assert [*dict.fromkeys(kinds)] == ["eth0", "smp_affinity_list", "xps_cpus"]
    assert {host.get(f"/proc/irq/{irq}/smp_affinity_list") for irq in (100, 101, 102)} == {*"012"}
    host.changes.clear()
    keeper = start(host, text)
    host.set_online("0-1,3-15")
    keeper.keep_up(Cause.CPU_HOTPLUG)
    assert not [change for change in host.changes if change[0] == "channels"]
    host.set_online("0-15")
    reconciler.restore(host)
    assert host.state() == before


def test_cpus_that_return_do_not_restart_the_link(nic_host):
    nic_host.set_online("0-7")
    keeper = start(nic_host, "[epyc_irq]\nqueues=cpus")
    nic_host.set_online("0-15")
    keeper.keep_up(Cause.CPU_HOTPLUG)
    assert nic_host.channels["eth0"] == [8, 4]


def test_queues_that_a_card_cannot_have(nic_host):
    assert "the card has only 8" in failures(start(nic_host, "[epyc_irq]\nqueues=9"))[0]
    assert failures(start(nic_host, "[epyc_irq]\nqueues=cpus\nnode=any")) == []
    assert nic_host.channels.pop("eth0") == [8, 8]
    assert failures(start(nic_host, "[epyc_irq]\nqueues=4")) == []
    assert "write keep" in problems(plan("[epyc_irq]\nqueues=0", machines.epyc()))
