"""GPUs, the map of ranks, run --rank and the lines for Slurm."""

import json
import os
import random
import struct
from collections import Counter
from pathlib import Path

import pytest

from tests.support import machines
from tests.support.machines import AMD_GPU, INFINIBAND, NVIDIA_GPU, with_card
from tests.support.planning import start
from tuned_epyc.cli.commands import run
from tuned_epyc.machine import source
from tuned_epyc.machine.cpuset import pack, parse, union
from tuned_epyc.machine.model import RuntimeGpu
from tuned_epyc.observe.doctor import exam
from tuned_epyc.workloads import launchers, ranks, slurm

GPU_MACHINES = (
    "trento-7a53-tioga.xml",
    "rome-2x7402-nps1-corona.xml",
    "turin-2x9555-nps4.xml",
    "naples-1x7451.xml",
)
SWITCH = "0000:00:01.0", "0000:10:00.0"
PCI = "/sys/bus/pci/devices"


def gpu_server(kind=NVIDIA_GPU):
    """PCI order is not node order. The first GPU shares a switch with the second NIC of its node."""
    machine = with_card(machines.epyc(2, 1, 2, 2), (0x0300, 0x1A03), 0, "0000:01:00.0")
    machine = with_card(machine, INFINIBAND, 1, "0000:02:00.0", ("mlx5_0",))
    machine = with_card(machine, kind, 1, "0000:12:00.0", bridges=(*SWITCH, "0000:11:00.0"))
    machine = with_card(
        machine, INFINIBAND, 1, "0000:13:00.0", ("mlx5_1",), (*SWITCH, "0000:11:01.0")
    )
    return with_card(machine, kind, 0, "0000:81:00.0")


@pytest.fixture
def host(make_host):
    host = make_host(gpu_server(), "6.12")
    host.put({"/dev/nvidia0": "", "/dev/nvidia1": ""})
    return host


@pytest.fixture
def launch(command, monkeypatch, make_host):
    """Gives the rank's CPUs and variables. The launcher has the variables that come first."""

    def start_rank(inherited, added, launcher="mpirun", own="0-15", its="0-15", status=0):
        host, found = make_host.latest, {}
        inherited, added = (
            dict(word.split("=") for word in text.split()) for text in (inherited, added)
        )
        host.add_thread(0, "rank", parse(own), "/user.slice")
        host.add_thread(os.getppid(), launcher, parse(its), "/user.slice")
        host.put(
            {
                f"/proc/{os.getppid()}/environ": "".join(f"{k}={v}\0" for k, v in inherited.items())
                + "PATH=/"
            }
        )
        monkeypatch.setattr(run, "environment_of", lambda *_: {**inherited, **added})
        monkeypatch.setattr(run.signal, "signal", lambda *_: None)
        monkeypatch.setattr(
            os, "execvpe", lambda _, __, environment: found.update(environment) or 0
        )
        said = command("run", "--rank", "--", "true", status=status)
        return said if status else {**found, "cpus": pack(host.affinity(0))}

    return start_rank


def mpi(rank, size=2):
    return f"OMPI_COMM_WORLD_LOCAL_RANK={rank} OMPI_COMM_WORLD_LOCAL_SIZE={size}"


def test_on_tioga_each_rank_gets_the_l3_and_gpu_that_belong_together(real_file, command):
    path = real_file(GPU_MACHINES[0])
    machine = source.load(str(path))
    found = json.loads(command("export", "ranks", "--ranks", 8, "--machine", path, "--json"))[
        "values"
    ]["ranks"]
    assert {(parse(r["cpus"]), *r["gpus"]) for r in found} == {
        (gpu.cpus, gpu.address) for gpu in machine.gpus
    }
    names = {device.address: device.names for device in machine.devices}
    assert all(names[r["nics"][0]][0].startswith("hsi") for r in found)
    assert "will not work on the host" in " ".join(
        command(
            "plan",
            "epyc-latency",
            "--machine",
            path,
            "--set",
            "epyc_housekeeping=os=rsmi0",
            status=1,
        ).split()
    )


@pytest.mark.parametrize("name", GPU_MACHINES)
def test_no_rank_leaves_its_gpus_while_cores_beside_them_are_free(real_file, name):
    machine = source.load(str(real_file(name)))
    near = union(gpu.cpus for gpu in machine.gpus)
    for count in range(1, 1 + min(64, sum(core <= near for core in machine.cores))):
        placed = ranks.place(machine, machine.cpus, count, machine.gpus, [])
        assert all(rank.cpus <= union(gpu.cpus for gpu in rank.gpus) for rank in placed)
        assert union(rank.cpus for rank in placed) == near


