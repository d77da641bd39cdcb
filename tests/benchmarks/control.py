"""What apply, verify, rollback and the idle daemon cost, in an emulated guest."""

from collections import defaultdict
from datetime import datetime
from statistics import median

from tests.emulator.server import LOG, Server

from .report import ratio

ROUNDS = 9
OURS, OUR_PARENT = "epyc-latency", "latency-performance"
STOCK, STOCK_PARENT = "cpu-partitioning", "network-latency"
THREADS = """python3 -c 'import threading as t
t.stack_size(1 << 16); never = t.Event()
for _ in range({}): t.Thread(target=never.wait).start()
open("/run/started", "w")'"""


def prepare(server):
    server.variables(OURS, isolation="confine", housekeeping="0-3")
    server.write(f"/etc/tuned/{STOCK}-variables.conf", "isolated_cores=4-15\n")


def add_threads(server, count):
    server.run("rm -f /run/started")
    server.service(f"threads{count}", THREADS.format(count), TasksMax="infinity")
    server.run("until [ -e /run/started ]; do sleep 1; done")


def seconds_in_daemon(server):
    """tuned-adm looks for the end of an apply once a second, so its own time moves in steps."""
    lines = server.run(
        f"cat {LOG}.1 {LOG} 2>/dev/null | grep -E 'loading profile|static tuning from' || true"
    )
    start, end = (
        datetime.strptime(line[:23], "%Y-%m-%d %H:%M:%S,%f") for line in lines.splitlines()[-2:]
    )
    return (end - start).total_seconds()


def measure(server, profiles):
    times = defaultdict(list)
    for _ in range(ROUNDS + 1):
        for profile in profiles:
            for step, words in (
                ("apply", f"profile {profile}"),
                ("verify", "verify"),
                ("rollback", "off"),
            ):
                result = server.attempt(f"tuned-adm {words}")
                # Stock isolation fails verify until a reboot.
                assert result.status == 0 or (
                    step == "verify" and profile in (STOCK, STOCK_PARENT)
                ), result
                times[profile, step].append(result.seconds)
                if step == "apply":
                    times[profile, "daemon"].append(seconds_in_daemon(server))
    # The first round pays for imports.
    return {key: median(values[1:]) for key, values in times.items()}


def run():
    with Server("trixie") as server:
        prepare(server)
        add_threads(server, 500)
        few = measure(server, [OURS])
        add_threads(server, 4500)
        many = measure(server, [OURS, OUR_PARENT, STOCK, STOCK_PARENT])
    ratio(
        "tuned-adm profile, stock / ours, 5,000 threads",
        many[STOCK, "apply"],
        many[OURS, "apply"],
        "s",
        2.5,
        at_least=True,
    )
    added = [
        many[child, "daemon"] - many[parent, "daemon"]
        for child, parent in ((OURS, OUR_PARENT), (STOCK, STOCK_PARENT))
    ]
    ratio("added to the parent in the daemon, ours / stock", *added, "s", 0.1)
    ratio(
        "our apply in the daemon, 5,000 / 500 threads",
        many[OURS, "daemon"],
        few[OURS, "daemon"],
        "s",
        1.3,
    )
    for step in ("verify", "rollback"):
        ratio(f"{step}, ours / our parent", many[OURS, step], many[OUR_PARENT, step], "s", 1.5)


def run_idle():
    folder = "/proc/$(systemctl show --value -p MainPID tuned)"
    usage = {}
    with Server("trixie") as server:
        prepare(server)
        for profile in (OUR_PARENT, OURS):
            server.profile(profile)
            server.run("systemctl restart tuned; sleep 10")
            spent = "awk '{sum += $1} END {printf \"%.0f\\n\", sum}' $daemon/task/*/schedstat"
            report = server.run(
                f"daemon={folder}; {spent}; sleep 60; {spent}; grep VmRSS $daemon/status"
            ).split()
            usage[profile] = (int(report[1]) - int(report[0])) / 60e7, int(report[3]) / 1024
            print(f"{profile}: {usage[profile][0]:.3f}% of a CPU, {usage[profile][1]:.1f} MB")
    ratio("idle CPU, added / limit", usage[OURS][0] - usage[OUR_PARENT][0], 0.1, "%", 1)
    ratio("idle memory, added / limit", usage[OURS][1] - usage[OUR_PARENT][1], 10, "MB", 1)
