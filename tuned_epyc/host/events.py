"""Notices when devices, links or CPUs change."""

from __future__ import annotations

import errno
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from functools import cache

import pyudev

from tuned_epyc.machine.devices import NET_FOLDER
from tuned_epyc.machine.tree import Tree
from tuned_epyc.policy.pending import Cause

# No event tells of a new IRQ or kernel thread, so those are polled for.
POLL_SECONDS = 4
# One change sends a burst of events. Even an endless burst is handled once a second.
_QUIET_SECONDS = 0.2
_BURST_SECONDS = 1

_SUBSYSTEMS = ("pci", "virtio", "net", "queues", "block", "nvme", "infiniband", "cpu")
_RTMGRP_LINK = 1
_LINK_INDEX = struct.Struct("=20xi")  # In ifinfomsg, after the netlink header.


@cache
def _udev() -> pyudev.Context:
    """One for the daemon's life: each loads libudev anew, and leaves memory behind."""
    return pyudev.Context()


class Watcher:
    """Calls back from its own thread: at its start, after events and at each poll.

    A callback that returns True is called again without waiting.

    It listens from its creation, so what happens before start is not lost. TuneD's own udev
    thread is of no use here: it sees no link events, and one uninitialised device ends it.
    """

    def __init__(self, tree: Tree, callback: Callable[[Cause], bool]) -> None:
        self._tree, self._callback = tree, callback
        self._uevents = pyudev.Monitor.from_netlink(_udev(), source="kernel")
        for subsystem in _SUBSYSTEMS:
            self._uevents.filter_by(subsystem)
        self._uevents.start()
        self._links = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._links.bind((0, _RTMGRP_LINK))
        self._stop_reader, self._stop_writer = os.pipe()
        self._idle = threading.Event()
        self._thread = threading.Thread(target=self._run, name="epyc-watcher", daemon=True)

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
        self._links.close()
        del self._uevents  # pyudev closes its socket when the monitor is freed.

    def _run(self) -> None:
        sources = select.poll()
        for descriptor in (self._uevents.fileno(), self._links.fileno(), self._stop_reader):
            sources.register(descriptor, select.POLLIN)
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
        matters = False
        try:
            if descriptor == self._links.fileno():
                [index] = _LINK_INDEX.unpack_from(self._links.recv(65536))
                matters = self._reaches_hardware(index)
            elif device := self._uevents.poll(timeout=0):
                if device.subsystem == "cpu":
                    return Cause.CPU_HOTPLUG
                is_virtual_link = "/virtual/net/" in device.device_path
                matters = not is_virtual_link and not device.sys_name.startswith("loop")
        except OSError as error:
            # Events were lost. Reading the machine again also shows which CPUs are online.
            matters = error.errno == errno.ENOBUFS
        return Cause.RECHECK if matters else Cause.NONE

    def _reaches_hardware(self, index: int) -> bool:
        """Containers come and go with their veths all day, and those have no IRQs."""
        entries = self._tree.entries(f"{NET_FOLDER}/{socket.if_indextoname(index)}")
        return any(name == "device" or name.startswith("lower_") for name in entries)
