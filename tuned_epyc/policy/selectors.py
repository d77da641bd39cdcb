"""The one language for naming CPUs: hwloc-calc's, plus the kernel's lists and our own words."""

from __future__ import annotations

import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from tuned_epyc.errors import FitError, InputError, WaitingError, quote, some
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.machine.model import Machine, index_by_cpu
from tuned_epyc.policy.values import clean

MAX_STEPS = 1024
MAX_STARS = 4
CORES_PER_HOUSEKEEPING_CORE = 16

# The names that a layout gives to CPUs: "housekeeping" and "pool:NAME".
Roles = Mapping[str, CpuSet]
_Find = Callable[[Machine, Roles], CpuSet]

_OPERATIONS = {"": operator.or_, "~": operator.sub, "x": operator.and_, "^": operator.xor}
KINDS = {
    **dict.fromkeys(["package", "pack", "socket"], "package"),
    **dict.fromkeys(["numa", "numanode", "node"], "numa"),
    **dict.fromkeys(["l3", "l3cache"], "l3"),
    "core": "core",
    "pu": "pu",
    "gpu": "gpu",
}
_INDEX = re.compile(r"all|odd|even|last|([0-9]+)(?:(-)([0-9]*)|:([0-9]+))?")
_PCI = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})\.([0-7])")
_FORMS = "0-7, package:1, numa:0, l3:2-3, core:0:4, os=eth0, gpu:0, all, auto-core or auto-l3"


# hwloc gets these names from the vendors' libraries, or from classes that have no interrupts.
_HWLOC_ONLY = re.compile(r"(?:rsmi|cuda|nvml|opencl|ze|ve|dax|dma|mem|:)[0-9*?\[].*")
ONLY_IN_HWLOC = "only lstopo knows such names, so it will not work on the host; write gpu:N or pci="


class _Term(NamedTuple):
    operation: str
    kind: str
    text: str
    find: _Find


class Selector(NamedTuple):
    text: str
    terms: tuple[_Term, ...]

    def uses(self, *kinds: str) -> bool:
        return any(term.kind in kinds for term in self.terms)

    @property
    def needs_devices(self) -> bool:
        return self.uses("os", "pci", "gpu")

    def select(
        self, machine: Machine, roles: Roles | None = None, whole_roles: Roles | None = None
    ) -> CpuSet:
        """To leave out a pool is to leave out its unused siblings too, which whole_roles has."""
        chosen = NO_CPUS
        for term in self.terms:
            names = whole_roles if whole_roles and term.operation == "~" else roles
            cpus = term.find(machine, names or {}) & machine.cpus
            # Leaving out a CPU that happens to be offline is no mistake.
            if not cpus and (term.kind, term.operation) != ("list", "~"):
                message = f"{quote(term.text)} selects nothing: {_has(machine, roles, term)}"
                raise WaitingError(message, term.text)
            chosen = _OPERATIONS[term.operation](chosen, cpus)
        if not chosen:
            raise FitError(f"{quote(self.text)} selects nothing: its terms cancel out")
        return chosen


def parse(text: str) -> Selector:
    text = clean(text)
    tight = re.sub(r" ?([:.,=/]) ?| (-) ?(?=[0-9nN])", r"\1\2", text)
    words = re.sub(r"(?i)(^| )([~x^]) ", r"\1\2", tight).split()
    if not words:
        raise InputError(f"the selector is empty; write for example {_FORMS}")
    if len(words) + tight.count(".") > MAX_STEPS:
        raise InputError(f"the selector is past the limit of {MAX_STEPS} terms")
    terms = []
    for word in words:
        operation = word[0].lower() if word[0].lower() in _OPERATIONS else ""
        body = word[len(operation) :]
        kind, find = _parse_term(body)
        terms.append(_Term(operation, kind, body, find))
    if terms[0].operation in ("~", "x"):
        raise InputError(f"nothing comes before {quote(words[0])}; write {quote('all ' + text)}")
    return Selector(text, tuple(terms))


