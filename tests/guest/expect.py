"""What the two-socket guest looks like."""

from tests.emulator.shapes import E1000E_NIC

ALL = list(range(16))
NODE0, NODE1 = ALL[:8], ALL[8:]
# With housekeeping=auto-l3.
HOUSEKEEPING, POOL_CPUS = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
# udev keeps the old name of a NIC that was renamed to lan, which then cannot get it back.
DROP_ALTNAME = f"ip link property del dev lan altname {E1000E_NIC} || true"


def cpus(text):
    spans = [[*map(int, part.split("-"))] for part in text.split(",")]
    return [cpu for span in spans for cpu in range(span[0], span[-1] + 1)]


def virtio_queues(irqs):
    name = next(name for name in irqs if name.endswith("-input.0")).split("-")[0]
    return {key: cpus for key, cpus in irqs.items() if key.startswith(f"{name}-")}


def e1000e_queues(irqs, name=E1000E_NIC):
    return {key: cpus for key, cpus in irqs.items() if key.startswith(name)}


def is_spread(queues, cpus):
    """Each NIC has three interrupts. Each is on one of these CPUs, and they share none needlessly."""
    targets = [cpu for own in queues.values() for cpu in own]
    return (
        len(targets) == len(queues) == 3
        and set(targets) <= set(cpus)
        and len(set(targets)) == min(3, len(cpus))
    )


def pages(count, size="2M", nodes="01"):
    return {"2M": {}, "1G": {}, size: {node: count for node in nodes if count}}
