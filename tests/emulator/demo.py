"""make demo: the main job, on an emulated two-socket EPYC."""

import sys

from .guest import saved_boot
from .server import PACKAGE, Server
from .shapes import TWO_SOCKETS

VARIABLES = "/etc/tuned/epyc-hpc-variables.conf"


def show(server, command):
    print(f"\nguest# {command}", flush=True)
    result = server.attempt(command)
    print(result.output, end="", flush=True)
    if result.status:
        sys.exit(f"The command failed with status {result.status}.")


def changes(before, after, path=""):
    for key in sorted({*before, *after}):
        old, new = before.get(key, 0), after.get(key, 0)
        if isinstance(old, dict):
            yield from changes(old, new, f"{path}{key} ")
        elif old != new:
            yield f"  {path}{key}: {old} -> {new}"


def main():
    saved = saved_boot("trixie")
    print("Resuming an emulated two-socket EPYC with Debian 13 and stock TuneD", flush=True)
    with Server("trixie", TWO_SOCKETS, saved) as server:
        server.run("for nic in /sys/class/net/en*; do ip link set ${nic##*/} up; done")
        show(server, f"dpkg -i {server.upload(PACKAGE)}")
        show(server, f"echo epyc_hugepages_per_node=64 >>{VARIABLES}")
        show(server, f"echo epyc_isolation=steer >>{VARIABLES}")
        show(server, "tuned-epyc plan epyc-hpc")
        parts = "knobs", "pages", "irqs", "slices", "irqbalance"
        before = server.state(*parts)
        for command in ("tuned-adm profile epyc-hpc", "tuned-adm verify", "tuned-epyc status"):
            show(server, command)
        print("\nWhat changed, read from the guest's kernel:")
        print("\n".join(changes(before, server.state(*parts))))


if __name__ == "__main__":
    main()
