"""The things that a plan can want of a host. host/ has one driver for each kind."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tuned_epyc.machine.cpuset import CpuSet, pack, parse
from tuned_epyc.policy.pending import Cause, Pending
from tuned_epyc.policy.values import format_size

POOLS_SLICE = "epyc.slice"


def pool_slice(name: str) -> str:
    return f"epyc-{name}.slice"


def is_pool_slice(unit: str) -> bool:
    return unit.startswith("epyc-")


def is_own_slice(unit: str) -> bool:
    return unit == POOLS_SLICE or is_pool_slice(unit)


@dataclass(frozen=True)
class Setting:
    """Its fields are stored with the applied plan: str, int, bool, CpuSet or a tuple of str.

    Give a new field a default, so that the plan of an earlier release still loads.
    """

    plugin: ClassVar[str]  # Its owner. A rollback keeps it if the next profile has this plugin.
    disturbed_by: ClassVar[Cause]  # It is written again after these. Else a change by hand stays.
    section: str
    reason: str

    @property
    def label(self) -> str:
        raise NotImplementedError

    @property
    def wanted(self) -> str:
        raise NotImplementedError

    @property
    def key(self) -> str:
        """The journal knows it by this. No two settings of a plan share one."""
        return self.label

    @property
    def files(self) -> tuple[str, ...]:
        """A stock section that writes one of these competes with it."""
        return ()

    def is_disturbed(self, pending: Pending) -> bool:
        """A setting that has a device is also disturbed by a reset of that device."""
        is_named = self.key in pending.keys or getattr(self, "device", None) in pending.devices
        return is_named or bool(pending.causes & (self.disturbed_by | Cause.APPLY))

    def differs_from(self, before: Setting | None) -> bool:
        return self != before


@dataclass(frozen=True)
class Knob(Setting):
    """A number or a word in the first of these files that the kernel has."""

    plugin = "epyc_numa"
    disturbed_by = Cause.NONE
    name: str
    paths: tuple[str, ...]
    value: str
    foreign_bits: int  # They mean something else, and stay as they are.
    optional: bool  # A kernel without the file already behaves as wanted.

    @property
    def label(self) -> str:
        return self.name

    @property
    def wanted(self) -> str:
        return self.value

    @property
    def files(self) -> tuple[str, ...]:
        return self.paths

    def is_met_by(self, actual: str) -> bool:
        return own_part(actual, self.foreign_bits) == self.value


@dataclass(frozen=True)
class QuietKnob(Knob):
    plugin = "epyc_partition"
    disturbed_by = Cause.NONE


def own_part(value: str, foreign_bits: int) -> str:
    return str(int(value) & ~foreign_bits) if value.isdecimal() else value


@dataclass(frozen=True)
class Hugepages(Setting):
    plugin = "epyc_hugepages"
    disturbed_by = Cause.NONE
    node: int
    size: int
    count: int
    keep_free: int
    node_memory: int = 0  # A share was taken of this size.

    @property
    def label(self) -> str:
        return f"{format_size(self.size)} pages on node {self.node}"

    @property
    def wanted(self) -> str:
        return str(self.count)

    @property
    def key(self) -> str:
        return f"{self.node} {self.size}"

    @property
    def files(self) -> tuple[str, ...]:
        folders = f"/sys/devices/system/node/node{self.node}", "/sys/kernel/mm"
        return (
            *(f"{f}/hugepages/hugepages-{self.size >> 10}kB/nr_hugepages" for f in folders),
            "/proc/sys/vm/nr_hugepages",
            "/proc/sys/vm/nr_hugepages_mempolicy",
        )

    def differs_from(self, before: Setting | None) -> bool:
        return not isinstance(before, Hugepages) or self.count != before.count


@dataclass(frozen=True)
class Route(Setting):
    plugin = "epyc_irq"
    # The kernel and some drivers reset affinities at CPU hotplug, and at a reset of the device.
    disturbed_by = Cause.CPU_HOTPLUG | Cause.IRQBALANCE_START
    device: str
    device_name: str
    vector: str
    irq: int
    name: str
    cpus: CpuSet
    allowed: CpuSet  # Those of its node, which it is spread over.
    fallback: CpuSet  # Those of every node, for when no vector is free there.
    spread: bool
    managed: bool = False
    # Its interrupt count when it was routed, if the kernel had not finished the move by then.
    pending_at: int = -1

    @property
    def label(self) -> str:
        return f"IRQ {self.irq} ({self.name})"

    @property
    def wanted(self) -> str:
        return "kernel-managed" if self.managed else pack(self.cpus)

    @property
    def key(self) -> str:
        return self.key_of(self.device, self.vector)

    @staticmethod
    def key_of(device: str, vector: str) -> str:
        return f"{device} {vector}"

    def differs_from(self, before: Setting | None) -> bool:
        return not isinstance(before, Route) or (self.irq, self.cpus) != (before.irq, before.cpus)


@dataclass(frozen=True)
class TransmitMaps(Setting):
    """Each transmit queue of a link serves these CPUs."""

    plugin = "epyc_irq"
    disturbed_by = Cause.CPU_HOTPLUG
    device: str
    link: str
    ifindex: int
    maps: tuple[str, ...]
    senders: CpuSet  # All the CPUs that are to have a queue, online or not.

    @property
    def label(self) -> str:
        return f"XPS maps of {self.link}"

    @property
    def wanted(self) -> str:
        return f"{len(self.maps)} beside their IRQs"

    @property
    def key(self) -> str:
        return f"xps {self.ifindex} {len(self.maps)}"

    @property
    def files(self) -> tuple[str, ...]:
        return (f"/sys/class/net/{self.link}/queues/tx-0/xps_cpus",)


@dataclass(frozen=True)
class Queues(Setting):
    """A link has this many channels. A change restarts it, so one made by hand stays."""

    plugin = "epyc_irq"
    disturbed_by = Cause.NONE

    address: str
    link: str
    ifindex: int
    count: int
    is_exact: bool  # Otherwise as many as the card has will do.

    @property
    def label(self) -> str:
        return f"queues of {self.link}"

    @property
    def wanted(self) -> str:
        return str(self.count)

    @property
    def key(self) -> str:
        return f"queues {self.ifindex}"

    def differs_from(self, before: Setting | None) -> bool:
        return not isinstance(before, Queues) or self.count != before.count


@dataclass(frozen=True)
class NapiThreads(Setting):
    """The NAPI threads of a link run on the CPUs of its receive queues' IRQs."""

    plugin = "epyc_irq"
    disturbed_by = Cause.CPU_HOTPLUG | Cause.CPUSET_CHANGE | Cause.NEW_KERNEL_THREAD
    device: str
    link: str
    queues: tuple[str, ...]

    @property
    def label(self) -> str:
        return f"NAPI threads of {self.link}"

    @property
    def wanted(self) -> str:
        return pack(parse(",".join(self.queues)))


