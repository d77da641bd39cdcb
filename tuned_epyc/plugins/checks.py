"""Checks the variables and sections of a profile while TuneD loads it."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterable, Mapping

from tuned import consts

from tuned_epyc.errors import InputError, quote, suggestion
from tuned_epyc.host import plans
from tuned_epyc.host.system import Host
from tuned_epyc.plugins import internals, loader, variables_file
from tuned_epyc.plugins.internals import LoadedProfile, Unit, Variables
from tuned_epyc.plugins.loader import planned_machine
from tuned_epyc.policy import values, variables
from tuned_epyc.policy.planner import POLICIES


def run(text: str) -> str:
    name, _, value = text.partition(":")
    if name in variables.VARIABLES:
        with contextlib.suppress(InputError):  # check has dealt with it.
            variables.VARIABLES[name].read(name, value)
            return values.clean(value).lower()
        return ""
    if text not in ("order", "read", "check"):
        raise InputError(f"${{f:epyc_variables:{text[:80]}}}: write read, check or VARIABLE:VALUE")
    # Without these calls, TuneD reads the file itself, and a wrong value still fails verify.
    load, defining = internals.load_in_progress(), internals.variables_being_defined()
    if not load or not defining:
        return "ok"
    defined, section = defining
    report = internals.report_of(load.profile)
    try:
        if name == "order":
            variables_file.check_order(section)
        elif name == "read":
            loader.keep_sections_disabled_by_mistake(load)
            variables_file.substitute(section, may_be_missing=_has_defaults(load.profile, defined))
            report.notes += variables_file.check_replaced(load)
        else:
            report.variables = _checked(defined.get_env())
            _check_units(load.profile.units.values())
            _check_stray_pools(load.profile, section)
            report.priorities = {n: loader.priority_of(u) for n, u in load.profile.units.items()}
    except InputError as error:
        if not fall_back(load.profile, str(error)):
            raise
    if name == "check" and report.refusal:
        _define_last_good(defined, load.profile.name)
    return "ok"


def fall_back(profile: LoadedProfile, why: str) -> bool:
    """Lets a wrong profile load with its last good tuning, and returns whether it has.

    tuned-adm can be told no. At TuneD's start, a refusal would leave the host untuned, or tuned
    with no plugin to end that.
    """
    if planned_machine.get() or internals.profile_being_switched_to() is not None:
        return False
    try:
        units = sorted(profile.units.values(), key=loader.priority_of)
    except InputError:
        return False  # A wrong priority would end TuneD's tuning thread.
    has_ours = any(unit.enabled and unit.type in POLICIES for unit in units)
    if not has_ours or not plans.last_good(Host(), profile.name):
        return False
    report = internals.report_of(profile)
    report.refusal = report.refusal or why
    return True


def _has_defaults(profile: LoadedProfile, defined: Variables) -> bool:
    """Says whether the last good variables are those that the profile has without a file."""
    plan = None if planned_machine.get() else plans.last_good(Host(), profile.name)
    last = plan.variables if plan and plan.profile == profile.name else {}
    now = defined.get_env()
    return all(last[n] == now.get(consts.ENV_PREFIX + n) for n in variables.VARIABLES if n in last)


def _define_last_good(defined: Variables, profile: str) -> None:
    """Stock sections use variables too, epyc_thp among them."""
    if plan := plans.last_good(Host(), profile):
        internals.define_unexpanded(defined, plan.variables)


def _checked(environment: Mapping[str, str]) -> dict[str, str]:
    defined = {name.removeprefix(consts.ENV_PREFIX): value for name, value in environment.items()}
    for name, option in variables.VARIABLES.items():
        option.read(name, defined.get(name, ""))
    return {name: value for name, value in defined.items() if not name.startswith("_epyc")}


def _is_meant_for_variables(unit: Unit) -> bool:
    has_variables = any(name == "include" or name in variables.VARIABLES for name in unit.options)
    return has_variables and unit.type not in ("variables", *POLICIES)


def _check_stray_pools(profile: LoadedProfile, variable_names: Iterable[str]) -> None:
    """Lines that have lost their header would be ignored, and their pools removed."""
    stock = loader.stock_plugins()
    sections = {unit.name: unit.options for unit in profile.units.values() if unit.type in stock}
    for section, names in {
        "main": profile.options,
        "variables": variable_names,
        **sections,
    }.items():
        for name in (name for name in names if name.lower().startswith(("pool.", "units."))):
            raise InputError(f"{quote(name)} is in [{section}]; put it under [epyc_partition]")


def _check_units(units: Iterable[Unit]) -> None:
    """TuneD skips a plugin that it cannot load, and then passes verify."""
    for unit in units:
        loader.priority_of(unit)
        if unit.enabled and _is_meant_for_variables(unit):
            raise InputError(
                f"[{unit.name}] is no section that TuneD knows; did you mean variables?"
            )
        if not unit.enabled or not unit.type.lower().startswith(("epyc_", "epyc-")):
            continue
        if unit.type not in POLICIES:
            hint = suggestion(unit.type.lower(), POLICIES)
            raise InputError(f"[{unit.name}] has the unknown type {quote(unit.type)}; {hint}")
        if not planned_machine.get():
            try:
                importlib.import_module(f"tuned.plugins.plugin_{unit.type}")
            except Exception as error:  # noqa: BLE001
                message = (
                    f"the {unit.type} plugin does not load ({error}); install tuned-epyc again"
                )
                raise InputError(message) from None