def parse_without_roles(text: str) -> Selector:
    selector = parse(text)
    if selector.uses("role"):
        raise InputError("housekeeping and pool:NAME cannot be used here; name the CPUs by shape")
    return selector


def _parse_term(text: str) -> tuple[str, _Find]:
    word = text.lower()
    if word in ("all", "root"):
        return "list", lambda machine, _: machine.cpus
    if word == "auto-core":
        return "list", lambda machine, _: auto_core(machine)
    if word == "auto-l3":
        return "list", lambda machine, _: auto_l3(machine)
    if word == "housekeeping" or word.startswith("pool:"):
        role = word if word == "housekeeping" else "pool:" + text[len("pool:") :]
        return "role", lambda _, roles: roles.get(role, NO_CPUS)
    if word.startswith("os="):
        if text.count("*") > MAX_STARS:
            raise InputError(f"{quote(text)} is past the limit of {MAX_STARS} stars")
        return "os", lambda machine, _: _local_cpus(machine, text[len("os=") :])
    if word.startswith("pci="):
        address = pci_address(word[len("pci=") :])
        if not address:
            raise InputError(f"{quote(text)} has no PCI address; write pci=0000:c1:00.0")
        return "pci", lambda machine, _: _local_cpus(machine, address)
    if re.match(r"[0-9]|n($|[,-])", word):
        cpuset.parse(word)
        return "list", lambda machine, _: cpuset.parse(word, max(machine.cpus))
    steps = [_parse_step(step, text) for step in word.split(".")]
    if any(kind == "gpu" for kind, _ in steps[1:]):
        raise InputError(f"{quote(text)}: gpu:N comes first, as in gpu:0.l3:0")
    return "gpu" if steps[0][0] == "gpu" else "shape", lambda machine, _: _walk(machine, steps)


def pci_address(text: str) -> str | None:
    """Gives the address as sysfs spells it."""
    match = _PCI.fullmatch(text.lower())
    return match and "{:04x}:{:02x}:{:02x}.{}".format(*(int(n, 16) for n in match.groups("0")))


def _parse_step(step: str, term: str) -> tuple[str, re.Match[str]]:
    kind, _, index = step.partition(":")
    if kind not in KINDS:
        is_name = re.fullmatch(r"[a-z]\w{1,15}", term)
        hint = f". A device is os={term}, and a pool is pool:{term}" if is_name else ""
        raise InputError(f"{quote(term)} is no selector; write for example {_FORMS}{hint}")
    match = _INDEX.fullmatch(index)
    if not match:
        raise InputError(
            f"{quote(term)} has no valid index; after {kind}: write 3, 2-5, 2-, start:count, "
            "all, odd, even or last, and put spaces between terms"
        )
    first, last, count = (cpuset.number(n) if n else None for n in match.group(1, 3, 4))
    if count == 0 or (first is not None and last is not None and last < first):
        raise InputError(f"{quote(term)} has an empty range; write the lower index first")
    return KINDS[kind], match


def _pick(index: re.Match[str], numbers: Sequence[int]) -> Sequence[int]:
    if index[0] in ("odd", "even"):
        return [number for number in numbers if number % 2 == (index[0] == "odd")]
    if index[0] in ("all", "last"):
        return numbers if index[0] == "all" else numbers[-1:]
    first = int(index[1])
    if index[4]:  # As in hwloc, a count wraps around the end.
        start = next((at for at, number in enumerate(numbers) if number >= first), 0)
        return [*numbers[start:], *numbers[:start]][: int(index[4])]
    last = int(index[3] or cpuset.MAX_CPUS) if index[2] else first
    return [number for number in numbers if first <= number <= last]


def objects(machine: Machine, kind: str) -> Sequence[CpuSet]:
    if kind == "pu":
        return [frozenset([cpu]) for cpu in machine.order]
    if kind == "numa":
        ids = dict.fromkeys(domain.node for domain in machine.domains)
        return [machine.node_by_id[node].cpus for node in ids if node is not None]
    return {"package": machine.packages, "l3": machine.l3s, "core": machine.cores}[kind]


