"""What interrupts a busy thread in a quiet pool, and under stock cpu-partitioning."""

import json
import os
from pathlib import Path

from tests.emulator.cache import RELEASES
from tests.emulator.server import Server

from .counts import LOAD
from .report import ratio

SECONDS, CPUS = 30, (5, 13)
QUIET = "[epyc_partition]\nisolation=confine\nquiet.isolated=on"


def interruptions(server, unit):
    for name in ("forks", "writes"):
        server.service(name, LOAD[name])
    spinners = [
        server.service(f"spin{cpu}", f"taskset -c {cpu} {LOAD['busy']}", Slice=unit) for cpu in CPUS
    ]
    script = server.upload(Path(__file__).parents[1] / "emulator/spinners.py")
    found = json.loads(
        server.run(f"sleep 5; python3 {script} {SECONDS} {spinners[0]} {spinners[1]}")
    )
    server.run("systemctl stop forks writes 'spin*'")
    return found


def reboot(server):
    server.cold_boot(server.run(". /etc/tuned/bootcmdline; echo $TUNED_BOOT_CMDLINE"))


def show(name, found):
    print(
        f"  {name}: {found['total']} {found['counts']}\n    traced: {found['causes']}", flush=True
    )
    return found["total"]


def run():
    for release in os.environ.get("RELEASES", " ".join(RELEASES)).split():
        print(release, flush=True)
        with Server(release) as server:
            server.child("epyc-latency", QUIET)
            server.profile("mine")
            show("quiet, before a reboot", interruptions(server, "epyc-isolated.slice"))
            server.profile("mine epyc-boot")
            reboot(server)
            server.verify()
            ours = show("quiet", interruptions(server, "epyc-isolated.slice"))
        with Server(release) as server:
            server.write("/etc/tuned/cpu-partitioning-variables.conf", "isolated_cores=4-7,12-15\n")
            server.profile("cpu-partitioning")
            reboot(server)
            stock = show("stock", interruptions(server, "system.slice"))
        if not stock:
            print(f"{release}: nothing interrupted stock, so there is no ratio")
            continue
        ratio(
            f"{release}: quiet / stock", ours, stock, "times", 0.1 if release == "trixie" else 0.5
        )
