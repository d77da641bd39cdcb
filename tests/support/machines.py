"""Generated machines, and the sysfs trees that describe them."""

import os
from pathlib import Path

from tuned_epyc.machine.cpuset import mask, pack
from tuned_epyc.machine.model import Device, Irq, Node, PciIdentity, Processor, assemble

NVIDIA_GPU, AMD_GPU, INFINIBAND = (0x0302, 0x10DE), (0x0380, 0x1002), (0x0207, 0x15B3)
M, G = 1 << 20, 1 << 30
MILAN = Processor("AMD EPYC 7713 64-Core Processor", "AuthenticAMD", 25, 1)


def build(shape, threads=2, number=None, offline=(), memory=64 * G, node_ids=None):
    """shape lists sockets, which list nodes, which list the cores of each L3.

    Siblings are numbered as on real servers, unless number maps CPU numbers to others.
    """
    total = sum(cores for socket in shape for node in socket for cores in node)
    cores, l3s, packages, nodes, core = [], [], [], [], 0
    for socket_index, socket in enumerate(shape):
        packages.append(set())
        for node in socket:
            nodes.append((socket_index, set()))
            for count in node:
                l3s.append(set())
                for _ in range(count):
                    cpus = {core + thread * total for thread in range(threads)}
                    cores.append({number[cpu] for cpu in cpus} if number else cpus)
                    for group in (packages[-1], nodes[-1][1], l3s[-1]):
                        group.update(cores[-1])
                    core += 1
    ids = node_ids or range(len(nodes))
    return assemble(
        [cpu for cpus in cores for cpu in sorted(cpus) if cpu not in offline],
        *(map(frozenset, sets) for sets in (packages, l3s, cores)),
        [
            Node(
                ids[index],
                frozenset(cpus),
                memory,
                {2 * M: 0, G: 0},
                {
                    ids[n]: 10 if n == index else 12 if s == socket else 32
                    for n, (s, _) in enumerate(nodes)
                },
            )
            for index, (socket, cpus) in enumerate(nodes)
        ],
        MILAN,
    )


def epyc(sockets=2, nodes=1, l3s=2, cores=2, **details):
    """Nodes are counted for each socket, L3s for each node, and cores for each L3."""
    return build([[[cores] * l3s] * nodes] * sockets, **details)


def two_7713s():
    return epyc(l3s=8, cores=8, memory=256 * G)


