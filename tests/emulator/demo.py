"""make demo: a service lands in its pool, on an emulated two-socket EPYC."""

import sys

from tests.support.docs import ROOT, blocks

from .guest import saved_boot
from .server import PACKAGE, Server
from .shapes import TWO_SOCKETS

PROFILE = "/etc/tuned/profiles/db/tuned.conf"
DATABASE = """python3 -c 'data = b"x" * (200 << 20); any(iter(int, 1))'"""
WHERE = "grep Cpus_allowed_list /proc/$(systemctl show --value -p MainPID db)/status"


def steps(server):
    """Gives each command with its result. The profile is the README's."""
    server.install_service("db", DATABASE)
    server.write(PROFILE, blocks((ROOT / "README.md").read_text(), "ini")[0])
    for command in (
        f"cat {PROFILE}",
        WHERE,
        "tuned-epyc plan db",
        "tuned-adm profile db",
        "systemctl restart db && sleep 8",
        "tuned-adm verify",
        WHERE,
        "tuned-epyc ps",
        "tuned-epyc measure noise --pool db --seconds 5",
    ):
        yield command, server.attempt(command)


def main():
    saved = saved_boot("trixie")
    print("Resuming an emulated two-socket EPYC with Debian 13 and stock TuneD", flush=True)
    with Server("trixie", TWO_SOCKETS, saved) as server:
        server.run("for nic in /sys/class/net/en*; do ip link set ${nic##*/} up; done")
        server.run(f"dpkg -i {server.upload(PACKAGE)}")
        for command, result in steps(server):
            print(f"\nguest# {command}\n{result.output}", end="", flush=True)
            if result.status > ("measure" in command):  # It exits 1 when it finds noise.
                sys.exit(f"The command failed with status {result.status}.")


if __name__ == "__main__":
    main()