@dataclass(frozen=True)
class SuspendedIrqbalance(Setting):
    plugin = "epyc_irq"
    disturbed_by = Cause.IRQBALANCE_START

    @property
    def label(self) -> str:
        return "irqbalance"

    @property
    def wanted(self) -> str:
        return "suspended"


@dataclass(frozen=True)
class CpuSetting(Setting):
    plugin = "epyc_partition"
    name: str
    cpus: CpuSet

    @property
    def label(self) -> str:
        return self.name

    @property
    def wanted(self) -> str:
        return pack(self.cpus)


@dataclass(frozen=True)
class DeadlineServer(CpuSetting):
    """The kernel's server of this name gives ordinary tasks no time of their own on these CPUs."""

    disturbed_by = Cause.CPU_HOTPLUG

    @property
    def label(self) -> str:
        return f"{self.name} of CPUs {pack(self.cpus)}"

    @property
    def wanted(self) -> str:
        return "0"


@dataclass(frozen=True)
class Unwatched(CpuSetting):
    """The lockup watchdog leaves these CPUs alone."""

    disturbed_by = Cause.NONE

    @property
    def wanted(self) -> str:
        return f"off on CPUs {pack(self.cpus)}"

    @property
    def files(self) -> tuple[str, ...]:
        return ("/proc/sys/kernel/watchdog_cpumask",)


