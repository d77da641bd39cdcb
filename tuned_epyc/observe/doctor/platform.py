"""Firmware, hypervisor and boot settings."""

from __future__ import annotations

from collections.abc import Iterator

from tuned_epyc.errors import counted, some
from tuned_epyc.machine import zen
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.machine.tree import CPU_FOLDER
from tuned_epyc.observe.doctor.exam import Advice, Exam
from tuned_epyc.policy.power import NO_LIMIT
from tuned_epyc.policy.settings import Power
from tuned_epyc.policy.values import format_size

# Firmware and the kernel take a little of some nodes.
_EQUAL_ENOUGH = 0.8
_MOST_CORES_IN_AN_L3 = {1: 4, 2: 4, 3: 8, 4: 8, 5: 16, 6: 32}
_NO_SLEEP = ("idle=poll", "cpuidle.off=1", "processor.max_cstate=0", "processor.max_cstate=1")
_NO_IOMMU = ("iommu=pt", "iommu.passthrough=1", "iommu=off", "amd_iommu=off")


def numa_off(exam: Exam) -> Iterator[Advice]:
    sockets = len(exam.machine.packages)
    by_argument = "numa=off" in exam.cmdline
    if len(exam.machine.nodes) == 1 and (sockets > 1 or by_argument):
        yield Advice(
            "numa-off",
            "the kernel cannot tell near memory from far",
            f"{counted(sockets, 'socket')} in one node"
            + (", with numa=off" if by_argument else ""),
            "remove numa=off"
            if by_argument
            else "set NPS1 or more in firmware; give a VM its nodes",
        )


def node_memory(exam: Exam) -> Iterator[Advice]:
    nodes = [node for node in exam.machine.nodes if node.cpus]
    remedy = "fill every memory channel alike, or use a lower NPS in firmware"
    if empty := frozenset(node.id for node in nodes if not node.has_memory):
        evidence = f"node {pack(empty)} has CPUs and no memory"
        yield Advice("memoryless-node", "some CPUs have only far memory", evidence, remedy)
    sizes = {node.id: node.memory for node in nodes if node.memory}
    if sizes and min(sizes.values()) < _EQUAL_ENOUGH * max(sizes.values()):
        evidence = some(f"node {node} has {format_size(size)}" for node, size in sizes.items())
        yield Advice("unequal-nodes", "the nodes differ in size", evidence, remedy)


def invented_l3s(exam: Exam) -> Iterator[Advice]:
    machine, generation = exam.machine, zen.generation(exam.machine.processor)
    if not generation or "hypervisor" not in exam.host.get("/proc/cpuinfo").split():
        return
    largest = max(len(domain.cores) for domain in machine.domains)
    most = _MOST_CORES_IN_AN_L3[generation.zen]
    if not machine.l3s:
        evidence = "it reports no L3"
    elif largest > most:
        evidence = f"an L3 has {largest} cores, and Zen {generation.zen} has at most {most}"
    elif largest == 1 < len(machine.cores):
        evidence = "each core has an L3 of its own"
    else:
        return
    yield Advice(
        "invented-l3",
        "this VM's L3 domains are not the host's, so placing by L3 isolates no cache",
        evidence,
        "have the host pin the vCPUs and show their real topology, or use a bare-metal instance",
    )


def xen_dom0(exam: Exam) -> Iterator[Advice]:
    if "control_d" in exam.read("/proc/xen/capabilities"):
        yield Advice(
            "xen-dom0",
            "this is Xen's dom0, which sees neither the real CPUs nor the real nodes",
            "/proc/xen/capabilities has control_d",
            "place work with Xen's own cpupools and vcpu-pin",
        )


def _has_power_sections(exam: Exam) -> bool:
    """Then the governor and the wake-up limit are our settings, and a wrong one is drift."""
    return bool(exam.plan and exam.plan.of(Power))


def governor(exam: Exam) -> Iterator[Advice]:
    wanted = [name.strip() for name in exam.cpu_options.get("governor", "").split("|")]
    if not wanted[0].isalpha() or _has_power_sections(exam):
        return
    paths = {cpu: f"{CPU_FOLDER}/cpu{cpu}/cpufreq/scaling_governor" for cpu in exam.machine.cpus}
    actual = {cpu: exam.host.get(path) for cpu, path in paths.items()}
    if other := {cpu: name for cpu, name in actual.items() if name not in ("", *wanted)}:
        yield Advice(
            "governor",
            f"the profile wants the {wanted[0]} governor",
            f"CPUs {pack(frozenset(other))} use {some(sorted(set(other.values())))}",
            "stop what sets it (cpupower, power-profiles-daemon), and apply the profile again",
        )


def idle_states(exam: Exam) -> Iterator[Advice]:
    latency, states = exam.cpu_options.get("force_latency", ""), exam.deep_idle_states
    is_limited = latency.partition("|")[0].endswith(":1") and not _has_power_sections(exam)
    if is_limited and exam.rise["deep_idle"]:
        yield Advice(
            "deep-idle",
            "CPUs sleep deeper than the profile allows, and are slow to wake",
            f"{exam.rise['deep_idle']} entries into deep idle states in {exam.seconds:g} s",
            "run TuneD as a daemon, which holds /dev/cpu_dma_latency, and apply the profile again",
        )
    causes = [word for word in exam.cmdline if word in _NO_SLEEP]
    if states and all(exam.host.get(f"{state}/disable") == "1" for state in states):
        causes.append("every deep idle state is disabled")
    should_sleep = exam.cpu_options and latency.lower() in ("", "none")
    if exam.plan and (wakes := {own.wake for own in exam.plan.of(Power)}):
        should_sleep = NO_LIMIT in wakes or (should_sleep and "" in wakes)
    if should_sleep and causes:
        yield Advice(
            "no-idle",
            "idle cores cannot sleep, so the busy ones boost less",
            some(causes),
            "remove the kernel argument, or run cpupower idle-set --enable-all",
        )


def sev_snp(exam: Exam) -> Iterator[Advice]:
    generation = zen.generation(exam.machine.processor)
    hosts_guests = (
        exam.host.exists("/dev/sev")
        or any(word.replace("-", "_").startswith("kvm_amd.sev") for word in exam.cmdline)
        or (exam.plan and "virtual-host" in exam.plan.profile)
    )
    is_on = exam.host.get("/sys/module/kvm_amd/parameters/sev_snp") == "Y"
    words = [word for word in exam.cmdline if word in _NO_IOMMU]
    if generation and generation.zen >= 3 and hosts_guests and words and not is_on:
        yield Advice(
            "sev-snp",
            "SEV-SNP is disabled, since it needs the IOMMU to translate",
            f"the kernel was booted with {some(words)}",
            "remove that argument if this host is to run confidential VMs",
        )


CHECKS = (numa_off, node_memory, invented_l3s, xen_dom0, governor, idle_states, sev_snp)
