"""The shipped profiles and plugins, under TuneD's own loader and unit manager."""

import gc
import importlib.util
import re
import zlib
from collections import Counter

import pytest
from tuned.profiles.exceptions import InvalidProfileException
from tuned.profiles.functions import base as tuned_functions

from tests.support import machines
from tuned_epyc.host import plans
from tuned_epyc.plugins import locate, successor
from tuned_epyc.policy import numa
from tuned_epyc.policy.planner import POLICIES
from tuned_epyc.policy.settings import Hugepages
from tuned_epyc.policy.variables import VARIABLES

DEFAULTS = {
    "epyc-throughput": "none auto-core auto auto off - - 2M -",
    "epyc-hpc": "none auto-core auto off off - always 2M -",
    "epyc-virtual-host": "steer auto-core auto auto off - - 1G -",
    "epyc-latency": "steer auto-l3 auto off off - never 1G -",
}


def values(daemon, profile):
    defined = daemon.variables_of(daemon.load(profile)).get_env()
    return " ".join(defined[f"TUNED_{name}"] or "-" for name in VARIABLES)


@pytest.mark.parametrize("name", DEFAULTS)
def test_apply_verify_and_roll_back(daemon, host, name):
    before = host.state()
    daemon.switch(name)
    assert values(daemon, name) == DEFAULTS[name]
    assert daemon.verify() and daemon.said == daemon.errors == []
    assert host.read("/proc/sys/vm/zone_reclaim_mode") == "0"
    host.put({"/proc/sys/vm/zone_reclaim_mode": 1})
    assert not daemon.verify()
    assert daemon.errors == ["verify: failed: [epyc_numa] vm.zone_reclaim_mode: wanted 0, actual 1"]
    daemon.stop()
    assert host.state() == before


@pytest.mark.parametrize("name", DEFAULTS)
def test_the_variables_file_shows_every_default(daemon, etc, name):
    path = etc / f"{name}-variables.conf"
    assert all(line.startswith("#") for line in path.read_text().splitlines() if line)
    shown = dict(re.findall(r"(?m)^#(epyc_\w+)=(.*)$", path.read_text()))
    # The two differ only on a kernel that has no balancing.
    shown["epyc_numa_balancing"] = shown["epyc_numa_balancing"].replace("on", "auto")
    assert " ".join(shown[variable] or "-" for variable in VARIABLES) == DEFAULTS[name]


def test_the_variables_files_are_as_they_were_released():
    """Where an administrator has edited one, a change makes dpkg stop an unattended upgrade."""
    files = sorted(locate.bundled_profiles().glob("*/*-variables.conf"))
    assert zlib.crc32(b"".join(path.read_bytes() for path in files)) == 1014299044


def test_a_switch_leaves_none_of_our_objects_behind(daemon, etc, host):
    def alive_after(switches):
        for name in ("epyc-hpc", "epyc-latency") * switches:
            daemon.switch(name)
            assert daemon.verify()
        gc.collect()
        kinds = Counter(map(type, gc.get_objects()))
        # Older TuneD itself keeps every plugin object.
        return {
            kind: count
            for kind, count in kinds.items()
            if str(kind.__module__).startswith("tuned_epyc") and "Plugin" not in kind.__name__
        }

    assert alive_after(1) == alive_after(3)


def test_values_leak_to_no_other_profile(daemon, etc, host):
    (etc / "epyc-latency-variables.conf").write_text("epyc_ksm=on\nepyc_hugepages_per_node=2")
    daemon.load("epyc-latency")
    assert values(daemon, "epyc-throughput") == DEFAULTS["epyc-throughput"]
    daemon.switch("epyc-throughput")
    planned = plans.applied(host)
    (etc / "epyc-latency-variables.conf").write_text("epyc_hugepages_per_node=2\nepyc_ksm=maybe")
    assert "epyc_ksm='maybe': write on or off" in daemon.attempt("epyc-latency")
    assert plans.applied(host) == planned


