"""tuned-epyc cpus and topology."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping

from tuned_epyc.cli import output, subject
from tuned_epyc.machine import zen
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.machine.model import Machine
from tuned_epyc.policy import selectors


def cpus(arguments: Namespace) -> int:
    selector = selectors.parse(" ".join(arguments.selector))
    machine = subject.machine_of(arguments, devices=selector.uses("os", "pci"))
    needs_plan = selector.uses("role") or arguments.profile
    chosen = subject.select(
        selector, machine, subject.plan_of(arguments, machine) if needs_plan else None
    )
    if arguments.json:
        output.print_json({"cpus": chosen, "count": len(chosen)})
    else:
        print(pack(chosen))
    return 0


def topology(arguments: Namespace) -> int:
    from tuned_epyc.cli import picture

    machine = subject.machine_of(arguments)
    plan = subject.plan_of(arguments, machine)
    roles = plan.layout.roles if plan and plan.layout.pools else {}
    if arguments.json:
        output.print_json(_document(machine, roles))
    else:
        print(picture.draw(machine, roles))
    return 0


def _document(machine: Machine, roles: Mapping[str, CpuSet]) -> dict[str, object]:
    generation = zen.generation(machine.processor)
    return {
        "processor": {
            "name": machine.processor.name,
            "zen": generation and generation.zen,
            "codename": (generation and generation.codename) or None,
            "march": generation and generation.march,
        },
        "numa_mode": zen.numa_mode(machine),
        "cpus": machine.cpus,
        "packages": machine.packages,
        "nodes": [
            {**node._asdict(), "hugepages": {**node.hugepages}, "distances": {**node.distances}}
            for node in machine.nodes
        ],
        "l3s": machine.l3s,
        "cores": machine.cores,
        "devices": [
            {
                "address": device.address,
                "node": device.node,
                "names": device.names,
                "drivers": device.drivers,
                "irqs": [irq.number for irq in device.irqs],
            }
            for device in machine.devices
        ],
        "roles": roles,
        "warnings": machine.warnings,
    }
