"""Pools, steering and confinement."""

import pytest

from tests.emulator.shapes import E1000E_NIC, ONE_CORE, ONE_L3_CGROUP_V1

from .expect import (
    ALL,
    HOUSEKEEPING,
    NODE0,
    NODE1,
    POOL_CPUS,
    e1000e_queues,
    is_spread,
    virtio_queues,
)

FEED, DB, REST = [12, 13, 14, 15], [4, 5], [6, 7]
POOLS = f"""
    [epyc_partition]
    isolation=confine
    pool.feed=1 l3 in os={E1000E_NIC}
    pool.db=1 core in package:0
    memory.feed=bind
    [feed_irqs]
    type=epyc_irq
    match={E1000E_NIC}
    cpus=pool:feed
"""


def confine(server):
    server.child("epyc-latency", POOLS)
    return server.profile("mine")


def thread_named(threads, name):
    return next(cpus for key, cpus in threads.items() if key.split()[0] == name)


def test_confine_keeps_everything_else_off_the_pools(server):
    assert confine(server) == ""
    server.verify()
    state = server.state("threads", "kernel_threads", "pools", "irqs", "partition", "knobs")
    assert state["pools"] == {
        "epyc-feed.slice": FEED,
        "epyc-db.slice": DB,
        "epyc-isolated.slice": REST,
    }
    assert state["partition"] == ("root" if server.has_partitions else "member")
    for threads in (state["threads"], state["kernel_threads"]):
        assert {cpu for cpus in threads.values() for cpu in cpus} == set(HOUSEKEEPING)
    assert thread_named(state["kernel_threads"], "kswapd1") == [8, 9, 10, 11]
    assert int(state["knobs"]["cpumask"], 16) == 0x0F0F
    assert is_spread(e1000e_queues(state["irqs"]), FEED)
    assert is_spread(virtio_queues(state["irqs"]), [0, 1, 2, 3])

    assert server.cpus_of(server.service("new")) == HOUSEKEEPING
    assert server.attempt("taskset -c 5 true").status
    spin = "sh -c 'for i in 1 2 3 4; do (while :; do :; done) & done; wait'"
    feed = server.service("feed", spin, Slice="epyc-feed.slice")
    assert server.cpus_of(feed) == FEED
    assert server.run(f"grep Mems_allowed_list /proc/{feed}/status").split()[1] == "1"
    server.run(
        f"timeout 30 sh -c 'until [ $(ps -o psr= --ppid {feed} | sort -u | wc -l) = 4 ]; do sleep 0.5; done'"
    )
    server.run("systemctl stop feed")

    stranger = server.service("stranger", Slice="novel.slice")
    if server.has_partitions:
        assert server.cpus_of(stranger) == HOUSEKEEPING
        server.verify()
    else:
        assert f"sleep ({stranger}) in /novel.slice/stranger.service" in server.verify_errors()
        server.profile("mine")
        assert server.cpus_of(stranger) == HOUSEKEEPING
    assert "WARNING" not in server.run("dmesg --level=warn | grep -A1 'cut here' || true")


@pytest.mark.sampled("bookworm", "trixie-backports")
def test_verify_names_what_broke_the_isolation(server):
    confine(server)
    workqueues = "/sys/devices/virtual/workqueue/cpumask"
    # CPUs of another pool would break the partition, which the daemon may repair before verify.
    server.run(f"""
        echo ffff >{workqueues}
        systemctl set-property --runtime epyc-db.slice AllowedCPUs=4
    """)
    is_moved = server.attempt("taskset -pc 5 $(pgrep -x kswapd0)").status == 0
    assert is_moved or server.has_partitions
    errors = server.verify_errors()
    assert "unbound workqueues: wanted 0-3,8-11, actual 0-15" in errors
    assert "epyc-db.slice: wanted 4-5, actual 4 " in errors
    assert ("kernel threads: wanted 0-3,8-11" in errors) == is_moved
    server.profile("mine")
    server.service("typo", Slice="epyc-fed.slice")
    assert "epyc-fed.slice is no pool" in server.verify_errors()
    server.run("systemctl stop typo")
    server.verify()
    server.run("systemctl set-property --runtime system.slice AllowedCPUs=0-15")
    if server.has_partitions:  # That makes it invalid, and the daemon makes it anew.
        server.eventually("partition", lambda state: state == "root", seconds=15)
        assert server.get("system_cpus") == HOUSEKEEPING
    else:
        assert "system.slice has CPUs 0-15, not 0-3,8-11" in server.verify_errors()


@pytest.mark.sampled("bookworm")
def test_steer_restricts_no_process_and_adopts_new_kernel_threads(server):
    server.activate("epyc-latency")
    assert server.cpus_of(server.service("new")) == ALL
    assert server.cpus_of(server.service("pooled", Slice="epyc-isolated.slice")) == POOL_CPUS
    # khugepaged starts with this, which stock [vm] would take for drift.
    server.run("echo madvise >/sys/kernel/mm/transparent_hugepage/enabled")
    server.eventually(
        "kernel_threads", lambda found: thread_named(found, "khugepaged") == HOUSEKEEPING
    )
    server.run(
        "echo never >/sys/kernel/mm/transparent_hugepage/enabled; modprobe loop; modprobe xfs"
    )
    server.verify()
    server.run("taskset -pc 0-15 $(pgrep -x kswapd0)")
    assert "kswapd0" in server.verify_errors()


