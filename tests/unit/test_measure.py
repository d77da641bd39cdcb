"""tuned-epyc measure and the metrics."""

import json
import os
import random
import re
import subprocess
import sys
import time
from contextlib import nullcontext

import pytest

from tests.support import machines
from tests.support.kernel import KERNEL_THREAD
from tests.support.machines import G, M
from tests.support.planning import start
from tuned_epyc.cli import definitions
from tuned_epyc.errors import FitError, HostError, InputError
from tuned_epyc.host import tracing
from tuned_epyc.machine.tree import Tree
from tuned_epyc.observe import interrupts
from tuned_epyc.observe.doctor import exam
from tuned_epyc.observe.measure import bandwidth, comparison, copying, gaps, noise, trial_run

POOL = "[epyc_irq]\n[epyc_partition]\npool.a=l3:1\n"


def table(rows, online=range(16)):
    lines = (
        f"{name:>4}: " + " ".join(str(own.get(cpu, 0)) for cpu in online) + " text"
        for name, own in rows.items()
    )
    return {
        "/proc/interrupts": "\n".join([" ".join(f"CPU{cpu}" for cpu in online), *lines, "ERR: 7"])
    }


def event(cpu, name, rest):
    return f"{'a) b':>16}-12      [{cpu:03}] d..2.   91.5: {name}: {rest}\n"


def switch(cpu, name, thread):
    return event(
        cpu,
        "sched_switch",
        f"prev_comm=x prev_pid=1 ==> next_comm={name} next_pid={thread} next_prio=120",
    )


@pytest.fixture
def watch(host, command, monkeypatch):
    def run(rows, trace="", status=1):
        texts = iter(["", trace])
        host.add_thread(0, "self", range(16), "/user.slice")
        host.put(table({}))
        monkeypatch.setattr(tracing, "is_available", lambda _: bool(trace))
        monkeypatch.setattr(tracing, "traced", lambda *_: nullcontext(lambda: next(texts, "")))
        monkeypatch.setattr(noise, "_SETTLE_SECONDS", 0)
        real = time.sleep
        monkeypatch.setattr(noise.time, "sleep", lambda s: (s and host.put(table(rows)), real(s)))
        [pool] = json.loads(
            command("measure", "noise", "--pool", "a", "--seconds", "0.1", "--json", status=status)
        )["pools"]
        return {s["name"]: (s["by_cpu"], s["avoidable"] and s["remedy"]) for s in pool["sources"]}

    return run


def test_counts_keep_their_cpu_when_another_is_offline(host):
    host.put(table({"LOC": {3: 9, 4: 5}}, online=[0, 3, 4]))
    assert interrupts.counts(host, frozenset({0, 3})) == {("LOC", 3): 9}


def test_each_source_comes_with_its_remedy(host, watch):
    start(host, POOL + "isolation=steer")
    host.start_service(200, "own", "epyc-a.slice")
    host.start_service(201, "intruder")
    host.set_affinity(201, {3})
    host.add_thread(31, "ksoftirqd/2", {2}, "", KERNEL_THREAD | 0x4000000)
    trace = (
        switch(2, "own", 200)
        + switch(3, "intruder", 201) * 2
        + switch(2, "ksoftirqd/2", 31)
        + switch(0, "free", 100)
    )
    for function in ("tick_nohz_handler", "watchdog_timer_fn", "hrtimer_wakeup"):
        trace += event(2, "hrtimer_expire_entry", f"hrtimer=00 function={function} now=1")
    assert watch({100: {2: 40, 0: 9}, 106: {3: 7}, "LOC": {2: 3}, "RES": {10: 1}}, trace) == {
        "eth0-0 (IRQ 100)": ({"2": 40}, "something has moved it here; run tuned-adm profile test"),
        "nvme0n1-0 (IRQ 106)": ({"3": 7}, "run tuned-adm profile test epyc-boot, and reboot"),
        "intruder.service": (
            {"3": 2},
            "set isolation=confine, or name it in units.a if it belongs here",
        ),
        "lockup watchdog": ({"2": 1}, "set quiet.a=on"),
        "scheduler tick": ({"2": 1}, "run tuned-adm profile test epyc-boot, and reboot"),
        "a task's own sleep": ({"2": 1}, False),
        "ksoftirqd": ({"2": 1}, False),
        "reschedules": ({"10": 1}, False),
    }


def test_what_the_profile_asks_for_is_no_finding(host, watch):
    host.add_thread(1, "systemd", range(16), "/init.scope")
    start(host, POOL + "isolation=evict\n[own]\ntype=epyc_irq\nmatch=eth0\ncpus=pool:a")
    host.start_service(201, "poller")
    host.set_affinity(201, {3})
    assert watch({100: {2: 40}}, switch(3, "poller", 201), status=0) == {
        "eth0-0 (IRQ 100)": ({"2": 40}, False)
    }


