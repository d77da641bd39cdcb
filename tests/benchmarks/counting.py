"""Runs inside the guest: traces the scheduler and counts interrupts. Arguments: seconds, pool CPUs."""

import json
import os
import re
import sys
import time
from collections import Counter
from glob import glob
from pathlib import Path

TRACING = Path("/sys/kernel/tracing")
seconds, pool = int(sys.argv[1]), {*map(int, sys.argv[2:])}


def interrupts():
    """Of the IRQs that can be moved, by IRQ and CPU."""
    counts = Counter()
    for path in glob("/proc/irq/*/smp_affinity_list"):
        if os.stat(path).st_mode & 0o200:
            irq = path.split("/")[3]
            for cpu, count in enumerate(
                Path(f"/sys/kernel/irq/{irq}/per_cpu_count").read_text().split(",")
            ):
                counts[irq, cpu] = int(count)
    return counts


def is_per_cpu(name):
    """No tuning can move these. Unbound workers are called kworker/uN."""
    return bool(
        re.fullmatch(r"(swapper|ksoftirqd|migration|cpuhp|rcuc)/\d+|kworker/\d+:\d+H?", name)
    )


(TRACING / "buffer_size_kb").write_text("8192")
before = interrupts()
(TRACING / "events/sched/sched_switch/enable").write_text("1")
time.sleep(seconds)
(TRACING / "events/sched/sched_switch/enable").write_text("0")
delivered = interrupts() - before

switches = re.findall(r"\[(\d+)\].*next_comm=(.*) next_pid", (TRACING / "trace").read_text())
foreign = [
    (int(cpu), name)
    for cpu, name in switches
    if not name.startswith("pinned") and not is_per_cpu(name)
]
node_of = {
    os.path.basename(irq): int(Path(irq).parents[1].joinpath("numa_node").read_text())
    for irq in glob("/sys/bus/pci/devices/*/msi_irqs/*")
}
with_node = {key: count for key, count in delivered.items() if node_of.get(key[0], -1) >= 0}
local = sum(count for (irq, cpu), count in with_node.items() if cpu // 8 == node_of[irq])
report = {
    "foreign": sum(cpu in pool for cpu, _ in foreign),
    "who": Counter(name for cpu, name in foreign if cpu in pool).most_common(4),
    "all_foreign": len(foreign),
    "irqs": sum(count for (_, cpu), count in delivered.items() if cpu in pool),
    "all_irqs": sum(delivered.values()),
    "local": local / sum(with_node.values()),
    "shared_l3s": len({cpu // 4 for cpu, _ in foreign} & {cpu // 4 for cpu in pool}),
}
print(json.dumps(report))