@pytest.mark.sampled("bullseye", "trixie")
def test_rollback_kills_nothing_and_keeps_pins(quiet_server):
    server = quiet_server
    server.run("systemctl set-property --runtime user.slice AllowedCPUs=2-9")
    server.run("systemctl set-property --runtime machine.slice AllowedCPUs=1-14")
    user = server.service("guest", Slice="user.slice")
    inside, across, outside = (
        server.pin("in", "1"),
        server.pin("across", "3,4"),
        server.pin("out", "13"),
    )
    vm = server.service("vm", Slice="machine.slice")
    before = server.state("files", "kernel_threads", "knobs", "irqs", "pinned")
    said = confine(server)
    assert "machine.slice (VMs" in said and f"pinned-out ({outside})" in said
    assert f"({inside})" not in said
    server.verify()
    assert [server.cpus_of(pid) for pid in (inside, across, outside, user, vm)] == [
        [1],
        [3],
        HOUSEKEEPING,
        [2, 3, 8, 9],
        HOUSEKEEPING[1:],
    ]
    pooled = server.service("pooled", Slice="epyc-feed.slice")
    worker = server.service("worker", Slice="epyc-feed.slice")
    server.run(f"taskset -pc 14 {worker}")
    server.service("idle", "true", Slice="epyc-db.slice", RemainAfterExit="yes")
    server.off()
    server.assert_restored(before)
    assert [server.cpus_of(pid) for pid in (pooled, worker, user, vm)] == [
        ALL,
        [14],
        ALL[2:10],
        ALL[1:15],
    ]
    assert server.run(f"grep Mems_allowed_list /proc/{pooled}/status").split()[1] == "0-1"
    assert server.run("systemctl is-active pooled idle").split() == ["active", "active"]
    threads = server.get("kernel_threads")
    assert [thread_named(threads, name) for name in ("kswapd0", "kcompactd1")] == [NODE0, NODE1]
    # What stayed behind does not stand in the way of the next partition.
    confine(server)
    server.verify()
    assert [server.cpus_of(pid) for pid in (pooled, worker)] == [FEED, [14]]


@pytest.mark.sampled("trixie")
def test_a_pool_that_was_in_use_comes_back_after_a_stock_profile(server):
    server.activate("epyc-latency")
    pooled = server.service("pooled", Slice="epyc-isolated.slice")
    server.profile("virtual-guest")
    assert server.cpus_of(pooled) == ALL
    server.activate("epyc-latency")
    server.service("later")
    server.run("systemctl daemon-reload")
    server.verify()
    assert server.cpus_of(pooled) == [4, 5, 6, 7, 12, 13, 14, 15]


@pytest.mark.sampled("bullseye")
def test_pools_change_under_running_services(server):
    server.child("epyc-latency", "[epyc_partition]\npool.a=l3:1\npool.gone=l3:3")
    server.profile("mine")
    moved, orphan = (server.service(name, Slice=f"epyc-{name}.slice") for name in ("a", "gone"))
    server.child(
        "epyc-latency", "[epyc_partition]\nhousekeeping=numa:0\npool.a=l3:2\nmemory.a=bind"
    )
    server.activate("mine")
    assert [server.cpus_of(moved), server.cpus_of(orphan)] == [[8, 9, 10, 11], FEED]
    with server.log() as log:
        server.off()
    assert (log.errors, server.cpus_of(moved), server.cpus_of(orphan)) == ("", ALL, ALL)


@pytest.mark.sampled("bookworm", "trixie-backports")
def test_it_holds_through_a_reload_and_cpu_hotplug(server):
    confine(server)
    pooled = server.service("pooled", Slice="epyc-feed.slice")
    wanted = server.state("slices", "partition", "system_cpus")
    server.run("systemctl daemon-reload")
    server.run("for cpu in 9 13 4; do echo 0 >/sys/devices/system/cpu/cpu$cpu/online; done")
    is_empty = server.attempt("echo 0 >/sys/devices/system/cpu/cpu5/online").status == 0
    assert is_empty or server.release == "trixie"  # Its kernel keeps a balancer's last CPU.
    assert server.cpus_of(pooled) == [12, 14, 15]
    server.eventually("irqs", lambda irqs: is_spread(e1000e_queues(irqs), [12, 14, 15]))
    if is_empty:
        assert "all its CPUs are offline" in server.verify_errors()
    server.run("echo 1 >/sys/devices/system/cpu/cpu4/online")
    server.verify()
    server.run("for cpu in 9 13 5; do echo 1 >/sys/devices/system/cpu/cpu$cpu/online; done")
    server.verify()
    assert server.state(*wanted) == wanted
    assert server.cpus_of(pooled) == FEED


