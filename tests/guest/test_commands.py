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


def test_placed_vms_start_under_steer_and_confine(trixie):
    """The guest has no KVM, so its VMs are emulated too, and stay paused."""
    trixie.write(
        "/root/db.xml",
        "<domain type='qemu'><name>db</name><os><type>hvm</type></os><cpu><model>qemu64</model></cpu></domain>",
    )
    for isolation, emulator, group in (
        ("steer", "0,1", "/machine.slice/"),
        ("confine", "4,5,6,7", "/epyc.slice/epyc-isolated.slice/"),
    ):
        trixie.variables(
            "epyc-virtual-host", isolation=isolation, hugepage_size="2M", hugepages_per_node=64
        )
        trixie.profile("epyc-virtual-host")
        trixie.run("""
            tuned-epyc vm --vcpus 4 --memory 128M --into /root/db.xml >/root/placed.xml
            virsh define /root/placed.xml; virsh start --paused db
        """)
        pid = int(trixie.run("cat /run/libvirt/qemu/db.pid"))
        threads = trixie.run(f"grep -l 'CPU ./' /proc/{pid}/task/*/comm | cut -d/ -f5").split()
        assert [trixie.cpus_of(thread) for thread in threads] == [[4], [5], [6], [7]]
        assert ",".join(map(str, trixie.cpus_of(pid))) == emulator
        assert group in trixie.run(f"cat /proc/{pid}/cgroup")
        assert "huge" in trixie.run(f"grep 'bind:0.*N0=64' /proc/{pid}/numa_maps")
        [second] = trixie.json("vm --vcpus 2 --memory 64M")["vms"]
        assert second["cells"] == [{"node": 1, "cpus": [12, 13], "memory": 64 << 20}]
        trixie.verify()
        if isolation == "steer":
            trixie.run("virsh destroy db; virsh undefine db")
    trixie.off()
    assert trixie.run("virsh domstate db") == "paused"
    assert [trixie.cpus_of(thread) for thread in threads] == [[4], [5], [6], [7]]
