"""Reads a profile's variables file in TuneD's stead."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Mapping, MutableMapping
from functools import cache

from tuned_epyc.errors import InputError, closest, quote, some
from tuned_epyc.plugins.internals import Load
from tuned_epyc.plugins.loader import planned_machine
from tuned_epyc.plugins.session import say
from tuned_epyc.policy import variables
from tuned_epyc.policy.plan import Remark

_MFD_CLOEXEC = 1


@cache
def _clean_copy() -> int:
    """Through libc, since portable builds of Python have no os.memfd_create."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(b"tuned-epyc-variables", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def substitute(section: MutableMapping[str, str], *, may_be_missing: bool) -> None:
    """Points the include that follows at a clean copy of its file.

    TuneD's parsers skip a whole file for one bad line, join an indented line to the one before,
    or crash the daemon, and each version in its own way.
    """
    path = section.get("include", "none")
    section["include"] = f"/proc/self/fd/{_clean_copy()}"
    with open(section["include"], "w", encoding="utf-8") as copy:
        for name in section:
            variables.real_name(name, typed=False)
            is_near = closest(name.lower(), ["include"], 0.85)
            if is_near and name != "include" and section[name].startswith("/"):
                raise InputError(f"[variables] has {quote(name)}; did you mean include?")
        check_order(section)
        if path not in ("", "none"):
            if not may_be_missing and not os.path.exists(path):
                raise InputError(
                    f"{path} is missing, and the tuning that is in force came from a variables "
                    "file; fix the path, or create an empty file to get the defaults"
                )
            copy.writelines(f"{name}={value}\n" for name, value in _read_file(path).items())


def check_order(section: Mapping[str, str]) -> None:
    names = list(section)
    if names.index("include") < names.index("_epyc_read"):
        raise InputError(
            "a profile before epyc-base has a variables file of its own, and TuneD reads only "
            "one; choose a parent without one, or give it CPUs with ${f:epyc_cpus:SELECTOR}"
        )


def check_replaced(load: Load) -> Iterator[Remark]:
    """TuneD reads only the last variables file. A child may mean that, and a neighbour cannot."""
    sections = [
        (p.name, p.units["variables"].options) for p in load.parts if "variables" in p.units
    ]
    # An older TuneD merges the others into the first, so only those after epyc-base are as written.
    files = [(n, s["include"]) for n, s in sections if "include" in s and "_epyc_read" not in s]
    for name, path in files[:-1]:
        winner, read = files[-1]
        if path == read or not os.path.isfile(path) or not (lost := _read_file(path)):
            continue
        message = f"{path} sets {some(lost)}, but TuneD reads only the variables file of {winner}"
        if load.names.index(winner) > load.names.index(name):
            raise InputError(f"{message}; use one of the two profiles, or give it one file")
        yield Remark("variables", f"{message}; move those lines to {read}")


def _read_file(path: str) -> dict[str, str]:
    try:
        with open(path, encoding="utf-8-sig", opener=_without_blocking) as file:
            return variables.parse_file(file.read(variables.MAX_FILE_BYTES + 1))
    except FileNotFoundError:
        if not planned_machine.get():
            say(f"{path} is missing, so the profile's defaults apply")
        return {}
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, InputError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)