@pytest.mark.parametrize("typo", ["epyc_isolaton=steer", "epyc_thp=${f:strip:a}b"])
def test_a_typo_at_a_restart_holds_the_tuning_until_it_is_turned_off(daemon, etc, host, typo):
    before = host.state()
    (etc / "epyc-latency-variables.conf").write_text("epyc_hugepages_per_node=2")
    daemon.switch("epyc-latency")
    tuned = host.state()
    daemon.crash()
    (etc / "epyc-latency-variables.conf").write_text(typo)
    daemon.start()
    assert host.state() == tuned and not daemon.verify()
    assert typo.partition("=")[0] in daemon.errors[0] and len(daemon.errors) == 1
    daemon.stop()
    assert host.state() == before


@pytest.mark.parametrize(
    "text",
    [
        "epyc_hugepages_per_node=8\nepyc_isolation=steer",
        "\ufeff[variables]\r\n\r\n  EPYC_HUGEPAGES_PER_NODE = '8'  # a few\r\n\tepyc_isolation=\u201cSteer\u201d\r\n",
        "; note\nmine=4\nepyc_isolation=none\nepyc_isolation=steer\nepyc_hugepages_per_node=${f:s2kb:16}",
    ],
)
def test_a_variables_file_as_people_save_it(daemon, etc, host, text):
    (etc / "epyc-hpc-variables.conf").write_bytes(text.encode())
    daemon.switch("epyc-hpc")
    planned = plans.applied(host)
    assert (planned.layout.isolation, [p.count for p in planned.of(Hugepages)]) == ("steer", [8, 8])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "\nepyc_hugepage_per_node=8",
            "line 2: 'epyc_hugepage_per_node' is no variable; did you mean epyc_hugepages_per_node?",
        ),
        ("epic_isolation=steer", "did you mean epyc_isolation?"),
        ("isolation=steer", "did you mean epyc_isolation?"),
        ("epyc_isolation: steer", "is not name=value"),
        ("epyc_housekeeping=4-15,x", "epyc_housekeeping='4-15,x'"),
        ("epyc_housekeeping=${undefined}", "is no selector"),
        ("epyc_hugepages_per_node=150%", "a share below 100%"),
        ("#" * (2 << 20), "past the limit of 1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_variable_refuses_the_profile(daemon, etc, text, message):
    (etc / "epyc-hpc-variables.conf").write_text(text)
    with pytest.raises(InvalidProfileException, match=re.escape(message)):
        daemon.load("epyc-hpc")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[variables]\nepyc_tph=never", "did you mean epyc_thp?"),
        ("[variables]\nmine=${f:epyc_cpus:7-3}", "runs backwards"),
        ("[variables]\nmine=${f:epyc_variables:epyc_tph:never}", "write read, check or"),
        ("[epyc_hugepage]", "did you mean epyc_hugepages?"),
        ("[nic]\ntype=epyc_irq\npriority=high", "write a whole number"),
    ],
)
def test_a_wrong_child_is_refused(child, daemon, etc, text, message):
    child(text)
    with pytest.raises(InvalidProfileException, match=re.escape(message)):
        daemon.load("mine")


@pytest.mark.parametrize("names", ["parent epyc-base", "parent epyc-hpc"])
def test_a_parent_with_a_variables_file_is_refused(child, daemon, etc, host, names):
    child(f"[variables]\ninclude={etc}/epyc-hpc-variables.conf", "balanced", "parent")
    with pytest.raises(InvalidProfileException, match="has a variables file of its own"):
        daemon.load(names)


def test_the_base_works_over_another_stock_parent(child, daemon, etc, host):
    child("", "balanced,epyc-base")
    daemon.switch("mine")
    assert daemon.verify() and daemon.said == daemon.errors == []


@pytest.mark.parametrize("name", ["devices", "devices_udev_regex"])
def test_an_option_that_tuned_keeps_for_itself_is_not_ignored(child, daemon, etc, host, name):
    child(f"[nic]\ntype=epyc_irq\n{name}=eth0")
    daemon.switch("mine")
    assert f"'{name}' is no option of epyc_irq" in daemon.said[0] and not daemon.verify()


@pytest.mark.parametrize(
    ("pattern", "planned"), [("EPYC 7713", True), ("(?s)model name.*Z80", False)]
)
def test_cpuinfo_regex_follows_the_planned_machine(child, command, etc, tmp_path, pattern, planned):
    child(f"[pages]\ntype=epyc_hugepages\ncpuinfo_regex={pattern}\nper_node=1")
    tree = machines.write_tree(machines.two_7713s(), tmp_path / "tree")
    assert ("2M pages" in command("plan", "mine", "--machine", tree)) == planned


