"""Finds configuration in the way that systemd does."""

from __future__ import annotations

import contextlib
import re

from tuned_epyc.errors import InputError
from tuned_epyc.machine import cpuset
from tuned_epyc.machine.cpuset import NO_CPUS, CpuSet
from tuned_epyc.machine.tree import Tree

_BASES = ("/usr/lib", "/usr/local/lib", "/run", "/etc")


def in_folders(tree: Tree, folder: str, suffix: str) -> list[str]:
    """They come in systemd's order. A file hides those of its name in the earlier directories."""
    found = {n: f"{base}/{folder}/{n}" for base in _BASES for n in tree.entries(f"{base}/{folder}")}
    return [path for name, path in sorted(found.items()) if name.endswith(suffix)]


def manager_affinity(tree: Tree) -> CpuSet:
    """Reads the CPUAffinity= of system.conf, which systemd does not report."""
    mains = [path for base in _BASES if tree.exists(path := f"{base}/systemd/system.conf")]
    files = [*mains[-1:], *in_folders(tree, "systemd/system.conf.d", ".conf")]
    values = re.findall(r"(?m)^\s*CPUAffinity[ \t]*=(.*)$", "\n".join(map(tree.get, files)))
    values += re.findall(r"systemd\.cpu[_-]affinity=(\S*)", tree.get("/proc/cmdline"))
    cpus = NO_CPUS
    for words in (re.findall(r"[^\s\"']+", value) for value in values):
        with contextlib.suppress(InputError):  # systemd ignores such a line too.
            cpus = cpus | cpuset.parse(",".join(words)) if words else NO_CPUS
    return cpus