@dataclass(frozen=True)
class CpuMask(CpuSetting):
    """A hexadecimal mask in a kernel file."""

    disturbed_by = Cause.NONE
    path: str

    @property
    def files(self) -> tuple[str, ...]:
        return (self.path,)

    @property
    def key(self) -> str:
        return self.path


@dataclass(frozen=True)
class KernelThreads(CpuSetting):
    """Every kernel thread that can be moved runs within these CPUs."""

    disturbed_by = Cause.CPU_HOTPLUG | Cause.CPUSET_CHANGE | Cause.NEW_KERNEL_THREAD
    except_napi_of: tuple[str, ...] = ()  # The threads of these links follow their IRQs instead.


@dataclass(frozen=True)
class Slice(CpuSetting):
    """The systemd slice of this name has exactly these CPUs, and these nodes if any are given."""

    disturbed_by = Cause.CPU_HOTPLUG | Cause.CPUSET_CHANGE | Cause.NEW_PIN
    nodes: CpuSet
    # As the kernel names it: root has a load balancer of its own, and isolated has none.
    partition: str = "member"

    @property
    def wanted(self) -> str:
        memory = f", memory of nodes {pack(self.nodes)}" if self.nodes else ""
        return pack(self.cpus) + memory + (", not balanced" if self.partition == "isolated" else "")


@dataclass(frozen=True)
class Confinement(CpuSetting):
    """Every process outside the pools runs within these CPUs."""

    disturbed_by = Cause.CPU_HOTPLUG | Cause.CPUSET_CHANGE

    pool_homes: tuple[str, ...] = ()  # These top-level slices are pools too.


@dataclass(frozen=True)
class Eviction(CpuSetting):
    """Every process outside the pools runs within these CPUs, unless its owner has pinned it."""

    disturbed_by = Cause.CPU_HOTPLUG | Cause.CPUSET_CHANGE | Cause.UNIT_CHANGE


@dataclass(frozen=True)
class Inheritance(CpuSetting):
    """A new service outside the pools gets the CPUAffinity= of system.conf."""

    disturbed_by = Cause.UNIT_CHANGE


@dataclass(frozen=True)
class PoolService(CpuSetting):
    """The service of this name starts in a pool's slice. A template stands for its instances."""

    disturbed_by = Cause.CPU_HOTPLUG | Cause.CPUSET_CHANGE | Cause.UNIT_CHANGE

    pool: str
    slice: str
    drop_in_for: str  # Its own name, or that of its template.
    is_memory_bound: bool

    @property
    def wanted(self) -> str:
        return f"pool {self.pool}"


@dataclass(frozen=True)
class Power(CpuSetting):
    """Each value is as the kernel's file has it. An empty one is left alone."""

    plugin = "epyc_power"
    disturbed_by = Cause.CPU_HOTPLUG

    summary: str
    wake: str = ""
    governor: str = ""
    epp: str = ""
    boost: str = ""
    min_freq: str = ""
    max_freq: str = ""

    @property
    def label(self) -> str:
        return f"power of CPUs {pack(self.cpus)}"

    @property
    def wanted(self) -> str:
        return self.summary


@dataclass(frozen=True)
class CacheShare(CpuSetting):
    """These CPUs form a resctrl group. With no limit it only counts what they use."""

    plugin = "epyc_cache"
    disturbed_by = Cause.CPU_HOTPLUG

    summary: str
    percent: str = ""  # Of each of its L3s. So is the size.
    size: int = 0
    is_exclusive: bool = False
    steps: int = 0  # Each L3 may draw this many eighths of a GB/s.

    @property
    def label(self) -> str:
        return f"cache of CPUs {pack(self.cpus)}"

    @property
    def wanted(self) -> str:
        return self.summary

    @property
    def key(self) -> str:
        return self.name

    @property
    def limits_l3(self) -> bool:
        return bool(self.percent or self.size)


@dataclass(frozen=True)
class BootArguments(Setting):
    """The stock bootloader plugin writes them. Ours only checks the running kernel."""

    plugin = "epyc_partition"
    disturbed_by = Cause.NONE
    words: tuple[str, ...]

    @property
    def label(self) -> str:
        return "kernel arguments"

    @property
    def wanted(self) -> str:
        return " ".join(self.words)
