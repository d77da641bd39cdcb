"""The main job: apply, verify and leave each profile."""

import pytest

from .expect import (
    ALL,
    HOUSEKEEPING,
    NODE0,
    NODE1,
    POOL_CPUS,
    e1000e_queues,
    is_spread,
    pages,
    virtio_queues,
)

AUTO_CORE_POOL = [2, 3, 4, 5, 6, 7, 10, 11, 12, 13, 14, 15]
# Balancing, transparent hugepages, and the CPUs of the pools.
DEFAULTS = {
    "epyc-throughput": ("1", "madvise", None),
    "epyc-hpc": ("0", "always", None),
    "epyc-virtual-host": ("1", "madvise", AUTO_CORE_POOL),
    "epyc-latency": ("0", "never", POOL_CPUS),
}
THP = "/sys/kernel/mm/transparent_hugepage/enabled"


def assert_defaults(server, profile):
    balancing, _, pool = DEFAULTS[profile]
    state = server.state()
    assert state["knobs"]["numa_balancing"] == balancing
    assert state["knobs"]["zone_reclaim_mode"] == "0"
    assert state["pages"] == pages(0)
    assert state["slices"] == {}
    if pool:
        assert server.cpus_of(server.service("pooled", Slice="epyc-isolated.slice")) == pool
        server.run("systemctl stop pooled epyc.slice")
    assert state["system_cpus"] == ALL
    assert state["irqbalance"] == "loaded inactive"
    assert is_spread(virtio_queues(state["irqs"]), set(NODE0) - set(pool or ()))
    return state


def test_each_profile_applies_and_verifies_without_an_error(server):
    server.plug_nvme()
    server.run(f"echo madvise >{THP}")
    for profile, (_, thp, pool) in DEFAULTS.items():
        with server.log() as log:
            assert server.profile(profile) == ""
            verified = server.attempt("tuned-adm verify")
        assert (log.errors, verified.status) == ("", 0)
        state = assert_defaults(server, profile)
        assert is_spread(e1000e_queues(state["irqs"]), set(NODE1) - set(pool or ()))
        assert f"[{thp}]" in server.run(f"cat {THP}")
    assert "nvme0q16" in server.run("grep 'the kernel manages' /var/log/tuned/tuned.log")
    assert server.run("sysctl -n net.core.busy_poll kernel.timer_migration").split() == ["50", "0"]
    assert server.run("cat /etc/tuned/bootcmdline").count("nohz") == 0
    listing = server.run("tuned-adm list plugins -v")
    for word in (
        "epyc_partition",
        "epyc_hugepages",
        "epyc_numa",
        "epyc_irq",
        "keep_free",
        "spread",
    ):
        assert word in listing


@pytest.mark.sampled("bookworm", "trixie-backports")
def test_drift_fails_verify_with_wanted_and_actual(server):
    server.variables("epyc-hpc", hugepages_per_node=64)
    server.activate("epyc-hpc")
    assert server.get("pages") == pages(64)
    name, [cpu] = sorted(e1000e_queues(server.get("irqs")).items())[0]
    irq = server.irq_number(name)
    pool = "/sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages"
    for path, wrong, right, label in (
        ("/proc/sys/kernel/numa_balancing", 1, 0, "kernel.numa_balancing"),
        ("/proc/sys/vm/zone_reclaim_mode", 1, 0, "vm.zone_reclaim_mode"),
        (pool, 63, 64, "2M pages on node 1"),
        (pool, 65, 64, "2M pages on node 1"),
        (f"/proc/irq/{irq}/smp_affinity_list", 3, cpu, f"IRQ {irq} ({name})"),
    ):
        server.run(f"echo {wrong} >{path}")
        [error] = server.verify_errors().splitlines()
        assert f"{label}: wanted {right}, actual {wrong}" in error
        assert server.run(f"cat {path}") == str(wrong)
        status = server.json("status")
        assert [s["name"] for s in status["settings"] if s["state"] == "drift"] == [label]
        assert not status["ok"]
        server.run(f"echo {right} >{path}")


@pytest.mark.sampled("bullseye", "trixie")
def test_leaving_restores_every_value(quiet_server):
    server = quiet_server
    server.run(
        "sysctl -q vm.zone_reclaim_mode=3; echo 4 >/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages"
    )
    before = server.state()
    server.variables("epyc-hpc", hugepages_per_node=64, isolation="confine", ksm="on")
    for leave in ("tuned-adm off", "tuned-adm profile virtual-guest", "systemctl stop tuned"):
        server.profile("epyc-hpc")
        assert server.get("pages") == pages(64)
        assert server.get("knobs")["run"] == "1"
        server.run(leave)
        server.assert_restored(before)


