"""What is placed stays placed, a mistake changes nothing, and status says what verify says."""

import pytest

from tests.emulator.shapes import E1000E_NIC

from .expect import DROP_ALTNAME, e1000e_queues, is_spread, pages

GOOD = f"""
[epyc_partition]
housekeeping=auto-core
isolation=confine
pool.feed=1 core in os={E1000E_NIC}
pool.db=2 cores
[epyc_hugepages]
size=2M
per_node=4
nodes=1
[feed_irqs]
type=epyc_irq
match={E1000E_NIC}
cpus=pool:feed
"""
DB, FEED = [4, 5, 6, 7], [12, 13]
HELD = ("pages", "partition", "slices", "system_cpus", "irqs")
THP = "/sys/kernel/mm/transparent_hugepage/enabled"


def start_work(server):
    server.child("epyc-latency", GOOD)
    server.activate("mine")
    pids = [server.service(name, Slice=f"epyc-{name}.slice") for name in ("db", "feed")]
    assert [server.cpus_of(pid) for pid in pids] == [DB, FEED]
    return pids


@pytest.mark.sampled("bullseye", "trixie-backports")
def test_no_mistake_moves_running_work(server):
    pids = start_work(server)
    with server.watching(*HELD):
        for old, new, message in (
            ("2 cores", "20 cores", "to grow, asked for 18 cores"),
            ("2 cores", "2 coers", "pool.db='2 coers'"),
            ("isolation", "isolaton", "did you mean isolation?"),
            ("match=", "devices=", "'devices' is no option"),
            ("match=", "mach=", "did you mean match?"),
            ("nodes=", "node=", "'node' is no option"),
        ):
            server.child("epyc-latency", GOOD.replace(old, new))
            assert message in server.profile("mine")
        assert "'node' is no option" in server.verify_errors()
    assert [server.cpus_of(pid) for pid in pids] == [DB, FEED]
    assert server.attempt("tuned-epyc export nova").status == 1


@pytest.mark.sampled("bookworm")
def test_a_pool_stays_while_its_nic_or_its_cpus_are_away(server):
    start_work(server)
    placed = server.state("slices", "system_cpus")
    server.run(f"ip link set {E1000E_NIC} down; ip link set {E1000E_NIC} name lan up")
    server.run("systemctl restart tuned")
    assert f"'os={E1000E_NIC}' selects nothing" in server.verify_errors()
    assert server.state(*placed) == placed
    assert is_spread(e1000e_queues(server.get("irqs"), "lan"), FEED)
    server.run(f"ip link set lan down; {DROP_ALTNAME}; ip link set lan name {E1000E_NIC} up")
    away = "12" if server.release == "trixie" else "12 13"  # Linux 6.12 keeps a pool's last CPU.
    switch = f"for n in {away}; do echo {{}} >/sys/devices/system/cpu/cpu$n/online; done"
    server.run(f"{switch.format(0)}; sleep 2; systemctl restart tuned")
    assert server.run("cat /sys/fs/cgroup/epyc.slice/epyc-feed.slice/cpuset.cpus") == "12-13"
    server.run(switch.format(1))
    server.verify(when_applied=True)
    assert server.state(*placed) == placed


@pytest.mark.sampled("trixie")
def test_edits_a_boot_and_repack(server):
    start_work(server)
    edited = GOOD.replace("pool.feed", "pool.new=1 core\npool.feed").replace("2 cores", "1 core")
    edited = edited.replace(f"1 core in os={E1000E_NIC}", f"2 cores in os={E1000E_NIC}")
    server.child("epyc-latency", edited.replace("pool.db=1 core", "pool.db=2 cores"))
    assert "nothing that runs would move" in server.run("tuned-epyc plan mine")
    server.activate("mine")
    server.child("epyc-latency", edited)
    assert "unit db.service: from CPUs 4-7 to 4-5" in server.run("tuned-epyc plan mine")
    server.activate("mine")
    placed = server.get("slices")
    assert [placed[f"epyc-{n}.slice"] for n in ("new", "db", "feed")] == [
        [2, 3],
        [4, 5],
        [12, 13, 14, 15],
    ]

    server.run("echo epyc_thp=nevr >>/etc/tuned/epyc-latency-variables.conf")
    server.cold_boot()
    assert "epyc_thp='nevr'" in server.verify_errors()
    assert server.get("pages") == pages(4, nodes="1") and "[never]" in server.run(f"cat {THP}")
    db = server.service("db", Slice="epyc-db.slice")
    assert server.get("slices") == placed

    server.variables("epyc-latency")
    server.activate("mine")
    assert "see tuned-epyc repack" in " ".join(server.run("tuned-epyc status").split())
    moves = {move["role"]: move["to"] for move in server.json("repack")["moves"]}
    assert server.cpus_of(db) == [4, 5] and "pool:new" in moves
    server.run("tuned-epyc repack --yes")
    server.verify()
    for role, cpus in moves.items():
        assert (
            server.run(f"cat /sys/fs/cgroup/epyc.slice/epyc-{role[5:]}.slice/cpuset.cpus") == cpus
        )


