"""Notices when devices, links, CPUs or units change."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable

from tuned_epyc.host.cpuset_partition import DEFINED_DOMAINS
from tuned_epyc.host.unit_names import RUNNING
from tuned_epyc.machine.devices import NET_FOLDER
from tuned_epyc.machine.tree import Tree
from tuned_epyc.policy.pending import Cause

# No event tells of a new IRQ or kernel thread, so those are polled for.
POLL_SECONDS = 4
# One change sends a burst of events. Even an endless burst is handled once a second.
_QUIET_SECONDS = 0.2
_BURST_SECONDS = 1

_NETLINK_KOBJECT_UEVENT = 15
_FIRST_GROUP = 1  # It has the kernel's own uevents on one socket, and link changes on the other.
_SUBSYSTEMS = frozenset(b"pci virtio net queues block nvme infiniband".split())
WATCHED_FOLDERS = (RUNNING, DEFINED_DOMAINS)  # A change in these brings the next poll forward.
_IN_MOVED_TO_OR_DELETE = 0x80 | 0x200
_LIBC = ctypes.CDLL(None)
_LINK_INDEX = struct.Struct("=20xi")  # In ifinfomsg, after the netlink header.


def cause_of_uevent(message: bytes) -> Cause:
    """It stays bytes, since a link's name need not be text."""
    fields = dict(field.partition(b"=")[::2] for field in message.split(b"\0")[1:])
    path, subsystem = fields.get(b"DEVPATH", b""), fields.get(b"SUBSYSTEM")
    if subsystem == b"cpu":
        return Cause.CPU_HOTPLUG
    is_virtual = b"/virtual/net/" in path or b"/virtual/block/loop" in path
    return Cause.RECHECK if subsystem in _SUBSYSTEMS and not is_virtual else Cause.NONE


def _listen(protocol: int) -> socket.socket:
    listener = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
    listener.bind((0, _FIRST_GROUP))
    return listener


def _watch_folders(tree: Tree) -> int:
    """Gives -1 where inotify is used up. The poll then finds the changes a little later."""
    descriptor: int = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    for folder in WATCHED_FOLDERS:
        _LIBC.inotify_add_watch(descriptor, os.fsencode(tree.path(folder)), _IN_MOVED_TO_OR_DELETE)
    return descriptor


class Watcher:
    """Calls back from its own thread: at its start, after events and at each poll.

    A callback that returns True is called again without waiting.

    It listens from its creation, so what happens before start is not lost. TuneD's own udev
    thread is of no use here: it sees no link events, and one uninitialised device ends it.
    pyudev raises on a name that is not UTF-8, and never recovers from an overflow.
    """

    def __init__(self, tree: Tree, callback: Callable[[Cause], bool]) -> None:
        self._tree, self._callback = tree, callback
        self._uevents, self._links = _listen(_NETLINK_KOBJECT_UEVENT), _listen(socket.NETLINK_ROUTE)
        self._folders = _watch_folders(tree)
        self._stop_reader, self._stop_writer = os.pipe()
        self._idle = threading.Event()
        self._thread = threading.Thread(target=self._run, name="epyc-watcher", daemon=True)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._thread.start()

    def settle(self) -> None:
        """Waits until the events that have arrived are handled."""
        self._idle.wait(5)

    def stop(self) -> None:
        os.close(self._stop_writer)
        if self._thread.is_alive():
            self._thread.join()
        os.close(self._stop_reader)
        if self._folders >= 0:
            os.close(self._folders)
        self._links.close()
        self._uevents.close()

    def _run(self) -> None:
        sources = select.poll()
        for descriptor in (self._uevents.fileno(), self._links.fileno(), self._stop_reader):
            sources.register(descriptor, select.POLLIN)
        if self._folders >= 0:
            sources.register(self._folders, select.POLLIN)
        is_busy = self._callback(Cause.NONE)
        while True:
            if not sources.poll(0):
                self._idle.set()
            ready = sources.poll(0 if is_busy else POLL_SECONDS * 1000)
            self._idle.clear()
            causes, deadline = Cause.NONE, time.monotonic() + _BURST_SECONDS
            while ready and time.monotonic() < deadline:
                if self._stop_reader in dict(ready):
                    return
                for descriptor, _ in ready:
                    causes |= self._receive(descriptor)
                ready = sources.poll(_QUIET_SECONDS * 1000)
            is_busy = self._callback(causes)

    def _receive(self, descriptor: int) -> Cause:
        try:
            if descriptor == self._folders:
                os.read(descriptor, 65536)
                return Cause.NONE
            if descriptor == self._uevents.fileno():
                return cause_of_uevent(self._uevents.recv(65536))
            [index] = _LINK_INDEX.unpack_from(self._links.recv(65536))
            return Cause.RECHECK if self._reaches_hardware(index) else Cause.NONE
        except Exception:  # noqa: BLE001 - After an overflow or a strange event, all is read anew.
            return Cause.RECHECK

    def _reaches_hardware(self, index: int) -> bool:
        """Containers come and go with their veths all day, and those have no IRQs."""
        with contextlib.suppress(OSError):  # It has gone again.
            entries = self._tree.entries(f"{NET_FOLDER}/{socket.if_indextoname(index)}")
            return any(name == "device" or name.startswith("lower_") for name in entries)
        return False
