"""Rules that every new setting, driver and use of TuneD must follow."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest

import tuned_epyc
from tuned_epyc.host import plan_format
from tuned_epyc.host.drivers.base import Context
from tuned_epyc.host.reconciler import DRIVERS
from tuned_epyc.machine.cpuset import pack
from tuned_epyc.observe.doctor import exam
from tuned_epyc.plugins import internals
from tuned_epyc.policy.pending import Cause
from tuned_epyc.policy.plan import NO_PLAN
from tuned_epyc.policy.planner import POLICIES

SAMPLES = {
    "CpuSet": frozenset({1, 3}),
    "tuple[str, ...]": ("a",),
    "str": "a",
    "int": 7,
    "bool": True,
}


@pytest.mark.parametrize("kind", list(plan_format.kinds_of_setting()))
def test_every_setting_has_an_owner_a_driver_and_a_stored_form(kind):
    assert kind.plugin in POLICIES and isinstance(vars(kind)["disturbed_by"], Cause)
    [driver] = [driver for driver in DRIVERS if kind in driver.handles]
    assert {handled.plugin for handled in driver.handles} == {kind.plugin}
    setting = kind(**{field.name: SAMPLES[field.type] for field in dataclasses.fields(kind)})
    plan = dataclasses.replace(NO_PLAN, settings=(setting,))
    stored = json.dumps(plan_format.encode(plan), default=pack)
    assert plan_format.decode(json.loads(stored)) == plan


def test_a_driver_gets_no_journal_but_its_own(host):
    context = Context(host)
    parts = [part for driver in DRIVERS for part in (driver.name, *driver.other_parts)]
    assert len(parts) == len(set(parts))
    with pytest.raises(AssertionError):
        context.journal_of(DRIVERS[0](context), DRIVERS[1].name)


def test_only_one_module_uses_tuneds_private_parts():
    private = re.compile(
        r"\b(?!self|cls|super)\w+\._(?!_|replace|asdict|session|thread)\w+|self\._(variables|global_cfg)\b"
    )
    folder = Path(tuned_epyc.__file__).with_name("plugins")
    users = {p.name for p in folder.glob("*.py") if private.search(p.read_text())}
    assert users == {"internals.py"}


def test_a_missing_private_part_is_said_at_the_start_and_by_doctor(
    host, daemon, command, monkeypatch
):
    assert internals.missing() == []
    real = internals._functions

    def renamed(module):
        return [code for code in real(module) if code.co_name != "_switch_profile"]

    monkeypatch.setattr(internals, "_functions", renamed)
    monkeypatch.setattr(exam.time, "sleep", lambda _: None)
    daemon.switch("epyc-hpc")
    assert "this TuneD has changed _switch_profile" in daemon.said[0]
    assert "tuned-changed" in command("doctor", status=1)


def test_a_tuned_whose_profiles_own_the_variables(host, command, monkeypatch):
    """It stands in for pull request 759: the loader makes variables, and hands them to the factory."""
    import tuned.profiles as stock

    if "variables" not in inspect.signature(stock.Loader).parameters:
        pytest.skip("this TuneD has that change, so every test covers it")

    class Factory(stock.Factory):
        def create(self, name, config, variables):
            self.variables = variables
            return super().create(name, config)

    class Loader(stock.Loader):
        def __init__(self, locator, factory, merger, config):
            factory.create("probe", {}, object())
            plain = stock.factory.Factory()
            super().__init__(locator, plain, merger, config, factory.variables)

    monkeypatch.setattr(stock, "Factory", Factory)
    monkeypatch.setattr(stock, "Loader", Loader)
    planned = json.loads(command("plan", "epyc-hpc", "--set", "epyc_isolation=steer", "--json"))
    assert planned["isolation"] == "steer"
    instance = type("Instance", (), {"variables": "its own"})
    assert internals.variables_of(object(), instance) == "its own"


def test_tuned_adds_each_rule_to_its_udev_filter_once(host, daemon):
    import tuned.hardware

    rules = []

    class Monitor:
        filter_by = rules.append

    monitor = tuned.hardware.Inventory()._udev_monitor = Monitor()
    for _ in range(3):
        daemon.switch("epyc-hpc")
        monitor.filter_by("block")
    assert rules == ["block"]
