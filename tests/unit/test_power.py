"""epyc_power, on a fake amd-pstate."""

import pytest

from tests.support import machines
from tests.support.equipment import CPU, EquippedHost
from tests.support.planning import failures, plan, problems, start
from tuned_epyc.host import reconciler
from tuned_epyc.policy.pending import Cause

UNTOUCHED = "0 powersave balance_performance 1 400000 3700000"
STOCK = "1 performance performance 1 400000 3700000"


def section(lines, cpus="l3:1", name="p"):
    return f"[{name}]\ntype=epyc_power\ncpus={cpus}\n" + lines.replace(" ", "\n") + "\n"


@pytest.fixture
def host(make_host, small_machine):
    return make_host(small_machine, "6.12", EquippedHost)


@pytest.mark.parametrize(
    ("lines", "found"),
    [
        ("wake=2us", "2 powersave balance_performance 1 400000 3700000"),
        ("wake=0.5MS", "500 powersave balance_performance 1 400000 3700000"),
        ("wake=poll governor=performance", "n/a performance performance 1 400000 3700000"),
        ("epp=Balance-Power", "0 powersave balance_power 1 400000 3700000"),
        ("boost=off max_freq=90%", "0 powersave balance_performance 0 400000 2400000"),
        ("min_freq=1.2GHz max_freq=60%", "0 powersave balance_performance 1 1200000 2220000"),
    ],
)
def test_each_option_reaches_the_kernel_and_is_restored(host, lines, found):
    before = host.state()
    keeper = start(host, section(lines))
    assert failures(keeper) == []
    assert [host.power(cpu) for cpu in (2, 11, 0)] == [found, found, UNTOUCHED]
    host.changes.clear()
    assert failures(start(host, section(lines))) == []
    assert not [change for change in host.changes if change[0] == "write"]
    assert reconciler.restore(host) == []
    assert host.state() == before


def test_an_edit_gives_back_what_it_no_longer_sets(host):
    start(host, section("governor=performance boost=off min_freq=2GHz"))
    assert failures(start(host, section("wake=5us"))) == []
    assert host.power(2) == UNTOUCHED.replace("0", "5", 1)


def test_other_cpus_get_what_stock_cpu_asks_for(host, daemon, child, command):
    before = host.state()
    child(section("wake=any epp=power"), "epyc-latency")
    assert "wake=1us" in command("plan", "mine")
    daemon.switch("mine")
    assert (host.power(0), host.power(2)) == (STOCK, "0 powersave power 1 400000 3700000")
    stock = daemon.controller._daemon.profile.units["cpu"].options
    assert stock["force_latency"] == "none" and "governor" not in stock
    assert daemon.verify() and command("status").count("power of CPUs") == 2
    host.changes.clear()
    daemon.restart()
    child(section("wkae=any epp=power"), "epyc-latency")
    daemon.switch("mine")
    assert not [change for change in host.changes if change[1].startswith(CPU)]
    daemon.off()
    assert host.state() == before


def test_a_childs_cpu_sections_keep_working(host, daemon, child):
    lines = "[cpu]\ndevices=cpu*,!cpu1\ngovernor=ondemand|powersave\nforce_latency=cstate.name:C9|cstate.id:2\nenergy_performance_preference=power\n"
    child(
        lines
        + "[one]\ntype=cpu\ndevices=cpu1\npm_qos_resume_latency_us=n/a\n"
        + section("wake=9us")
    )
    daemon.switch("mine")
    found = [host.power(cpu).split()[:3] for cpu in range(3)]
    assert found == [
        ["800", "powersave", "power"],
        ["n/a", "powersave", "balance_performance"],
        ["9", "powersave", "power"],
    ]


def test_a_cpu_belongs_to_the_first_section_and_a_pool_brings_its_siblings(host):
    pool = "[epyc_partition]\nisolation=steer\npool.a=l3:1\nthreads.a=1\n"
    keeper = start(host, pool + section("wake=3us", "pool:a") + section("wake=7us", "all", "rest"))
    assert [host.power(cpu).split()[0] for cpu in (2, 10, 0)] == ["3", "3", "7"]
    assert not keeper.plan.notes
    assert "10 share its cores" in str(start(host, section("wake=3us", "2")).plan.notes)


def test_drift_hotplug_and_a_rollback_while_offline(host):
    before, keeper = host.state(), start(host, section("max_freq=2GHz"))
    host.write(f"{CPU}/cpu3/cpufreq/scaling_max_freq", "3000000")
    assert "actual max_freq=3GHz on CPUs 3" in failures(keeper)[0]
    keeper.keep_up(Cause.CPU_HOTPLUG)
    assert failures(keeper) == []
    host.set_online("0-2,4-15")
    reconciler.restore(host)
    host.set_online("0-15")
    reconciler.restore(host)
    assert host.state() == before


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("wake=0us", "write a time from 1us"),
        ("wake=2", "such as 2us"),
        ("max_freq=2.4", "such as 2.4GHz"),
        ("max_freq=0%", "above 0%"),
        ("max_freq=100MHz", "run at 0.4GHz to 3.7GHz"),
        ("min_freq=3GHz max_freq=2GHz", "lower min_freq"),
        ("governor=turbo", "governor=turbo: write one of performance, powersave"),
        ("governor=performance epp=power", "allows no other epp"),
    ],
)
def test_mistakes_change_nothing(host, lines, message):
    assert message in problems(start(host, section(lines)).plan)
    assert host.power(2) == UNTOUCHED


def test_passive_mode_shared_policies_and_no_driver(host, make_host):
    host.use_passive_mode()
    assert "needs amd-pstate in active mode" in problems(start(host, section("epp=power")).plan)
    assert failures(start(host, section("governor=schedutil"))) == []
    host.put({f"{CPU}/cpu0/cpufreq/related_cpus": "0 1 2"})
    assert "shares its frequency with 0-1" in problems(
        start(host, section("boost=off", name="q")).plan
    )
    bare = make_host(machines.epyc())
    assert "has no cpufreq driver" in problems(start(bare, section("max_freq=60%")).plan)
    assert "it needs cpus" in problems(plan("[epyc_power]\nwake=any", machines.epyc()))


def test_epp_can_be_chosen_while_the_governor_is_performance(host):
    start(host, section("governor=performance"))
    assert failures(start(host, section("epp=power boost=off min_freq=100%"))) == []
    assert host.power(2) == "0 powersave power 0 2400000 2400000"


def test_a_limit_stays_on_its_cpus_when_indexes_shift(host):
    keeper = start(host, section("max_freq=2GHz"))
    host.set_online("2-7,10-15")
    keeper.keep_up(Cause.CPU_HOTPLUG)
    assert [host.power(cpu).split()[-1] for cpu in (2, 4)] == ["2000000", "3700000"]


def test_the_priority_of_cpu_sections_counts(host, daemon, child):
    child(
        "[one]\ntype=cpu\npriority=-1\ndevices=cpu15\ngovernor=powersave\nforce_latency=50\n"
        + section("wake=any")
    )
    daemon.switch("mine")
    assert [host.power(cpu).split()[:2] for cpu in (15, 14)] == [
        ["50", "powersave"],
        ["50", "performance"],
    ]
