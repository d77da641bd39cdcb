"""Reads a profile's variables file in TuneD's stead."""

from __future__ import annotations

import os
from functools import cache

from tuned_epyc.errors import InputError
from tuned_epyc.plugins.loader import planned_machine
from tuned_epyc.plugins.session import say
from tuned_epyc.policy import variables


@cache
def _clean_copy() -> int:
    return os.memfd_create("tuned-epyc-variables")


def substitute(section: dict[str, str]) -> None:
    """Points the include that follows at a clean copy of its file.

    TuneD's parsers skip a whole file for one bad line, join an indented line to the one before,
    or crash the daemon, and each version in its own way.
    """
    path = section.get("include", "none")
    section["include"] = f"/proc/self/fd/{_clean_copy()}"
    with open(section["include"], "w", encoding="utf-8") as copy:
        for name in section:
            variables.real_name(name, typed=False)
        names = list(section)
        if names.index("include") < names.index("_epyc_read"):
            raise InputError(
                "a profile before epyc-base has a variables file of its own, and TuneD reads only "
                "one; choose a parent without one, or give it CPUs with ${f:epyc_cpus:SELECTOR}"
            )
        if path not in ("", "none"):
            copy.writelines(f"{name}={value}\n" for name, value in _read_file(path).items())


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
