"""No profile disturbs the host, outlives its owner or leaves anything behind."""

import json

import pytest

from tests.emulator.shapes import E1000E_NIC

from .expect import ALL, HOUSEKEEPING, NODE1, e1000e_queues, is_spread, pages

WHOLE_HOST = ("masks", "cpusets", "irqs", "queue_maps", "units", "knobs", "files", "reloads")
PROFILES = ("epyc-throughput", "epyc-hpc", "epyc-virtual-host", "epyc-latency")
JOURNAL = "/run/tuned-epyc/journal.json"
NEW_SERVICE = "systemd-run -q --wait -P awk '/Cpus_allowed_list/ {print $2}' /proc/self/status"


def map_queues(server, nic):
    """As many drivers do, it gives each transmit queue some CPUs."""
    server.run(
        f"for n in $(seq 0 7); do printf %x $((3 << 2 * n)) >/sys/class/net/{nic}/queues/tx-$n/xps_cpus; done"
    )


def assert_no_trace(server, before):
    """What was there is as it was, and what is new has all CPUs or all of one node's."""
    server.run(
        f"timeout 60 sh -c 'while [ -e {JOURNAL} ] || pgrep -f plugins.hook[s]; do sleep 0.5; done'"
    )
    after = server.state(*before)
    for key, unsteered in (("masks", ("0-15", "0-7", "8-15")), ("irqs", (ALL, ALL[:8], NODE1))):
        for name in after[key].keys() - before[key].keys():
            assert after[key].pop(name) in unsteered or name.startswith(("nvme0q", "rcu")), name
        before[key] = {name: cpus for name, cpus in before[key].items() if name in after[key]}
    for state in (before, after):  # RCU moves its own threads as CPUs come and go.
        state["masks"] = {n: cpus for n, cpus in state["masks"].items() if not n.startswith("rcu")}
        # virtio-net places its IRQs anew whenever a CPU comes online.
        state["irqs"] = {n: cpus for n, cpus in state["irqs"].items() if "put." not in n}
    for key, old in before.items():
        if isinstance(old, dict):
            names = {*old, *after[key]}
            changed = {
                n: (old.get(n), after[key].get(n)) for n in names if old.get(n) != after[key].get(n)
            }
            assert changed == {}, key
        assert after[key] == old


def test_the_whole_host_is_as_it_was_after_each_profile(quiet_server):
    server = quiet_server
    map_queues(server, server.plug_nic())
    server.pin("worker", "2,3")
    server.child(
        "epyc-latency", "[epyc_partition]\nisolation=confine\npool.db=1 core\nmemory.db=bind"
    )
    for profile in (*PROFILES, "mine"):
        before = server.state(*WHOLE_HOST)
        server.profile(profile)
        server.run("modprobe scsi_debug; echo 0 >/sys/devices/system/cpu/cpu3/online")
        if profile == "epyc-latency":
            server.plug_nvme()
        server.run(
            "echo 0 >/sys/devices/system/cpu/cpu9/online; echo 1 >/sys/devices/system/cpu/cpu3/online"
        )
        server.verify(when_applied=True)
        server.off()
        server.run("echo 1 >/sys/devices/system/cpu/cpu9/online")
        assert_no_trace(server, before)
        server.run("udevadm settle; modprobe -r scsi_debug")


@pytest.mark.sampled("bookworm", "trixie")
def test_a_pool_in_use_costs_nobody_a_cpu_or_a_pin(server):
    server.activate("epyc-latency")
    pinned = server.pin("worker", "2,3")
    server.run("systemctl kill -s HUP tuned; sleep 1")
    server.verify(when_applied=True)
    pooled = server.service("pooled", Slice="epyc-isolated.slice")
    server.eventually("pinned", lambda found: [*found.values()] == [[2, 3]], seconds=10)
    server.set_smt("off")
    server.eventually("pinned", lambda found: [*found.values()] == [[2]], seconds=10)
    server.off()
    server.set_smt("on")
    server.eventually("files", lambda files: files == [], seconds=30)
    assert [server.cpus_of(pid) for pid in (1, 2, pooled, pinned)] == [ALL, ALL, ALL, [2, 3]]
    assert server.run(NEW_SERVICE) == "0-15"


