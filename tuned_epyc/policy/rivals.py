"""Names the options of stock sections that set something which one of our sections owns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from tuned_epyc.policy.plan import Remark, Section
from tuned_epyc.policy.settings import (
    CpuMask,
    Eviction,
    Hugepages,
    KernelThreads,
    Power,
    Queues,
    Route,
    Setting,
    Slice,
    SuspendedIrqbalance,
)

_Kinds = tuple[type[Setting], ...]

# By stock plugin, and a glob of its options.
_OPTIONS: dict[tuple[str, str], _Kinds] = {
    ("scheduler", "isolated_cores"): (Route, CpuMask, KernelThreads, Eviction),
    ("scheduler", "cgroup_for_isolated_cores"): (Slice,),
    ("irq", "affinity"): (Route, CpuMask),
    ("irqbalance", "banned_cpus"): (SuspendedIrqbalance,),
    ("service", "service.irqbalance*"): (SuspendedIrqbalance,),
    ("net", "channels"): (Queues,),
    ("cpu", "governor"): (Power,),
    ("systemd", "cpu_affinity"): (Slice,),
}
_KERNEL_ARGUMENTS: dict[str, _Kinds] = {
    "isolcpus": (Slice,),
    "nohz_full": (Slice,),
    "rcu_nocbs": (Slice,),
    "irqaffinity": (CpuMask,),
    "workqueue.unbound_cpus": (CpuMask,),
    "hugepages": (Hugepages,),
}
PLUGINS = frozenset({"sysctl", "sysfs", "bootloader", "vm", *(plugin for plugin, _ in _OPTIONS)})


def find(stock: Sequence[Section], settings: Sequence[Setting]) -> Iterator[Remark]:
    # One IRQ speaks for all.
    distinct = {(type(setting), setting.files): setting for setting in reversed(settings)}
    for section in stock:
        for option, value in section.options.items():
            what, kinds, glob = _reach(section.plugin, option, value)
            for setting in reversed(distinct.values()) if value.strip() else ():
                if isinstance(setting, kinds) or any(fnmatchcase(f, glob) for f in setting.files):
                    label = "the IRQs" if isinstance(setting, Route) else setting.label
                    owner = f"[{setting.section}] for {label}"
                    yield Remark(section.name, f"{what} competes with {owner}; keep one")
                    break
    yield from _second_thp_owners(stock)


def _reach(plugin: str, option: str, value: str) -> tuple[str, _Kinds, str]:
    """Gives a stock option's label, the kinds of setting it changes, and a glob of its files."""
    if plugin == "sysctl":
        return option, (), "/proc/sys/" + option.replace(".", "/")
    if plugin == "sysfs":
        return option, (), option.replace("/sys/bus/node/devices/", "/sys/devices/system/node/")
    if plugin == "scheduler" and option.startswith("numa_balancing_"):
        return option, (), f"/proc/sys/kernel/{option}"
    if plugin == "scheduler" and option == "default_irq_smp_affinity" and value != "ignore":
        return option, (), "/proc/irq/default_smp_affinity"
    if plugin == "bootloader" and option.startswith("cmdline") and not value.startswith("-"):
        names = (word.partition("=")[0] for word in value.removeprefix("+").split())
        found = [name for name in names if name in _KERNEL_ARGUMENTS]
        kinds = tuple(kind for name in found for kind in _KERNEL_ARGUMENTS[name])
        return f"{option} ({', '.join(found)})", kinds, ""
    rows = (
        kinds for (p, glob), kinds in _OPTIONS.items() if p == plugin and fnmatchcase(option, glob)
    )
    return option, next(rows, ()), ""


def _second_thp_owners(stock: Sequence[Section]) -> Iterator[Remark]:
    """epyc_thp works through a stock [vm] section, so a second such section is its rival."""
    owners = [
        (section.name, option, value)
        for section in stock
        for option, value in section.options.items()
        if section.plugin == "vm" and option.removesuffix("s") == "transparent_hugepage" and value
    ]
    ours = [value for name, _, value in owners if name == "vm.epyc"]
    for name, option, value in owners:
        if ours and value != ours[0]:
            yield Remark(name, f"{option} competes with epyc_thp; keep one")