@pytest.mark.sampled("bookworm")
def test_irqbalance_stays_off_and_comes_back_as_it_was(server):
    server.activate("epyc-throughput")
    routed = server.get("irqs")
    # What an upgrade of its package does. It would move the first IRQ after ten seconds.
    server.run("systemctl daemon-reload; deb-systemd-invoke restart irqbalance.service")
    with server.watching("irqs"):
        server.run("sleep 12")
    assert server.state("irqs", "irqbalance") == {"irqs": routed, "irqbalance": "loaded inactive"}
    server.verify()
    server.off()
    assert server.get("irqbalance") == "loaded active"
    server.activate("epyc-throughput")
    server.variables("epyc-throughput", irq_cpus="none")
    server.activate("epyc-throughput")
    assert server.get("irqbalance") == "loaded active"


@pytest.mark.sampled("bullseye", "trixie")
def test_every_numa_option_reaches_the_kernel(server):
    folder = "/sys/kernel/debug/sched/numa_balancing/"
    prefix = "/proc/sys/kernel/numa_balancing_" if server.release == "bullseye" else folder
    wanted = {
        "scan_delay_ms": 1500,
        "scan_period_min_ms": 2000,
        "scan_period_max_ms": 50000,
        "scan_size_mb": 128,
    }
    read = "cat /sys/kernel/mm/ksm/merge_across_nodes " + " ".join(prefix + name for name in wanted)
    tiering = 0 if server.release == "bullseye" else 2
    server.run(f"sysctl -q kernel.numa_balancing={tiering + 1}")
    before = server.run(read)
    lines = "".join(f"{name}={value}\n" for name, value in wanted.items())
    server.child("epyc-hpc", f"[epyc_numa]\nksm_merge_across_nodes=no\n{lines}")
    server.activate("mine")
    assert server.run(read).split() == ["0", *map(str, wanted.values())]
    assert server.get("knobs")["numa_balancing"] == str(tiering)
    as_user = server.attempt("runuser -u operator1 -- tuned-epyc status")
    assert as_user.status == 0
    assert ("Permission denied" in " ".join(as_user.output.split())) == (prefix == folder)
    server.off()
    assert server.run(read) == before
    assert server.get("knobs")["numa_balancing"] == str(tiering + 1)


@pytest.mark.parametrize("profile", ["epyc-throughput", "epyc-hpc", "epyc-virtual-host"])
@pytest.mark.sampled("bookworm")
def test_a_cold_boot_applies_the_profile(server, profile):
    server.run(f"echo {profile} >/etc/tuned/active_profile; echo manual >/etc/tuned/profile_mode")
    server.cold_boot()
    assert server.run("grep -c ERROR.*epyc /var/log/tuned/tuned.log || true") == "0"
    server.verify()
    assert_defaults(server, profile)
    server.off()
    assert server.get("irqbalance") == "loaded active"


@pytest.mark.sampled("bullseye", "trixie")
def test_a_boot_with_the_arguments_of_epyc_boot(server):
    server.variables("epyc-latency", hugepages_per_node=2, isolation="confine")
    server.profile("epyc-latency epyc-boot")
    assert "kernel arguments: wanted nohz_full=4-7,12-15" in server.verify_errors()
    assert "reboot" in server.attempt("tuned-epyc status").output
    arguments = server.run(". /etc/tuned/bootcmdline; echo $TUNED_BOOT_CMDLINE")
    amount = "4" if server.release == "bullseye" else "0:2,1:2"
    assert arguments == (
        "nohz_full=4-7,12-15 rcu_nocbs=4-7,12-15 isolcpus=managed_irq,4-7,12-15 "
        f"hugepagesz=1G hugepages={amount} irqaffinity=0-3,8-11 skew_tick=1 tsc=nowatchdog "
        "rcupdate.rcu_normal_after_boot=1 rcutree.nohz_full_patience_delay=1000"
    )
    server.cold_boot(f"{arguments} threadirqs")
    server.verify()
    assert server.state("pages", "system_cpus") == {
        "pages": pages(2, "1G"),
        "system_cpus": HOUSEKEEPING,
    }
    if server.release != "bullseye":  # Its kernel is built without it.
        assert server.run("cat /sys/devices/system/cpu/nohz_full") == "4-7,12-15"
    # Ending the partition must not take an IRQ's thread away from its IRQ.
    server.variables("epyc-latency", hugepages_per_node=2, isolation="steer")
    server.profile("epyc-latency epyc-boot")
    irq = server.irq_number("virtio.-virtqueues")  # The agent's, so it fires.
    assert server.cpus_of(server.run(f"pgrep ^irq/{irq}-")) == [
        int(server.run(f"cat /proc/irq/{irq}/smp_affinity_list"))
    ]
    # The boot reserved them, so they are not ours to release.
    server.off()
    assert server.state("pages", "system_cpus") == {"pages": pages(2, "1G"), "system_cpus": ALL}
    assert server.run(". /etc/tuned/bootcmdline; echo $TUNED_BOOT_CMDLINE") == ""
