"""What ${f:epyc_...} does in a profile."""

from __future__ import annotations

import inspect

from tuned.profiles.exceptions import InvalidProfileException
from tuned.profiles.functions import base

from tuned_epyc.errors import EpycError, InputError
from tuned_epyc.machine import cpuset, source
from tuned_epyc.plugins import callers
from tuned_epyc.plugins.loader import planned_machine
from tuned_epyc.plugins.session import Session, say
from tuned_epyc.policy import selectors
from tuned_epyc.policy.plan import Remark


class EpycFunction(base.Function):  # type: ignore[misc]
    def __init__(self) -> None:
        # TuneD 2.28 dropped the first argument. 0 allows any number of arguments.
        takes_name = "name" in inspect.signature(base.Function.__init__).parameters
        super().__init__(*([type(self).__name__] if takes_name else []), 0)

    def run(self, text: str) -> str:
        raise NotImplementedError

    def execute(self, args: list[str]) -> str | None:
        text = ":".join(args)  # TuneD splits at colons.
        try:
            return self.run(text)
        except Exception as error:  # noqa: BLE001 - Any other kind would crash the daemon.
            message = (
                str(error) if isinstance(error, EpycError) else f"{type(self).__name__}: {error!r}"
            )
        if planned_machine.get() or callers.in_this_thread("tuned.profiles.loader", "load"):
            raise InvalidProfileException(message)
        # Some stock plugins expand options where an exception ends the tuning thread.
        if Session.active:
            Session.active.fail(Remark("tuned-epyc", message))
        elif callers.in_this_thread("tuned.units.manager", "verify_tuning"):
            raise InvalidProfileException(message)
        else:
            say(message)
        return None


def cpus(text: str) -> str:
    try:
        selector = selectors.parse_without_roles(text)
        machine = planned_machine.get() or source.load("/", devices=selector.uses("os", "pci"))
        return cpuset.pack(selector.select(machine))
    except EpycError as error:
        raise InputError(f"${{f:epyc_cpus:{text[:80]}}}: {error}") from None


def boot_arguments() -> str:
    return Session.active.boot_arguments() if Session.active else ""
