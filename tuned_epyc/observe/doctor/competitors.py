"""Other managers of what we tune."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tuned_epyc.errors import some
from tuned_epyc.host import config_files, tasks
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.machine.tree import CPU_FOLDER
from tuned_epyc.observe.doctor.exam import Advice, Exam
from tuned_epyc.policy.settings import Hugepages, Knob, Route

_KUBELET_CONFIG = "/var/lib/kubelet/config.yaml"
# By process name: what it does to the tuning, and the remedy.
_DAEMONS = {
    "numad": (
        "numad moves processes and their memory, whatever the layout says",
        "systemctl disable --now numad",
    ),
    "tuned-ppd": (
        "tuned-ppd chooses a profile of its own at each boot, and at each restart of TuneD",
        "systemctl mask --now tuned-ppd",
    ),
}


def daemons(exam: Exam) -> Iterator[Advice]:
    for name, (summary, remedy) in _DAEMONS.items():
        if pids := tasks.processes_named(exam.host, name):
            yield Advice(name, summary, f"it runs as process {some(pids)}", remedy)


def sysctl_files(exam: Exam) -> Iterator[Advice]:
    if not exam.plan:
        return
    knobs = {knob.name: knob for knob in exam.plan.of(Knob)}
    pools = ("vm.nr_hugepages", "vm.nr_hugepages_mempolicy") if exam.plan.of(Hugepages) else ()
    lines = exam.assignments(
        [*config_files.in_folders(exam.host, "sysctl.d", ".conf"), "/etc/sysctl.conf"]
    )
    last = {name.replace("/", "."): (path, value) for path, name, value in lines}
    for name, (path, value) in last.items():
        knob = knobs.get(name)
        if (knob and not knob.is_met_by(value.partition("#")[0].strip())) or name in pools:
            yield Advice(
                "sysctl",
                f"{name} is undone whenever the sysctl files are applied",
                f"{path} sets it to {value}",
                "remove that line, and set it in the profile's variables file",
            )


def link_files(exam: Exam) -> Iterator[Advice]:
    if not exam.plan or not exam.plan.of(Route):
        return
    for path, name, value in exam.assignments(
        config_files.in_folders(exam.host, "systemd/network", ".link")
    ):
        if name.startswith("IRQAffinity") and value:
            yield Advice(
                "link-irq",
                "udev moves a NIC's interrupts too",
                f"{path} sets {name}={value}",
                "remove that line, or leave the NIC to it with match=* !NAME in [epyc_irq]",
            )


def isolcpus(exam: Exam) -> Iterator[Advice]:
    if cpus := exam.host.get(f"{CPU_FOLDER}/isolated"):
        words = " ".join(word for word in exam.cmdline if word.startswith("isolcpus="))
        yield Advice(
            "isolcpus",
            f"CPUs {cpus} have no load balancing, and cannot be in a confined pool",
            f"the kernel was booted with {words}",
            "remove that argument, and use epyc_isolation=evict with the epyc-boot profile",
        )


def kubelet_cpus(exam: Exam) -> Iterator[Advice]:
    if not (layout := exam.isolating_layout):
        return
    config = dict(re.findall(r"(?m)^(\w+): *[\"']?([\w,-]*)", exam.read(_KUBELET_CONFIG)))
    reserved = config.get("reservedSystemCPUs", "")
    shared = layout.housekeeping - cpuset.parse(reserved)
    if config.get("cpuManagerPolicy") == "static" and shared:
        yield Advice(
            "kubelet-overlap",
            f"the kubelet may give the housekeeping CPUs {pack(shared)} to pods",
            f"{_KUBELET_CONFIG} has reservedSystemCPUs: {reserved or '(not set)'}",
            "use the lines that tuned-epyc export kubelet prints",
        )


CHECKS = (daemons, sysctl_files, link_files, isolcpus, kubelet_cpus)
