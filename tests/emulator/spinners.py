"""Runs inside the guest: counts what interrupts a busy thread on each CPU, with none of our code.

Arguments: the seconds, and then the process id of each pinned spinner.
"""

import json
import os
import re
import sys
import time
from collections import Counter
from pathlib import Path

TRACE = Path("/sys/kernel/tracing/instances/spinners")
EVENTS = (
    "timer/hrtimer_expire_entry",
    "timer/timer_expire_entry",
    "timer/tick_stop",
    "workqueue/workqueue_execute_start",
    "csd/csd_function_entry",
    "ipi/ipi_send_cpu",
)
seconds, *spinners = map(int, sys.argv[1:])
cpus = {cpu for pid in spinners for cpu in os.sched_getaffinity(pid)}


def counters():
    found = Counter()
    for line in Path("/proc/interrupts").read_text().splitlines()[1:]:
        name, *fields = line.split()
        if len(fields) > max(cpus):
            found[name.rstrip(":")] = sum(int(fields[cpu]) for cpu in cpus)
    for pid in spinners:
        status = Path(f"/proc/{pid}/status").read_text()
        found["switches"] += int(re.search(r"nonvoluntary_ctxt_switches:\s+(\d+)", status)[1])
    return found


TRACE.mkdir()
(TRACE / "buffer_size_kb").write_text("4096")
for event in EVENTS:
    if (TRACE / "events" / event).exists():
        if event.startswith("ipi"):
            wanted = " || ".join(f"cpu == {cpu}" for cpu in cpus)
            (TRACE / "events" / event / "filter").write_text(wanted)
        (TRACE / "events" / event / "enable").write_text("1")
time.sleep(3)  # Starting the trace interrupts every CPU.
(TRACE / "trace").write_text("")
before = counters()
time.sleep(seconds)
rise = counters() - before
(TRACE / "tracing_on").write_text("0")

causes = Counter()
for cpu, event, rest in re.findall(
    r"\[(\d+)\] .*? [\d.]+: (\w+): (.*)", (TRACE / "trace").read_text()
):
    what = re.search(r"(?:function[= ]|func=|dependency=|callsite=)(\w+)", rest)
    if what and (int(cpu) in cpus or event == "ipi_send_cpu"):
        causes[f"{event} {what[1]}"] += 1
TRACE.rmdir()
print(json.dumps({"total": sum(rise.values()), "counts": rise, "causes": causes}))
