"""A pool holds its workload: units, evict, threads, balance, quiet and ps."""

import json
from unittest.mock import Mock

import pytest

from tests.support import machines
from tests.support.kernel import Killed
from tests.support.planning import failures, plan, problems, start
from tuned_epyc.errors import HostError
from tuned_epyc.host import facts, reconciler, service_files
from tuned_epyc.host.systemd import Systemd
from tuned_epyc.host.unit_names import RUNNING
from tuned_epyc.machine.cpuset import pack, parse
from tuned_epyc.observe import occupancy
from tuned_epyc.policy.pending import Cause
from tuned_epyc.policy.settings import BootArguments, PoolService, Slice

ALL, HOUSEKEEPING, DB = map(parse, ("0-15", "0,4,8,12", "2-3,10-11"))
SERVER = "/sys/kernel/debug/sched/fair_server/cpu{}/runtime"
UNITS = {name: name for name in ("db.service", "pg@.service", "pg@main.service", "web.service")}


def pools(isolation, lines="units.db=db"):
    return f"[epyc_partition]\nisolation={isolation}\npool.db=l3:1\n{lines}\n"


@pytest.fixture(params=["6.1", "6.12"])
def host(request, make_host, small_machine, monkeypatch):
    monkeypatch.setattr(occupancy.time, "sleep", lambda _: None)
    host = make_host(small_machine, request.param)
    host.add_thread(1, "systemd", ALL, "/init.scope")
    host.install_service(200, "db")
    return host


def reloads(host):
    return host.changes.count(("systemd", "Reload"))


@pytest.mark.parametrize("isolation", ["steer", "evict"])
def test_a_running_service_gets_its_pool_at_once_and_is_never_restarted(host, isolation):
    keeper = start(host, pools(isolation))
    assert failures(keeper) == [] and host.affinity(200) == DB and reloads(host) == 1
    lasting = host.get(f"{service_files.LASTING_UNITS}/db.service.d/zz-tuned-epyc-pool.conf")
    assert lasting == "[Unit]\nAfter=tuned.service\n[Service]\nSlice=epyc-db.slice"
    assert failures(start(host, pools(isolation))) == [] and reloads(host) == 1
    reconciler.restore(host)
    assert host.affinity(200) == ALL and host.systemd.units["db.service"]["Slice"] == "system.slice"
    assert not [
        change for change in host.changes if change[0] == "systemd" and "db.service" in change
    ]


def test_under_confine_it_waits_for_a_restart_and_all_say_so(host, command, daemon, child):
    child(pools("confine"), "epyc-throughput")
    shown = " ".join(command("plan", "mine").split())
    assert (
        "db.service: enters pool db when you restart it" in shown
        and "systemd: is reloaded" in shown
    )
    daemon.switch("mine")
    assert not daemon.verify() and "restart  db.service" in command("status", status=1)
    found = {
        finding["id"] for finding in json.loads(command("doctor", "--json", status=1))["findings"]
    }
    assert found == {"empty-pool", "unit-restart"}
    assert "misplaced: db.service runs on CPUs 0,4,8,12" in command("ps")
    host.install_service(200, "db")
    daemon.event(Cause.UNIT_CHANGE)
    assert daemon.verify() and host.affinity(200) == DB
    [pool] = [pool for pool in json.loads(command("ps", "--json"))["pools"] if pool["name"] == "db"]
    assert [workload["name"] for workload in pool["workloads"]] == ["db.service"]
    daemon.off()
    assert host.affinity(200) == ALL and not host.exists(service_files.LASTING)


def test_limits_are_held_while_a_service_is_not_in_the_slice_that_it_names(host):
    def holders():
        return {
            name.rpartition("-")[0]: own
            for name, own in host.systemd.units.items()
            if "limits" in name
        }

    host.put({"/sys/fs/cgroup/system.slice/db.service/cgroup.controllers": "cpu memory"})
    keeper = start(host, pools("steer"))
    assert holders()["system"].keys() == {"Description", "PartOf", "CPUWeight", "MemoryAccounting"}
    host.install_service(200, "db")
    keeper.keep_up(Cause.UNIT_CHANGE)
    assert holders() == {}
    reconciler.restore(host)
    assert [*holders()] == ["epyc-db"]


def test_a_holder_that_was_stopped_fails_verify_until_the_next_apply(host):
    keeper = start(host, pools("steer"))
    [holder] = [name for name in host.systemd.units if "limits" in name]
    del host.systemd.units[holder]
    assert f"{holder} keeps its own limits" in str(failures(keeper))
    assert failures(start(host, pools("steer"))) == []