@pytest.mark.sampled("bookworm")
def test_run_keeps_a_pin_that_the_daemon_has_not_seen(server):
    server.activate("epyc-latency")
    server.run("systemctl kill -s STOP tuned")
    server.pin("worker", "2,3")
    server.run("tuned-epyc run --pool isolated -- true; systemctl kill -s CONT tuned")
    server.eventually("pinned", lambda found: [*found.values()] == [[2, 3]], seconds=15)


@pytest.mark.sampled("bookworm", "trixie")
def test_the_affinity_of_system_conf(server):
    server.write("/etc/systemd/system.conf.d/cpus.conf", "[Manager]\nCPUAffinity=0-5\n")
    server.run("systemctl daemon-reload")
    server.activate("epyc-latency")
    assert server.run(NEW_SERVICE) == "0-5"
    server.child("epyc-latency", "[epyc_partition]\nhousekeeping=0-3\npool.db=4-11")
    assert (
        "system.conf has CPUAffinity=0-5" in server.profile("mine")
    ) == server.release.startswith("trixie")
    assert server.run(NEW_SERVICE) == "0-5"
    if server.cpus_of(server.service("db", Slice="epyc-db.slice")) == [4, 5]:
        assert "db.service inherited the CPUAffinity= of system.conf" in server.verify_errors()
    else:
        server.verify()
    server.eventually("masks", lambda masks: masks["systemd 1"] == "0-5", seconds=10)
    late = server.service("late", ExecStartPre="/bin/sleep 2")
    server.eventually("masks", lambda masks: masks[f"sleep {late}"] == "0-5", seconds=15)
    server.off()
    assert server.cpus_of(late) == [*range(6)]
    assert server.run(NEW_SERVICE) == "0-5"


@pytest.mark.sampled("bullseye", "trixie")
def test_confine_leaves_no_cpuset_beside_a_container_engine(server):
    server.service("engine", Delegate="yes")
    server.run("echo +cpuset >/sys/fs/cgroup/cgroup.subtree_control")
    before = server.state("cpusets", "reloads")
    server.variables("epyc-latency", isolation="confine")
    server.activate("epyc-latency")
    assert server.cpus_of(1) == HOUSEKEEPING
    server.off()
    assert server.state(*before) == before


@pytest.mark.sampled("trixie")
def test_xps_maps_and_napi_threads_follow_their_irqs(server):
    nic = server.plug_nic()
    map_queues(server, nic)
    server.activate("epyc-latency")
    irqs = server.get("irqs")
    homes = [irqs[f"{nic}-rxtx-{queue}"] for queue in range(8)]
    masks = server.run(f"cat /sys/class/net/{nic}/queues/tx-[0-7]/xps_cpus").split()
    maps = [{cpu for cpu in ALL if int(mask, 16) >> cpu & 1} for mask in masks]
    assert all({*home} <= senders for home, senders in zip(homes, maps)) and set().union(*maps) == {
        *ALL
    }

    server.run(f"echo 1 >/sys/class/net/{nic}/queues/tx-5/xps_cpus")
    assert "queue 5 has CPUs 0" in server.verify_errors()
    if server.release == "bullseye":
        return  # Threaded NAPI came with Linux 5.12.
    server.activate("epyc-latency")
    server.run(f"echo 1 >/sys/class/net/{nic}/threaded")

    def napi(threads):
        return [cpus for name, cpus in sorted(threads.items()) if name.startswith("napi/")]

    server.eventually("kernel_threads", lambda threads: napi(threads) == homes, seconds=10)
    server.verify()
    server.run("taskset -pc 7 $(pgrep -n ^napi/)")
    assert f"NAPI threads of {nic}" in server.verify_errors()
    server.off()
    assert napi(server.get("kernel_threads")) == [ALL] * 8


@pytest.mark.sampled("bullseye", "bookworm")
def test_virtual_host_sets_no_limit_on_sleep(server):
    """TuneD's dynamic tuning would set one within ten seconds of load."""
    read = "od -An -td4 -N4 /dev/cpu_dma_latency"
    unlimited = server.run(read)
    server.activate("epyc-virtual-host")
    assert server.run(f"sleep 11; {read}") == unlimited


