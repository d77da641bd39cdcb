"""topology, cpus, plan and status."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import machines
from tests.support.machines import with_device, write_tree

PROFILES = ["epyc-throughput", "epyc-hpc", "epyc-virtual-host", "epyc-latency"]
POOLS = """[main]
include=epyc-latency
[variables]
tail=${f:epyc_cpus:core:last}
[epyc_partition]
isolation=confine
pool.feed=1 l3 in os=eth0
pool.tail=${tail}
"""


def with_devices(machine, count=2, queues=3):
    for number in range(count):
        machine = with_device(machine, f"eth{number}", number % len(machine.nodes), queues)
    return with_device(machine, "nvme0n1", 0, 2, "nvme", managed=True)


SHAPES = {
    "one-l3": lambda: machines.epyc(1, 1, 1, 6),
    "odd-nodes": lambda: machines.with_nodes(
        machines.epyc(2, 2, 2, 2, offline={3}), {1: {"memory": 0}, 6: {}}
    ),
    "nps4-256": lambda: machines.epyc(2, 4, 2, 8),
    "dense-768": lambda: machines.epyc(2, 1, 12, 16),
}


@pytest.fixture
def mine(etc):
    (etc / "mine").mkdir()
    (etc / "mine/tuned.conf").write_text(POOLS)
    return etc / "mine"


@pytest.mark.parametrize("shape", SHAPES)
def test_reports(shape, make_host, command, daemon, golden):
    make_host(with_devices(SHAPES[shape](), count=12 if "256" in shape else 2))
    golden(f"topology-{shape}", command("topology"))
    golden(f"plan-{shape}", command("plan", "epyc-latency", "--set", "epyc_hugepages_per_node=2"))
    daemon.switch("epyc-latency")
    status = command("status")
    golden(f"status-{shape}", status)
    assert len(status.splitlines()) < 24


def test_a_child_profile_is_planned_for_another_machine(tmp_path, mine, command, golden):
    tree = write_tree(with_devices(machines.epyc(l3s=4)), tmp_path / "tree")
    golden("plan-child", command("plan", mine, "epyc-boot", "--machine", tree))
    assert command("cpus", "pool:tail", "--profile", "mine", "--machine", tree) == "15,31\n"


def test_every_profile_plans_on_real_machines(real_machine, command):
    for profile in PROFILES:
        plan = json.loads(command("plan", profile, "--machine", real_machine, "--json"))
        assert bool(plan["pools"]) == (profile in PROFILES[2:])
    text = command("plan", "epyc-latency", "epyc-boot", "--machine", real_machine)
    assert max(map(len, text.splitlines())) <= 80


def test_status_tells_drift_from_fixed_and_pending(host, mine, command, daemon, golden):
    daemon.switch("mine epyc-boot")
    host.put({"/proc/irq/101/smp_affinity_list": 7, "/proc/sys/kernel/numa_balancing": 1})
    host.changes.clear()
    golden("status-drift", command("status", status=1))
    report = json.loads(command("status", "--json", status=1))
    failing = [s["name"] for s in report["settings"] if s["state"] in ("drift", "reboot")]
    daemon.errors.clear()
    assert not daemon.verify() and len(daemon.errors) == len(failing) == 3
    assert all(name in error for name, error in zip(failing, daemon.errors))
    command("plan", "epyc-hpc")
    command("topology")
    assert host.changes == []


def test_plan_lists_what_would_be_restored(host, command, daemon):
    daemon.switch("epyc-latency")
    assert "epyc-isolated.slice" in json.loads(command("plan", "epyc-hpc", "--json"))["restored"]
    assert command("cpus", "housekeeping") == "0-1,4-5,8-9,12-13\n"


def test_topology_as_json(host, command):
    report = json.loads(command("topology", "--json"))
    assert (report["version"], report["numa_mode"], report["processor"]["march"]) == (
        1,
        "NPS1",
        "znver3",
    )
    assert (report["l3s"][1], report["nodes"][1]["cpus"], report["devices"][1]["node"]) == (
        "2-3,10-11",
        "4-7,12-15",
        1,
    )


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("status", 3, "no EPYC profile is active"),
        ("cpus housekeeping", 3, "no EPYC profile is active"),
        ("run --pool db -- true", 3, "no EPYC profile is active"),
        ("run --cpus 0", 2, "say where to run it"),
        ("cpus l3:9", 2, "this machine has"),
        ("topology --machine /no/such/file", 2, "No such file or directory; give an lstopo"),
        ("plan nothing", 2, "cannot load nothing: it is not in /"),
        ("plan balanced", 2, "has no epyc sections"),
        ("plan epyc-hpc --set epyc_ksm", 2, "write VAR=VALUE"),
        ("plan epyc-hpc --set epyc_kms=on", 2, "did you mean epyc_ksm?"),
        ("plan epyc-hpc --set epyc_isolation=full", 2, "write none, steer, evict or confine"),
        ("plan epyc-hpc --variables /no/such/file", 2, "there is no such file"),
        ("plan epyc-hpc --set epyc_hugepages_per_node=99%", 1, "can spare"),
        ("topology --set epyc_ksm=on", 2, "name one with --profile"),
        ("doctor --seconds 0", 2, "from 1 to 3600"),
    ],
)
def test_errors(host, command, words, status, message):
    assert message in " ".join(command(*words.split(), status=status).split())


def test_set_beats_the_variables_file(host, etc, command):
    (etc / "other.conf").write_text("epyc_isolation=steer\nepyc_housekeeping=0")
    words = (
        "plan",
        "epyc-hpc",
        "--json",
        "--variables",
        etc / "other.conf",
        "--set",
        "epyc_housekeeping=l3:0",
    )
    plan = json.loads(command(*words))
    assert (plan["isolation"], plan["housekeeping"]) == ("steer", "0-1,8-9")


def test_colour_only_on_a_terminal_and_no_noise_on_a_closed_pipe(tmp_path, small_machine):
    words = [
        sys.executable,
        "-m",
        "tuned_epyc",
        "topology",
        "--machine",
        write_tree(small_machine, tmp_path),
    ]

    def run(stdout, **environment):
        environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
        done = subprocess.run(
            words,
            stdout=stdout,
            stderr=subprocess.PIPE,
            env=environment,
            cwd=Path(__file__).parents[2],
            check=False,
        )
        os.close(stdout)
        assert done.stderr == b""
        return done.returncode

    for no_color in ("", "1"):
        screen, terminal = pty.openpty()
        run(terminal, NO_COLOR=no_color)
        assert (b"\033[" in os.read(screen, 4096)) == (not no_color)
        os.close(screen)
    reader, writer = os.pipe()
    os.close(reader)
    assert run(writer) == 141


@pytest.mark.parametrize(
    "words", ["export openmp --cpus", "vm --profile", "vm --output-dir", "run --pool"]
)
def test_an_empty_value_is_refused(command, capsys, words):
    with pytest.raises(SystemExit, match="2"):
        command(*words.split(), " ")
    assert f"{words.split()[-1]}: the value is empty" in capsys.readouterr().err


def test_a_profile_is_found_by_any_path(host, command, tmp_path, monkeypatch):
    folder = tmp_path / "my profiles/db"
    folder.mkdir(parents=True)
    (folder / "tuned.conf").write_text("[epyc_partition]\nisolation=steer\npool.db=l3:1")
    assert command("cpus", "pool:db", "--profile", folder) == "2-3,10-11\n"
    monkeypatch.chdir(folder)
    assert "epyc-db.slice" in command("plan", ".")


def test_cpus_names_what_it_cannot_use(host, command):
    assert "'150%'" in command("cpus", "150%", status=2)
    assert "name one with --profile" in command("cpus", "0", "--variables", "mine.conf", status=2)


@pytest.mark.parametrize("words", [[], ["run"], ["measure"], ["measure", "noise"]])
def test_help_follows_the_width_of_the_terminal(command, capsys, monkeypatch, words):
    def help_at(columns):
        monkeypatch.setenv("COLUMNS", str(columns))
        with pytest.raises(SystemExit):
            command(*words, "--help")
        return capsys.readouterr().out

    assert help_at(50).count("\n") > help_at(200).count("\n")
