"""Reads and checks the variables of a profile while TuneD loads it."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from tuned import consts

from tuned_epyc.errors import InputError, quote, suggestion
from tuned_epyc.host import tuner
from tuned_epyc.host.system import Host
from tuned_epyc.plugins import callers
from tuned_epyc.plugins.functions import planned_machine
from tuned_epyc.plugins.session import REFUSAL, say
from tuned_epyc.policy import variables
from tuned_epyc.policy.planner import POLICIES


def run(text: str) -> str:
    name, _, value = text.partition(":")
    if name in variables.VARIABLES:
        with contextlib.suppress(InputError):  # check has dealt with it.
            return str(variables.VARIABLES[name].read(name, value) or "")
        return ""
    # Without these calls, TuneD reads the file itself, and a wrong value still fails verify.
    load = callers.in_this_thread("tuned.profiles.loader", "load")
    call = callers.in_this_thread("tuned.profiles.variables", "add_from_cfg")
    if load and call:
        try:
            if name == "read":
                _read(call["cfg"])
            else:
                _check(call["self"].get_env())
                _check_units(load["final_profile"].units.values())
        except InputError as error:
            _refuse_or_hold(load["final_profile"].units.values(), str(error))
    return "ok"


def _refuse_or_hold(units: Iterable[Any], message: str) -> None:
    """At a restart, a refusal would leave the tuning in force with no plugin to end it.

    So the profile loads, and its sections tell the plugins to hold what is applied.
    """
    is_switch = callers.in_this_thread("tuned.daemon.controller", "_switch_profile")
    if is_switch or planned_machine.get() or not tuner.is_applied(Host()):
        raise InputError(message)
    for unit in units:
        if unit.type in POLICIES:
            unit.options.setdefault(REFUSAL, message.replace("${", "$ {"))


@cache
def _clean_copy() -> int:
    return os.memfd_create("tuned-epyc-variables")


def _read(section: dict[str, str]) -> None:
    """Points the include that follows at a clean copy of its file.

    TuneD's parsers skip a whole file for one bad line, join an indented line to the one before,
    or crash the daemon, and each version in its own way.
    """
    path = section.get("include", "none")
    section["include"] = f"/proc/self/fd/{_clean_copy()}"
    with open(section["include"], "w", encoding="utf-8") as copy:
        for name in section:
            variables.real_name(name, typed=False)
        names = list(section)
        if names.index("include") < names.index("_epyc_read"):
            raise InputError(
                "a profile before epyc-base has a variables file of its own, and TuneD reads only "
                "one; choose a parent without one, or give it CPUs with ${f:epyc_cpus:SELECTOR}"
            )
        if path not in ("", "none"):
            copy.writelines(f"{name}={value}\n" for name, value in _read_file(path).items())


def _read_file(path: str) -> dict[str, str]:
    try:
        with open(path, encoding="utf-8-sig", opener=_without_blocking) as file:
            return variables.parse_file(file.read(variables.MAX_FILE_BYTES + 1))
    except FileNotFoundError:
        if not planned_machine.get():
            say(f"{path} is missing, so the profile's defaults apply")
        return {}
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, InputError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def _check(defined: Mapping[str, str]) -> None:
    for name, option in variables.VARIABLES.items():
        option.read(name, defined.get(consts.ENV_PREFIX + name, ""))


def _check_units(units: Iterable[Any]) -> None:
    """TuneD skips a plugin that it cannot load, and then passes verify."""
    for unit in units:
        priority = getattr(unit, "priority", None) or unit.options.get("priority", 0)
        if not str(priority).removeprefix("-").isdecimal():
            raise InputError(f"[{unit.name}] priority={quote(priority)}: write a whole number")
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