def test_doctor_sees_disk_interrupts_on_a_pool(host, command, daemon, child, monkeypatch):
    child(POOL, "epyc-latency")
    daemon.switch("mine")
    host.start_service(200, "own", "epyc-a.slice")
    monkeypatch.setattr(exam.time, "sleep", lambda _: host.put(table({106: {3: 9841}})))
    [finding] = json.loads(command("doctor", "--json", status=1))["findings"]
    assert (finding["id"], finding["evidence"]) == (
        "pool-interrupts",
        "9841 times in 1 s, by nvme0n1-0 (IRQ 106)",
    )


def test_a_guardian_cleans_up_after_a_kill(tmp_path):
    script = "import os, sys; from tuned_epyc.host.guardian import afterwards\nwith afterwards(['touch', sys.argv[1]]): os.kill(os.getpid(), 9)"
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "done"], stderr=subprocess.PIPE, check=False
    )
    for _ in range(500):
        time.sleep(0 if (tmp_path / "done").exists() else 0.01)
    assert done.returncode == -9 and (tmp_path / "done").exists()


def test_the_histograms_of_oslat_and_rtla():
    oslat = "        Core:\t 4 5\n    001 (us):\t 90 10\n    002 (us):\t 0 0\n    1024 (us):\t 1 2 (including overflows)\n     Maximum:\t 1500 20 (us)\n"
    assert gaps.parse("oslat", oslat) == ("oslat", {1: 100, 1024: 3}, 1500)
    rtla = "Index   CPU-004   CPU-005\n2            7         1\nover:        0         0\nmax:         2         9\n"
    assert gaps.parse("rtla", rtla) == ("rtla", {2: 8}, 9)
    with pytest.raises(HostError, match="Invalid argument"):
        gaps.parse("oslat", "FATAL: Invalid argument")


