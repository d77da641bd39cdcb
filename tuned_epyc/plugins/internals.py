"""Every use of TuneD's private parts is here, and missing() says which of them have gone.

TuneD tells a function nothing of the profile that it is loading, and a plugin nothing of the
other sections or of why it is being rolled back. All that is in the variables of calls that are
still running. Each user has a safe answer for when such a call is not found.
"""

from __future__ import annotations

import copy
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import cache
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

import tuned.profiles
from tuned import consts

from tuned_epyc.policy.plan import Remark


class Unit(Protocol):
    """TuneD's object for a section of a profile."""

    name: str
    type: str
    enabled: bool
    options: MutableMapping[str, str]
    devices: str
    devices_udev_regex: str | None
    cpuinfo_regex: str | None
    uname_regex: str | None


class Variables(Protocol):
    def expand(self, value: str) -> str: ...
    def expand_static(self, value: str) -> str: ...
    def get_env(self) -> Mapping[str, str]: ...


class LoadedProfile(Protocol):
    name: str
    options: Mapping[str, str]  # Those of [main].
    units: Mapping[str, Unit]


class LoadReport:
    """Carries what was found while a profile loaded to the plugins that will apply it."""

    def __init__(self) -> None:
        self.refusal = ""
        self.notes: list[Remark] = []
        self.variables: Mapping[str, str] = {}
        self.priorities: dict[str, int] = {}  # Older TuneD removes them before it starts plugins.
        self.taken_over: dict[str, dict[str, str]] = {}  # The options of [cpu], by section.


class Load(NamedTuple):
    """TuneD is loading this profile, and has merged its parts."""

    profile: LoadedProfile
    parts: Sequence[LoadedProfile]  # Parents come before their children.
    paths: Sequence[str]  # The files of the same parts, but children come first.
    read: Callable[[str], Mapping[str, Mapping[str, str]]]  # Gives a file's sections as written.

    @property
    def names(self) -> list[str]:
        return [os.path.basename(os.path.dirname(path)) for path in self.paths]

    def as_last_written(self, section: str) -> Mapping[str, str]:
        """Gives the section's lines in the file that was merged last."""
        order = {part.name: number for number, part in enumerate(self.parts)}
        files = sorted(zip(self.names, self.paths), key=lambda file: -order.get(file[0], 0))
        return next((own[section] for _, path in files if section in (own := self.read(path))), {})


class _Part(NamedTuple):
    module: str
    function: str
    names: tuple[str, ...]  # We use these variables and attributes of its code.
    loss: str


_CHECKS = "a wrong variable is not refused"
_KEEPING = "hugepages and pools are released and set up again"
_LOAD = _Part("profiles.loader", "load", ("final_profile", "profiles", "processed_files"), _CHECKS)
_DEFINE = _Part("profiles.variables", "add_from_cfg", ("cfg",), _CHECKS)
_APPLY = _Part("daemon.daemon", "_thread_code", ("_profile",), "stock sections are not checked")
_VERIFY = _Part("units.manager", "verify_tuning", (), "a wrong ${f:epyc_cpus} can pass verify")
_SWITCH = _Part(
    "daemon.controller", "_switch_profile", ("profile_name",), f"at a switch, {_KEEPING}"
)
_RELOAD = _Part("daemon.controller", "reload", (), f"at a reload, {_KEEPING}")
_DISABLE = _Part("daemon.controller", "disable", (), "tuned-adm off is taken for a stop")
_PLUGINS = "the plugins do not work"
_PARTS = (
    *(_LOAD, _DEFINE, _APPLY, _VERIFY, _SWITCH, _RELOAD, _DISABLE),
    _Part("profiles.loader", "_load_config_data", (), "a slip in enabled= turns a section off"),
    _Part("plugins.base", "__init__", ("_global_cfg", "_hardware_inventory"), _PLUGINS),
    _Part("plugins.base", "create_instance", ("_get_effective_options",), _PLUGINS),
    _Part("plugins.base", "_execute_all_non_device_commands", ("_variables",), _PLUGINS),
    _Part("plugins.instance.instance", "has_static_tuning", ("_has_static_tuning",), _PLUGINS),
)


def missing() -> list[str]:
    """Reads TuneD's code without running it, since the command may lack the daemon's modules."""
    return [
        f"this TuneD has changed {part.function} in tuned.{part.module}, so {part.loss}"
        for part in _PARTS
        if not any(
            code.co_name == part.function
            and {*part.names} <= {*code.co_varnames, *code.co_cellvars, *code.co_names}
            for code in _functions(part.module)
        )
    ]


@cache
def _functions(module: str) -> list[CodeType]:
    path = os.path.join(os.path.dirname(consts.__file__), *module.split(".")) + ".py"
    try:
        return list(_nested(SourceFileLoader(module, path).get_code(module)))
    except OSError:
        return []


