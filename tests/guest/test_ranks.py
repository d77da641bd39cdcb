"""Real launchers start ranks, and each reports what the kernel has given it."""

import json
import re
import shlex

import pytest

from tests.emulator.shapes import GPUS
from tests.support.docs import recipe

APP = """#!/bin/sh
rank=${OMPI_COMM_WORLD_LOCAL_RANK:-${MPI_LOCALRANKID:-$SLURM_LOCALID}}
echo "rank $rank $(grep Cpus_allowed_list /proc/self/status | cut -f2) $OMP_NUM_THREADS $EPYC_GPUS"
"""
SLURM = """ClusterName=test
SlurmctldHost=guest(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmctldLogFile=/var/log/slurm/slurmctld.log
SlurmdLogFile=/var/log/slurm/slurmd.log
SelectType=select/cons_tres
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup,task/affinity
MessageTimeout=60
"""


def as_user(server, command):
    server.write("/home/operator1/app", APP)
    server.run("chmod 755 /home/operator1/app")
    return server.run(
        f"cd /home/operator1; timeout 200 runuser -u operator1 -- sh -c {shlex.quote(command)}"
    )


def reported(server, command):
    return sorted(re.findall(r"rank (\d+) (\S+) (\d+) (\S+)", as_user(server, command)))


def mapped(server, count):
    ranks = json.loads(as_user(server, f"tuned-epyc export ranks --ranks {count} --json"))
    return [(str(r["rank"]), r["cpus"], ",".join(r["gpus"])) for r in ranks["values"]["ranks"]]


def without_threads(ranks):
    return [(rank, cpus, gpus) for rank, cpus, _, gpus in ranks]


@pytest.mark.sampled("trixie")
def test_an_hpc_node(programs):
    server = programs
    server.run("chmod 666 /dev/dri/*")
    libgomp = "OMP_DISPLAY_ENV=true python3 -c 'import ctypes; ctypes.CDLL(\"libgomp.so.1\")'"
    output = server.run(recipe("An HPC node") + libgomp)
    assert (
        "OMP_PLACES = '{2:2},{4:4},{10:2},{12:4}'" in output and "OMP_NUM_THREADS = '6'" in output
    )
    near, far = "0000:82:00.0", "0000:c2:00.0"
    ranks = reported(server, recipe("An HPC node", number=1))
    assert ranks == [
        ("0", "2-3", "1", near),
        ("1", "4-7", "2", near),
        ("2", "10-11", "1", far),
        ("3", "12-15", "2", far),
    ]
    assert without_threads(ranks) == mapped(server, 4)
    launchers = ["mpirun.openmpi", *["mpirun.mpich"] * server.release.startswith("trixie")]
    for launcher in launchers:  # Open MPI binds each of two ranks to one core.
        found = reported(server, f"{launcher} -np 2 tuned-epyc run --rank -- ./app")
        assert found == [("0", "2-7", "3", near), ("1", "10-15", "3", far)]
    narrowed = reported(server, "taskset -c 8-15 mpirun -np 2 tuned-epyc run --rank -- ./app")
    assert [cpus for _, cpus, *_ in narrowed] == ["10-11", "12-15"]


def test_a_slurm_node_with_gpus(boot):
    server = boot("trixie+programs", GPUS)
    server.variables("epyc-hpc", isolation="steer")
    server.activate("epyc-hpc")
    server.write("/etc/slurm/slurm.conf", SLURM)
    server.write("/etc/slurm/cgroup.conf", "ConstrainCores=yes\n")
    server.run(
        "ip address add 192.0.2.1/24 dev enp129s0; chmod 666 /dev/dri/*; systemctl start munge"
    )
    server.run(recipe("A Slurm node with GPUs"))
    server.attempt("timeout 90 sh -c 'until sinfo -h -o %T | grep -x idle; do sleep 2; done'")
    node = server.run("scontrol show node guest; tail -n 20 /var/log/slurm/*.log")
    assert (
        "State=IDLE " in node and "Gres=gpu:2(S:0-1)" in node and "CPUSpecList=0-1,8-9" in node
    ), node
    ranks = reported(server, recipe("A Slurm node with GPUs", number=1))
    assert without_threads(ranks) == mapped(server, 2) and ranks[0][1] == "2-7"
    small = reported(server, "srun -n 2 -c 2 -m block:block tuned-epyc run --rank -- ./app")
    assert [(len(cpus.split("-")), threads) for _, cpus, threads, _ in small] == [(2, "1")] * 2
    assert small[0][1] != small[1][1]