def test_a_reload_that_systemd_refused_is_made_up_for_by_the_rollback(host, monkeypatch):
    start(host, pools("steer"))
    with monkeypatch.context() as patch:
        patch.setattr(Systemd, "reload", Mock(side_effect=HostError("no room in /run")))
        keeper = start(host, pools("steer", ""))
    host.set_affinity(200, DB)  # Its owner's choice, from here on.
    keeper.keep_up(Cause.UNIT_CHANGE)
    assert reloads(host) == 1 and host.affinity(200) == DB
    reconciler.restore(host)
    assert host.systemd.units["db.service"]["Slice"] == "system.slice"


def test_an_instance_that_has_stopped_causes_no_reload(host):
    host.put({"/etc/systemd/system/pg@.service": "[Service]"})
    keeper = start(host, pools("steer", "units.db=pg@*"))
    host.systemd.units["pg@main.service"] = {"Slice": "epyc-db.slice"}
    host.make_folder(RUNNING)
    host.symlink(invocation := f"{RUNNING}/invocation:pg@main.service", "id")
    keeper.keep_up(Cause.UNIT_CHANGE)
    host.remove(invocation)
    keeper.keep_up(Cause.UNIT_CHANGE)
    assert failures(start(host, pools("steer", "units.db=pg@*"))) == [] and reloads(host) == 0


def test_a_service_that_tuned_waits_for_does_not_wait_for_tuned(host):
    host.systemd.units["db.service"]["Before"] = ["network.target"]
    host.systemd.units["network.target"] = {"Before": ["tuned.service"]}
    start(host, pools("steer"))
    assert service_files.read(host, "db.service") == "[Service]\nSlice=epyc-db.slice"


def test_evict_moves_all_but_pinned_threads_and_gives_their_cpus_back(host):
    host.add_thread(103, "own", HOUSEKEEPING, "/system.slice")
    keeper = start(host, pools("evict", ""))
    assert [host.affinity(n) for n in (1, 100, 101, 102)] == [HOUSEKEEPING, HOUSEKEEPING, {0}, {15}]
    host.add_thread(104, "newcomer", HOUSEKEEPING, "/system.slice")
    host.add_thread(105, "poller", {2}, "/system.slice")
    assert failures(keeper) == []
    host.set_affinity(100, ALL)
    assert "free (100) may run on the pools" in failures(keeper)[0]
    keeper.keep_up(Cause.UNIT_CHANGE)
    assert host.affinity(100) == HOUSEKEEPING
    reconciler.restore(host)
    assert [host.affinity(n) for n in (1, 100, 104, 103, 105)] == [ALL, ALL, ALL, HOUSEKEEPING, {2}]


@pytest.mark.parametrize("pin", [DB, HOUSEKEEPING])
def test_an_owners_pin_stays_even_where_it_looks_like_ours(host, pin):
    host.set_affinity(200, pin)
    for _ in range(2):
        start(host, pools("evict"))
    assert host.affinity(200) == pin
    reconciler.restore(host)
    assert host.affinity(200) == pin


def test_evict_with_affinities_from_systemd(host):
    host.put(
        {
            "/etc/systemd/system/db.service": "CPUAffinity=0-15",
            "/etc/systemd/system.conf": "CPUAffinity=0-7",
        }
    )
    host.systemd.units["db.service"]["CPUAffinity"] = "0-15"
    keeper = start(host, pools("evict", ""))
    host.set_affinity(1, range(8))  # A reload does that.
    assert "systemd (1)" in failures(keeper)[0]
    keeper.keep_up()
    assert host.affinity(1) == {0, 4}
    reconciler.restore(host)
    assert host.affinity(200) == ALL


def test_a_line_with_a_problem_moves_nothing():
    lines = {
        "units.db=dv web": "finds no unit",
        "pool.b=6-7,14\nthreads.b=1": "whole cores",
        "pool.a=all ~l3:1\npool.b=9 cores\nunits.b=db": "asked for 9",
    }
    for line, message in lines.items():
        planned = plan(pools("steer", line), machines.epyc(), units=UNITS)
        assert (
            message in problems(planned)
            and not planned.of(PoolService)
            and not planned.layout.unused
        )


def test_a_kill_after_any_change_under_evict_loses_nothing(make_host):
    machine = machines.epyc(1, 1, 2, 1, threads=1)
    for survived in range(200):
        host = make_host(machine, "6.12")
        host.add_thread(1, "systemd", machine.cpus, "/init.scope")
        host.install_service(200, "db")
        before, host.dies_after = host.state()[1], survived
        try:
            start(host, pools("evict"))
            break
        except Killed:
            host.dies_after = None
        reconciler.restore(host)
        assert host.state()[1] == before and not service_files.read(host, "db.service")
    assert 10 < survived < 199


