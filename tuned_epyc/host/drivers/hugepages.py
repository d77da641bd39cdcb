"""Per-node hugepage pools. The kernel reports success for a short grant, so all is read back."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from tuned_epyc.errors import HostError
from tuned_epyc.host.drivers.base import Context, Finding, ValueDriver
from tuned_epyc.machine import memory
from tuned_epyc.machine.tree import NODE_FOLDER
from tuned_epyc.policy.hugepages import LEAST_KEPT_FREE
from tuned_epyc.policy.settings import Hugepages
from tuned_epyc.policy.values import format_size

# For all pools together. TuneD's clients wait 40 s for a call, and systemd 90 s for its start.
SECONDS = 25
# What is left goes on in rounds, since verify, rollback and hotplug wait for each.
SECONDS_A_ROUND = 2
COMPACTIONS = 3
# A write blocks until it is done. Steps keep the deadline and the headroom in sight.
STEP_BYTES = 4 << 30

_ADVICE = "if that stays so, memory is fragmented or in use: add epyc-boot, and reboot"


def by_pool(originals: Mapping[str, int]) -> dict[tuple[int, int], int]:
    """Journal entries by node and page size."""
    return {(int(key.split()[0]), int(key.split()[1])): n for key, n in originals.items()}


class HugepageDriver(ValueDriver[Hugepages]):
    name = "hugepages"
    handles = (Hugepages,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._deadline = time.monotonic() + (SECONDS_A_ROUND if context.is_update else SECONDS)
        self._has_grown = False

    def snapshot(self, setting: Hugepages) -> int:
        return self._count(setting.node, setting.size)

    def apply(self, settings: Sequence[Hugepages]) -> list[Hugepages]:
        """Shrinking makes room, and large pages need the unbroken memory first."""
        in_order = sorted(settings, key=lambda s: (s.count > self._count(s.node, s.size), -s.size))
        return super().apply(in_order)

    def write(self, setting: Hugepages) -> None:
        self._resize(setting.node, setting.size, setting.count, setting.keep_free)
        if (finding := self.check(setting)).passes:
            return
        if self._has_time() or not self._has_grown:
            self.note(setting.section, finding.cause)
            return
        self.context.unfinished.append(setting.key)
        if not self.context.is_update:
            self.note(setting.section, f"{self._progress(setting)} so far")

    def _has_time(self) -> bool:
        """A round lasts until it gains a page or gives up: one compaction can outlast it."""
        is_fruitless_round = self.context.is_update and not self._has_grown
        return is_fruitless_round or time.monotonic() < self._deadline

    def release(self, kept: Sequence[Hugepages]) -> None:
        """Every node gives up its free pages first.

        Pages in use turn surplus, and while there are any, the kernel frees too few elsewhere.
        """
        for (node, size), original in by_pool(self.stale(kept)).items():
            count = self._count(node, size)
            lowest = max(original, count - memory.pool_count(self.host, node, size, "free"))
            if lowest < count:
                with self.attempt("rollback", f"free pages on node {node}"):
                    self._request(node, size, lowest)
        super().release(kept)

    def restore(self, key: str, original: int) -> None:
        [(node, size)] = by_pool({key: original})
        self._resize(node, size, original, LEAST_KEPT_FREE)
        if (count := self._count(node, size)) > original:
            raise HostError(f"node {node} keeps {count} {format_size(size)} pages, not {original}")

    def check(self, setting: Hugepages) -> Finding:
        count = self._count(setting.node, setting.size)
        cause = self._progress(setting) + (f"; {_ADVICE}" if count < setting.count else "")
        return Finding.of(setting, count == setting.count, count, cause)

    def _progress(self, setting: Hugepages) -> str:
        count, size = self._count(setting.node, setting.size), format_size(setting.size)
        return f"node {setting.node}: {count} of {setting.count} {size} pages"

    def _count(self, node: int, size: int) -> int:
        return memory.persistent_pages(self.host, node, size)

    def _resize(self, node: int, size: int, target: int, keep_free: int) -> None:
        compactions = 0
        while (count := self._count(node, size)) < target and self._has_time():
            # Surplus pages turn persistent at no cost.
            surplus = memory.pool_count(self.host, node, size, "surplus")
            spare = max(0, memory.available(self.host).get(node, 0) - keep_free) // size + surplus
            step = min(target, count + spare, count + max(1, STEP_BYTES // size))
            if step == count:
                return
            granted = self._request(node, size, step)
            self._has_grown |= granted > count
            if granted < step:
                if compactions == COMPACTIONS or not self.host.exists(_compact(node)):
                    return
                self.host.write(_compact(node), 1)
                compactions += 1
        if count > target:
            self._request(node, size, target)

    def _request(self, node: int, size: int, target: int) -> int:
        others = [other for other in self.host.numbered(NODE_FOLDER, "node") if other != node]
        if any(memory.pool_count(self.host, other, size, "surplus") for other in others):
            # Older kernels would add those surplus pages to a per-node count.
            total = target + sum(self._count(other, size) for other in others)
            pool = memory.host_pool_folder(size)
            self.host.write_from_node(node, f"{pool}/nr_hugepages_mempolicy", total)
        else:
            self.host.write(f"{memory.pool_folder(node, size)}/nr_hugepages", target)
        return self._count(node, size)


def _compact(node: int) -> str:
    return f"{NODE_FOLDER}/node{node}/compact"
