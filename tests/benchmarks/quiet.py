"""What interrupts a busy thread in a quiet pool, and under stock cpu-partitioning."""

import json
import os
from pathlib import Path

from tests.emulator.cache import RELEASES
from tests.emulator.server import Server
from tests.emulator.shapes import EQUIPPED

from .counts import LOAD
from .report import ratio

SECONDS, CPUS = 30, (5, 13)
CHOSEN = os.environ.get("RELEASES", " ".join(RELEASES)).split()
QUIET = "[epyc_partition]\nisolation=confine\nquiet.isolated=on"
AWAKE = "[epyc_power]\ncpus=all\nwake=poll"


def interruptions(server, unit, settle=5):
    for name in ("forks", "writes"):
        server.service(name, LOAD[name])
    spinners = [
        server.service(f"spin{cpu}", f"taskset -c {cpu} {LOAD['busy']}", Slice=unit) for cpu in CPUS
    ]
    script = server.upload(Path(__file__).parents[1] / "emulator/spinners.py")
    found = json.loads(
        server.run(f"sleep {settle}; python3 {script} {SECONDS} {spinners[0]} {spinners[1]}")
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


def run_ticking():
    """Without a reboot the tick stays, so this counts all else."""
    for release in CHOSEN:
        with Server(release, EQUIPPED) as server:
            lines = [QUIET, "balance.isolated=off" * server.has_partitions]
            server.child("epyc-latency", "\n".join([*lines, AWAKE * (release == "trixie")]))
            server.activate("mine")
            # The memory statistics take a while to settle after a spinner's start.
            found = interruptions(server, "epyc-isolated.slice", settle=120)
        rest = show(release, found) - found["counts"]["LOC"]
        print(f"{release}: {rest} interruptions besides the local timer's", flush=True)


def run():
    for release in CHOSEN:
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
