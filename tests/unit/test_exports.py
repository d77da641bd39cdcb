import configparser
import json
import os
import subprocess
import sys

import pytest

from tests.support import machines

STEERED = "--profile", "epyc-latency"


@pytest.fixture(scope="module")
def milan(tmp_path_factory):
    return "--machine", machines.write_tree(machines.two_7713s(), tmp_path_factory.mktemp("milan"))


def test_openmp_has_one_place_for_each_l3(command, milan):
    places = ",".join(f"{{{core}:8,{core + 128}:8}}" for core in range(0, 128, 8))
    shell = (
        f"{command('export', 'openmp', *milan)}\nprintenv OMP_PLACES OMP_PROC_BIND OMP_NUM_THREADS"
    )
    assert subprocess.check_output(["sh", "-c", shell], text=True).split() == [
        places,
        "spread",
        "128",
    ]
    assert "='{8:8,136:8}," in command("export", "openmp", *milan, *STEERED)


def test_libgomp_reads_the_places(command):
    """Of this machine, since libgomp drops the CPUs that it cannot use."""
    usable = os.sched_getaffinity(0)
    report = json.loads(command("export", "openmp", "--json", "--cpus", ",".join(map(str, usable))))
    load = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libgomp.so.1')"]
    environment = {**os.environ, **report["values"], "OMP_DISPLAY_ENV": "true"}
    shown = subprocess.run(
        load, env=environment, capture_output=True, text=True, check=False
    ).stderr
    if "cannot open shared object" in shown:
        pytest.skip("libgomp is not installed; make test installs it")
    assert f"OMP_PLACES = '{report['values']['OMP_PLACES']}'" in shown
    assert "OMP_PROC_BIND = 'SPREAD'" in shown


def test_slurm_counts_siblings_together(command, milan):
    shape = (
        "NodeName=DEFAULT CPUs=256 Boards=1 SocketsPerBoard=2 CoresPerSocket=64 ThreadsPerCore=2"
    )
    assert command("export", "slurm", *milan) == f"{shape} RealMemory=513802\n"
    assert "defines no node" in command("export", "slurm", *milan, "--json")
    planned = command("export", "slurm", *milan, *STEERED, "--set", "epyc_hugepages_per_node=4")
    assert planned == f"{shape} RealMemory=505774 CpuSpecList=0-15,128-143\n"


def test_slurm_numbers_by_socket_whatever_the_kernel_does(make_host, command):
    make_host(machines.epyc(threads=1, number=[0, 2, 4, 6, 1, 3, 5, 7]))
    assert "CpuSpecList=0,4\n" in command("export", "slurm", "--cpus", "2-7")


def test_kubelet_and_nova_follow_the_active_layout(host, daemon, command):
    daemon.switch("epyc-latency")
    assert command("export", "kubelet").splitlines() == [
        "cpuManagerPolicy: static",
        "cpuManagerPolicyOptions:",
        '  prefer-align-cpus-by-uncorecache: "true"',
        'reservedSystemCPUs: "0-1,4-5,8-9,12-13"',
    ]
    assert "cpu_manager_state" in json.loads(command("export", "kubelet", "--json"))["advice"]
    nova = configparser.ConfigParser()
    nova.read_string(command("export", "nova"))
    assert dict(nova["compute"]) == {
        "cpu_dedicated_set": "2-3,6-7,10-11,14-15",
        "cpu_shared_set": "0-1,4-5,8-9,12-13",
    }


def test_cpus_that_are_only_housekeeping_are_refused(command, milan):
    words = "export", "ranks", "--ranks", "2", "--cpus", "housekeeping"
    assert "ranks never get housekeeping" in command(*words, *milan, *STEERED, status=2)


def test_an_amount_leaves_nova_its_housekeeping(command, milan):
    shown = command("export", "nova", *milan, "--cpus", "4 cores")
    assert "cpu_dedicated_set = 8-11,136-139\ncpu_shared_set = 0-3,64-67," in shown


def test_slurm_gets_the_cores_of_a_pool_with_single_threads(command, milan, child):
    words = "export", "slurm", *milan, "--json", "--profile"
    child("[epyc_partition]\nthreads.isolated=1", "epyc-latency")
    single, usual = (json.loads(command(*words, name)) for name in ("mine", "epyc-latency"))
    assert single["values"] == usual["values"] and "--threads-per-core=1" in single["advice"]
