"""tuned-epyc vm prints libvirt XML that places VMs."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from xml.etree.ElementTree import Element

from tuned_epyc.cli import inputs
from tuned_epyc.cli.flags import parse_flag
from tuned_epyc.cli.rendering import text
from tuned_epyc.errors import FitError, HostError, InputError, quote
from tuned_epyc.host import libvirt
from tuned_epyc.host.system import Host
from tuned_epyc.machine import cpuset, memory, xmlfile
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy import hugepages, planner, values
from tuned_epyc.policy.plan import LEFTOVER_POOL, Plan
from tuned_epyc.workloads import domain_xml, vms
from tuned_epyc.workloads.vms import Claim, Placement


def main(arguments: Namespace) -> int:
    domains = _domains(arguments)
    vcpus, size = _size(arguments, domains[0])
    machine = inputs.machine_of(arguments, devices=bool(arguments.cpus))
    plan = inputs.plan_of(arguments, machine, must_be_sound=True)
    reserved = hugepages.reserved(machine, plan if arguments.profile else None)
    placer = _placer(arguments, machine, plan, reserved, domains[0].findtext("name", "").strip())
    sizes = [] if arguments.no_hugepages else sorted({size for _, size in reserved}, reverse=True)
    if sizes and size % min(sizes):
        raise FitError(
            f"{values.format_size(size)} is no whole number of {values.format_size(min(sizes))} "
            "pages; choose another --memory, or use --no-hugepages"
        )
    results = []
    for domain in domains:
        name = domain.findtext("name", "").strip()
        try:
            placement = placer.place(vcpus, size, sizes or [vms.ORDINARY])
        except FitError as error:
            other = ", or use --no-hugepages" if sizes else ""
            raise FitError(f"{name}: {error}. Ask for less, widen --cpus{other}") from None
        domain_xml.merge(domain, placement, machine)
        results.append((name, placement, xmlfile.render(domain)))
    _deliver(arguments, results)
    return 0


def _domains(arguments: Namespace) -> list[Element]:
    count = parse_flag("--count", arguments.count, values.cpu_count)
    if arguments.into:
        if count > 1 or arguments.name:
            raise InputError(
                "--into places the one domain in its file; leave out --count and --name"
            )
        return [libvirt.read_domain(arguments.into)]
    name = arguments.name or "vm"
    if not name.isprintable() or "/" in name:
        raise InputError(f"--name {quote(name)}: leave out slashes and control characters")
    names = [name] if count == 1 else [f"{name}{number}" for number in range(1, count + 1)]
    return [*map(domain_xml.new_domain, names)]


def _size(arguments: Namespace, domain: Element) -> tuple[int, int]:
    vcpus = arguments.vcpus or domain.findtext("vcpu")
    own_memory = domain_xml.size_of(domain.find("memory"))
    if not vcpus or not (arguments.memory or own_memory):
        raise InputError("give --vcpus and --memory, such as --vcpus 16 --memory 64G")
    size = parse_flag("--memory", arguments.memory, values.size) if arguments.memory else own_memory
    if size < 2 << 20:
        raise InputError(f"--memory {values.format_size(size)}: a VM needs 2M at least")
    return parse_flag("--vcpus", vcpus, values.cpu_count), size


def _placer(
    arguments: Namespace, machine: Machine, plan: Plan | None, reserved: vms.Memory, name: str
) -> vms.Placer:
    layout = plan.layout if plan else planner.default_layout(machine)
    if arguments.cpus:
        cpus = inputs.chosen_cpus(arguments, machine, plan)
    elif layout.pools:
        cpus = layout.pools.get(LEFTOVER_POOL, cpuset.NO_CPUS)
    else:
        cpus = machine.cpus - layout.housekeeping
    default_page = 0 if arguments.machine else memory.default_page_size(Host())
    claims = [
        domain_xml.claim_of(libvirt.read_domain(path), default_page) for path in arguments.avoid
    ]
    claims += [] if arguments.machine or arguments.ignore_domains else _host_claims()
    # A domain that is placed anew gives up what it had.
    own = [claim for claim in claims if arguments.into and claim.name == name]
    claims = [claim for claim in claims if claim not in own]
    unused = None
    if not arguments.machine and not arguments.profile and not any(c.is_running for c in own):
        unused = {
            (n, size): size * memory.pool_count(Host(), n, size, "free") for n, size in reserved
        }
    free = cpus - cpuset.union(claim.cpus for claim in claims)
    return vms.Placer(machine, layout, free, vms.spare_memory(machine, reserved, unused, claims))


def _host_claims() -> list[Claim]:
    try:
        return libvirt.claims(Host())
    except PermissionError:
        raise HostError(
            "only root can read libvirt's domains; use sudo, or --ignore-domains"
        ) from None


def _deliver(arguments: Namespace, results: list[tuple[str, Placement, str]]) -> None:
    if arguments.output_dir:
        paths = [
            Path(arguments.output_dir, f"{name.replace('/', '_')}.xml") for name, _, _ in results
        ]
        if taken := [path for path in paths if path.exists()]:
            raise InputError(f"{taken[0]} exists; remove it, or choose another --name")
        Path(arguments.output_dir).mkdir(parents=True, exist_ok=True)
        for path, (_, _, xml) in zip(paths, results):
            path.write_text(xml + "\n", encoding="utf-8")
    if arguments.json:
        text.print_json({"vms": [_document(*result) for result in results]})
    elif not arguments.output_dir:
        print("\n".join(xml for _, _, xml in results))


def _document(name: str, placement: Placement, xml: str) -> dict[str, object]:
    return {
        "name": name,
        "cells": [cell._asdict() for cell in placement.cells],
        "emulator": placement.emulator,
        "page_size": placement.page_size or None,
        "slice": placement.slice,
        "xml": xml,
    }
