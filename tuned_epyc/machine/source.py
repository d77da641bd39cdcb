"""Picks the reader for the host, a copy of its /sys and /proc, or an lstopo file."""

from __future__ import annotations

import os

from tuned_epyc.errors import InputError, quote
from tuned_epyc.machine import sysfs
from tuned_epyc.machine.devices import with_devices
from tuned_epyc.machine.model import Machine
from tuned_epyc.machine.tree import Tree


def read_machine(tree: Tree) -> Machine:
    return with_devices(sysfs.read_topology(tree), tree)


def is_machine(path: str) -> bool:
    return path.lower().endswith(".xml") or os.path.isdir(f"{path}/sys")


def machines_in(path: str) -> list[str]:
    """A directory that is no machine itself stands for the machines in it."""
    if not os.path.isdir(path) or os.path.isdir(f"{path}/sys"):
        return [path]
    inside = (os.path.join(path, name) for name in sorted(os.listdir(path)))
    return [*filter(is_machine, inside)] or [path]


def load(path: str, *, devices: bool = True) -> Machine:
    if machines_in(path) != [path]:
        raise InputError(
            f"{quote(path)} is a directory of machines, which only plan takes; name one"
        )
    try:
        if os.path.isdir(path):
            return (read_machine if devices else sysfs.read_topology)(Tree(path))
        from tuned_epyc.machine import lstopo, xmlfile  # The XML parser is slow to import.

        return lstopo.parse(xmlfile.read(path))
    except OSError as error:
        reason = f"{error.strerror}; give an lstopo XML file, or a directory with sys/ and proc/"
    except InputError as error:
        is_archive = path.endswith((".gz", ".tgz", ".bz2", ".xz", ".zst", ".tar", ".zip"))
        reason = "unpack it, and give what it holds" if is_archive else str(error)
    except (ValueError, OverflowError) as error:
        reason = f"a number in it is damaged ({error}); make it again"
    raise InputError(f"cannot read the machine {quote(path)}: {reason}")