@pytest.mark.sampled("trixie")
def test_plan_foretells_the_impact(server):
    fill = 'python3 -c \'import time; m = b"x" * (64 << 20); open("/run/filled", "w"); time.sleep(999)\''
    server.service("cache", f"numactl -m 1 {fill}")
    server.write(
        "/etc/systemd/system/rt.service",
        "[Service]\nType=oneshot\nCPUAffinity=13\nExecStart=true\n",
    )
    server.run(
        "systemctl start rt; timeout 60 sh -c 'until [ -e /run/filled ]; do sleep 0.2; done'"
    )
    pinned = server.pin("poller", "13")
    server.variables("epyc-hpc", isolation="confine", housekeeping="l3:0")
    found = {(i["effect"], i["name"]): i["detail"] for i in server.json("plan epyc-hpc")["impact"]}
    assert found["moves", "cache.service"] == "from CPUs 0-15 to 0-3"
    assert "on node 1" in found["memory", "cache.service"] and ("fails", "rt.service") in found
    assert found["moves", f"pinned-poller ({pinned}) of pinned-poller.service"].endswith(
        "13 to 0-3"
    )
    server.profile("epyc-hpc")
    assert server.cpus_of(pinned) == [0, 1, 2, 3] and server.attempt("systemctl start rt").status


@pytest.mark.sampled("bullseye", "trixie")
def test_status_fails_whenever_verify_does(server):
    def status_says(text, user="root"):
        result = server.attempt(f"runuser -u {user} -- tuned-epyc status")
        assert result.status == 1 and text in " ".join(result.output.split()), result.output

    server.activate("epyc-latency")
    server.run(f"tuned-epyc status; echo madvise >{THP}")
    status_says("transparent_hugepages")
    status_says("root can see why", "operator1")
    server.run(f"echo never >{THP}; tuned-epyc status")
    server.run("cat /dev/zero >/run/filler || true; modprobe scsi_debug; sleep 6")
    status_says("No space left on device")
    server.run("rm /run/filler")
    server.verify(when_applied=True)
    server.run("systemctl kill -s KILL tuned; sleep 1")
    status_says("TuneD is not running")


@pytest.mark.sampled("trixie")
def test_other_owners_are_named(server):
    server.variables("epyc-latency", housekeeping="0-3")
    server.write("/etc/tuned/cpu-partitioning-variables.conf", "isolated_cores=4-15\n")
    for pair in ("epyc-latency cpu-partitioning", "cpu-partitioning epyc-latency"):
        refused = server.attempt(f"tuned-adm profile {pair}")
        # TuneD 2.15 itself refuses two profiles that share a parent.
        why = "Cannot find profile" if server.release == "bullseye" else "variables file"
        assert refused.status == 1 and why in refused.output
    server.child("epyc-latency", "[sysctl]\nkernel.numa_balancing=1")
    message = "kernel.numa_balancing competes with [epyc_numa]"
    assert message in server.run("tuned-epyc plan mine") and message in server.profile("mine")


@pytest.mark.sampled("bullseye")
def test_a_slip_in_enabled_keeps_the_pools(server):
    lines = "[epyc_partition]\nisolation=confine\npool.db=4-7\n"
    server.child("epyc-latency", lines)
    server.activate("mine")
    db = server.service("db", Slice="epyc-db.slice")
    server.child("epyc-latency", f"{lines}enabled=yes")
    with server.watching("slices", "system_cpus"):
        assert "enabled='yes'" in server.profile("mine")
        server.run("systemctl restart tuned")
        assert "enabled='yes'" in server.profile("mine")
    assert server.cpus_of(db) == [4, 5, 6, 7] and "enabled='yes'" in server.verify_errors()
