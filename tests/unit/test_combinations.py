"""The options of a pool together, and what the rest of the product makes of them."""

import json
import time
from contextlib import nullcontext

import pytest

from tests.support import machines
from tests.support.equipment import EquippedHost
from tests.support.kernel import CGROUPS, KERNEL_THREAD
from tests.support.planning import plan
from tests.unit.test_measure import switch, table
from tuned_epyc.cli.main import main
from tuned_epyc.errors import FitError
from tuned_epyc.host import job, tracing
from tuned_epyc.machine import memory
from tuned_epyc.machine.cpuset import parse
from tuned_epyc.machine.source import read_machine
from tuned_epyc.observe import occupancy
from tuned_epyc.observe.measure import copying, noise
from tuned_epyc.policy.settings import NapiThreads

ALL, HOUSEKEEPING, DB = map(parse, ("0-15", "0,4,8,12", "2-3,10-11"))
POOL = "pool.db=l3:1\n"
NET = "[net]\ntype=epyc_irq\nmatch=eth0\n"
PAGES = "\n[epyc_hugepages]\nsize=1G\nper_node=40\nnodes=pool:db"
CACHE, GROUP = "[cap]\ntype=epyc_cache\ncpus=pool:db\nl3=25%", "/sys/fs/resctrl/epyc-cap"
SERVICE, VM = 200, 300


@pytest.fixture
def host(make_host, small_machine, monkeypatch):
    monkeypatch.setattr(occupancy.time, "sleep", lambda _: None)
    host = make_host(small_machine, "6.12", EquippedHost)
    host.add_thread(1, "systemd", ALL, "/init.scope")
    host.add_thread(0, "self", ALL, "/user.slice")
    host.install_service(SERVICE, "db")
    host.systemd.start("machine.slice")
    host.put({f"{CGROUPS}/machine.slice/cgroup.events": "populated 1"})
    host.add_thread(VM, "CPU 0/KVM", ALL, r"/machine.slice/machine-qemu\x2d1\x2dweb.scope")
    return host


@pytest.fixture
def save(child):
    return lambda isolation, lines: child(
        f"[epyc_partition]\nisolation={isolation}\n{lines}", "epyc-throughput"
    )


@pytest.fixture
def use(host, save, daemon):
    def run(isolation, lines):
        save(isolation, lines)
        daemon.switch("mine")

    return run


