"""Reads a profile with TuneD's own loader, without applying it."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import re
from collections.abc import Mapping, MutableMapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import tuned.profiles
import tuned.profiles.functions
from tuned.exceptions import TunedException
from tuned.profiles.variables import Variables as StockVariables

from tuned_epyc.errors import InputError, quote
from tuned_epyc.machine.model import Machine
from tuned_epyc.plugins import internals, locate
from tuned_epyc.plugins.internals import Load, LoadedProfile, Unit, Variables
from tuned_epyc.policy import power, rivals, values
from tuned_epyc.policy.plan import Profile, Section
from tuned_epyc.policy.planner import POLICIES
from tuned_epyc.policy.settings import Power

# Set while the command plans. In the daemon it stays unset, and each call reads the host anew.
planned_machine: ContextVar[Machine | None] = ContextVar("planned_machine", default=None)
_DEVICE_OPTIONS = ("devices_udev_regex", "script_pre", "script_post")


class _Unevaluated(StockVariables):  # type: ignore[misc]
    """Variables may run commands, and refuse a profile."""

    def add_from_cfg(self, cfg: Mapping[str, str]) -> None:
        if "_epyc_read" in cfg and (load := internals.load_in_progress()):  # As epyc-base would.
            keep_sections_disabled_by_mistake(load)


class _WithoutCommands(StockVariables):  # type: ignore[misc]
    def add_variable(self, variable: str, value: str | None) -> None:
        super().add_variable(variable, "unknown" if value and "${f:exec:" in value else value)


class _Overridden(StockVariables):  # type: ignore[misc]
    """Acts as if the variables file were another, or ended with more lines."""

    def __init__(self, file: str | None, overrides: Mapping[str, str]) -> None:
        super().__init__()
        self._file, self._overrides = file, overrides

    def add_from_cfg(self, cfg: dict[str, str]) -> None:
        if self._file:
            cfg["include"] = self._file
        for name in self._overrides.keys() & cfg.keys():
            cfg[name] = self._overrides[name]
        self._add_overrides()
        super().add_from_cfg(cfg)

    def add_from_file(self, filename: str) -> None:
        super().add_from_file(filename)
        self._add_overrides()

    def _add_overrides(self) -> None:
        for name, value in self._overrides.items():
            self.add_variable(name, value)


def _load(names: str, folders: Sequence[str], variables: Variables) -> LoadedProfile:
    for name in names.split():
        if not tuned.profiles.Loader.safe_name(name):  # It would drop it without a word.
            raise InputError(f"{quote(name)} is no profile's name; see tuned-adm list")
    try:
        return internals.load_profile(names.split(), folders, variables)
    except TunedException as error:
        why = " ".join(map(str, error.args))
        if missing := re.search("Cannot find profile '(.*?)'", why):
            what = "it" if missing[1] == names else f"it needs {missing[1]}, which"
            why = f"{what} is not in {', '.join(folders)}; check the name, or add --profile-dir"
        raise InputError(f"cannot load {names}: {why}") from None
    except Exception as error:  # noqa: BLE001 - TuneD lets its parsers' errors through.
        raise InputError(f"cannot load {names}: {error}") from None


def keep_sections_disabled_by_mistake(load: Load) -> None:
    """TuneD takes enabled=yes, or any slip, for false. Left among the options, it is reported."""
    for unit in (unit for unit in load.profile.units.values() if not unit.enabled):
        if unit.type in POLICIES or unit.type not in stock_plugins():
            text = str(load.as_last_written(unit.name).get("enabled", "false"))
            if not values.is_off(text):
                unit.enabled, unit.options["enabled"] = True, text


def plugins_used(names: str) -> frozenset[str]:
    """Gives those of our plugins that the profile starts on this host."""
    units = _load(names, locate.profile_folders(), _Unevaluated()).units.values()
    return frozenset(unit.type for unit in units if _is_started(unit))


def check_assertions(names: str) -> None:
    """Raises InputError for a stock profile that TuneD will refuse. It runs no ${f:exec}."""
    _load(names, locate.profile_folders(), _WithoutCommands())


def stock_options(names: str, plugin: str) -> dict[str, str]:
    """Gives what the profile's sections ask of a stock plugin, not expanded."""
    units = _load(names, locate.profile_folders(), _Unevaluated()).units.values()
    own = (unit for unit in units if unit.type == plugin and unit.enabled)
    return {name: value for unit in own for name, value in unit.options.items()}


def load(
    names: str,
    machine: Machine,
    folders: Sequence[str] = (),
    variables_file: str | None = None,
    overrides: Mapping[str, str] | None = None,
    cpuinfo: str = "",
) -> Profile:
    """Our sections come in the order in which the daemon would start them on such a host."""
    functions = tuned.profiles.functions.__path__
    if (ours := str(Path(__file__).parent)) not in functions:
        functions.append(ours)
    variables = _Overridden(variables_file, overrides or {})
    search = [str(locate.bundled_profiles()), *locate.profile_folders(), *folders]
    token = planned_machine.set(machine)
    try:
        loaded = _load(names, search, variables)
        units = loaded.units.values()
        started = sorted((unit for unit in units if _is_started(unit, cpuinfo)), key=priority_of)
        take_over_cpu_options(loaded, cpuinfo)
        for unit in started:
            unit.options.pop("priority", None)
        sections = [section_of(unit, unit.type, unit.devices, variables) for unit in started]
        return profile_of(loaded, sections, variables, cpuinfo)
    finally:
        planned_machine.reset(token)


