"""The tuned-epyc command against a real kernel and a real libvirt."""

import pytest

from tests.emulator.shapes import E1000E_NIC

from .expect import HOUSEKEEPING

AS_USER = "runuser -u operator1 --"
# Fills 700M on node 0, then moves to a CPU of node 1.
FAR_MEMORY = """numactl -m 0 python3 -c 'import os, time
memory = b"x" * (700 << 20); os.sched_setaffinity(0, [9]); open("/run/filled", "w"); time.sleep(999)'"""


@pytest.mark.sampled("bullseye")
def test_plan_shows_exactly_what_apply_does(quiet_server):
    server = quiet_server
    server.plug_nvme()
    server.child(
        "epyc-latency",
        f"""
        [variables]
        epyc_hugepages_per_node=1
        [epyc_partition]
        isolation=confine
        pool.feed=1 core in os={E1000E_NIC}
        """,
    )
    before = server.state()
    plan = server.json("plan mine")
    as_user, as_root = (server.run(f"{who} tuned-epyc plan mine") for who in (AS_USER, ""))
    assert as_user.partition("Impact")[0] == as_root.partition("Impact")[0]
    server.assert_restored(before)
    server.activate("mine")
    status = server.json("status")
    assert status["ok"]
    assert [(s["name"], s["wanted"]) for s in plan["settings"]] == [
        (s["name"], s["wanted"]) for s in status["settings"]
    ]
    state = server.state("irqs", "slices", "system_cpus")
    routed = {
        s["irq"]: s["wanted"] for s in plan["settings"] if "irq" in s and s["wanted"].isdigit()
    }
    kernel = server.run(
        f"cat {' '.join(f'/proc/irq/{irq}/smp_affinity_list' for irq in routed)}"
    ).split()
    refused = {s["irq"] for s in status["settings"] if s["state"] == "fixed"}
    assert not refused & routed.keys() and kernel == [*routed.values()]
    assert (plan["pools"]["feed"], state["slices"]["epyc-feed.slice"]) == ("12-13", [12, 13])
    assert state["system_cpus"] == HOUSEKEEPING
    assert "l3:3 [a#]" in server.run(f"{AS_USER} tuned-epyc topology")
    assert server.run(f"{AS_USER} tuned-epyc status") == server.run("tuned-epyc status")


@pytest.mark.sampled("bookworm")
def test_doctor(server):
    server.profile("epyc-hpc")
    assert server.run("tuned-epyc doctor") == "No findings."
    server.write("/etc/sysctl.d/90-mine.conf", "kernel.numa_balancing = 1\n")
    pid = server.service("far", FAR_MEMORY)
    server.run("timeout 100 sh -c 'until [ -e /run/filled ]; do sleep 0.5; done'")
    sysctl, far = server.json("doctor")["findings"]
    assert "/etc/sysctl.d/90-mine.conf" in sysctl["evidence"]
    assert f"python3 ({pid})" in far["summary"] and "balancing is off" in far["summary"]
    assert (
        f"Could not read /proc/{pid}/numa_maps"
        in server.attempt(f"{AS_USER} tuned-epyc doctor").output
    )
    # TuneD applies that file again before our section, so the profile still wins.
    server.activate("epyc-hpc")
