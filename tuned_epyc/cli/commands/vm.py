"""tuned-epyc vm prints libvirt XML that places VMs."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from xml.etree.ElementTree import Element

from tuned_epyc.cli import inputs, vm_room
from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.cli.rendering import text
from tuned_epyc.errors import FitError, InputError, quote, some
from tuned_epyc.host import libvirt
from tuned_epyc.host.system import Host
from tuned_epyc.machine import xmlfile
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy import hugepages, values
from tuned_epyc.policy.plan import pool_role
from tuned_epyc.policy.values import format_size
from tuned_epyc.workloads.vms import (
    batch,
    changes,
    elements,
    passthrough,
    reading,
    resizing,
    shortfalls,
    writing,
)
from tuned_epyc.workloads.vms.model import ORDINARY, ORDINARY_UNIT, Demand, Placement


@dataclass
class _Job:
    """Holds one domain on its way through the command."""

    document: Element
    before: changes.Contents | None = None  # A new domain has none.
    notes: list[str] = field(default_factory=list)

    @property
    def domain(self) -> Element:
        return xmlfile.root_of(self.document)

    @property
    def name(self) -> str:
        return reading.name_of(self.domain)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (InputError, FitError) as error:
            raise error.about(self.name) from None


def main(arguments: Namespace) -> int:
    jobs = _jobs(arguments)
    machine = inputs.machine_of(arguments, devices=bool(arguments.cpus or arguments.into))
    plan = inputs.plan_of(arguments, machine, must_be_sound=True)
    reserved = hugepages.reserved(machine, plan if arguments.profile else None)
    sizes = [] if arguments.no_hugepages else sorted({size for _, size in reserved}, reverse=True)
    aliases = libvirt.aliases(Host()) if arguments.into and not arguments.machine else {}
    demands = [_demand(arguments, job, machine, sizes, aliases) for job in jobs]
    rooms = vm_room.rooms(arguments, machine, plan, reserved, sizes, demands)
    try:
        room, placements = batch.place_in_best(rooms, demands)
    except FitError as error:
        pools = [*map(pool_role, rooms[0].layout.pools)]
        others = f", such as {' or '.join(pools[:3])}" if len(pools) > 1 else ""
        pages = ", or use --no-hugepages" if sizes else ""
        raise FitError(f"{error}. Ask for less, or name more --cpus{others}{pages}") from None
    for job, demand, placement in zip(jobs, demands, placements):
        job.notes += shortfalls.of(demand, placement, machine)
        if arguments.cpus and not inputs.request_of(arguments).where.uses("role"):
            job.notes += shortfalls.intrusions(placement, room.layout, room.pooled_slices)
        with job.named_in_errors():
            job.notes += writing.merge(job.domain, placement, machine)
    _deliver(arguments, jobs, placements)
    return 0


def _jobs(arguments: Namespace) -> list[_Job]:
    count = parse_flag("--count", arguments.count, values.cpu_count)
    if arguments.into:
        if count > 1 or arguments.name:
            raise InputError("--into places the domains in its files; leave out --count and --name")
        jobs = [*map(_job_of, inputs.xml_files("--into", arguments.into))]
        if twice := [name for name, n in Counter(job.name for job in jobs).items() if n > 1]:
            raise InputError(f"--into has several domains called {some(twice)}; give each once")
        return jobs
    name = arguments.name or "vm"
    if not name.isprintable() or "/" in name:
        raise InputError(f"--name {quote(name)}: leave out slashes and control characters")
    names = [name] if count == 1 else [f"{name}{number}" for number in range(1, count + 1)]
    return [_Job(xmlfile.document_of(writing.new_domain(name))) for name in names]


def _job_of(path: str) -> _Job:
    job = _Job(libvirt.read_document(path))
    if not job.name:
        raise InputError(f"--into {quote(path)}: its domain has no <name>; give it one")
    job.before = changes.contents(job.domain)
    return job


def _demand(
    arguments: Namespace,
    job: _Job,
    machine: Machine,
    sizes: Sequence[int],
    aliases: passthrough.Aliases,
) -> Demand:
    domain = job.domain
    vcpus = arguments.vcpus and parse_flag("--vcpus", arguments.vcpus, values.cpu_count)
    size = arguments.memory and parse_flag("--memory", arguments.memory, values.size)
    if own_size := reading.own_memory(domain):
        own_size += reading.device_memory(domain)
    if not (vcpus or arguments.into) or not (arguments.memory or own_size):
        if arguments.into:
            raise InputError(f"{job.name} has no <memory>; give it one, or add --memory")
        raise InputError("give --vcpus and --memory, such as --vcpus 16 --memory 64G")
    if (size := size if arguments.memory else own_size) < ORDINARY_UNIT:
        raise InputError(f"--memory {format_size(size)}: a VM needs 2M at least")
    with job.named_in_errors():
        writing.check_placeable(domain)
        if arguments.no_hugepages:
            elements.remove(domain, "memoryBacking/hugepages")
        resizing.set_memory(domain, size, min(sizes, default=ORDINARY_UNIT))
        threads = max(map(len, machine.cores))
        resizing.set_vcpus(domain, vcpus or reading.vcpu_count(domain) or 1, threads)
        demand = reading.demand_of(domain, vm_room.default_page(arguments))
        demand, unknown = passthrough.with_devices(demand, domain, machine, aliases)
        job.notes += unknown
        demand = replace(demand, is_spread=arguments.spread)
        return _with_pages_checked(demand, sizes, job.notes, is_resized=bool(arguments.memory))


def _with_pages_checked(
    demand: Demand, sizes: Sequence[int], notes: list[str], *, is_resized: bool
) -> Demand:
    """Pages of a size that no node has will be reserved out of ordinary memory."""
    missing = Counter[int]()
    for amount, own, _ in demand.banks:
        size = min(sizes, default=ORDINARY) if own is None else own
        if size and amount % size and (own is None or size in sizes or is_resized):
            raise FitError(
                f"{format_size(amount)} is no whole number of {format_size(size)} pages; "
                "choose another --memory, or use --no-hugepages"
            )
        if size and size not in sizes:
            missing[size] += -(-amount // size)
    for size, count in missing.items():
        notes.append(
            f"needs {count} {format_size(size)} pages, and none are reserved; "
            "set epyc_hugepage_size and epyc_hugepages_per_node before you start it"
        )
    cells = (
        cell._replace(
            banks=tuple(
                b._replace(page_size=ORDINARY) if b.page_size in missing else b for b in cell.banks
            )
        )
        for cell in demand.cells
    )
    return replace(demand, cells=tuple(cells), unit=max(missing, default=ORDINARY_UNIT))


def _deliver(arguments: Namespace, jobs: Sequence[_Job], placements: Sequence[Placement]) -> None:
    texts = [xmlfile.render(job.document) for job in jobs]
    if arguments.output_dir:
        _save(Path(arguments.output_dir), jobs, texts)
    reports = [_report(*parts) for parts in zip(jobs, placements, texts)]
    if arguments.json:
        text.print_json({"vms": reports})
    elif not arguments.output_dir:
        sys.stdout.buffer.write("\n".join([*texts, ""]).encode())  # It is UTF-8 in any locale.


def _save(folder: Path, jobs: Sequence[_Job], texts: Sequence[str]) -> None:
    paths = [folder / f"{job.name.replace('/', '_')}.xml" for job in jobs]
    if taken := [path for path in (folder, *paths) if path.is_file()]:
        raise InputError(f"the file {taken[0]} exists; remove it, or choose another --output-dir")
    folder.mkdir(parents=True, exist_ok=True)
    for path, xml in zip(paths, texts):
        path.touch(0o600, exist_ok=False)  # A domain may hold passwords.
        path.write_text(xml + "\n", encoding="utf-8")


def _report(job: _Job, placement: Placement, xml: str) -> dict[str, object]:
    """Also tells standard error what has changed, and what to know."""
    changed = (
        [] if job.before is None else [*changes.between(job.before, changes.contents(job.domain))]
    )
    lines = [f"{job.name}: {change}" for change in changed]
    lines += [f"{job.name}: nothing has changed"] if job.before is not None and not changed else []
    for line in (*lines, *(f"tuned-epyc: {job.name} {note}" for note in job.notes)):
        print(line, file=sys.stderr)
    return {
        "name": job.name,
        "cells": [{"node": c.node, "cpus": c.cpus, "memory": c.memory} for c in placement.cells],
        "emulator": placement.emulator,
        "page_size": reading.page_size_of(job.domain, 0) or None,
        "slice": placement.slice,
        "changes": changed,
        "notes": job.notes,
        "xml": xml,
    }
