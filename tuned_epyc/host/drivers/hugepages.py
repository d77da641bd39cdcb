"""Per-node hugepage pools. The kernel reports success for a short grant, so all is read back."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence

from tuned_epyc.errors import HostError
from tuned_epyc.host.drivers.base import Context, Driver, Finding
from tuned_epyc.machine import memory
from tuned_epyc.machine.tree import NODE_FOLDER
from tuned_epyc.policy.hugepages import LEAST_KEPT_FREE
from tuned_epyc.policy.settings import Hugepages
from tuned_epyc.policy.values import format_size

# For all pools together. TuneD's clients wait 40 s for a call, and systemd 90 s for its start.
SECONDS = 25
COMPACTIONS = 3
# A write blocks until it is done. Steps keep the deadline and the headroom in sight.
STEP_BYTES = 4 << 30

_ADVICE = "memory is fragmented or in use; add the epyc-boot profile to reserve pages at boot"


def by_pool(originals: Mapping[str, int]) -> dict[tuple[int, int], int]:
    """Journal entries by node and page size."""
    return {(int(key.split()[0]), int(key.split()[1])): n for key, n in originals.items()}


class HugepageDriver(Driver[Hugepages]):
    name = "hugepages"
    handles = (Hugepages,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._deadline = time.monotonic() + SECONDS

    def snapshot(self, setting: Hugepages) -> int:
        return self._count(setting.node, setting.size)

    def apply(self, settings: Sequence[Hugepages]) -> list[Hugepages]:
        """Shrinking makes room, and large pages need the unbroken memory first."""
        in_order = sorted(settings, key=lambda s: (s.count > self._count(s.node, s.size), -s.size))
        return super().apply(in_order)

    def write(self, setting: Hugepages) -> None:
        self._resize(setting.node, setting.size, setting.count, setting.keep_free)
        if not (finding := self.check(setting)).passes:
            self.note(setting.section, finding.cause)

    def release(self, kept: Sequence[Hugepages]) -> None:
        stale = by_pool(self.stale(kept))
        # Pages in use turn surplus, which upsets the next node's count on old kernels. So the
        # free pages of every node go first.
        for (node, size), original in stale.items():
            count = self._count(node, size)
            in_use = count - memory.pool_count(self.host, node, size, "free")
            if original < count:
                with contextlib.suppress(OSError):  # restore reports it.
                    self._request(node, size, max(original, in_use))
        # No per-node count empties a pool on those kernels while another node has surplus pages.
        for size in {size for _, size in stale}:
            nodes = [n for n in self.host.numbered(NODE_FOLDER, "node") if self._count(n, size)]
            if len(nodes) > 1 and all(stale.get((node, size)) == 0 for node in nodes):
                with contextlib.suppress(OSError):
                    pool = f"/sys/kernel/mm/hugepages/hugepages-{size >> 10}kB"
                    self.host.write(f"{pool}/nr_hugepages", 0)
        super().release(kept)

    def restore(self, key: str, original: int) -> None:
        [(node, size)] = by_pool({key: original})
        self._resize(node, size, original, LEAST_KEPT_FREE)
        if (count := self._count(node, size)) > original:
            raise HostError(f"node {node} keeps {count} {format_size(size)} pages, not {original}")

    def check(self, setting: Hugepages) -> Finding:
        count = self._count(setting.node, setting.size)
        cause = f"node {setting.node}: {count} of {setting.count} {format_size(setting.size)} pages"
        cause += f"; {_ADVICE}" if count < setting.count else ""
        return Finding.of(setting, count == setting.count, count, cause)

    def _count(self, node: int, size: int) -> int:
        return memory.persistent_pages(self.host, node, size)

    def _resize(self, node: int, size: int, target: int, keep_free: int) -> None:
        compactions = 0
        while (count := self._count(node, size)) < target and time.monotonic() < self._deadline:
            # Surplus pages turn persistent at no cost.
            surplus = memory.pool_count(self.host, node, size, "surplus")
            spare = max(0, memory.available(self.host).get(node, 0) - keep_free) // size + surplus
            step = min(target, count + spare, count + max(1, STEP_BYTES // size))
            if step == count:
                return
            if self._request(node, size, step) < step:
                if compactions == COMPACTIONS or not self.host.exists(_compact(node)):
                    return
                self.host.write(_compact(node), 1)
                compactions += 1
        if count > target:
            self._request(node, size, target)

    def _request(self, node: int, size: int, target: int) -> int:
        path = f"{memory.pool_folder(node, size)}/nr_hugepages"
        if self._count(node, size) != target:
            self.host.write(path, target)
        # Before Linux 6.7 the other nodes' surplus pages are added to the count.
        if (excess := self._count(node, size) - target) > 0:
            self.host.write(path, max(0, target - excess))
        return self._count(node, size)


def _compact(node: int) -> str:
    return f"{NODE_FOLDER}/node{node}/compact"
