"""Finds systemd's units in its directories, since systemd lists only those that it has loaded."""

from __future__ import annotations

import os
import re

from tuned_epyc.host import cgroups
from tuned_epyc.machine.tree import Tree

RUNNING = "/run/systemd/units"  # It has a link for each unit that runs.
_FOLDERS = (
    "/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/usr/local/lib/systemd/system",
    "/run/systemd/generator.late",
    "/run/systemd/generator",
    "/run/systemd/system",
    "/etc/systemd/system",
    "/run/systemd/transient",
)


def running(tree: Tree) -> dict[str, str]:
    """Gives the id of each unit's present run."""
    links = (name for name in tree.entries(RUNNING) if name.startswith("invocation:"))
    return {name.partition(":")[2]: tree.link(f"{RUNNING}/{name}") for name in links}


def known(tree: Tree) -> dict[str, str]:
    """Gives the real name of each service and slice, by that name and by each alias."""
    # The first container or VM makes machine.slice, even where it has no file.
    found = {n: n for n in (*running(tree), *cgroups.slices(tree, cgroups.ROOT), "machine.slice")}
    for folder in _FOLDERS:
        for name in tree.entries(folder):
            if name.endswith(".wants"):  # An instance has no file, and is enabled here.
                found.update({n: n for n in tree.entries(f"{folder}/{name}") if "@" in n})
            elif name.endswith((".service", ".slice")):
                target = os.path.basename(tree.link(f"{folder}/{name}"))
                found[name] = target if target.endswith(".service") and "@" not in name else name
    return {name: unit for name, unit in found.items() if name.endswith((".service", ".slice"))}


def with_own_affinity(tree: Tree) -> list[str]:
    """These services have a CPUAffinity= line. A template's running instances come too."""
    names = set()
    for folder in _FOLDERS:
        for name in tree.entries(folder):
            path = f"{folder}/{name}"
            if name.endswith((".service", ".service.d")):
                files = [f"{path}/{n}" for n in tree.entries(path)] or [path]
                if any(
                    re.search(r"(?m)^\s*CPUAffinity[ \t]*=[ \t]*\S", tree.get(file))
                    for file in files
                ):
                    names.add(name.removesuffix(".d"))
    templates = tuple(name.removesuffix(".service") for name in names if "@." in name)
    return sorted({*names, *(unit for unit in running(tree) if unit.startswith(templates))})