@pytest.fixture
def report(capsys, etc):
    """Gives a command's JSON, whatever its exit status."""

    def run(*words):
        capsys.readouterr()
        main([*words, "--json"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def effects(save, report):
    """Gives what plan says that these lines would do to one workload."""

    def run(isolation, lines, name):
        save(isolation, lines)
        return [own["effect"] for own in report("plan", "mine")["impact"] if own["name"] == name]

    return run


@pytest.fixture
def findings(report):
    return lambda: {own["id"]: own["remedy"] for own in report("doctor")["findings"]}


def irq_cpus(host):
    return [host.cpus(f"/proc/irq/{irq}/smp_affinity_list") for irq in (100, 101, 102)]


def fill_node_0(host):
    text = f"Node 0 MemTotal: {64 << 20} kB\nNode 0 MemFree: {8 << 20} kB"
    host.put({"/sys/devices/system/node/node0/meminfo": text})


@pytest.mark.parametrize(
    "lines",
    [
        f"{NET}cpus=pool:dv",
        f"pool.net=40 cores\n{NET}cpus=pool:net",
        f"{NET}node=7",
        "[net]\ntype=epyc_irq\ncpus=pool:dv",
    ],
)
def test_a_new_irq_section_that_fails_leaves_its_devices_as_they_were(host, use, daemon, lines):
    host.give_channels("eth0", 3)
    base = "\n[epyc_irq]\nqueues=cpus\nmatch=eth0"
    use("confine", POOL + base)
    before = irq_cpus(host), [*host.channels["eth0"]]
    use("confine", POOL + lines + base)
    assert (irq_cpus(host), host.channels["eth0"]) == before and not daemon.verify()


@pytest.mark.parametrize("more", ["", "\n[small]\ntype=epyc_hugepages\nper_node=64"])
def test_pages_stay_while_the_new_node_of_their_pool_has_no_room(host, use, daemon, more):
    use("confine", "pool.db=l3:3" + PAGES + more)
    fill_node_0(host)
    use("confine", POOL + PAGES + more)
    daemon.restart()
    assert memory.persistent_pages(host, 1, 1 << 30) == 40 and not daemon.verify()


def test_repack_refuses_a_layout_that_leaves_pages_without_room(host, use, command):
    use("confine", "pool.old=l3:1\npool.db=1 l3" + PAGES)
    use("confine", "pool.db=1 l3" + PAGES)
    fill_node_0(host)
    assert "the node can spare" in command("repack", status=1)


def test_a_busy_pool_that_is_renamed_keeps_its_options(host, use):
    def seen():
        folder = f"{CGROUPS}/epyc.slice/epyc-db.slice"
        watched = host.cpus("/proc/sys/kernel/watchdog_cpumask") & DB
        cpuset = (host.get(f"{folder}/cpuset.{name}") for name in ("cpus.partition", "mems"))
        return host.affinity(SERVICE), watched, *cpuset

    host.put({"/proc/sys/kernel/watchdog_cpumask": "0-15"})
    lines = f"{POOL}units.db=db\nthreads.db=1\nbalance.db=off\nmemory.db=bind\nquiet.db=on"
    use("confine", lines)
    host.install_service(SERVICE, "db")
    for _ in range(2):
        use("confine", lines.replace(".db", ".pg"))
        assert seen() == ({2, 3}, set(), "isolated", "0")


@pytest.mark.parametrize(
    ("isolation", "lines"),
    [
        ("confine", "units.other=batch.slice machine.slice"),
        ("confine", "units.db=machine.slice batch.slice"),
        ("evict", "units.db=machine.slice batch.slice\nbalance.db=off"),
        ("evict", "units.other=machin.slice"),
        ("evict", "units.other=machine.slice nosuch"),
    ],
)
def test_an_edit_that_cannot_be_met_leaves_a_slice_in_its_pool(host, use, daemon, isolation, lines):
    host.put({"/etc/systemd/system/batch.slice": ""})
    host.systemd.start("batch.slice")
    pools = f"{POOL}pool.other=l3:3\n"
    use("evict", f"{pools}units.db=machine.slice")
    for _ in range(2):
        use(isolation, pools + lines)
        assert host.affinity(VM) == DB and not daemon.verify()


def test_power_and_cache_stay_through_a_slip_in_the_name_of_their_pool(host, use, daemon):
    sections = f"{CACHE}\n[slow]\ntype=epyc_power\ncpus=pool:db\nmax_freq=60%"
    use("steer", POOL + sections)
    before = host.power(2), host.cpus(f"{GROUP}/cpus_list")
    for _ in range(2):
        use("steer", POOL.replace("db", "dv") + sections)
        assert (host.power(2), host.cpus(f"{GROUP}/cpus_list")) == before and not daemon.verify()


@pytest.mark.parametrize(
    ("parents", "childs", "stays"),
    [("", "enabled=yes", True), ("enabled=yes", "type=epyc_cache\nenabled=false", False)],
)
def test_the_enabled_line_of_the_child_counts(host, child, daemon, parents, childs, stays):
    for in_parent, in_child in (("", ""), (parents, f"[cap]\n{childs}")):
        text = f"[epyc_partition]\nisolation=steer\n{POOL}{CACHE}\n{in_parent}"
        child(text, "epyc-throughput", "site")
        child(in_child, "site")
        daemon.switch("mine")
    assert (host.exists(GROUP), daemon.verify()) == (stays, not stays)


@pytest.mark.parametrize("counts", [("keep", 2), (2, "keep"), ("keep", 2, "keep"), (2, 1)])
def test_off_gives_the_xps_maps_back_after_edits_of_queues(host, use, daemon, counts):
    def maps():
        return [host.get(f"/sys/class/net/eth0/queues/tx-{queue}/xps_cpus") for queue in range(3)]

    host.give_channels("eth0", 3)
    before = maps()
    for count in counts:
        use("confine", f"{POOL}{NET}queues={count}")
    daemon.off()
    assert maps() == before


def test_a_rank_takes_no_named_pool_unasked(host, use, command):
    use("evict", f"{POOL}pool.web=50%")
    assert job.cpus_for_work(host, DB) == DB
    with pytest.raises(FitError, match="run --pool NAME"):
        job.cpus_for_work(host, ALL)
    assert "--cpus pool:NAME" in command("export", "ranks", "--ranks", 2, status=2)


@pytest.mark.parametrize(
    ("unit", "thread", "name"), [("machine.slice", VM, "web"), ("db", SERVICE, "db.service")]
)
def test_plan_names_work_that_leaves_a_pool_under_evict(host, use, effects, unit, thread, name):
    use("evict", f"{POOL}units.db={unit}")
    assert effects("evict", POOL, name) == ["moves"]
    use("evict", POOL)
    assert host.affinity(thread) == HOUSEKEEPING


def test_plan_names_no_move_for_work_that_is_evicted_already(use, effects):
    use("evict", POOL)
    assert effects("evict", f"{POOL}balance.db=off", "db.service") == []


def test_plan_says_which_services_need_a_restart(host, use, effects):
    lines = f"{POOL}units.db=db"
    assert effects("steer", f"{lines}\nmemory.db=bind", "db.service") == ["moves", "restart"]
    host.put({"/etc/systemd/system/db.service": "[Service]\nCPUAffinity=0-7"})
    host.systemd.units["db.service"]["CPUAffinity"] = "0-7"
    host.set_affinity(SERVICE, range(8))
    assert effects("steer", lines, "db.service") == ["restart"]


def test_plan_names_the_memory_that_a_service_leaves_behind(host, effects):
    host.put({f"{CGROUPS}/system.slice/db.service/memory.numa_stat": f"anon N0=0 N1={40 << 30}"})
    assert effects("steer", f"{POOL}units.db=db", "db.service") == ["moves", "memory"]


def test_a_slice_below_a_pooled_one_has_the_pools_cpus(host, effects):
    host.put({"/etc/systemd/system/db.service": "[Service]\nCPUAffinity=2"})
    host.systemd.units["db.service"].update(CPUAffinity="2", Slice="machine-db.slice")
    assert "fails" in effects("confine", POOL, "db.service")
    assert "fails" not in effects("confine", f"{POOL}units.db=machine.slice", "db.service")


@pytest.fixture
def avoidable_noise(host, report, monkeypatch):
    def watch(rows, trace):
        texts = iter(["", trace])
        host.put(table({}))
        monkeypatch.setattr(tracing, "is_available", lambda _: True)
        monkeypatch.setattr(tracing, "traced", lambda *_: nullcontext(lambda: next(texts, "")))
        monkeypatch.setattr(noise, "_SETTLE_SECONDS", 0)
        monkeypatch.setattr(time, "sleep", lambda seconds: seconds and host.put(table(rows)))
        [pool] = report("measure", "noise", "--pool", "db", "--seconds", "0.1")["pools"]
        return sorted(source["kind"] for source in pool["sources"] if source["avoidable"])

    return watch


@pytest.mark.parametrize("isolation", ["steer", "evict", "confine"])
def test_a_pooled_slice_is_the_pools_own_work(host, use, avoidable_noise, capsys, isolation):
    host.put({f"{CGROUPS}/machine.slice/memory.current": 4096})
    use(isolation, f"{POOL}units.db=machine.slice db")
    host.install_service(SERVICE, "db")
    host.set_affinity(VM, {2})
    assert avoidable_noise({}, switch(2, "CPU 0/KVM", VM)) == []
    main(["status", "--prometheus"])
    assert 'tuned_epyc_pool_memory_bytes{pool="db"} 4096' in capsys.readouterr().out


def test_what_runs_on_a_pools_unused_siblings_is_reported(host, use, avoidable_noise, report):
    use("evict", f"{POOL}threads.db=1\nunits.db=db")
    host.start_service(201, "hog")
    host.set_affinity(201, {10})
    [db] = (pool for pool in report("ps")["pools"] if pool["name"] == "db")
    assert "hog.service" in str(db)
    assert avoidable_noise({100: {11: 900}}, switch(10, "hog", 201)) == ["device", "task"]


def test_leaving_out_a_pool_leaves_out_its_unused_siblings(host, use, command):
    use("confine", f"{POOL}threads.db=1\n{NET}cpus=all ~pool:db")
    assert all(cpus.isdisjoint(DB) for cpus in irq_cpus(host))
    assert command("cpus", "all ~pool:db") == "0-1,4-9,12-15\n"


def test_bandwidth_minds_siblings_and_limits(host, use, command, capsys, monkeypatch):
    used = set()
    monkeypatch.setattr(
        copying, "bytes_per_second", lambda workers, _: used.update(w.cpu for w in workers) or 1e9
    )
    host.set_affinity(102, ALL)
    use("steer", f"{POOL}[cap]\ntype=epyc_cache\ncpus=pool:isolated\nbandwidth=2GB/s")
    command("measure", "bandwidth")
    assert used == {2, 3}
    assert main(["measure", "bandwidth", "--cpus", "pool:isolated"]) == 0
    assert "[cap] limits the bandwidth" in capsys.readouterr().err
    use("steer", f"{POOL}threads.db=1\nunits.db=db")
    assert "work in pool db" in command("measure", "bandwidth", "--cpus", "10", status=2)


@pytest.mark.parametrize(("balance", "settings"), [("on", 1), ("off", 0)])
def test_napi_threads_follow_their_irqs_only_into_an_open_pool(host, balance, settings):
    host.put({"/sys/class/net/eth0/threaded": 1, "/sys/class/net/eth0/ifindex": 2})
    host.add_thread(70, "napi/eth0-8193", ALL, "", KERNEL_THREAD)
    text = f"[epyc_partition]\nisolation=steer\n{POOL}balance.db={balance}\n{NET}cpus=pool:db"
    assert len(plan(text, read_machine(host)).of(NapiThreads)) == settings


def test_a_pool_for_interrupts_is_not_empty(use, findings):
    use("steer", POOL)
    assert "empty-pool" in findings()
    use("steer", f"{POOL}{NET}cpus=pool:db")
    assert "empty-pool" not in findings()


def test_doctor_says_that_wake_any_cannot_work_with_idle_poll(host, use, findings):
    host.put({"/proc/cmdline": "idle=poll"})
    for wake, is_found in (("any", True), ("poll", False)):
        use("steer", f"[spare]\ntype=epyc_power\ncpus=all\nwake={wake}")
        assert ("no-idle" in findings()) == is_found


def test_the_irq_of_a_passed_through_device_is_its_owners(
    make_host, small_machine, use, findings, monkeypatch
):
    host = make_host(machines.with_device(small_machine, "vfio-msix", 0, 1, "vfio-pci"), "6.12")
    use("confine", POOL)
    host.put({"/proc/irq/108/smp_affinity_list": 2, **table({})})
    monkeypatch.setattr(time, "sleep", lambda _: host.put(table({108: {2: 9000}})))
    assert "pool-interrupts" not in findings()


def test_no_restart_is_advised_for_a_pool_that_does_not_fit(use, report):
    use("steer", "pool.db=40 cores\nunits.db=db")
    assert report("ps")["misplaced"] == []
