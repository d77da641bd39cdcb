"""Keeps our groups in resctrl, and touches no other group but the default one."""

from __future__ import annotations

import errno
import fcntl
from collections.abc import Iterator, Sequence
from functools import cached_property

from tuned_epyc.errors import FitError, HostError, some
from tuned_epyc.host import resctrl
from tuned_epyc.host.drivers.base import Driver, Finding
from tuned_epyc.host.resctrl import BANDWIDTH, MONITORS, ROOT, Schemata
from tuned_epyc.host.system import Host
from tuned_epyc.machine.cpuset import CpuSet, pack, union
from tuned_epyc.policy import cache
from tuned_epyc.policy.cache import MEGABYTES_A_STEP, Cache
from tuned_epyc.policy.settings import CacheShare

_MOUNT = "mount"
_NO_RESCTRL = "this kernel or processor has no resctrl; remove the section"


def _folder(share: CacheShare) -> str:
    """A group that only counts needs none of the few classes."""
    return f"{ROOT if share.limits_l3 or share.steps else MONITORS}/{share.name}"


class CacheDriver(Driver[CacheShare]):
    """The journal has the mount if it is ours, and each group's directory with its top bandwidth.

    Under the root directory it has the default group's masks from before any exclusive share.
    """

    name = "cache"
    handles = (CacheShare,)
    needs_all_settings = True

    @classmethod
    def survey(cls, host: Host) -> list[Cache]:
        return [*resctrl.caches(host).values()]

    def apply(self, settings: Sequence[CacheShare]) -> list[CacheShare]:
        if not settings:
            return []
        with self.attempt(settings[0].section, "mount resctrl"):
            if not resctrl.is_mounted(self.host) and self.host.exists(ROOT):
                self.journal.remember({_MOUNT: None})
                self.host.mount("resctrl", ROOT)
        if resctrl.is_mounted(self.host):
            with resctrl.locked(self.host):
                self._converge(settings)
        for finding in map(self.check, settings):
            if not finding.passes:
                self.note(finding.setting.section, f"{finding.setting.label}: {finding.cause}")
        return []

    def _converge(self, settings: Sequence[CacheShare]) -> None:
        self.journal.remember(dict.fromkeys(map(_folder, settings), 0))
        made = []
        for share in settings:
            with self.attempt(share.section, f"make the resctrl group {share.name}"):
                self._make_group(share)
                made.append(share)
        with self.attempt(settings[0].section, "divide the L3s"):
            self._write_masks(made)
        for share in made:
            with self.attempt(share.section, f"set {share.label} to {share.wanted}"):
                folder = _folder(share)
                if limits := self._bandwidth(share):
                    self._write(folder, {BANDWIDTH: limits})
                cpus = share.cpus & self.context.online - self._foreign_cpus()
                if self.host.cpus(f"{folder}/cpus_list") != cpus:
                    self.host.write(f"{folder}/cpus_list", pack(cpus))

    def _make_group(self, share: CacheShare) -> None:
        folder = _folder(share)
        try:
            if not self.host.exists(folder) and self.host.exists(folder.rpartition("/")[0]):
                self.host.make_group(folder)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise HostError(self._why_no_group(share)) from None
            raise
        # No file gives the top bandwidth, which differs by generation. A new group starts with it.
        if not self.originals[folder]:
            top = max(resctrl.schemata(self.host, folder).get(BANDWIDTH, {}).values(), default=0)
            self.journal.replace({**self.originals, folder: top})

    def _write_masks(self, shares: Sequence[CacheShare]) -> None:
        now = resctrl.schemata(self.host, ROOT)
        usual = {resource: now[resource] for resource in resctrl.l3_resources(now)}
        if any(share.is_exclusive for share in shares):
            stored = self.originals.get(ROOT, {})
            entry = {
                r: {**{str(n): m for n, m in own.items()}, **stored.get(r, {})}
                for r, own in usual.items()
            }
            self.journal.replace({**self.originals, ROOT: entry})
        for resource, left in usual.items():
            own = {**left, **self._original_masks().get(resource, {})}
            default, groups = {}, {share.key: dict[int, int]() for share in shares}
            for number, l3 in self._caches.items():
                # A later group starts with our ways in its mask. They stay ours.
                foreign = self._foreign_ways(number) & ~(own[number] & ~left[number])
                default[number], given = self._divide(shares, l3, own[number], foreign)
                for key, masks in groups.items():
                    masks[number] = given.get(key, default[number])
            self._write(ROOT, {resource: default})
            for share in shares:
                self._write(_folder(share), {resource: groups[share.key]})

    def _divide(
        self, shares: Sequence[CacheShare], l3: Cache, usual: int, foreign: int
    ) -> tuple[int, dict[str, int]]:
        """A share that does not fit is left out, so that the others still get theirs."""
        fitting: list[CacheShare] = []
        for share in shares:
            try:
                cache.masks([*fitting, share], l3, usual, foreign)
                fitting.append(share)
            except FitError as error:
                self.note(share.section, str(error))
        default, given = cache.masks(fitting, l3, usual, foreign)
        return default, dict(given)

    def _bandwidth(self, share: CacheShare) -> dict[int, int]:
        top = self.originals.get(_folder(share), 0)
        limit = min(share.steps or top, top)
        return {n: limit if l3.cpus & share.cpus else top for n, l3 in self._caches.items() if top}

    def _write(self, folder: str, wanted: Schemata) -> None:
        now = resctrl.schemata(self.host, folder)
        for resource, values in wanted.items():
            actual = now.get(resource, {})
            if changed := {
                n: value for n, value in values.items() if actual.get(n, value) != value
            }:
                try:
                    self.host.write(f"{folder}/schemata", resctrl.line(resource, changed))
                except OSError as error:
                    raise HostError(
                        self.host.get(f"{ROOT}/info/last_cmd_status") or str(error)
                    ) from None

    def release(self, kept: Sequence[CacheShare]) -> None:
        needed = {*map(_folder, kept), *[_MOUNT] * bool(kept)}
        needed |= {ROOT} if any(share.is_exclusive for share in kept) else set()
        if not (stale := [key for key in self.originals if key not in needed]):
            return
        with self.attempt("rollback", "remove our resctrl groups"):
            if resctrl.is_mounted(self.host):
                with resctrl.locked(self.host):
                    self._remove(stale)
            self.journal.forget(stale)

    def _remove(self, keys: Sequence[str]) -> None:
        for folder in (key for key in keys if key not in (_MOUNT, ROOT)):
            if self.host.exists(folder):
                self.host.remove_group(folder)
        if ROOT in keys:
            self._write(ROOT, self._original_masks())
        if _MOUNT in keys and not self._is_used_by_others():
            self.host.unmount(ROOT)

    def _is_used_by_others(self) -> bool:
        """Unmounting would delete their groups, and undo what they have set in the default one."""
        now = resctrl.schemata(self.host, ROOT)
        is_narrowed = any(
            mask.bit_length() != self._caches[number].ways or mask & (mask + 1)
            for resource in resctrl.l3_resources(now)
            for number, mask in now[resource].items()
        )
        top = max((value for value in self.originals.values() if isinstance(value, int)), default=0)
        is_capped = any(value < top for value in now.get(BANDWIDTH, {}).values())
        groups = [*resctrl.control_groups(self.host), *resctrl.monitor_groups(self.host)]
        return is_narrowed or is_capped or bool(groups)

    def _original_masks(self) -> Schemata:
        stored = self.originals.get(ROOT, {})
        return {resource: {int(n): m for n, m in own.items()} for resource, own in stored.items()}

    def check(self, setting: CacheShare) -> Finding:
        if not resctrl.is_mounted(self.host):
            cause = "resctrl is not mounted" if self.host.exists(ROOT) else _NO_RESCTRL
            return Finding.of(setting, False, "no limit", cause)
        with resctrl.locked(self.host, fcntl.LOCK_SH):
            if not self.host.exists(_folder(setting)):
                return Finding.of(setting, False, "no limit", self._why_no_group(setting))
            faults = list(dict.fromkeys(self._faults(setting)))
        return Finding.of(
            setting, not faults, "other" if faults else setting.wanted, some(faults, 3)
        )

    def _faults(self, share: CacheShare) -> Iterator[str]:
        folder, wanted = _folder(share), share.cpus & self.context.online
        if (cpus := self.host.cpus(f"{folder}/cpus_list")) != wanted:
            taken = pack(wanted & self._foreign_cpus())
            yield (
                f"another program's group has CPUs {taken}"
                if taken
                else f"its group has CPUs {pack(cpus) or 'none'}"
            )
        now = resctrl.schemata(self.host, folder)
        if share.limits_l3 and not resctrl.l3_resources(now):
            yield "this processor cannot divide its L3s"
        if share.steps and BANDWIDTH not in now:
            yield "this processor cannot limit memory bandwidth"
        others = {
            f: resctrl.schemata(self.host, f)
            for f in (ROOT, *resctrl.control_groups(self.host))
            if f != folder and share.is_exclusive
        }
        limits = self._bandwidth(share)
        for number, l3 in self._caches.items():
            if not l3.cpus & wanted:
                continue
            if BANDWIDTH in now and (steps := now[BANDWIDTH][number]) != limits.get(number):
                yield f"an L3 may draw {steps * MEGABYTES_A_STEP / 1000:g}GB/s"
            for resource in resctrl.l3_resources(now) if share.limits_l3 else ():
                mask = now[resource][number]
                try:
                    if (ways := bin(mask).count("1")) != cache.ways_for(share, l3):
                        yield f"it has {ways} of the {l3.ways} ways of an L3"
                except FitError as error:
                    yield str(error)
                for other in (f for f, own in others.items() if own[resource][number] & mask):
                    yield f"{other} shares its ways"

    def _why_no_group(self, share: CacheShare) -> str:
        if not self.host.exists(_folder(share).rpartition("/")[0]):
            return "this processor does not count cache use; add a limit, or remove the section"
        names = [folder.rpartition("/")[2] for folder in resctrl.control_groups(self.host)]
        counts = (
            self.host.get(f"{ROOT}/info/{r}/num_closids") for r in self.host.entries(f"{ROOT}/info")
        )
        if len(names) + 1 >= min(map(int, filter(None, counts)), default=0):
            return f"the processor's classes have run out: {some(names)} hold them; remove a group"
        return "its resctrl group is missing"

    def _foreign_groups(self) -> list[str]:
        return [f for f in resctrl.control_groups(self.host) if f not in self.originals]

    def _foreign_cpus(self) -> CpuSet:
        """A write of ours would silently take these from their group."""
        monitors = (f for f in resctrl.monitor_groups(self.host) if f not in self.originals)
        return union(self.host.cpus(f"{f}/cpus_list") for f in (*self._foreign_groups(), *monitors))

    def _foreign_ways(self, number: int) -> int:
        ways = 0
        for own in (resctrl.schemata(self.host, folder) for folder in self._foreign_groups()):
            for resource in resctrl.l3_resources(own):
                ways |= own[resource].get(number, 0)
        return ways

    @cached_property
    def _caches(self) -> dict[int, Cache]:
        return resctrl.caches(self.host)