@pytest.mark.parametrize("count", range(1, 9))
def test_the_gpus_beside_a_job_are_shared_out_before_the_far_ones(count):
    machine = machines.epyc(l3s=2, cores=4)
    for number in range(8):
        machine = with_card(machine, AMD_GPU, number // 4, f"0000:{number:02x}:00.0")
    placed = ranks.place(machine, machine.nodes[1].cpus, count, machine.gpus, [])
    assert sum(rank.gpus[0].node == 1 for rank in placed) == min(4, count)
    assert Counter(gpu for rank in placed for gpu in rank.gpus) == Counter(machine.gpus)


def test_a_far_gpu_is_not_the_first_device_of_a_rank(host, launch):
    found = launch("", mpi(0, 1), own="0-3,8-11", its="0-3,8-11")
    assert found["CUDA_VISIBLE_DEVICES"] == "1,0"


@pytest.mark.parametrize("seed", range(60))
def test_ranks_share_no_core_and_every_gpu_is_used(seed):
    rng = random.Random(seed)
    machine = machines.random_machine(rng)
    for number in range(rng.choice([0, 1, 3, 8])):
        machine = with_card(
            machine, AMD_GPU, rng.choice(machine.nodes).id, f"0000:{number:02x}:00.0"
        )
    allowed = frozenset(rng.sample(sorted(machine.cpus), rng.randint(1, len(machine.cpus))))
    count = rng.randint(1, sum(bool(core & allowed) for core in machine.cores))
    placed = ranks.place(machine, allowed, count, machine.gpus, [])
    assert len(placed) == count and all(rank.cpus and rank.cpus <= allowed for rank in placed)
    assert (
        max(Counter(core for rank in placed for core in machine.cores if core & rank.cpus).values())
        == 1
    )
    assert count > len(machine.gpus) or sum(len(rank.gpus) for rank in placed) == len(machine.gpus)
    assert {gpu.address for rank in placed for gpu in rank.gpus} == {
        gpu.address for gpu in machine.gpus
    }
    assert (
        all(rank.gpus for rank in placed)
        if machine.gpus
        else union(r.cpus for r in placed) == allowed
    )


@pytest.mark.parametrize(
    "variables",
    [
        mpi(1),
        "MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
        "SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4(x3),2 SLURM_NODEID=3",
        f"{mpi(1)} SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=1",
    ],
)
def test_every_launcher_gets_the_same_share_and_never_housekeeping(host, launch, variables):
    start(host, "[epyc_partition]\nisolation=steer")
    found = launch("", variables)
    assert (found["cpus"], found["OMP_NUM_THREADS"]) == ("5-7,13-15", "3")
    assert (found["CUDA_VISIBLE_DEVICES"], found["CUDA_DEVICE_ORDER"]) == ("0", "PCI_BUS_ID")
    assert (found["UCX_NET_DEVICES"], found["EPYC_GPUS"]) == ("mlx5_1:1", "0000:12:00.0")


def test_the_launchers_cpus_count_and_its_binding_does_not(host, launch):
    assert launch("", mpi(0), own="0")["cpus"] == "0-3,8-11"
    assert launch("", mpi(0), own="4", its="4-7,12-15")["cpus"] == "4-5,12-13"
    assert launch("", "LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", "bash", own="0-1")["cpus"] == "1"
    step = "SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2 SLURM_CPU_BIND_TYPE=mask_cpu: SLURM_CPU_BIND_LIST=0x0102,0x0201"
    assert launch("", step, "slurmstepd", own="0,9")["cpus"] == "1,9"


def test_under_evict_a_job_leaves_housekeeping_and_under_confine_it_is_told(host, launch):
    host.add_thread(1, "systemd", range(16), "/init.scope")
    start(host, "[epyc_partition]\nisolation=evict\npool.db=1,9")
    assert launch("", mpi(0), own="0,4,8,12", its="0,4,8,12")["cpus"] == "2-3,10-11"
    start(host, "[epyc_partition]\nisolation=confine")
    assert "which are housekeeping" in launch("", mpi(0), own="0", its="0,4,8,12", status=2)


def test_gpus_that_the_launcher_has_narrowed(host, launch):
    assert [launch("CUDA_VISIBLE_DEVICES=1", mpi(n))["cpus"] for n in (0, 1)] == [
        "0-1,8-9",
        "2-3,10-11",
    ]
    scripted = [launch("", f"{mpi(n)} CUDA_VISIBLE_DEVICES={n}") for n in (0, 1)]
    assert [(own["cpus"], own["CUDA_VISIBLE_DEVICES"]) for own in scripted] == [
        ("4-7,12-15", "0"),
        ("0-3,8-11", "1"),
    ]
    assert launch("CUDA_VISIBLE_DEVICES=0", mpi(0, 1))["UCX_NET_DEVICES"] == "mlx5_1:1"
    assert launch("CUDA_VISIBLE_DEVICES=", mpi(0, 1))["cpus"] == "0-15"
    host.remove("/dev/nvidia0")  # Slurm's cgroup hides it, and CUDA then counts from the next.
    found = launch(
        "",
        "SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=2 SLURM_GPUS_PER_TASK=1 CUDA_VISIBLE_DEVICES=0",
        "slurmstepd",
    )
    assert (found["cpus"], found["CUDA_VISIBLE_DEVICES"], found["EPYC_GPUS"]) == (
        "0-3,8-11",
        "0",
        "0000:81:00.0",
    )


def test_gpus_that_slurm_or_a_script_under_it_has_chosen(host, launch):
    step = "SLURM_LOCALID={} SLURM_STEP_TASKS_PER_NODE={} CUDA_VISIBLE_DEVICES={}"
    scripted = [
        parse(launch("", step.format(n, 6, n // 3), "slurmstepd")["cpus"]) for n in range(6)
    ]
    assert sum(map(len, scripted)) == 16 and union(scripted[:3]) == parse("4-7,12-15")
    closest = (
        "SLURM_GPU_BIND=closest SLURM_CPU_BIND_TYPE=mask_cpu: SLURM_CPU_BIND_LIST=0x0F0F,0xF0F0"
    )
    assert launch(closest, step.format(0, 2, 1), "slurmstepd")["cpus"] == "0-3,8-11"
    copied = launch(
        closest.partition(" ")[2],
        f"{step.format(0, 2, '0,1')} LOCAL_RANK=0 LOCAL_WORLD_SIZE=2",
        own="0",
    )
    assert (copied["cpus"], copied["CUDA_VISIBLE_DEVICES"]) == ("0-3,8-11", "1,0")


def test_under_torchrun_device_local_rank_is_the_ranks_own(host, launch):
    added = "LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none"
    found = launch("", f"{added} OMP_NUM_THREADS=1", "torchrun")
    assert (found["cpus"], found["CUDA_VISIBLE_DEVICES"], found["OMP_NUM_THREADS"]) == (
        "0-3,8-11",
        "1,0",
        "4",
    )
    assert launch("OMP_NUM_THREADS=1", added, "torchrun")["OMP_NUM_THREADS"] == "1"


def test_rocm_numbers_its_gpus_as_the_kernel_does(make_host, launch, command):
    host = make_host(gpu_server(AMD_GPU), "6.12")
    for node, (bus, minor) in enumerate([(0, 0), (0x81, 128), (0x12, 129)]):
        text = f"location_id {bus << 8}\ndomain 0\ndrm_render_minor {minor}"
        host.put(
            {
                f"/sys/class/kfd/kfd/topology/nodes/{node}/properties": text,
                f"/dev/dri/renderD{minor}": "",
            }
        )
    found = launch("HIP_VISIBLE_DEVICES=0,1", mpi(1))
    assert found["ROCR_VISIBLE_DEVICES"] == "1" and "HIP_VISIBLE_DEVICES" not in found
    assert launch("", f"{mpi(0)} ROCR_VISIBLE_DEVICES=0")["cpus"] == "0-3,8-11"
    assert command("export", "gres", "--name", "g[1-2]").splitlines() == [
        "NodeName=g[1-2] Name=gpu File=/dev/dri/renderD128 Cores=0-3",
        "NodeName=g[1-2] Name=gpu File=/dev/dri/renderD129 Cores=4-7",
    ]
    partition = f"location_id {0x12 << 8 | 1}\ndrm_render_minor 130"
    host.put(
        {"/sys/class/kfd/kfd/topology/nodes/3/properties": partition, "/dev/dri/renderD130": ""}
    )
    assert [launch("", mpi(n, 4))["ROCR_VISIBLE_DEVICES"] for n in range(4)] == ["0", "0", "1", "2"]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("", "needs a launcher"),
        (mpi(2), "is no rank of"),
        (mpi("x"), "is no rank of"),
        (mpi(0, 9), "need a core each"),
    ],
)
def test_mistakes(host, launch, variables, message):
    assert message in launch("", variables, status=2)


@pytest.mark.parametrize("seed", range(10))
def test_slurms_list_of_tasks(seed):
    rng = random.Random(seed)
    runs = [(rng.randint(1, 99), rng.randint(1, 3)) for _ in range(4)]
    text = ",".join(f"{tasks}(x{times})" if times > 1 else str(tasks) for tasks, times in runs)
    for node, tasks in enumerate(tasks for tasks, times in runs for _ in range(times)):
        variables = {
            "SLURM_LOCALID": "0",
            "SLURM_NODEID": str(node),
            "SLURM_STEP_TASKS_PER_NODE": text,
        }
        assert launchers.position(variables).ranks == tasks


def test_gpus_in_selectors_the_picture_and_slurms_lines(host, command):
    assert [command("cpus", term) for term in ("gpu:0", "gpu:1.l3:1")] == [
        "4-7,12-15\n",
        "2-3,10-11\n",
    ]
    assert "gpu:0-1" in command("cpus", "gpu:2", status=2)
    assert "GPUs: gpu:0 (0000:12:00.0)\n    InfiniBand: mlx5_0, mlx5_1" in command("topology")
    assert command("export", "slurm", "--socket", "l3", "--name", "n1").splitlines() == [
        "SlurmdParameters=l3cache_as_socket",
        "GresTypes=gpu",
        "NodeName=n1 CPUs=16 Boards=1 SocketsPerBoard=4 CoresPerSocket=2 ThreadsPerCore=2 RealMemory=128450 Gres=gpu:2",
    ]
    assert "write a host name" in command("export", "slurm", "--name", "a State=DOWN", status=2)


def test_doctor_reports_slow_links_and_acs(host, command, monkeypatch):
    monkeypatch.setattr(exam.time, "sleep", lambda _: None)

    def findings(acs, **files):
        header = struct.pack("<II", 0x108 << 20 | 1, 0) + struct.pack("<IHH", 0x0D, 0, acs)
        for port in ("0000:11:00.0", "0000:11:01.0"):
            host.make_folder(f"{PCI}/{port}")
            Path(host.path(f"{PCI}/{port}/config")).write_bytes(bytes(256) + header + bytes(64))
        link = {
            "max_link_width": 16,
            "current_link_width": 16,
            "max_link_speed": "32.0 GT/s PCIe",
            **files,
        }
        host.put(
            {
                f"{PCI}/0000:{bus}:00.0/{name}": value
                for bus in (12, 13)
                for name, value in link.items()
            }
        )
        found = command("doctor", "--json", status=bool(acs & 0xC or files))
        return [finding["evidence"] for finding in json.loads(found)["findings"]]

    assert findings(0x1) == []
    assert findings(0x1D) == ["ACS redirects it at the ports 0000:11:00.0, 0000:11:01.0"]
    assert findings(0, current_link_speed="2.5 GT/s PCIe") == [
        "it runs at 2.5 GT/s, where card and slot can do 32"
    ]
    assert findings(0, current_link_width=8) == ["it has 8 of its 16 lanes"] * 2


def test_slurm_gets_cores_that_a_job_can_have_beside_each_gpu():
    machine = machines.epyc(1, 2, 2, 2, threads=1)
    machine = machines.with_card(machine, AMD_GPU, 0, "0000:12:00.0")
    gpu = RuntimeGpu(machine.gpus[0]._replace(cpus=parse("0-1")), "/dev/dri/renderD128")

    def cores(work):
        return slurm.gres(machine, parse(work), [gpu], None, "l3").values["gres"][0]["Cores"]

    assert (cores("0-7"), cores("2-7")) == ("0-1", "0-3")


@pytest.mark.parametrize("count", range(1, 25))
def test_ranks_in_one_node_get_like_shares(count):
    machine = machines.epyc(1, 1, 8, 3)
    sizes = [len(rank.cpus) // 2 for rank in ranks.place(machine, machine.cpus, count, (), ())]
    assert min(sizes) == 24 // count or max(sizes) <= 1.5 * min(sizes)
