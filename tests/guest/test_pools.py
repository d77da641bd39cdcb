"""A pool holds its workload: units, evict, threads, balance and quiet."""

import pytest

from .expect import ALL, HOUSEKEEPING, pages

DEADLINE = "chrt -d --sched-runtime 1000000 --sched-period 100000000 0 true"
# It notes how many hugepages it found when it started.
DATABASE = "sh -c 'cat /proc/sys/vm/nr_hugepages >/run/pages-at-start; exec sleep infinity'"
LINES = """
    [epyc_hugepages]
    size=2M
    per_node=16
    [epyc_partition]
    isolation={}
    pool.db=4-7
    units.db=pg@*.service
    threads.db=1
    quiet.db=on
    pool.feed=12-13
    units.feed=feed
    pool.boxes=14-15
    units.boxes=machine.slice
"""
DB, FEED, BOXES = [4, 6], [12, 13], [14, 15]
TRACES = "quiet", "partitions", "files", "knobs", "pages"


def start_work(server):
    return (
        server.install_service("pg@", DATABASE),
        server.install_service("feed"),
        server.service("box", Slice="machine.slice"),
    )


def cycle_cpus(server, cpus):
    server.run("modprobe -r rapl || true")  # On emulated dies, that of Linux 5.10 crashes.
    for state in (0, 1):
        server.run(f"for n in {cpus}; do echo {state} >/sys/devices/system/cpu/cpu$n/online; done")
        server.run("sleep 2")


def assert_quiet(server, before):
    quiet = server.get("quiet")
    assert quiet["rcu_normal"] == "1" and "WARNING" not in server.run(
        "dmesg | grep -i 'sched' || true"
    )
    assert quiet["watchdog_cpumask"] in ("0-3,8-15", "")
    if server.release.startswith("trixie"):
        assert quiet["stopped"] == [4, 5, 6, 7]
    if server.release == "trixie-backports":
        assert server.run("cat /sys/kernel/debug/sched/llc_balancing/enabled") == "0"
        assert quiet["sched_rt_runtime_us"] == before["quiet"]["sched_rt_runtime_us"]
    else:
        assert quiet["sched_rt_runtime_us"] == "-1"


@pytest.mark.sampled("bullseye", "trixie")
def test_units_under_evict_through_restart_hotplug_boot_and_rollback(server):
    has_remote_partitions = server.release.startswith("trixie")
    server.child(
        "epyc-latency", LINES.format("evict") + "    balance.feed=off" * has_remote_partitions
    )
    before = server.state(*TRACES)
    db, feed, box = start_work(server)
    plain, poller = server.service("plain"), server.pin("poller", "6")
    own = server.pin("own", "0-3,8-11")
    assert "systemd: is reloaded" in server.run("tuned-epyc plan mine")

    said = server.profile("mine")
    if has_remote_partitions:  # Only its slice reaches a pool that is not balanced.
        assert "feed.service: it waits for a restart" in said
        assert "restart  feed.service" in server.attempt("tuned-epyc status").output
        assert server.main_pid("feed") == feed
        server.run("systemctl restart feed")
        feed = server.main_pid("feed")
        assert server.get("partitions") == {"epyc-feed.slice": "isolated"}

    def assert_placed():
        server.verify(when_applied=True)
        found = [*map(server.cpus_of, (db, feed, box, plain, poller, 1))]
        assert found == [DB, FEED, BOXES, HOUSEKEEPING, [6], HOUSEKEEPING]
        assert_quiet(server, before)

    assert_placed()
    newcomer = server.service("newcomer")
    server.run("sleep 2")  # Before Linux 6.2 the daemon moves it a moment after its start.
    assert server.cpus_of(newcomer) == HOUSEKEEPING
    assert (
        server.run("systemd-run -qP taskset -c 4 grep Cpus_allowed_list /proc/self/status")[-1]
        == "4"
    )
    reloads = server.get("reloads")
    server.run("systemctl restart tuned")
    assert_placed()
    cycle_cpus(server, "3 5 13 15")
    assert_placed()
    assert server.get("reloads") == reloads

    server.off()
    assert [*map(server.cpus_of, (db, feed, box, plain, newcomer, 1))] == [ALL] * 6
    assert (server.cpus_of(poller), server.cpus_of(own)) == ([6], HOUSEKEEPING)
    assert [server.main_pid(unit) for unit in ("pg@main", "feed")] == [db, feed]
    assert server.cpus_of(server.service("after")) == ALL
    server.assert_restored(before)

    server.profile("mine")
    server.cold_boot()
    server.verify()
    db, feed = server.main_pid("pg@main"), server.main_pid("feed")
    assert server.cgroup_of(db) == "/epyc.slice/epyc-db.slice/pg@main.service"
    assert server.run("cat /run/pages-at-start") == "32" and server.get("pages") == pages(16)
    box = server.service("box", Slice="machine.slice")
    assert [*map(server.cpus_of, (db, feed, box, 1))] == [DB, FEED, BOXES, HOUSEKEEPING]
    assert_quiet(server, before)
    assert server.get("reloads") == 0
    server.off()
    assert [*map(server.cpus_of, (db, feed, box, 1))] == [ALL] * 4


