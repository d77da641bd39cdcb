"""epyc_power, epyc_cache and queues, on the kernel's own cpufreq, cpuidle and resctrl."""

import pytest

from tests.emulator.shapes import E1000E_NIC, EQUIPPED, MULTIQUEUE_NIC
from tests.support.docs import ROOT, blocks

from .expect import HOUSEKEEPING, cpus
from .test_pools import cycle_cpus

LINES = f"""
    [epyc_partition]
    pool.batch=4-7
    [slow]
    type=epyc_power
    cpus=pool:batch
    wake=any
    governor=powersave
    max_freq=80%
    [fast]
    type=epyc_irq
    match={MULTIQUEUE_NIC}
    queues=cpus
"""
CRASH = "systemctl kill -s KILL tuned; sleep 1; systemctl start tuned"


def sleepers(server):
    before = server.get("deep_sleeps")
    server.run(
        "for n in $(seq 0 15); do taskset -c $n sh -c 'sleep 0.3; sleep 0.3; sleep 0.3' & done; wait"
    )
    return [cpu for cpu, count in enumerate(server.get("deep_sleeps")) if count > before[cpu]]


@pytest.mark.sampled("bookworm", "trixie-backports")
def test_power_and_queues_through_restart_crash_hotplug_and_rollback(equipped):
    server = equipped
    server.run(f"systemctl stop irqbalance; ethtool -L {MULTIQUEUE_NIC} combined 8")
    before = server.state("power", "queue_counts", "files")
    server.child("epyc-latency", LINES)
    assert f"queues of {MULTIQUEUE_NIC}: 8 -> 4" in server.run("tuned-epyc plan mine")
    server.activate("mine")
    name = server.run(f"basename $(readlink /sys/class/net/{MULTIQUEUE_NIC}/device)")

    def assert_tuned():
        server.verify(when_applied=True)
        state = server.state("power", "queue_counts", "irqs")
        awake, slow = "1 performance 1500000 3000000", "0 powersave 1500000 2200000"
        assert state["power"] == [awake] * 4 + [slow] * 4 + [awake] * 8
        assert state["queue_counts"][MULTIQUEUE_NIC] == 4
        assert sorted(state["irqs"][f"{name}-input.{n}"] for n in range(4)) == [[0], [1], [2], [3]]
        for queue in range(4):
            mask = int(
                server.run(f"cat /sys/class/net/{MULTIQUEUE_NIC}/queues/tx-{queue}/xps_cpus"), 16
            )
            assert mask >> state["irqs"][f"{name}-output.{queue}"][0] & 1

    assert_tuned()
    assert sleepers(server) == [4, 5, 6, 7]
    assert server.run("tuned-epyc status").count("power of CPUs") == 2
    with server.watching("power", "queue_counts"):
        server.run("systemctl restart tuned")
        server.run(CRASH)
        server.verify(when_applied=True)
    with server.watching("queue_counts"):
        cycle_cpus(server, "3 5 13")
    assert_tuned()
    server.run("echo 3000000 >/sys/devices/system/cpu/cpu5/cpufreq/scaling_max_freq")
    server.run(f"ethtool -L {MULTIQUEUE_NIC} combined 2; sleep 2")
    errors = server.verify_errors()
    assert "max_freq=3GHz on CPUs 5" in errors and "wanted 4, actual 2" in errors
    server.off()
    server.assert_restored(before)
    assert len(sleepers(server)) == 16


@pytest.mark.sampled("bullseye", "trixie")
def test_a_childs_cpu_section_keeps_working(equipped):
    server = equipped
    lines = "[cpu]\ngovernor=none_such|ondemand\n[spin]\ntype=epyc_power\ncpus=l3:1\nwake=poll\nmin_freq=2GHz"
    server.run("modprobe cpufreq_ondemand || true")
    server.child("epyc-hpc", lines)
    server.activate("mine")
    power = server.get("power")
    assert (power[0], power[4]) == ("1 ondemand 1500000 3000000", "n/a ondemand 2200000 3000000")
    server.activate("epyc-hpc")
    assert set(server.get("power")) == {"0 performance 1500000 3000000"}
    assert sleepers(server) == []


def test_cache_through_restart_crash_hotplug_and_rollback(boot):
    server = boot("trixie-backports", EQUIPPED)
    lines = "[epyc_partition]\npool.a=4-5,12-13\n[a]\ntype=epyc_cache\ncpus=pool:a\nl3=25%\nexclusive=on\nbandwidth=750MB/s"
    server.child("epyc-latency", lines)
    assert "resctrl" not in server.run("tuned-epyc plan mine >/dev/null; cat /proc/mounts")
    server.activate("mine")
    ids = server.run("cat /sys/devices/system/cpu/cpu{0,4,8,12}/cache/index3/id").split()

    def line(resource, values):
        return f"{resource}:" + ";".join(map("=".join, zip(ids, values)))

    tuned = {
        "resctrl": ["0-3,6-11,14-15", line("L3", "f7f7"), line("MB", "8888")],
        "epyc-a": ["4-5,12-13", line("L3", "f8f8"), line("MB", "8383")],
    }
    assert server.get("resctrl") == tuned
    with server.watching("resctrl"):
        server.run("systemctl restart tuned")
        server.run(CRASH)
        server.verify(when_applied=True)
    cycle_cpus(server, "5 12 13 14 15")
    server.verify(when_applied=True)
    assert server.get("resctrl") == tuned
    server.run(f"echo MB:{ids[1]}=8 >/sys/fs/resctrl/epyc-a/schemata")
    assert "an L3 may draw 1GB/s" in server.verify_errors()
    server.off()
    assert "resctrl" not in server.run("cat /proc/mounts")

    server.activate("mine")
    server.run("mkdir /sys/fs/resctrl/theirs; echo 0 >/sys/fs/resctrl/theirs/cpus_list")
    theirs = server.get("resctrl")["theirs"]
    server.off()
    assert server.get("resctrl") == {
        "resctrl": ["1-15", line("L3", "ffff"), line("MB", "8888")],
        "theirs": theirs,
    }
    server.run("for n in $(seq 16); do mkdir /sys/fs/resctrl/COS$n || break; done 2>/dev/null")
    assert "classes have run out" in server.profile("mine")
    assert "classes have run out" in server.verify_errors()


def test_the_example_of_the_manual(boot):
    """The guest has fewer cores than the example asks for, so only its amounts are smaller."""
    server = boot("trixie-backports", EQUIPPED)
    example = blocks((ROOT / "docs/pools.md").read_text(), "ini")[0]
    example = (
        example.replace("1 l3 in", "1 core in").replace("8 cores", "1 core").replace("50%", "25%")
    )
    server.write("/etc/tuned/profiles/mine/tuned.conf", example)
    server.run(f"ip link set {E1000E_NIC} down; ip link set {E1000E_NIC} name eth0 up")
    for name in ("feed", "postgresql@", "reports"):
        server.install_service(name)
    server.profile("mine")
    server.run("systemctl restart feed postgresql@main reports")
    server.verify(when_applied=True)
    pools = server.json("status")["pools"]
    found = [server.cpus_of(server.main_pid(u)) for u in ("feed", "postgresql@main", "reports")]
    assert (
        found
        == [cpus(pools[name]) for name in ("feed", "db", "batch")]
        == [[12, 13], [14, 15], [4, 5]]
    )
    assert server.cpus_of(1) == HOUSEKEEPING
    assert server.get("power")[4] == "0 performance 1500000 1500000"
    assert server.get("resctrl")["epyc-batch_cache"][0] == "4-5"