def test_trials_are_fair_and_keep_within_free_memory():
    machine = machines.epyc(2, 1, 4, 4)
    trials = bandwidth.trials(machine, machine.cpus - {0, 32}, frozenset({0, 1}), 8)
    assert [(t.kind, len(t.cpus), t.node, t.memory) for t in trials[:4]] == [
        ("core", 1, None, None),
        ("l3", 4, None, None),
        ("node", 15, 0, 0),
        ("node", 15, 0, 1),
    ]
    assert [len({cpu // 4 for cpu in trial.cpus}) for trial in trials[-2:]] == [2, 8]
    for trial in trials:
        workers = bandwidth.workers(machine, trial, 32 * M, {0: 8 * G, 1: 8 * G})
        assert (
            sum(2 * w.size for w in workers if w.node == 0) <= 2 * G
            and sum(w.size for w in workers) >= 128 * M
        )
        assert all(
            w.node == (w.cpu // 16 if trial.memory is None else trial.memory) for w in workers
        )
    with pytest.raises(FitError, match="free some memory"):
        bandwidth.workers(machine, trials[0], 32 * M, {0: 100 * M})


def test_nodes_are_compared_on_as_many_dies():
    machine = machines.epyc(1, 2, 2, 4, threads=1)
    trials = bandwidth.trials(machine, machine.cpus - machine.l3s[0], frozenset({0}), None)
    assert [trial.cpus for trial in trials if trial.kind == "node"] == [*machine.l3s[1:3]]


def test_bandwidth_keeps_off_busy_pools_and_a_slow_node_stands_out(host, command, monkeypatch):
    used = set()

    def rate(workers, _):
        used.update(worker.cpu for worker in workers)
        return sum(7e9 if worker.node else 1e10 for worker in workers)

    monkeypatch.setattr(copying, "bytes_per_second", rate)
    start(host, POOL + "isolation=steer")
    host.start_service(200, "own", "epyc-a.slice")
    host.set_affinity(102, {15})
    assert "work in pool a, isolated" in command("measure", "bandwidth", status=2)
    host.set_affinity(102, {0})
    assert "slow: node 1 has 70%" in command("measure", "bandwidth", status=1) and used <= {
        1,
        5,
        6,
        7,
    }
    assert "work in pool a" in command("measure", "bandwidth", "--cpus", "all", status=2)


def test_the_copy_loop_runs():
    assert copying.bytes_per_second([copying.Worker(min(os.sched_getaffinity(0)), 0, M)], 0) > 0
    with pytest.raises(OSError, match="Invalid argument"):
        copying.bytes_per_second(
            [copying.Worker(cpu, 0, M) for cpu in (min(os.sched_getaffinity(0)), 8000)], 0
        )


def test_equal_profiles_come_out_equal_and_unequal_ones_do_not():
    rng = random.Random(1)

    def changes(factor):
        for _ in range(500):
            values = [[], []]
            for step, side in enumerate(comparison.order(6)):
                values[side].append(rng.gauss(100, 2) * factor**side + step)  # The host drifts.
            yield comparison.change(*values)

    equal = list(changes(1))
    assert (
        sum(change.is_real for change in equal) <= 2
        and sum(c.low <= 0 <= c.high for c in equal) >= 490
    )
    assert sum(change.is_real and change.low > 0 for change in changes(1.15)) >= 495


def test_a_commands_number_is_its_last_match():
    metric = trial_run.parse_metric(r"tps = (\S+)")
    assert trial_run.once(Tree(), ["printf", "tps = 1\ntps = 2.5e3\n"], metric).value == 2500
    with pytest.raises(InputError, match="finds no number"):
        trial_run.once(Tree(), ["echo", "tps = nan"], metric)
    with pytest.raises(HostError, match="failed with status 1"):
        trial_run.once(Tree(), ["false"], None)
    words = ["measure", "profiles", "a", "b", "--rounds", "3", "--", "run", "--json", "--", "x"]
    assert definitions.parse(words).command == words[7:]


def test_metrics_follow_verify_and_have_no_series_for_an_irq(host, daemon, child, command):
    assert "\ntuned_epyc_ok 0\n" in command("status", "--prometheus")
    child(POOL + "[epyc_hugepages]\nper_node=2", "epyc-latency")
    daemon.switch("mine")
    lines = command("status", "--prometheus").splitlines()
    assert {
        "tuned_epyc_ok 1",
        'tuned_epyc_cpu_info{cpu="10",pool="a",l3="1",node="0"} 1',
        'tuned_epyc_hugepages_wanted{node="1",size="1073741824"} 2',
        'tuned_epyc_settings{plugin="epyc_irq",state="fixed"} 2',
        'tuned_epyc_pool_cpus{pool="a"} 4',
    } <= {*lines}
    assert all(
        re.fullmatch(r"# .*|tuned_epyc_\w+(\{.*\})? [\d.]+", line) and "eth0" not in line
        for line in lines
    )
    host.put({"/proc/sys/vm/zone_reclaim_mode": 1})
    assert "no ordinary file" in command(
        "status", "--prometheus", "--output", "/dev/null", status=2
    )
    command("status", "--prometheus", "--output", "/metrics/epyc.prom")
    assert "tuned_epyc_ok 0" in host.get("/metrics/epyc.prom") and host.entries("/metrics") == [
        "epyc.prom"
    ]


@pytest.mark.parametrize("command_fails", [False, True])
def test_profiles_take_turns_and_the_one_that_was_found_comes_back(
    host, command, tmp_path, monkeypatch, command_fails
):
    """A script stands in for tuned-adm, and only keeps notes."""
    log, active = tmp_path / "log", host.path("/etc/tuned/active_profile")
    (tmp_path / "tuned-adm").write_text(
        f'#!/bin/sh\necho "$*" >>{log}\n[ $1 = verify ] || echo $2 >{active}'
    )
    (tmp_path / "tuned-adm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    host.put({"/etc/tuned/active_profile": "found"})
    host.call_tuned = lambda _: ["1", "2"]
    work = ["false"] if command_fails else ["cat", active]
    said = command(
        "measure",
        "profiles",
        1,
        2,
        "--rounds",
        2,
        "--metric",
        "(.+)",
        "--",
        *work,
        status=2 * command_fails,
    )
    turns = [
        line
        for name in ("1" if command_fails else "11221")
        for line in (f"profile {name}", "verify")
    ]
    assert log.read_text().splitlines() == [*turns, "profile found"]
    assert ("failed with status 1" if command_fails else "2 gives 100.0% more than 1") in said


def test_the_trace_instance_goes_with_its_command_and_orphans_go_too(host, monkeypatch):
    host.make_folder(f"{tracing.INSTANCES}/tuned-epyc-77777")
    host.make_folder(f"{tracing.INSTANCES}/theirs")
    written, real_open = {}, os.open
    monkeypatch.setattr(host, "write", written.__setitem__)
    monkeypatch.setattr(
        os,
        "open",
        lambda path, *rest: real_open(os.devnull if "trace_pipe" in str(path) else path, *rest),
    )
    own = f"tuned-epyc-{os.getpid()}"
    with tracing.traced(host, frozenset({2, 3}), {}):
        assert host.entries(tracing.INSTANCES) == ["theirs", own]
    assert host.entries(tracing.INSTANCES) == ["theirs"]
    assert written[f"{tracing.INSTANCES}/{own}/tracing_cpumask"] == "0000000c"
