"""Sets how many queues a NIC uses, as ethtool -L does."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from typing import Any, NamedTuple

from tuned_epyc.errors import HostError
from tuned_epyc.host.drivers.base import Finding, State, ValueDriver
from tuned_epyc.host.drivers.nic_queues import TransmitMapDriver
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.devices import link_with_index, transmit_map_files
from tuned_epyc.policy.settings import Queues

_GET, _SET = 0x3C, 0x3D
_IN_USE = "an RSS table, a filter or an XDP program may use a higher queue; see ethtool -x and -n"


class _Channels(NamedTuple):
    rx: int
    tx: int
    other: int
    combined: int

    @property
    def queues(self) -> int:
        return self.combined + max(self.rx, self.tx)


class QueueDriver(ValueDriver[Queues]):
    name = "queues"
    handles = (Queues,)
    shared_parts = (TransmitMapDriver.name,)

    def snapshot(self, setting: Queues) -> dict[str, Any]:
        """The link's driver makes new XPS maps at each change. Those of now may be ours."""
        maps = [self.host.get(file) for file in transmit_map_files(self.host, setting.link)]
        rewritten = self.context.journal_of(self, TransmitMapDriver.name).originals
        for key, original in rewritten.items():
            if key.split()[1] == str(setting.ifindex) and len(original) == len(maps):
                maps = [cpuset.mask(cpuset.parse(cpus)) for cpus in original]
        return {"channels": [*self._read(setting.link)[1]], "maps": maps}

    def write(self, setting: Queues) -> None:
        most, now = self._read(setting.link)
        count = min(setting.count, _most_queues(most))
        if not count or now.queues == count or (setting.is_exact and count < setting.count):
            return
        if most.combined and (now.combined or not most.rx):
            self._set(setting.link, now._replace(rx=0, tx=0, combined=count))
        else:
            self._set(setting.link, now._replace(rx=min(count, most.rx), tx=min(count, most.tx)))

    def release(self, kept: Sequence[Queues]) -> None:
        """A change of queues restarts the link, so one that was refused waits for an apply."""
        if not self.context.is_update:
            super().release(kept)

    def restore(self, key: str, original: dict[str, Any]) -> None:
        link = link_with_index(self.host, int(key.split()[1]))
        if link and [*self._read(link)[1]] != original["channels"]:
            self._set(link, _Channels(*original["channels"]))
            for file, mask in zip(transmit_map_files(self.host, link), original["maps"]):
                if mask and self.host.get(file) != mask:
                    self.host.write(file, mask)

    def check(self, setting: Queues) -> Finding:
        most, now = self._read(setting.link)
        if not (limit := _most_queues(most)):
            return Finding(setting, State.FIXED, "its own", "its driver cannot change them")
        if limit < setting.count:
            cause = f"the card has only {limit}"
            if setting.is_exact or now.queues != limit:
                return Finding.of(setting, False, now.queues, f"{cause}; write queues=cpus")
            return Finding(setting, State.FIXED, str(limit), cause)
        return Finding.of(setting, now.queues == setting.count, now.queues)

    def _read(self, link: str) -> tuple[_Channels, _Channels]:
        """Gives the most that the card can have, and what it has."""
        try:
            _, *numbers = self.host.ask_link(link, [_GET, *[0] * 8])
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            numbers = [0] * 8
        return _Channels(*numbers[:4]), _Channels(*numbers[4:])

    def _set(self, link: str, channels: _Channels) -> None:
        try:
            self.host.ask_link(link, [_SET, 0, 0, 0, 0, *channels])
        except OSError as error:
            if error.errno == errno.EINVAL:
                raise HostError(_IN_USE) from None
            raise


def _most_queues(most: _Channels) -> int:
    return most.combined or max(most.rx, most.tx)