def test_a_cpu_that_was_offline_at_apply_joins_its_core(trixie):
    before = trixie.state("kernel_threads")
    # RCU moves its own threads as CPUs come and go.
    threads = before["kernel_threads"].items()
    before["kernel_threads"] = {name: cpus for name, cpus in threads if "rcu" not in name}
    trixie.run("echo 0 >/sys/devices/system/cpu/cpu5/online")
    confine(trixie)
    assert trixie.get("slices")["epyc-db.slice"] == [4]
    trixie.run("echo 1 >/sys/devices/system/cpu/cpu5/online")
    trixie.eventually("slices", lambda slices: slices["epyc-db.slice"] == DB, seconds=30)
    trixie.verify()
    trixie.off()
    trixie.assert_restored(before)


@pytest.mark.sampled("bullseye")
def test_a_pool_that_cannot_fit_is_named_and_the_rest_applies(server):
    server.child("epyc-latency", "[epyc_partition]\npool.big=5 cores\npool.small=1 core")
    message = "pool.big: asked for 5 cores, with 4 free (CPUs 4-7,12-15)"
    assert message in server.profile("mine")
    assert message in server.verify_errors()
    assert server.cpus_of(server.service("small", Slice="epyc-small.slice")) == [4, 5]


@pytest.mark.sampled("trixie")
def test_run_hands_the_command_everything(server):
    confine(server)
    report = """sh -c 'echo "$1 $WORD $(cat)"; grep -E "allowed_list|SigIgn" /proc/self/status; exit 7' - '$WORD'"""
    result = server.attempt(
        f"echo typed | WORD=word tuned-epyc run --pool db --memory bind -- {report}"
    )
    assert result.status == 7
    assert result.output.startswith("$WORD word typed\n")
    assert "Cpus_allowed_list:\t4-5\n" in result.output
    assert (
        "Cpus_allowed_list:\t13\n" in server.attempt(f"tuned-epyc run --cpus 13 -- {report}").output
    )
    assert "bind:1" in server.run(
        "tuned-epyc run --pool feed --memory bind -- cat /proc/self/numa_maps"
    )
    assert server.run(
        "python3 -c \"import pty; pty.spawn('tuned-epyc run --pool db -- tty'.split())\""
    ).startswith("/dev/pts/")
    killed = server.attempt("""
        tuned-epyc run --pool db -- sleep 1000 &
        until [ "$(cat /proc/$!/comm)" = sleep ]; do sleep 0.2; done; kill -TERM $!; wait $!
    """)
    assert killed.status == 128 + 15
    as_user = "runuser -u operator1 -- tuned-epyc run --pool isolated -- grep Cpus_allowed_list /proc/self/status"
    refused = server.attempt(as_user)
    assert refused.status == 2 and "only root" in refused.output
    server.profile("epyc-latency")
    assert server.run(as_user).endswith("4-7,12-15")


@pytest.mark.sampled("bookworm")
def test_one_core_gets_a_clear_message(boot, release):
    server = boot(release, ONE_CORE)
    assert "nothing is isolated: housekeeping needs every CPU (0-1)" in server.profile(
        "epyc-latency"
    )
    server.verify()
    assert is_spread(virtio_queues(server.get("irqs")), [0, 1])
    server.variables("epyc-latency", isolation="confine")
    server.profile("epyc-latency")
    assert "nothing is isolated" in server.verify_errors()


@pytest.mark.sampled("bullseye")
def test_one_l3_on_cgroup_v1_is_steered(boot, release):
    server = boot(release, ONE_L3_CGROUP_V1)
    assert server.run("stat -fc %T /sys/fs/cgroup") == "tmpfs"
    server.variables("epyc-latency", isolation="confine")
    assert "need systemd on cgroup v2" in server.profile("epyc-latency")
    assert "need systemd on cgroup v2" in server.verify_errors()
    server.profile("epyc-virtual-host")
    server.verify()
    assert thread_named(server.get("kernel_threads"), "kswapd0") == [0, 1]
    assert server.run(
        "tuned-epyc run --pool isolated -- grep Cpus_allowed_list /proc/self/status"
    ).endswith("2-3")


@pytest.mark.sampled("bookworm")
def test_without_systemd_the_kernels_work_is_steered(quiet_server):
    """The daemon runs by hand, where neither systemd's folder nor systemctl can be seen."""
    server = quiet_server
    server.run("systemctl stop tuned")
    before = server.state()
    server.run("""
        unshare -m sh -c 'mount -t tmpfs none /run/systemd; mount --bind /dev/null $(command -v systemctl)
            exec tuned -l' &
        echo $! >/run/by-hand; until busctl status com.redhat.tuned >/dev/null 2>&1; do sleep 0.5; done
    """)
    assert "only kernel work is steered" in server.profile("epyc-latency")
    server.verify()
    state = server.state()
    assert thread_named(state["kernel_threads"], "kswapd0") == [0, 1, 2, 3]
    assert is_spread(e1000e_queues(state["irqs"]), [8, 9, 10, 11])
    assert state["slices"] == {}
    server.run("kill $(cat /run/by-hand); timeout 60 tail --pid $(cat /run/by-hand) -f /dev/null")
    server.assert_restored(before)
