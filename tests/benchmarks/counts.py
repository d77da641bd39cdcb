"""What reaches the pool's CPUs under load. An emulator gets counts right."""

import json
from pathlib import Path

from tests.emulator.server import Server
from tests.emulator.shapes import E1000E_NIC, VIRTIO_NIC

SECONDS = 20
POOL = [4, 5, 6, 7, 12, 13, 14, 15]
STOCK_DEFAULT_POOL = [cpu for cpu in range(16) if cpu not in (0, 8)]
# The profile, the line in its variables file, and the pool.
SETUPS = {
    "no tuning": (None, "", POOL),
    "stock, its default CPUs": ("cpu-partitioning", "", STOCK_DEFAULT_POOL),
    "stock, our CPUs": ("cpu-partitioning", "isolated_cores=4-7,12-15", POOL),
    "steer": ("epyc-latency", "epyc_isolation=steer", POOL),
    "evict": ("epyc-latency", "epyc_isolation=evict", POOL),
    "confine": ("epyc-latency", "epyc_isolation=confine", POOL),
}
SEND = """python3 -c 'import socket, time
link = socket.socket(type=socket.SOCK_DGRAM)
while True: link.sendto(b"x" * 999, ("192.0.2.2", 9)); time.sleep(0.002)'"""
LOAD = {
    "busy": "sh -c 'while :; do :; done'",
    "forks": "sh -c 'while :; do /bin/true; done'",
    "writes": "sh -c 'while :; do dd if=/dev/zero of=/root/data bs=64k count=16 conv=fsync status=none; done'",
    "traffic": SEND,
}
# The namespace makes the traffic cross the wire between the guest's two NICs.
WIRE = f"""
    ip netns add far; ip link set {E1000E_NIC} netns far
    ip -n far address add 192.0.2.2/24 dev {E1000E_NIC}; ip -n far link set {E1000E_NIC} up
    ip address add 192.0.2.1/24 dev {VIRTIO_NIC}; cp /bin/dash /tmp/pinned-worker; sleep 3
"""


def count(profile, line, pool):
    with Server("trixie") as server:
        server.run(WIRE)
        # Half of the load runs before the tuning, and half starts after it.
        for name, command in LOAD.items():
            server.service(f"{name}-before", command)
        if profile:
            server.run(f"echo '{line}' >>/etc/tuned/{profile}-variables.conf")
            server.profile(profile)
        for name, command in LOAD.items():
            server.service(f"{name}-after", command)
        unit = "epyc-isolated.slice" if profile == "epyc-latency" else "system.slice"
        workers = f'for cpu in {" ".join(map(str, pool))}; do taskset -c $cpu /tmp/pinned-worker -c "while :; do :; done" & done; wait'
        server.write("/root/workers", workers)
        server.service("workers", "/tmp/pinned-worker /root/workers", Slice=unit)
        server.run(
            f"until [ $(pgrep -cx pinned-worker) -gt {len(pool)} ] && ! pgrep -x taskset; do sleep 1; done; sleep 3"
        )
        script = server.upload(Path(__file__).with_name("counting.py"))
        return json.loads(server.run(f"python3 {script} {SECONDS} {' '.join(map(str, pool))}"))


def run():
    print(
        f"{'':<24} {'foreign switches':>18} {'movable IRQs':>16} {'on own node':>12} {'shared L3s':>11}"
    )
    for name, setup in SETUPS.items():
        found = count(*setup)
        switches, irqs = (f"{found[key]} of {found['all_' + key]}" for key in ("foreign", "irqs"))
        row = f"{name:<24} {switches:>18} {irqs:>16} {found['local']:>12.1%} {found['shared_l3s']:>11}"
        print(row, *(f"{task}:{times}" for task, times in found["who"]), flush=True)