@pytest.mark.sampled("bullseye", "trixie")
def test_the_tuning_never_outlives_its_owner(server):
    before = server.state("pages", "kernel_threads", "files", "irqbalance", "knobs")
    server.variables("epyc-latency", hugepage_size="2M", hugepages_per_node=4)
    for ending in (
        "systemctl kill -s KILL tuned; sleep 3; echo virtual-guest >/etc/tuned/active_profile; systemctl start tuned",
        "systemctl restart --no-block tuned; sleep 1.5; systemctl stop tuned",
        "systemctl restart --no-block tuned; until [ $(systemctl show --value -p SubState tuned) = start ]; do :; done; systemctl stop tuned",
    ):
        server.run("systemctl start tuned")
        server.activate("epyc-latency")
        server.run(ending)
        server.eventually("files", lambda files: files == [], seconds=15)
        server.assert_restored(before)


@pytest.mark.sampled("bookworm")
def test_systemd_may_be_away_meanwhile(server):
    before = server.state("pages", "slices", "system_cpus", "files", "irqbalance")
    server.variables("epyc-latency", hugepage_size="2M", hugepages_per_node=4, isolation="confine")

    def beside_reexecs(command, moment):
        reexecs = f"(until {moment}; do sleep 0.02; done; systemctl daemon-reexec; systemctl daemon-reexec) &"
        server.run(f"{reexecs} {command}; wait")

    beside_reexecs("tuned-adm profile epyc-latency", f"[ -e {JOURNAL} ]")
    server.verify()
    with server.watching("pages", "partition"):
        beside_reexecs(
            "systemctl restart --no-block tuned; sleep 1", "systemctl list-jobs | grep -q tuned"
        )
        server.run(
            "timeout 100 sh -c 'while systemctl list-jobs | grep -q tuned; do sleep 1; done'"
        )
        server.verify(when_applied=True)
    assert server.get("pages") == pages(4)
    beside_reexecs("tuned-adm profile virtual-guest", "[ ! -e /run/tuned-epyc/plan.json ]")
    server.assert_restored(before)


@pytest.mark.sampled("trixie")
def test_the_daemon_survives_odd_names_lost_events_and_a_deleted_journal(server):
    before = server.state("kernel_threads", "irqbalance", "files")
    server.run(f"ip link set {E1000E_NIC} down")
    server.activate("epyc-latency")
    ticks = "awk '{print $14 + $15}' /proc/$(systemctl show --value -p MainPID tuned)/stat"
    server.run(f"""
        ip link add "$(printf 'br-\\303')" type dummy
        systemctl kill -s STOP tuned; udevadm control --stop-exec-queue
        for n in $(seq 700); do echo change >/sys/class/net/lo/uevent; done
        ip link set {E1000E_NIC} up; rm -r /run/tuned-epyc; systemctl kill -s CONT tuned
    """)
    server.eventually("irqs", lambda irqs: is_spread(e1000e_queues(irqs), [8, 9, 10, 11]), 15)
    server.verify(when_applied=True)
    first, second = map(int, server.run(f"{ticks}; sleep 4; {ticks}").split())
    assert second - first < 200  # A watcher that spins would use 400.
    server.off()
    server.assert_restored(before)


def test_a_real_time_kernel(boot):
    server = boot("trixie-rt")
    server.plug_nvme()
    for profile in ("epyc-throughput", "epyc-virtual-host"):
        server.activate(profile)
    server.variables("epyc-latency", isolation="confine")
    server.activate("epyc-latency")

    def queue_threads():
        """By the CPU of each queue's IRQ."""
        irqs, threads = server.get("irqs"), server.get("masks_of_irq_threads")
        return {irqs[f"nvme0q{n}"][0]: threads[f"nvme0q{n}"] for n in range(1, 17)}

    astray = {cpu for cpu, mask in queue_threads().items() if mask != str(cpu)}
    reported = json.dumps(server.json("status")["settings"])
    assert astray.isdisjoint(HOUSEKEEPING) and reported.count("cannot be put beside") >= len(astray)
    irq = server.irq_number(sorted(e1000e_queues(server.get("irqs")))[0])
    server.run(f"taskset -pc 0-3 $(pgrep -o ^irq/{irq}-)")
    assert "its thread may run on those CPUs" in server.verify_errors()
    server.off()
    assert queue_threads() == {cpu: str(cpu) for cpu in ALL}