def random_machine(rng, most_l3s=4, most_cores=8):
    """Up to 1,024 CPUs, with any numbering, unequal L3s and some CPUs offline."""
    nodes = rng.choice([1, 2, 4])
    shape = [
        [
            [rng.randint(1, most_cores) for _ in range(rng.randint(1, most_l3s))]
            for _ in range(nodes)
        ]
        for _ in range(rng.randint(1, 2))
    ]
    threads = rng.choice([1, 2])
    count = threads * sum(cores for socket in shape for node in socket for cores in node)
    number = rng.sample(range(count), count) if rng.random() < 0.5 else None
    offline = set(rng.sample(range(count), rng.choice([0, count // 8])))
    return build(shape, threads, number, offline)


def with_nodes(machine, changes):
    """Changes fields of nodes, by id. An id that is new adds a node without CPUs."""
    nodes = {
        **{n: Node(n, frozenset(), 64 * G, {2 * M: 0, G: 0}) for n in changes},
        **machine.node_by_id,
    }
    return machine._replace(
        nodes=tuple(nodes[n]._replace(**changes.get(n, {})) for n in sorted(nodes))
    )


def with_device(machine, name, node, queues, driver="ice", managed=False, address=None):
    first = 100 + sum(len(device.irqs) for device in machine.devices)
    irqs = tuple(Irq(first + n, str(n), f"{name}-{n}", managed) for n in range(queues))
    cpus = machine.cpus if node is None else machine.node_by_id[node].cpus
    address = address or f"0000:{len(machine.devices) + 1:02x}:00.0"
    device = Device(address, node, cpus, (name,), (driver,), irqs)
    return machine._replace(devices=(*machine.devices, device))


def with_card(machine, identity, node, address, names=(), bridges=()):
    cpus = machine.node_by_id[node].cpus
    device = Device(address, node, cpus, names, identity=PciIdentity(*identity), bridges=bridges)
    return machine._replace(devices=(*machine.devices, device))


def put(root, files):
    for name, text in files.items():
        path = Path(f"{root}/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def link(root, name, target):
    path, goal = Path(f"{root}/{name}"), Path(f"{root}/{target}")
    for folder in (path.parent, goal):
        folder.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(goal.resolve(), path.parent.resolve()))


def write_tree(machine, root):
    """With all that hwloc reads too, so that it can be the oracle and the peer."""
    cpus, system = pack(machine.cpus), "sys/devices/system"
    files = {f"{system}/cpu/{name}": cpus for name in ("online", "possible", "present")}
    files["proc/cpuinfo"] = "".join(
        f"processor\t: {cpu}\n{machine.processor.cpuinfo}\n" for cpu in sorted(machine.cpus)
    )

    def share(sets, stem, details):
        for index, members in enumerate(sets):
            cache = "_map" if stem.startswith("cache") else ""
            own = {f"{stem}_list": pack(members), stem + cache: mask(members), **details(index)}
            files.update({f"{system}/cpu/cpu{c}/{k}": v for c in members for k, v in own.items()})

    def cache(index, level, kind, size):
        values = {"level": level, "type": kind, "size": size, "coherency_line_size": 64}
        return lambda n: {f"cache/index{index}/{k}": v for k, v in {**values, "id": n}.items()}

    share(machine.packages, "topology/core_siblings", lambda n: {"topology/physical_package_id": n})
    share(machine.cores, "topology/thread_siblings", lambda n: {"topology/core_id": n})
    if len(machine.cpus) > 32:  # Small trees are made often, and these only matter for timing.
        for index, kind in enumerate(("Data", "Instruction", "Unified")):
            share(
                machine.cores,
                f"cache/index{index}/shared_cpu",
                cache(index, 1 + index // 2, kind, "32K"),
            )
    share(machine.l3s, "cache/index3/shared_cpu", cache(3, 3, "Unified", "32768K"))
    for node in machine.nodes:
        folder, kib = f"{system}/node/node{node.id}", node.memory >> 10
        free = kib - sum(size * count >> 10 for size, count in node.hugepages.items())
        files[f"{folder}/cpulist"], files[f"{folder}/cpumap"] = pack(node.cpus), mask(node.cpus)
        files[f"{folder}/distance"] = " ".join(str(node.distance(n.id)) for n in machine.nodes)
        files[f"{folder}/meminfo"] = (
            f"Node {node.id} MemTotal: {kib} kB\nNode {node.id} MemFree: {free} kB"
        )
        files[f"{folder}/compact"] = ""
        for size, count in node.hugepages.items():
            for kind, value in (("nr", count), ("free", count), ("surplus", 0)):
                files[f"{folder}/hugepages/hugepages-{size >> 10}kB/{kind}_hugepages"] = value
    files[f"{system}/node/has_memory"] = pack(frozenset(n.id for n in machine.nodes if n.memory))
    put(root, files)
    for device in machine.devices:
        write_device(device, root, cpus)
    return root


def write_device(device, root, affinity):
    folder = "/".join(["sys/devices/pci0000:00", *device.bridges, device.address])
    pci_class, vendor, product = device.identity
    if pci_class:
        numbers = {"class": pci_class << 8, "vendor": vendor, "device": product}
        put(root, {f"{folder}/{name}": hex(number) for name, number in numbers.items()})
    put(root, {f"{folder}/numa_node": -1 if device.node is None else device.node})
    link(root, f"sys/bus/pci/devices/{device.address}", folder)
    for driver in device.drivers:
        link(root, f"{folder}/driver", f"sys/bus/pci/drivers/{driver}")
    for name in device.names:
        kind = (
            "block" if name.startswith(("nvme", "sd")) else "infiniband" if "_" in name else "net"
        )
        link(root, f"sys/class/{kind}/{name}", f"{folder}/{kind}/{name}")
    for irq in device.irqs:
        put(
            root,
            {
                f"{folder}/msi_irqs/{irq.number}": "msix",
                f"sys/kernel/irq/{irq.number}/actions": irq.name,
                f"sys/kernel/irq/{irq.number}/hwirq": irq.vector,
                f"proc/irq/{irq.number}/smp_affinity_list": affinity,
            },
        )
        if irq.managed:
            Path(f"{root}/proc/irq/{irq.number}/smp_affinity_list").chmod(0o444)