@pytest.mark.sampled("bookworm", "trixie-backports")
def test_units_under_confine_wait_for_a_restart_and_may_use_deadline(server):
    server.child(
        "epyc-latency", LINES.format("confine") + "    balance.feed=off" * server.has_partitions
    )
    before = server.state(*TRACES)
    db, _, box = start_work(server)
    assert "pg@main.service: it waits for a restart" in server.profile("mine")
    assert (server.cpus_of(db), server.cpus_of(box)) == (HOUSEKEEPING, BOXES)
    assert "pg@main.service: wanted pool db, actual CPUs 0-3,8-11" in server.verify_errors()
    assert "empty-pool" in server.attempt("tuned-epyc doctor").output
    assert "pg@main.service" in server.json("ps")["misplaced"][1]["name"]
    server.run("systemctl restart pg@main feed; systemctl start pg@second")
    work = [*map(server.main_pid, ("pg@main", "pg@second", "feed")), box]

    def assert_placed():
        server.verify(when_applied=True)
        assert [*map(server.cpus_of, (*work, 1))] == [DB, DB, FEED, BOXES, HOUSEKEEPING]
        if server.has_partitions:
            assert server.get("partitions") == {
                **dict.fromkeys(["epyc.slice", "epyc-db.slice", "machine.slice"], "root"),
                "epyc-feed.slice": "isolated",
            }
            server.run(f"tuned-epyc run --pool db -- {DEADLINE}")
            server.run(f"tuned-epyc run --pool boxes -- {DEADLINE}")

    assert_placed()
    server.run("systemctl restart tuned")
    assert_placed()
    server.run("sleep 5")  # Linux 6.12 can panic in the timer of a deadline thread that just ended.
    cycle_cpus(server, "6 12 13 15")
    assert_placed()
    server.run("sleep 5")
    server.off()
    assert [*map(server.cpus_of, (*work, 1))] == [ALL] * 5
    server.run("systemctl restart pg@main")
    assert server.cgroup_of(server.main_pid("pg@main")).startswith("/system.slice/")
    server.assert_restored(before)


