"""The affinity of device interrupts."""

from __future__ import annotations

import errno
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tuned_epyc.errors import HostError
from tuned_epyc.host import cgroups, irq_threads, tasks
from tuned_epyc.host.drivers.base import Context, Finding, State, ValueDriver
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.machine.devices import PLATFORM, affinity_file, default_on_node, read_irqs
from tuned_epyc.machine.model import Irq
from tuned_epyc.machine.source import read_machine
from tuned_epyc.policy.partition import DEFAULT_IRQ_MASK
from tuned_epyc.policy.settings import Route

# Without interrupt remapping a move waits for an interrupt, or for a burst of them if an earlier
# move is unfinished. Only after that does a wrong CPU prove that the kernel chose it.
_INTERRUPTS_TO_MOVE = 64
# Journal entries that stand for a mask.
_DEFAULT, _LOCAL_DEFAULT = "default", "default on its node"


class IrqDriver(ValueDriver[Route]):
    name = "irqs"
    handles = (Route,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._full: set[int] = set()
        self._overflow = Counter[int]()

    def apply(self, settings: Sequence[Route]) -> list[Route]:
        with self.attempt("epyc_irq", "stop irqbalance"):
            self.context.systemd.wait()
        return super().apply([route for route in settings if not route.managed])

    def snapshot(self, setting: Route) -> str:
        """An IRQ that has a narrowed default mask is to get the default of the rollback's day."""
        actual = self._requested(setting.irq)
        if not self.context.online <= self._default:
            for word in (_DEFAULT, _LOCAL_DEFAULT):
                if actual == self._resolve(word, setting.irq):
                    return word
        return pack(actual)

    def _resolve(self, original: str, irq: int) -> CpuSet:
        if original == _LOCAL_DEFAULT:
            return default_on_node(self.host, irq, self._default)
        return self._default if original == _DEFAULT else self.context.restorable(original)

    def write(self, setting: Route) -> Route:
        route = setting
        try:
            if self._requested(route.irq) != route.cpus:
                route = self._write_where_it_fits(route)
            elif route.pending_at >= 0:
                irq_threads.bring_along(self.host, route.irq, self._threads.get(route.irq, ()))
                return route
        except OSError as error:
            if not self._is_fixed(route.irq, error):
                raise
            return replace(route, managed=True)
        irq_threads.bring_along(self.host, route.irq, self._threads.get(route.irq, ()))
        return replace(route, pending_at=self._count(route.irq) if self._is_moving(route) else -1)

    def stale(self, kept: Sequence[Route]) -> dict[str, Any]:
        """While we route, an IRQ whose link is down keeps its place and its original."""
        stale = super().stale(kept)
        idle = {key for key in stale if kept and (irq := self._find(key)) and not irq.name}
        return {key: original for key, original in stale.items() if key not in idle}

    def restore(self, key: str, original: str) -> None:
        if not (irq := self._find(key)) or irq.managed:
            return
        cpus = self._resolve(original, irq.number)
        try:
            if self._requested(irq.number) != cpus:
                self._set(irq.number, cpus)
                irq_threads.bring_along(self.host, irq.number, self._threads.get(irq.number, ()))
            # A move that was still waiting when the link went down outlives any write.
            if not irq.name and self._requested(irq.number) != cpus:
                raise HostError("its link is down; bring it up, and run tuned-epyc restore")
        except OSError as error:
            if error.errno != errno.ENOENT and not self._is_fixed(irq.number, error):
                raise
            return
        if original not in (_DEFAULT, _LOCAL_DEFAULT):
            self.context.wait_for_offline(cpuset.parse(original) - cpus)

    def value_of(self, key: str) -> str:
        return self.host.get(affinity_file(irq.number)) if (irq := self._find(key)) else ""

    def check(self, setting: Route) -> Finding:
        actual = self._requested(setting.irq)
        threads = irq_threads.cpus_of(self.host, self._threads.get(setting.irq, ()))
        if setting.managed:
            cause = "the kernel manages its affinity"
            if threads and threads.isdisjoint(actual):
                cause += f"; its thread is on CPUs {pack(threads)}, and cannot be put beside it"
            return Finding(setting, State.FIXED, pack(actual), cause)
        if actual & self.context.online != setting.cpus & self.context.online:
            return Finding.of(setting, False, pack(actual))
        outside = self._delivered_outside(setting)
        if not outside and threads <= setting.cpus:
            return Finding(setting, State.OK, pack(actual))
        has_had_time = self._count(setting.irq) > max(setting.pending_at, 0) + _INTERRUPTS_TO_MOVE
        if not threads <= setting.cpus and (has_had_time or self._can_move_threads(setting)):
            return Finding.of(setting, False, pack(threads), "its thread may run on those CPUs")
        if outside and has_had_time:
            cause = f"the kernel delivers it outside {pack(actual)}, which may have no free vector"
            return Finding.of(setting, False, pack(outside), cause)
        return Finding(setting, State.OK, pack(actual))

    def _write_where_it_fits(self, route: Route) -> Route:
        cpus = route.cpus
        while True:
            try:
                self._set(route.irq, cpus)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
            else:
                return replace(route, cpus=cpus)
            self._full |= cpus
            if not (others := route.allowed - self._full or route.fallback - self._full):
                raise HostError(f"CPUs {pack(route.fallback)} have no free vector; allow more CPUs")
            cpu = min(others, key=lambda cpu: (self._overflow[cpu], cpu))
            self._overflow[cpu] += 1
            cpus = frozenset([cpu])

    def _find(self, key: str) -> Irq | None:
        """A line of no PCI device is named for its handlers, which change. Its pin does not."""
        if key in self._irqs or not key.startswith(PLATFORM):
            return self._irqs.get(key)
        pin = key.rpartition(" ")[2]
        return next((irq for irq in read_irqs(self.host, [int(pin)]) if irq.vector == pin), None)

    def _is_fixed(self, irq: int, refusal: OSError) -> bool:
        """The kernel lets the file be opened, and refuses the write. A security policy does not.

        It says EIO before Linux 6.12, then EPERM. The chip of Intel's VMD says EINVAL.
        """
        if refusal.errno == errno.EINVAL:
            return "VMD" in self.host.get(f"/sys/kernel/irq/{irq}/chip_name")
        if refusal.errno == errno.EIO:  # So does an IRQ that is freed while its file is open.
            try:
                self._set(irq, self._requested(irq))
            except OSError as again:
                return again.errno == errno.EIO and again.filename is None
        return refusal.errno == errno.EPERM and refusal.filename is None

    def _set(self, irq: int, cpus: CpuSet) -> None:
        self.host.write(affinity_file(irq), pack(cpus))

    def _requested(self, irq: int) -> CpuSet:
        return cpuset.parse(self.host.read(affinity_file(irq)))

    def _is_moving(self, route: Route) -> bool:
        return route.irq in self._threads or bool(self._delivered_outside(route))

    def _can_move_threads(self, route: Route) -> bool:
        """Only the kernel moves a bound thread, or one into a partition, at the next interrupt."""
        threads = (tasks.read(self.host, thread) for thread in self._threads[route.irq])
        return bool(route.cpus & self._reachable) and all(t.is_movable for t in threads if t)

    def _delivered_outside(self, route: Route) -> CpuSet:
        return self.host.cpus(f"/proc/irq/{route.irq}/effective_affinity_list") - route.cpus

    def _count(self, irq: int) -> int:
        """On a very large machine the file is cut off at one page."""
        counts = self.host.get(f"/sys/kernel/irq/{irq}/per_cpu_count")
        return sum(map(int, counts.replace(",", " ").split()))

    @cached_property
    def _threads(self) -> dict[int, list[int]]:
        return irq_threads.by_irq(self.host)

    @cached_property
    def _reachable(self) -> CpuSet:
        """A kernel thread can be put on these CPUs."""
        return self.host.cpus(f"{cgroups.ROOT}/cpuset.cpus.effective") or self.context.online

    @cached_property
    def _default(self) -> CpuSet:
        return cpuset.parse_mask(self.host.read(DEFAULT_IRQ_MASK))

    @cached_property
    def _irqs(self) -> dict[str, Irq]:
        """Today's IRQ of each vector. An idle one has no name."""
        devices = read_machine(self.host).devices
        return {
            Route.key_of(device.address, irq.vector): irq
            for device in devices
            for irq in (*device.irqs, *device.idle_irqs)
        }
