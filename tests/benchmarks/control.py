"""What apply, verify, rollback, the commands and the daemon cost, in an emulated guest."""

from collections import defaultdict
from datetime import datetime
from statistics import median

from tests.emulator.server import LOG, Server

from .report import ratio

ROUNDS = 7
OURS, OUR_PARENT = "epyc-latency", "latency-performance"
STOCK, STOCK_PARENT = "cpu-partitioning", "network-latency"
PARENTS = {
    "epyc-throughput": "throughput-performance",
    "epyc-hpc": "hpc-compute",
    "epyc-virtual-host": "virtual-host",
    OURS: OUR_PARENT,
}
THREADS = """python3 -c 'import threading as t
t.stack_size(1 << 16); never = t.Event()
for _ in range({}): t.Thread(target=never.wait).start()
open("/run/started", "w")'"""
# In nanoseconds.
CPU_TIME = "cat /proc/{}/task/*/schedstat | awk '{{sum += $1}} END {{printf \"%.0f\\n\", sum}}'"
SYSTEMD_IDLE = f'last=; until [ "$last" = "${{now:=x}}" ]; do last=$now; sleep 0.3; now=$({CPU_TIME.format(1)}); done; echo $now'
STORM = "for n in $(seq 130); do ip link add a$n type veth peer name b$n; ip link set a$n up; ip link set b$n up; done"


def prepare(server):
    for mode in ("confine", "evict"):
        server.child(OURS, f"[epyc_partition]\nisolation={mode}\nhousekeeping=0-3", name=mode)
    server.write(f"/etc/tuned/{STOCK}-variables.conf", "isolated_cores=4-15\n")


def add_threads(server, count):
    server.run("rm -f /run/started")
    server.service(f"threads{count}", THREADS.format(count), TasksMax="infinity")
    server.run("until [ -e /run/started ]; do sleep 1; done")


def span_in_daemon(server):
    """tuned-adm looks for the end of an apply once a second, so its own time moves in steps."""
    lines = server.run(
        f"cat {LOG}.1 {LOG} 2>/dev/null | grep -E 'loading profile|static tuning from' || true"
    )
    start, end = (
        datetime.strptime(line[:23], "%Y-%m-%d %H:%M:%S,%f") for line in lines.splitlines()[-2:]
    )
    return (end - start).total_seconds()


def measure(server, profiles):
    """The cost of an apply is its time in the daemon, plus all the time that systemd spent."""
    times = defaultdict(list)
    for _ in range(ROUNDS + 1):
        for profile in profiles:
            before = int(server.run(SYSTEMD_IDLE))
            for step, words in (
                ("apply", f"profile {profile}"),
                ("verify", "verify"),
                ("rollback", "off"),
            ):
                result = server.attempt(f"tuned-adm {words}")
                # Stock isolation fails verify until a reboot, and so do some of our parents.
                is_ours = profile in ("confine", "evict", *PARENTS)
                assert result.status == 0 or (step == "verify" and not is_ours), result
                times[profile, step].append(result.seconds)
                if step == "apply":
                    in_systemd = (int(server.run(SYSTEMD_IDLE)) - before) / 1e9
                    times[profile, "cost"].append(span_in_daemon(server) + in_systemd)
    # The first round pays for imports.
    return {key: median(values[1:]) for key, values in times.items()}


def run():
    with Server("trixie") as server:
        prepare(server)
        add_threads(server, 5000)
        times = measure(server, ["confine", "evict", OUR_PARENT, STOCK, STOCK_PARENT])
    ratio(
        "tuned-adm profile, stock / confine",
        times[STOCK, "apply"],
        times["confine", "apply"],
        "s",
        2.5,
        at_least=True,
    )
    stock = times[STOCK, "cost"] - times[STOCK_PARENT, "cost"]
    for mode, goal in (("confine", 0.1), ("evict", 0.33)):
        ratio(
            f"added to the parent, {mode} / stock",
            times[mode, "cost"] - times[OUR_PARENT, "cost"],
            stock,
            "s",
            goal,
        )
    for step in ("verify", "rollback"):
        ratio(
            f"{step}, confine / its parent",
            times["confine", step],
            times[OUR_PARENT, step],
            "s",
            1.5,
        )


def run_defaults():
    with Server("trixie") as server:
        add_threads(server, 5000)
        times = measure(server, [name for pair in PARENTS.items() for name in pair])
    for ours, parent in PARENTS.items():
        for step in ("apply", "rollback"):
            ratio(f"{step}, {ours} / its parent", times[ours, step], times[parent, step], "s", 1.3)


def run_commands():
    commands = "tuned-epyc ps", "ps -eLo psr,cgroup", "tuned-epyc status", "tuned-adm verify"
    with Server("trixie") as server:
        prepare(server)
        add_threads(server, 5000)
        server.activate("confine")
        rounds = [
            [server.attempt(f"{c} >/dev/null").seconds for c in commands] for _ in range(ROUNDS)
        ]
    times = [*map(median, zip(*rounds))]
    ratio("tuned-epyc ps / ps", *times[:2], "s", 1)
    ratio("status / tuned-adm verify", *times[2:], "s", 1.5)


def run_daemon():
    idle, storm, memory = {}, {}, {}
    for profile in (OUR_PARENT, "confine"):
        with Server("trixie") as server:
            prepare(server)
            server.profile(profile)
            server.run("systemctl restart tuned; sleep 20")
            daemon = server.main_pid("tuned")
            for shares, command in ((idle, "sleep 60"), (storm, f"{STORM}; udevadm settle")):
                result = server.attempt(
                    f"{CPU_TIME.format(daemon)}; {command}; {CPU_TIME.format(daemon)}"
                )
                before, after = map(int, result.output.split())
                shares[profile] = (after - before) / result.seconds / 1e7
                memory.setdefault(
                    profile, int(server.run(f"grep VmRSS /proc/{daemon}/status").split()[1]) / 1024
                )
        print(
            f"{profile}: idle {idle[profile]:.3f}%, storm {storm[profile]:.1f}%, {memory[profile]:.1f} MB"
        )
    for what, found, limit, unit in (
        ("idle CPU", idle, 0.1, "%"),
        ("CPU in a storm of 260 links", storm, 5, "%"),
        ("memory", memory, 10, "MB"),
    ):
        ratio(f"{what}, added / limit", found["confine"] - found[OUR_PARENT], limit, unit, 1)
