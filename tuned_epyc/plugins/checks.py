"""Checks the variables and sections of a profile while TuneD loads it."""

from __future__ import annotations

import contextlib
import importlib
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tuned.plugins
from tuned import consts

from tuned_epyc.errors import InputError, quote, suggestion
from tuned_epyc.host import reconciler
from tuned_epyc.host.system import Host
from tuned_epyc.plugins import callers, loader, variables_file
from tuned_epyc.plugins.loader import planned_machine
from tuned_epyc.plugins.session import REFUSAL, say
from tuned_epyc.policy import numa, values, variables
from tuned_epyc.policy.options import MESSAGE
from tuned_epyc.policy.planner import POLICIES


def run(text: str) -> str:
    name, _, value = text.partition(":")
    if name in variables.VARIABLES:
        with contextlib.suppress(InputError):  # check has dealt with it.
            variables.VARIABLES[name].read(name, value)
            return values.clean(value).lower()
        return ""
    if text not in ("read", "check"):
        raise InputError(f"${{f:epyc_variables:{text[:80]}}}: write read, check or VARIABLE:VALUE")
    # Without these calls, TuneD reads the file itself, and a wrong value still fails verify.
    load = callers.in_this_thread("tuned.profiles.loader", "load")
    call = callers.in_this_thread("tuned.profiles.variables", "add_from_cfg")
    if load and call:
        units = [*load["final_profile"].units.values()]
        try:
            if name == "read":
                variables_file.substitute(call["cfg"])
            else:
                _check(call["self"].get_env())
                _check_units(units)
                _report_untyped(units)
                _name_second_owners(units, call["self"])
        except InputError as error:
            _refuse_or_hold(units, str(error))
    return "ok"


def _refuse_or_hold(units: Iterable[Any], message: str) -> None:
    """At a restart, a refusal would leave the tuning in force with no plugin to end it.

    So the profile loads, and its sections tell the plugins to hold what is applied.
    """
    is_switch = callers.in_this_thread("tuned.daemon.controller", "_switch_profile")
    if is_switch or planned_machine.get() or not reconciler.is_applied(Host()):
        raise InputError(message)
    for unit in units:
        if unit.type in POLICIES:
            unit.options.setdefault(REFUSAL, message.replace("${", "$ {"))


def _check(defined: Mapping[str, str]) -> None:
    for name, option in variables.VARIABLES.items():
        option.read(name, defined.get(consts.ENV_PREFIX + name, ""))


def _check_units(units: Iterable[Any]) -> None:
    """TuneD skips a plugin that it cannot load, and then passes verify."""
    for unit in units:
        loader.priority_of(unit)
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


def _report_untyped(units: Sequence[Any]) -> None:
    """TuneD takes a section's name for its type, and skips it if there is no such plugin."""
    known = {module.name for module in pkgutil.iter_modules(tuned.plugins.__path__)}
    ours = [unit for unit in units if unit.enabled and unit.type in POLICIES]
    for unit in units:
        if (
            not unit.enabled
            or unit.type in (*POLICIES, "variables")
            or f"plugin_{unit.type}" in known
        ):
            continue
        stems = {name.partition(".")[0].lower() for name in unit.options}
        for plugin, policy in POLICIES.items():
            if ours and stems & {option.name.partition(".")[0] for option in policy.options}:
                message = f"it names no plugin, so it is skipped; add type={plugin} to it"
                ours[0].options[f"{MESSAGE}[{unit.name}]"] = message


def _name_second_owners(units: Iterable[Any], defined: Any) -> None:
    """Ours runs later and wins, so a [sysctl] that differs would fail verify with no hint."""
    enabled = [unit for unit in units if unit.enabled]
    for name, option in numa.SYSCTLS.items():
        stock = [unit for unit in enabled if unit.type == "sysctl" and name in unit.options]
        ours = (unit for unit in enabled if stock and unit.type == "epyc_numa")
        # Without functions: TuneD cannot expand one while it is expanding ours.
        for unit in (u for u in ours if defined.expand_static(u.options.get(option.name, ""))):
            say(f"[{stock[0].name}] {name} is overridden by [{unit.name}] {option.name}; keep one")
