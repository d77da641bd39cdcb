"""tuned-epyc measure and the metrics, against disturbances that the tests plant."""

import json
import re

import pytest

from tests.benchmarks.counts import SEND, WIRE
from tests.emulator import demo
from tests.emulator.shapes import E1000E_NIC, GPUS
from tests.support.docs import ROOT, assert_like_sample, blocks

POOL = "[epyc_partition]\npool.a=4-7\n"
READS = "sh -c 'while :; do dd if=/dev/vda of=/dev/null bs=4k count=2000 iflag=direct status=none; done'"
INSTANCES = "ls /sys/kernel/tracing/instances"


def remedies(server):
    [pool] = server.json("measure noise --pool a --seconds 5")["pools"]
    return {s["name"].split(" (IRQ")[0]: s["remedy"] for s in pool["sources"] if s["avoidable"]}


@pytest.mark.sampled("bullseye", "trixie")
def test_each_planted_disturbance_is_named_and_its_remedy_removes_it(server):
    server.child("epyc-latency", POOL)
    server.activate("mine")
    server.run(WIRE)
    server.service("reads", READS, Slice="epyc-a.slice")
    server.service("traffic", SEND, CPUAffinity="0")
    server.service("intruder", "taskset -c 5 sh -c 'while :; do :; done'")
    queue = f"{E1000E_NIC}-rx-0"
    server.run(f"sleep 5; echo 6 >/proc/irq/{server.irq_number(queue)}/smp_affinity_list")

    found = remedies(server)
    assert found["intruder.service"].startswith("set isolation=confine")
    assert found[queue].endswith("run tuned-adm profile mine")
    assert found["lockup watchdog"] == "set quiet.a=on"
    disks = [remedy for name, remedy in found.items() if re.match(r"virtio\d-req", name)]
    assert disks and all(remedy.endswith("do that I/O outside the pool") for remedy in disks)
    assert "reads.service" not in found and "epyc-boot" in found["scheduler tick"]
    assert "pool-interrupts" in server.attempt("tuned-epyc doctor").output

    server.child("epyc-latency", f"{POOL}isolation=confine\nquiet.a=on")
    server.profile("mine")
    server.run("systemctl stop reads")
    server.service("reads2", READS)
    left = remedies(server)
    assert left.keys().isdisjoint(["intruder.service", queue, "lockup watchdog"]), left
    assert all(remedy.endswith("epyc-boot, and reboot") for remedy in left.values()), left
    assert server.run(INSTANCES) == ""
    for signal in ("INT", "KILL"):
        started = f'until [ -n "$({INSTANCES})" ]; do sleep 0.2; done; sleep 2'
        server.run(
            f"set -m; tuned-epyc measure noise --seconds 99 & {started}; kill -{signal} %1; sleep 4"
        )
        assert server.run(INSTANCES) == ""


def test_the_demo_and_the_samples_of_the_manual(trixie):
    results = dict(demo.steps(trixie))
    assert [result.status for result in results.values()] == [0] * (len(results) - 1) + [1]
    assert results[demo.WHERE].output.split()[1] == "12-15"
    for command in [*results][-2:]:
        assert_like_sample(command, results[command].output)
    trixie.run("systemctl stop db; tuned-adm profile epyc-hpc")
    command = "tuned-epyc measure bandwidth"
    assert_like_sample(command, trixie.attempt(f"{command} --seconds 0.1").output)


def test_gaps_bandwidth_and_metrics_under_confine(boot):
    server = boot("trixie+programs", GPUS)
    server.child(
        "epyc-latency",
        "[epyc_partition]\nisolation=confine\npool.a=4-5\n[epyc_hugepages]\nsize=2M\nper_node=8",
    )
    server.activate("mine")
    [pool] = server.json("measure noise --pool a --seconds 1 --gaps")["pools"]
    assert pool["gaps"]["tool"] == "oslat" and sum(pool["gaps"]["counts"].values()) > 100
    server.service("work", Slice="epyc-a.slice")
    assert (
        "would slow the work in pool a" in server.attempt("tuned-epyc measure noise --gaps").output
    )
    results = server.json("measure bandwidth --seconds 0.1")["results"]
    pairs = {(r["node"], r["memory"]): r["cpus"] for r in results if r["kind"] == "node"}
    assert pairs == {(0, 0): "6", (0, 1): "6", (1, 0): "12", (1, 1): "12"}
    assert all(result["bandwidth"] > 0 for result in results)
    server.verify(when_applied=True)

    page = (ROOT / "docs/monitoring.md").read_text()
    assert (
        server.attempt("systemctl is-enabled tuned-epyc-metrics.timer").output.strip() == "disabled"
    )
    file = "/var/lib/prometheus/node-exporter/tuned-epyc.prom"
    server.run(blocks(page, "sh")[0] + f"timeout 60 sh -c 'until [ -e {file} ]; do sleep 1; done'")
    server.write("/root/rules.yml", blocks(page, "yaml")[0])
    server.run(f"promtool check metrics <{file}; promtool check rules /root/rules.yml")
    server.run("systemctl start prometheus-node-exporter; sleep 10")
    fetch = "python3 -c \"from urllib.request import *; print(urlopen('http://127.0.0.1:9100/metrics?collect[]=textfile').read().decode())\""
    served = server.run(fetch).splitlines()
    assert {
        "tuned_epyc_ok 1",
        "node_textfile_scrape_error 0",
        'tuned_epyc_cpu_info{cpu="5",l3="1",node="0",pool="a"} 1',
        'tuned_epyc_hugepages_reserved{node="1",size="2097152"} 8',
        'tuned_epyc_pool_workloads{pool="a"} 1',
    } <= {*served}
    server.run("sysctl -q vm.swappiness=33; systemctl start tuned-epyc-metrics.service")
    assert "tuned_epyc_ok 0" in server.run(fetch).splitlines()


def test_two_profiles_are_compared_and_the_first_one_found_comes_back(trixie):
    server = trixie
    server.child("epyc-hpc", "", name="same")
    server.profile("epyc-throughput")

    def compare(first, second, command):
        words = f"{first} {second} --rounds 2 --metric '(\\d+)' --json -- {command}"
        return json.loads(server.run(f"tuned-epyc measure profiles {words}"))

    show = "sh -c 'echo 1$(cat /proc/sys/kernel/numa_balancing)00' -- x"
    unequal = compare("epyc-hpc", "epyc-throughput", show)
    assert unequal["verdict"].startswith("epyc-throughput gives 10.0% more than epyc-hpc")
    assert all(run["cpu_migrations"] is not None for run in unequal["profiles"][0]["runs"])
    server.write("/root/work", "#!/bin/sh\nhead -c 20M /dev/zero | sha256sum\n")
    command = "tuned-epyc measure profiles epyc-hpc epyc-throughput --rounds 3 -- ./work"
    assert_like_sample(command, server.run(f"cd /root; chmod +x work; {command}"))
    for signal in ("INT", "KILL"):
        command = (
            "tuned-epyc measure profiles epyc-latency same -- sh -c 'touch /run/began; sleep 9'"
        )
        server.run(
            f"rm -f /run/began; set -m; {command} & until [ -e /run/began ]; do sleep 0.2; done; kill -{signal} -- -$!"
        )
        server.run(
            "timeout 60 sh -c 'until grep -q throughput /etc/tuned/active_profile; do sleep 1; done'"
        )
        server.verify(when_applied=True)
        assert server.get("knobs")["numa_balancing"] == "1"