def test_quiet_stops_the_timers_of_its_pool_only(host):
    files = {
        "/proc/sys/kernel/watchdog_cpumask": "0-15",
        "/proc/sys/kernel/sched_rt_runtime_us": "950000",
        "/sys/kernel/rcu_normal": "0",
        **{SERVER.format(cpu): "50000000" for cpu in (0, *DB)},
    }
    host.put(files)
    keeper = start(host, pools("steer", "quiet.db=on"))
    assert failures(keeper) == []
    assert [*map(host.get, files)] == ["0-1,4-9,12-15", "-1", "1", "50000000", *"0000"]
    host.put({SERVER.format(2): 1})
    assert "actual 1 on CPUs 2" in failures(keeper)[0]
    reconciler.restore(host)
    assert [*map(host.get, files)] == [*files.values()]


@pytest.mark.parametrize(
    ("lines", "members"),
    [
        ("units.db=db, 'web.SERVICE'", {"db.service": "db", "web.service": "db"}),
        ("units.db=pg@*", {"pg@.service": "db", "pg@main.service": "db"}),
        (
            "units.db=pg@*\nunits.isolated=pg@main",
            {"pg@.service": "db", "pg@main.service": "isolated"},
        ),
        ("units.db=?later", {"later.service": "db"}),
    ],
)
def test_which_units_a_line_names(lines, members):
    planned = plan(pools("steer", lines), machines.epyc(), units=UNITS)
    assert {
        own.name: own.pool for own in planned.of(PoolService)
    } == members and not planned.problems


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("units.db=dbb", "did you mean db.service?"),
        ("units.db=postgresql", "enters the pool; write ?postgresql.service"),
        ("units.db=db.timer", "cannot be put in a pool"),
        ("units.db=user-1000.slice", "no top-level slice"),
        ("units.db=../x", "is no unit's name"),
        ("units.bd=db", "there is no such pool"),
        ("units.db=db\nunits.isolated=db", "keep one"),
    ],
)
def test_a_wrong_units_line_takes_no_service_out_of_its_pool(lines, message):
    good = plan(pools("steer"), machines.epyc(), units=UNITS)
    wrong = plan(pools("steer", lines), machines.epyc(), good, units=UNITS)
    assert message in problems(wrong) and good.of(PoolService)[0] in wrong.of(PoolService)


def test_threads_balance_and_top_level_slices():
    lines = "threads.db=1\nbalance.db=off\npool.b=l3:3\nunits.b=machine.slice\npool.c=1 core"
    planned = plan(pools("confine", lines), machines.epyc())
    slices = {own.name: (pack(own.cpus), own.partition) for own in planned.of(Slice)}
    assert slices["epyc-db.slice"] == ("2-3", "isolated") and planned.layout.unused == {
        "db": {10, 11}
    }
    assert slices["machine.slice"] == ("6-7,14-15", "root") and slices["epyc-c.slice"][1] == "root"
    old = plan(pools("evict", "balance.db=off"), machines.epyc(), has_remote_partitions=False)
    assert "use isolation=confine" in problems(old)


def test_the_boot_arguments():
    [arguments] = plan(pools("steer", "boot=on"), machines.epyc()).of(BootArguments)
    assert {
        "irqaffinity=0,4,8,12",
        "skew_tick=1",
        "tsc=nowatchdog",
        "rcupdate.rcu_normal_after_boot=1",
    } < {*arguments.words}


def test_doctor_finds_a_pin_that_fails_and_a_container_that_was_overruled(
    host, command, daemon, child
):
    child(pools("confine", ""), "epyc-throughput")
    host.put({"/etc/systemd/system/db.service": "[Service]\nCPUAffinity=2"})
    host.systemd.units["db.service"]["CPUAffinity"] = "2"
    daemon.switch("mine")
    box = f"/system.slice/docker-{'ab' * 32}.scope"
    host.add_thread(300, "box", HOUSEKEEPING, box)
    host.put({f"/sys/fs/cgroup{box}/cpuset.cpus": "2-3"})
    found = {
        finding["id"] for finding in json.loads(command("doctor", "--json", status=1))["findings"]
    }
    assert {"unit-pin", "container-cpus"} <= found


