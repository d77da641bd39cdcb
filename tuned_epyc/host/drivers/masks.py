"""Writes the CPU masks that new IRQs and unbound workqueues get."""

from __future__ import annotations

import contextlib

from tuned_epyc.host.drivers.base import Context, Finding, ValueDriver
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet, pack
from tuned_epyc.machine.devices import affinity_file, default_on_node
from tuned_epyc.policy.partition import DEFAULT_IRQ_MASK
from tuned_epyc.policy.settings import CpuMask


class MaskDriver(ValueDriver[CpuMask]):
    """An IRQ that was born under our default mask follows it, if no section has moved that IRQ."""

    name = "masks"
    handles = (CpuMask,)
    other_parts = ("older_irqs",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # These had such a mask before we set the default, so they do not owe it to us.
        self._older = context.journal_of(self, "older_irqs")

    def snapshot(self, setting: CpuMask) -> str:
        if setting.path == DEFAULT_IRQ_MASK:
            self._older.replace({str(irq): None for irq in self._followers(setting.cpus)})
        return self._read(setting.path)

    def write(self, setting: CpuMask) -> None:
        self._set(setting.path, cpuset.mask(setting.cpus))

    def restore(self, key: str, original: str) -> None:
        self._set(key, original)
        if key == DEFAULT_IRQ_MASK:
            self._older.forget(self._older.originals)

    def check(self, setting: CpuMask) -> Finding:
        actual = cpuset.parse_mask(self.host.read(setting.path))
        holds = actual & self.context.online == setting.cpus & self.context.online
        return Finding.of(setting, holds, pack(actual))

    def _read(self, path: str) -> str:
        """From Linux 6.8 on, the workqueues' mask leaves out isolated partitions."""
        return self.host.get(f"{path}_requested") or self.host.read(path)

    def _set(self, path: str, mask: str) -> None:
        old, new = cpuset.parse_mask(self._read(path)), cpuset.parse_mask(mask)
        if old == new:
            return
        if path == DEFAULT_IRQ_MASK and old != cpuset.parse_mask(self.originals[path]):
            for irq, is_local in self._followers(old).items():
                cpus = default_on_node(self.host, irq, new) if is_local else new
                with contextlib.suppress(OSError):  # The kernel manages it, or it has gone.
                    if str(irq) not in self._older.originals:
                        self.host.write(affinity_file(irq), pack(cpus))
        self.host.write(path, mask)

    def _followers(self, default: CpuSet) -> dict[int, bool]:
        """Gives the IRQs that have this default, and whether each has only its node's part."""
        masks = {irq: self.host.cpus(affinity_file(irq)) for irq in self.host.numbered("/proc/irq")}
        return {
            irq: cpus != default
            for irq, cpus in masks.items()
            if cpus == default
            or (cpus < default and cpus == default_on_node(self.host, irq, default))
        }
