"""tuned-epyc topology draws the machine and the role of each core."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping

from tuned_epyc.cli import inputs
from tuned_epyc.cli.rendering import text
from tuned_epyc.machine import zen
from tuned_epyc.machine.cpuset import CpuSet
from tuned_epyc.machine.model import Machine


def main(arguments: Namespace) -> int:
    from tuned_epyc.cli.rendering import picture

    machine = inputs.machine_of(arguments)
    plan = inputs.plan_of(arguments, machine)
    roles = plan.layout.whole_roles if plan and plan.layout.pools else {}
    if arguments.json:
        text.print_json(_document(machine, roles))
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
                "class": device.kind or None,
                "node": device.node,
                "names": device.names,
                "drivers": device.drivers,
                "irqs": [irq.number for irq in device.irqs],
            }
            for device in machine.devices
        ],
        "gpus": [gpu.address for gpu in machine.gpus],
        "roles": roles,
        "warnings": machine.warnings,
    }