def test_ps_fits_one_screen_with_300_units_on_768_cpus(make_host, command, monkeypatch):
    monkeypatch.setattr(occupancy.time, "sleep", lambda _: None)
    host = make_host(machines.epyc(2, 1, 12, 16), "6.12")
    layout = start(
        host, "[epyc_partition]\nisolation=steer\n" + "".join(f"pool.p{n}=2 l3\n" for n in range(6))
    ).plan.layout
    for number in range(300):
        pool = f"p{number % 6}"
        host.add_thread(
            1000 + number,
            "work",
            layout.pools[pool],
            f"/epyc.slice/epyc-{pool}.slice/s{number}.service",
        )
        host.put(
            {
                f"/sys/fs/cgroup/epyc.slice{own}/cgroup.events": "populated 1"
                for own in ("", f"/epyc-{pool}.slice")
            }
        )
    lines = command("ps").splitlines()
    assert (
        len(lines) < 24
        and max(map(len, lines)) <= 80
        and sum("pool:p" in line for line in lines) == 6
    )
    assert command("ps", "--all").count(".service") == 300


def test_a_new_service_gets_the_affinity_of_system_conf_on_any_kernel(make_host, small_machine):
    host = make_host(small_machine, "6.1")
    host.put({"/etc/systemd/system.conf": "CPUAffinity=0-1"})
    keeper = start(host, pools("steer", ""))
    host.start_service(200, "db", "epyc-db.slice")
    host.start_service(201, "late")
    host.put({f"/run/systemd/units/invocation:{name}.service": "" for name in ("db", "late")})
    assert "late.service has not got it" in failures(keeper)[0]
    keeper.keep_up()
    assert (host.affinity(200), host.affinity(201), failures(keeper)) == (DB, {0, 1}, [])


def test_one_pool_stays_with_the_parent_so_that_work_can_start_there():
    def members(lines):
        planned = plan(pools("confine", lines), machines.epyc())
        return {own.name for own in planned.of(Slice) if own.partition == "member"}

    assert members("") == {"epyc.slice", "epyc-isolated.slice"}
    assert members("pool.web=1,5-7,9,13-15") == {"epyc.slice", "epyc-web.slice"}
    assert members("pool.web=1,5-7,9,13-15\nbalance.web=off") == {"epyc.slice", "epyc-db.slice"}
    assert members("pool.web=1,5-7,9,13-15\nthreads.db=1") == {"epyc.slice"}


def test_a_pool_without_an_online_cpu_fails_verify(host):
    keeper = start(host, pools("confine", ""))
    host.set_online(pack(ALL - DB))
    assert any("all its CPUs are offline" in failure for failure in failures(keeper))


VMS = "pool.a=1 core\npool.vm=1 core\nunits.vm=machine.slice db"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("pool.vm=1 core\nunits.vm=machines.slice db", "did you mean machine.slice?"),
        ("pool.vm=1 core\npool.new=80 cores\nunits.new=machine.slice db", "pool.new"),
        ("pool.vms=1 core\nunits.vms=machine.slice", "while machine.slice is in use"),
        ("pool.my-vm=1 core\nunits.my-vm=machine.slice db", "a pool's name has"),
        ("pool.vm=7\nunits.vm=machine.slice db", "write 7 cores, or 7-7 for that CPU"),
    ],
)
def test_no_mistake_takes_a_slice_out_of_its_pool(edit, message):
    known = {
        "units": {**UNITS, "machine.slice": "machine.slice"},
        "busy_slices": frozenset(["machine.slice"]),
    }

    def cpus_of_vms(planned):
        return [own.cpus for own in planned.of(Slice) if own.name == "machine.slice"]

    wrong = good = plan(pools("confine", VMS), machines.epyc(), **known)
    for _ in range(2):
        wrong = plan(pools("confine", edit), machines.epyc(), wrong, **known)
        assert message in problems(wrong) and cpus_of_vms(wrong) == cpus_of_vms(good) != []
        assert {own.pool for own in wrong.of(PoolService)} <= {"vm"}


def test_a_top_level_slice_with_work_counts_as_busy(host, small_machine):
    host.add_thread(300, "qemu", ALL, "/machine.slice")
    assert "machine.slice" in facts.gather(host, small_machine).busy_slices


@pytest.mark.parametrize("header", ["", "[variables]\n", "[sysctl]\n"])
def test_pool_lines_that_have_lost_their_header_change_nothing(host, daemon, child, header):
    child("[epyc_partition]\npool.db=l3:1", "epyc-latency")
    daemon.switch("mine")
    tuned = host.state()
    child(f"{header}pool.db=l3:1", "epyc-latency")
    daemon.restart()
    assert host.state() == tuned and not daemon.verify()
    assert "put it under [epyc_partition]" in str(daemon.errors)