def _nested(code: object) -> Iterator[CodeType]:
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from _nested(constant)


def load_in_progress() -> Load | None:
    call = _in_this_thread(_LOAD)
    if not call or not call.keys() >= {*_LOAD.names}:
        return None
    read: Any = getattr(call["self"], "_load_config_data", lambda _: {})
    return Load(call["final_profile"], call["profiles"], call["processed_files"], read)


def is_loading() -> bool:
    """It is true from the first include on, before the parts are merged."""
    return _in_this_thread(_LOAD) is not None


def variables_being_defined() -> tuple[Variables, MutableMapping[str, str]] | None:
    """Gives those so far, and the [variables] section that TuneD is working through."""
    call = _in_this_thread(_DEFINE)
    return (call["self"], call["cfg"]) if call and "cfg" in call else None


def profile_being_applied() -> LoadedProfile | None:
    call = _in_this_thread(_APPLY)
    return getattr(call["self"], "_profile", None) if call else None


def is_verifying() -> bool:
    return _in_this_thread(_VERIFY) is not None


def profile_being_switched_to() -> str | None:
    call = _in_any_thread(_SWITCH)
    return str(call["profile_name"]) if call and "profile_name" in call else None


def is_reloading() -> bool:
    return _in_any_thread(_RELOAD) is not None


def is_turning_off() -> bool:
    return _in_any_thread(_DISABLE) is not None


def is_full_rollback(rollback: bool | int) -> bool:
    """It is a bool before TuneD 2.21. The soft rollback is 1 since, which equals True."""
    return bool(rollback == getattr(consts, "ROLLBACK_FULL", True))


def report_of(profile: LoadedProfile) -> LoadReport:
    """It lives as long as the profile, which TuneD applies again after refusing another."""
    report: LoadReport = vars(profile.units).setdefault("epyc_report", LoadReport())
    return report


def variables_of(plugin: Any, instance: Any) -> Variables:
    """TuneD's pull request 759 moves them from the application to the profile."""
    variables: Variables = getattr(instance, "variables", None) or plugin._variables
    return variables


def define_unexpanded(variables: Variables, values: Mapping[str, str]) -> None:
    """TuneD cannot expand one value while it expands another. The copy shares its tables."""
    twin: Any = copy.copy(variables)
    twin.expand = str
    for name, value in values.items():
        twin.add_variable(name, value)


def load_profile(names: list[str], folders: Sequence[str], variables: Variables) -> LoadedProfile:
    """Loads into the caller's variables, whether TuneD's loader or its profiles own them."""
    profiles = tuned.profiles

    class Factory(profiles.Factory):  # type: ignore[name-defined,misc]
        def create(self, name: str, config: object, *own_variables: object) -> Any:
            return super().create(name, config, *(variables for _ in own_variables))

    owned = [variables] if "variables" in inspect.signature(profiles.Loader).parameters else []
    loader = profiles.Loader(
        profiles.Locator([*folders]), Factory(), profiles.Merger(), None, *owned
    )
    loaded: LoadedProfile = loader.load(names)
    return loaded


def function_arguments(base: type, name: str) -> list[object]:
    """TuneD 2.28 dropped the constructor's first argument. 0 allows any number of arguments."""
    return [name, 0] if "name" in inspect.signature(base).parameters else [0]


def runs_as_daemon(plugin: Any) -> bool:
    return bool(plugin._global_cfg.get_bool(consts.CFG_DAEMON, consts.CFG_DEF_DAEMON))


def keep_device_filter_small(plugin: Any) -> None:
    """TuneD adds a rule to its udev socket at each apply of [disk], and never removes one.

    After about 70 the kernel refuses more. That ends the tuning thread, and tuned-adm hangs.
    """
    if monitor := getattr(plugin._hardware_inventory, "_udev_monitor", None):
        vars(monitor).setdefault("filter_by", cache(monitor.filter_by))


def mark_static(instance: Any) -> None:
    """TuneD otherwise applies nothing, and passes verify."""
    instance._has_static_tuning = True
    instance._has_dynamic_tuning = False


def _in_this_thread(part: _Part) -> Mapping[str, Any] | None:
    return _locals_of(part, [sys._getframe()])


def _in_any_thread(part: _Part) -> Mapping[str, Any] | None:
    return _locals_of(part, sys._current_frames().values())


def _locals_of(part: _Part, stacks: Iterable[FrameType | None]) -> Mapping[str, Any] | None:
    """Gives the variables of the innermost such call."""
    wanted = part.function, f"tuned.{part.module}"
    for innermost in stacks:
        frame = innermost
        while frame:
            if (frame.f_code.co_name, frame.f_globals.get("__name__")) == wanted:
                return dict(frame.f_locals)
            frame = frame.f_back
    return None