def _walk(machine: Machine, steps: list[tuple[str, re.Match[str]]]) -> CpuSet:
    parents = {machine.cpus}
    if steps[0][0] == "numa":
        ids = [node.id for node in machine.nodes if node.cpus]
        parents = {machine.node_by_id[node].cpus for node in _pick(steps[0][1], ids)}
        steps = steps[1:]
    elif steps[0][0] == "gpu":
        chosen = _pick(steps[0][1], range(len(machine.gpus)))
        parents, steps = {machine.local_cpus(machine.gpus[n]) for n in chosen}, steps[1:]
    for kind, index in steps:
        members = objects(machine, kind)
        position = index_by_cpu(members)
        found = set()
        for parent in parents:
            touched = {position[cpu] for cpu in parent if cpu in position}
            inside = sorted(n for n in touched if members[n] <= parent)
            found |= {members[inside[n]] for n in _pick(index, range(len(inside)))}
        parents = found
    return union(parents)


def _local_cpus(machine: Machine, glob: str) -> CpuSet:
    return union(
        machine.local_cpus(device)
        for device in machine.devices
        if any(fnmatchcase(name, glob) or name == glob for name in (device.address, *device.names))
    )


def is_only_in_hwloc(name: str) -> bool:
    return bool(_HWLOC_ONLY.fullmatch(name))


def as_its_host_sees_it(machine: Machine) -> Machine:
    """Drops the names of an lstopo file that the daemon would not find."""
    devices = (
        device._replace(names=tuple(name for name in device.names if not is_only_in_hwloc(name)))
        for device in machine.devices
    )
    return machine._replace(devices=tuple(devices))


def _needed(cores: Iterable[CpuSet]) -> int:
    return math.ceil(len(list(cores)) / CORES_PER_HOUSEKEEPING_CORE)


def auto_core(machine: Machine) -> CpuSet:
    """Takes the first ceil(cores/16) whole cores of each node."""
    by_node: dict[int | None, list[CpuSet]] = defaultdict(list)
    for domain in machine.domains:
        by_node[domain.node] += domain.cores
    return union(core for cores in by_node.values() for core in cores[: _needed(cores)])


def auto_l3(machine: Machine) -> CpuSet:
    """Takes each socket's fewest leading L3s that hold ceil(cores/16) cores, if half is left."""
    by_package = defaultdict(list)
    for domain in machine.domains:
        by_package[domain.package].append(domain)
    chosen = []
    for domains in by_package.values():
        cores = [core for domain in domains for core in domain.cores]
        needed, taken = _needed(cores), 0
        for domain in domains:
            if taken < needed:
                taken += len(domain.cores)
        if 2 * taken > len(cores):
            return auto_core(machine)
        chosen += cores[:taken]
    return union(chosen)


def _has(machine: Machine, roles: Roles | None, term: _Term) -> str:
    if term.kind == "role":
        return f"the layout has {some(roles or {})}"
    if term.kind == "gpu" and not machine.gpus:
        return "this machine has no GPU"
    if term.kind == "os" and is_only_in_hwloc(term.text[len("os=") :]):
        return ONLY_IN_HWLOC
    if term.kind == "os":
        names = sorted({name for device in machine.devices for name in device.names})
        return f"this machine has {some(names, 24) if names else 'no named device'}"
    if term.kind == "pci":
        return f"this machine has {some((d.address for d in machine.devices if d.names), 24)}"
    ranges = {
        "package": range(len(machine.packages)),
        "numa": [node.id for node in machine.nodes if node.cpus],
        "l3": range(len(machine.l3s)),
        "core": range(len(machine.cores)),
        **({"gpu": range(len(machine.gpus))} if machine.gpus else {}),
    }
    parts = (f"{kind}:{pack(frozenset(n))}" if n else f"no {kind}" for kind, n in ranges.items())
    return f"this machine has {', '.join(parts)} and the online CPUs {pack(machine.cpus)}"
