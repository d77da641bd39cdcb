"""Reads under one root, so that a copy of /sys and /proc can stand in for the host."""

from __future__ import annotations

import io
import os

from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import CpuSet

CPU_FOLDER = "/sys/devices/system/cpu"
NODE_FOLDER = "/sys/devices/system/node"


class Tree:
    def __init__(self, root: str = "/") -> None:
        self.root = root.rstrip("/")

    def path(self, name: str) -> str:
        return self.root + name

    def exists(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    def read(self, name: str) -> str:
        with io.FileIO(self.path(name)) as file:
            return file.readall().decode(errors="replace").strip()

    def get(self, name: str) -> str:
        """The text, or "" for a file that is absent, gone with its device or unreadable."""
        try:
            return self.read(name)
        except OSError:
            return ""

    def cpus(self, name: str) -> CpuSet:
        return cpuset.parse(self.get(name))

    def entries(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.path(folder)))
        except OSError:
            return []

    def numbered(self, folder: str, prefix: str = "") -> list[int]:
        """Gives the N of each entry called prefixN."""
        rests = (name[len(prefix) :] for name in self.entries(folder) if name.startswith(prefix))
        return sorted(int(rest) for rest in rests if rest.isdecimal())

    def link(self, name: str) -> str:
        try:
            return os.readlink(self.path(name))
        except OSError:
            return ""

    def stat(self, name: str) -> os.stat_result | None:
        try:
            return os.stat(self.path(name))
        except OSError:
            return None