def profile_of(
    loaded: LoadedProfile, ours: Sequence[Section], variables: Variables, cpuinfo: str = ""
) -> Profile:
    """TuneD takes a section's name for its type, and skips it if there is no such plugin."""
    known = stock_plugins()
    untyped, stock = [], []
    for unit in loaded.units.values():
        if unit.type in rivals.PLUGINS and _is_active(unit, cpuinfo):
            # Without functions, which may run commands.
            options = {name: variables.expand_static(text) for name, text in unit.options.items()}
            stock.append(Section(unit.name, unit.type, options))
        elif unit.enabled and unit.type not in POLICIES and unit.type not in known:
            untyped.append(Section(unit.name, unit.type, dict(unit.options)))
    report = internals.report_of(loaded)
    return Profile(
        loaded.name,
        tuple(ours),
        tuple(untyped),
        tuple(stock),
        report.variables,
        report.refusal,
        tuple(report.notes),
        tuple(
            Section(name, Power.plugin, _expanded(options, variables))
            for name, options in report.taken_over.items()
        ),
    )


def take_over_cpu_options(loaded: LoadedProfile, cpuinfo: str = "") -> None:
    """Beside epyc_power, [cpu] must not set the same knobs. It runs before TuneD starts [cpu]."""
    units, report = loaded.units.values(), internals.report_of(loaded)
    if report.taken_over or not any(
        u.type == Power.plugin and _is_active(u, cpuinfo) for u in units
    ):
        return
    stock = [unit for unit in units if unit.type == "cpu" and _is_active(unit, cpuinfo)]
    # Only udev can tell which CPUs its regex matches, so then only the global limit moves.
    names = power.STOCK_OPTIONS[: 1 if any(unit.devices_udev_regex for unit in stock) else None]
    for unit in sorted(stock, key=lambda unit: report.priorities.get(unit.name, priority_of(unit))):
        taken = {name: unit.options.pop(name) for name in names if name in unit.options}
        report.taken_over[unit.name] = {**taken, "devices": unit.devices or "*"}
        unit.options["force_latency"] = "none"  # Without it, older TuneD sets a limit of its own.


def _expanded(options: MutableMapping[str, str], variables: Variables) -> dict[str, str]:
    """It expands them in place too, for the reason that section_of gives."""
    for key, value in options.items():
        with contextlib.suppress(TunedException):  # The text stays, and our parsers report it.
            options[key] = variables.expand(value)
    return dict(options)


def stock_plugins() -> set[str]:
    modules = pkgutil.iter_modules([os.path.join(folder, "plugins") for folder in tuned.__path__])
    names = (module.name.partition("plugin_")[2] for module in modules)
    return {name for name in names if name and name not in POLICIES}


def priority_of(unit: Unit) -> int:
    """An option before TuneD 2.23, and an attribute since."""
    priority = str(getattr(unit, "priority", None) or unit.options.get("priority", 0))
    if not priority.removeprefix("-").isdecimal():
        raise InputError(f"[{unit.name}] priority={quote(priority)}: write a whole number")
    return int(priority)


def section_of(unit: Any, plugin: str, devices: str | None, variables: Variables) -> Section:
    """Makes a Section of a profile's unit or its instance, and expands its options in place.

    After refusing a profile, TuneD applies the old one again with the new one's variables. The
    old one's options are the same objects as before, so this keeps them as they were.
    """
    options = _expanded(unit.options, variables)
    # TuneD takes these for itself, and would ignore them here. The policy reports them.
    taken = {name: getattr(unit, name) for name in _DEVICE_OPTIONS}
    taken["devices"] = None if devices == "*" else devices
    return Section(unit.name, plugin, {**options, **{k: v for k, v in taken.items() if v}})


def _is_started(unit: Unit, cpuinfo: str = "") -> bool:
    return unit.type in POLICIES and _is_active(unit, cpuinfo)


def _is_active(unit: Unit, cpuinfo: str) -> bool:
    """Decides as TuneD's unit manager does. A pattern that was not evaluated may match."""
    if not unit.enabled:
        return False
    if unit.cpuinfo_regex and not cpuinfo:
        cpuinfo = Path("/proc/cpuinfo").read_text()
    for pattern, text in ((unit.cpuinfo_regex, cpuinfo), (unit.uname_regex, " ".join(os.uname()))):
        try:
            if pattern and "${" not in pattern and not re.search(pattern, text, re.MULTILINE):
                return False
        except re.error as error:
            raise InputError(
                f"[{unit.name}] {quote(str(pattern))} is no regular expression: {error}"
            ) from None
    return True