def test_a_section_without_its_type_fails_verify(child, daemon, etc, host, command):
    child("[nic]\nmatch=eth0\n[someone_elses]\nspeed=9")
    message = "[nic] it names no plugin, so it is skipped; add type=epyc_irq to it"
    assert message in " ".join(command("plan", "mine", status=1).split())
    daemon.switch("mine")
    [said] = daemon.said
    assert message in said and not daemon.verify()


def test_a_section_that_lost_its_type_releases_no_page(child, daemon, etc, host):
    for kind in ("type=epyc_hugepages", ""):
        child(f"[big]\n{kind}\nsize=1G\nper_node=8")
        daemon.switch("mine")
        assert [pool.count for pool in plans.applied(host).of(Hugepages)] == [8, 8]


def test_a_crash_in_planning_fails_verify(daemon, host):
    host.put({"/sys/devices/system/node/node0/distance": "far"})
    daemon.switch("epyc-hpc")
    assert "cannot apply" in daemon.said[0] and not daemon.verify()


def test_the_cpus_function(child, daemon, etc, host):
    child("[variables]\nmine=${f:epyc_cpus:pci=0000:02:00.0 ~core:4:2}")
    assert daemon.variables_of(daemon.load("mine")).expand("${mine}") == "6-7,14-15"


def test_plugins_list_their_options(daemon):
    daemon.start()
    for name in POLICIES:
        assert name in daemon.controller.get_plugin_documentation(name)
    plugin = importlib.import_module("tuned.plugins.plugin_epyc_irq").EpycIrqPlugin
    defaults = {"match": "*", "cpus": "auto", "node": "device", "spread": "core", "queues": "keep"}
    assert plugin._get_config_options() == defaults
    assert plugin.get_config_options_hints().keys() == defaults.keys()


@pytest.mark.parametrize("name", DEFAULTS)
def test_no_parent_sets_a_sysctl_of_ours(daemon, host, name):
    assert not daemon.load(name).units["sysctl"].options.keys() & numa.SYSCTLS.keys()


def test_what_the_parents_would_break_is_dropped(child, daemon, etc):
    """boost came with TuneD 2.27, and the sysctls are those of 2.15."""
    sysctls = (
        "kernel.sched_migration_cost_ns=1\nvm.hugepages_treat_as_movable=0\nkernel.numa_balancing=0"
    )
    for parent in ("throughput-performance", "hpc-compute", "virtual-host", "latency-performance"):
        child(f"[cpu]\nboost=1\nforce_latency=1\n[sysctl]\n{sysctls}", parent, parent)
    for name in DEFAULTS:
        units = daemon.load(name).units
        assert "boost" not in units["cpu"].options and "bootloader" not in units
        assert (units["cpu"].options["force_latency"] == "none") == (name == "epyc-virtual-host")
        assert not re.search("sched_|numa_bal|zone_rec|treat_as", str(units["sysctl"].options))


def test_the_function_constructor_of_tuned_2_28(monkeypatch):
    class Function:
        def __init__(self, nargs_max, nargs_min=None):
            self.arguments = nargs_max, nargs_min

    monkeypatch.setattr(tuned_functions, "Function", Function)
    spec = importlib.util.find_spec("tuned_epyc.plugins.functions")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert module.EpycFunction().arguments == (0, None)


@pytest.mark.parametrize(("full", "soft"), [(None, False), (2, 1)])
def test_a_shutdown_undoes_nothing(host, monkeypatch, full, soft):
    from tuned import consts

    monkeypatch.delattr(consts, "ROLLBACK_FULL", raising=False)
    if full:
        monkeypatch.setattr(consts, "ROLLBACK_FULL", full, raising=False)
    # TuneD also asks for a soft rollback when its own systemctl fails.
    assert successor.handover(host, "epyc-hpc", soft).kept_plugins == set()
    host.systemd.state = "stopping"
    assert successor.handover(host, "epyc-hpc", soft).kept_plugins == set(POLICIES)
    assert successor.handover(host, "epyc-hpc", full or True).kept_plugins == set()
