"""epyc_power: how fast each CPU runs, and how deeply it may sleep.

The kernel takes the stricter of a CPU's wake-up limit and the global one, and stock verify would
fail over a pool's governor. So this plugin also sets what [cpu] asks for, on all other CPUs.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tuned_epyc.errors import ConflictError, FitError, InputError, some
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet, pack, union
from tuned_epyc.policy import selectors, values
from tuned_epyc.policy.draft import Draft
from tuned_epyc.policy.options import Option, Options
from tuned_epyc.policy.plan import Section
from tuned_epyc.policy.settings import Power

STOCK_OPTIONS = (
    "force_latency",
    "pm_qos_resume_latency_us",
    "governor",
    "energy_performance_preference",
    "boost",
)
NO_LIMIT, _POLL = "0", "n/a"  # The kernel's words, which are the other way round for [cpu].
_MOST_MICROSECONDS = 2_000_000_000


class Scaling(NamedTuple):
    """One cpufreq policy offers these. Frequencies are in kHz."""

    cpus: CpuSet
    governors: tuple[str, ...]
    preferences: tuple[str, ...]
    lowest: int
    top: int
    steps: tuple[int, ...] = ()  # acpi-cpufreq has only these.
    has_boost: bool = False


class Hardware(NamedTuple):
    scaling: Mapping[int, Scaling]  # By CPU.
    idle_states: Sequence[tuple[str, int]]  # The name of each, and its wake-up in microseconds.


class Frequency(NamedTuple):
    text: str
    kilohertz: int = 0
    percent: str = ""


def _parse_wake(text: str) -> str:
    if text.lower() in ("any", "poll"):
        return NO_LIMIT if text.lower() == "any" else _POLL
    advice = "write a time from 1us to 2000s, such as 2us, or poll or any"
    units = {"us": 1, "\u00b5s": 1, "\u03bcs": 1, "ms": 1000, "s": 1_000_000}
    if not 0 < (microseconds := values.quantity(text, units, advice)) <= _MOST_MICROSECONDS:
        raise InputError(advice)
    return str(microseconds)


def _parse_word(text: str) -> str:
    if not re.fullmatch(r"\w{1,32}", text := text.lower().replace("-", "_"), re.ASCII):
        raise InputError("write one word, as the kernel names it, such as performance")
    return text


def _parse_frequency(text: str) -> Frequency:
    if text.endswith("%"):
        return Frequency(text, percent=values.percentage(text))
    advice = "write a frequency such as 2.4GHz or 2400MHz, or a share such as 60%"
    if not (khz := values.quantity(text, {"ghz": 1_000_000, "mhz": 1000, "khz": 1}, advice)):
        raise InputError(advice)
    return Frequency(text, khz)


CPUS = Option("cpus", selectors.parse, "", "The CPUs that it is for: a selector, such as pool:db")
WAKE = Option("wake", _parse_wake, "", "The longest wake-up allowed (2us), poll, or any")
GOVERNOR = Option("governor", _parse_word, "", "The cpufreq governor")
EPP = Option("epp", _parse_word, "", "The energy preference of amd-pstate in active mode")
BOOST = Option("boost", values.switch, "", "on or off: run above the base frequency")
MIN_FREQ = Option("min_freq", _parse_frequency, "", "2.4GHz, or a share of the top frequency")
MAX_FREQ = Option("max_freq", _parse_frequency, "", "2.4GHz, or a share of the top frequency")
_SCALING_OPTIONS: tuple[Option[Any], ...] = (GOVERNOR, EPP, BOOST, MIN_FREQ, MAX_FREQ)
OPTIONS: tuple[Option[Any], ...] = (CPUS, WAKE, *_SCALING_OPTIONS)


def plan(draft: Draft, sections: Sequence[Options]) -> None:
    """A machine from a file has no hardware, so its values are shown as they are written."""
    hardware: Hardware | None = draft.facts.surveys.get(Power.plugin)
    wanted = dict(_stock_values(draft, hardware))
    for options, cpus in draft.claims(sections, CPUS):
        _note_other_siblings(draft, options.section, cpus)
        with draft.reporting(options.section):
            own = {cpu: _own_values(options, hardware, cpu, cpus) for cpu in sorted(cpus)}
            for cpu, chosen in own.items():
                wanted[cpu] = options.section, _merged(wanted.get(cpu, ("", {}))[1], chosen)
    alike = defaultdict(set)
    for cpu, (section, chosen) in wanted.items():
        if chosen:
            alike[section, tuple(sorted(chosen.items()))].add(cpu)
    ours = {options.section for options in sections}
    for (section, pairs), members in sorted(alike.items(), key=lambda item: min(item[1])):
        reason = f"[{section}]" if section in ours else f"as [{section}] asks"
        summary = ", ".join(describe(name, value) for name, value in pairs)
        draft.settings.append(
            Power(section, reason, "power", frozenset(members), summary, **dict(pairs))
        )


def describe(name: str, value: str) -> str:
    if name == "wake":
        value = {NO_LIMIT: "any", _POLL: "poll"}.get(value, f"{value}us")
    elif name == "boost":
        value = "on" if value == "1" else "off"
    elif name.endswith("_freq") and value.isdecimal():
        value = f"{int(value) / 1e6:.3g}GHz"
    return f"{name}={value}"


def _note_other_siblings(draft: Draft, section: str, cpus: CpuSet) -> None:
    if others := union(core for core in draft.machine.cores if not core.isdisjoint(cpus)) - cpus:
        message = "a core follows the more demanding of its threads, so name whole cores"
        draft.note(section, f"CPUs {pack(others)} share its cores; {message}")


def _merged(stock: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """The performance governor allows no other preference, so an inherited value gives way."""
    merged = {**stock, **own}
    if "governor" not in own and own.get("epp", "performance") != "performance":
        merged["governor"] = "powersave"
    elif "epp" not in own and merged.get("governor") == "performance":
        merged.pop("epp", None)
    return merged


def _own_values(
    options: Options, hardware: Hardware | None, cpu: int, cpus: CpuSet
) -> dict[str, str]:
    given = {o.name: value for o in _SCALING_OPTIONS if (value := options.get(o)) is not None}
    if given.get("governor") == "performance" and given.get("epp", "performance") != "performance":
        raise ConflictError("the performance governor allows no other epp; use governor=powersave")
    scaling = _scaling_of(hardware, cpu, cpus, [*given]) if hardware and given else None
    chosen = {"wake": wake} if (wake := options.get(WAKE)) else {}
    for name, value in given.items():
        try:
            chosen[name] = _kernel_value(name, value, scaling)
        except FitError as error:
            raise error.about(
                f"{name}={getattr(value, 'text', value)}" if name != "boost" else name
            ) from None
    limits = [chosen.get(name, "") for name in ("min_freq", "max_freq")]
    if all(map(str.isdecimal, limits)) and int(limits[0]) > int(limits[1]):
        found = ", ".join(map(describe, ("min_freq", "max_freq"), limits))
        raise FitError(f"on these CPUs that gives {found}; lower min_freq")
    return chosen


def _scaling_of(hardware: Hardware, cpu: int, cpus: CpuSet, names: Sequence[str]) -> Scaling:
    if not (scaling := hardware.scaling.get(cpu)):
        raise FitError(
            f"{some(names)}: CPU {cpu} has no cpufreq driver; let the OS control P-states in "
            "firmware, or remove that"
        )
    if others := scaling.cpus - cpus:
        raise FitError(
            f"{some(names)}: CPU {cpu} shares its frequency with {pack(others)}; name them all"
        )
    return scaling


def _kernel_value(name: str, value: object, scaling: Scaling | None) -> str:
    if isinstance(value, Frequency):
        return (
            str(_kilohertz(value, scaling, is_floor=name == "min_freq")) if scaling else value.text
        )
    if isinstance(value, bool):
        if scaling and not scaling.has_boost:
            raise FitError("it needs a boost file for each CPU, and the host's boost on; remove it")
        return str(int(value))
    if scaling and name == "epp" and not scaling.preferences:
        raise FitError("it needs amd-pstate in active mode; boot with amd_pstate=active")
    if scaling and not _offers(scaling, name, str(value)):
        raise FitError(
            f"write one of {some(scaling.preferences if name == 'epp' else scaling.governors)}"
        )
    return str(value)


def _offers(scaling: Scaling, name: str, word: str) -> bool:
    if name == "governor":
        return word in scaling.governors
    is_number = word.isdecimal() and len(word) <= 3 and int(word) < 256  # From Linux 7.3 on.
    return bool(scaling.preferences) and (is_number or word in scaling.preferences)


def _kilohertz(frequency: Frequency, scaling: Scaling, *, is_floor: bool) -> int:
    asked = frequency.kilohertz or max(
        scaling.lowest, values.share_of(frequency.percent, scaling.top)
    )
    if asked > scaling.top if is_floor else asked < scaling.lowest:
        span = f"{scaling.lowest / 1e6:.3g}GHz to {scaling.top / 1e6:.3g}GHz"
        raise FitError(f"these CPUs run at {span}; write a frequency in that range")
    asked = min(max(asked, scaling.lowest), scaling.top)
    if is_floor:
        return min((step for step in scaling.steps if step >= asked), default=asked)
    return max((step for step in scaling.steps if step <= asked), default=asked)


def _stock_values(
    draft: Draft, hardware: Hardware | None
) -> Iterator[tuple[int, tuple[str, dict[str, str]]]]:
    """Gives each CPU the values of the first [cpu] section that matches it, as TuneD does."""
    if not draft.taken_over:
        return
    first, states, taken = draft.taken_over[0], hardware.idle_states if hardware else (), NO_CPUS
    everywhere = _stock_latency(first.options.get("force_latency", ""), states)
    for section in (*draft.taken_over, first._replace(options={})):
        cpus = frozenset(c for c in draft.machine.cpus - taken if _has_device(section, f"cpu{c}"))
        own = _stock_latency(section.options.get("pm_qos_resume_latency_us", ""), states)
        limits = [_POLL if everywhere == "0" else everywhere, own]
        wake = min(filter(None, limits), key=_strictness, default="")
        for cpu in cpus:
            scaling = hardware.scaling.get(cpu) if hardware else None
            found = {"wake": wake, **(_stock_scaling(section.options, scaling) if scaling else {})}
            yield cpu, (section.name, {name: value for name, value in found.items() if value})
        taken |= cpus


def _strictness(wake: str) -> int:
    return 0 if wake == _POLL else int(wake) or _MOST_MICROSECONDS


def _has_device(section: Section, name: str) -> bool:
    rules = section.options.get("devices", "").replace(",", " ").split()
    wanted = [rule for rule in rules if not rule.startswith("!")] or ["*"]
    unwanted = [rule[1:] for rule in rules if rule.startswith("!")]
    return any(fnmatchcase(name, r) for r in wanted) and not any(
        fnmatchcase(name, r) for r in unwanted
    )


def _stock_latency(text: str, states: Sequence[tuple[str, int]]) -> str:
    """The first choice that this host has counts, as in cstate.id_no_zero:1|3."""
    for choice in map(str.strip, text.split("|")):
        if choice == _POLL or re.fullmatch("[0-9]{1,9}", choice):
            return choice if choice == _POLL else str(int(choice))
        if choice.lower() == "none":
            break
        if match := re.fullmatch(r"cstate\.(id|name)(_no_zero)?:(.*)", choice):
            for number, (name, latency) in enumerate(states):
                if match[3] == (str(number) if match[1] == "id" else name) and (
                    latency or not match[2]
                ):
                    return str(latency)
    return ""


def _stock_scaling(options: Mapping[str, str], scaling: Scaling) -> dict[str, str]:
    def first_offered(name: str, option: str) -> str:
        words = map(str.strip, options.get(option, "").split("|"))
        return next((word for word in words if _offers(scaling, name, word)), "")

    governor = first_offered("governor", "governor")
    epp = "" if governor == "performance" else first_offered("epp", "energy_performance_preference")
    boost = options.get("boost", "").strip().lower()[:1] if scaling.has_boost else ""
    is_on = "" if not boost else "1" if boost in "1yt" else "0"
    return {"governor": governor, "epp": epp, "boost": is_on}