@pytest.mark.sampled("bookworm", "trixie")
def test_work_may_span_pools_and_a_slice_may_own_them_all(server):
    def assert_deadline_works(pool):
        if server.has_partitions:
            server.run(f"tuned-epyc run --pool {pool} -- {DEADLINE}")

    server.child("epyc-latency", "[epyc_partition]\nisolation=confine\npool.a=4-7\npool.b=12-13")
    server.activate("mine")
    show = "grep Cpus_allowed_list /proc/self/status"
    assert server.run(f"tuned-epyc run --cpus 'pool:a pool:b' -- {show}").endswith("4-7,12-13")
    server.verify()
    assert_deadline_works("a")
    server.child("epyc-latency", "[epyc_partition]\nisolation=confine\npool.a=4-7\npool.b=12-15")
    server.activate("mine")
    assert server.run(f"tuned-epyc run --cpus 'pool:a pool:b' -- {show}").endswith("4-7,12-15")
    server.verify()
    for pool in "ab":
        assert_deadline_works(pool)
    quiet = "pool.a=4-7\npool.b=12-13\nquiet.a=on\nquiet.isolated=on"
    server.child("epyc-latency", f"[epyc_partition]\nisolation=confine\n{quiet}")
    server.activate("mine")
    has_fair_server = server.release.startswith("trixie")
    assert server.get("quiet")["stopped"] == [4, 5, 6, 7, 14, 15] * has_fair_server
    assert_deadline_works("a")

    box = server.service("box", Slice="machine.slice")
    server.child(
        "epyc-latency", "[epyc_partition]\nisolation=confine\nunits.isolated=machine.slice"
    )
    server.activate("mine")
    assert (server.cpus_of(box), server.cpus_of(1)) == ([4, 5, 6, 7, 12, 13, 14, 15], HOUSEKEEPING)
    server.variables("epyc-latency", isolation="confine")
    server.profile("epyc-latency")
    server.verify()
    assert server.cpus_of(box) == HOUSEKEEPING
    server.off()
    assert server.cpus_of(box) == ALL


@pytest.mark.sampled("trixie")
def test_a_service_that_tuned_waits_for_is_not_made_to_wait(server):
    early = server.install_service(
        "early", lines="[Unit]\nBefore=network.target\nWants=network.target"
    )
    server.child("epyc-latency", "[epyc_partition]\npool.a=4-7\nunits.a=early")
    assert "early.service starts before TuneD" in server.profile("mine")
    assert server.cpus_of(early) == [4, 5, 6, 7]
    assert "tuned.service" not in server.run("systemctl show -p After early")
    server.write("/etc/tuned/active_profile", "balanced\n")
    generate = "mkdir -p /tmp/out; /usr/lib/systemd/system-generators/tuned-epyc-generator /tmp/out"
    assert server.run(f"mv /run/tuned-epyc /run/away; {generate}; ls /tmp/out") == ""
    server.write("/etc/tuned/active_profile", "mine\n")
    assert server.run(f"{generate}; ls /tmp/out") == "early.service.d"


@pytest.mark.sampled("bullseye", "trixie")
def test_a_service_keeps_its_own_limits_on_the_way_in_and_out(server):
    units = "db", "pg@main"
    for name in ("db", "pg@"):
        server.install_service(name, lines="CPUQuota=20%\nMemoryMax=100M\nTasksMax=77")
    server.child("epyc-latency", "[epyc_partition]\npool.db=4-7\nunits.db=db pg@*")

    def assert_limited():
        server.run("systemctl daemon-reload; systemd-run -q true; sleep 1")
        for unit in units:
            folder = "/sys/fs/cgroup" + server.cgroup_of(server.main_pid(unit))
            assert server.run(f"cat {folder}/{{cpu,memory,pids}}.max").split() == [
                "20000",
                "100000",
                "104857600",
                "77",
            ]

    holders = "systemctl list-units --plain --no-legend '*epyclimits*'"
    server.activate("mine")
    assert_limited()
    server.run("systemctl stop 'system-epyclimits*'")
    assert "keeps its own limits" in server.verify_errors()
    server.activate("mine")
    assert_limited()
    server.off()
    assert_limited()
    assert server.run(holders) == ""
    server.activate("mine")
    server.run("systemctl restart db pg@main; sleep 3")
    assert server.run(holders) == ""
    server.run("tuned-epyc restore")  # It reaches systemd through busctl.
    assert_limited()
    server.run("systemctl stop tuned db pg@main")
    assert server.run(holders) == ""
