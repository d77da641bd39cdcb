"""What ${f:epyc_...} does in a profile."""

from __future__ import annotations

from tuned.profiles.exceptions import InvalidProfileException
from tuned.profiles.functions import base

from tuned_epyc.errors import EpycError, InputError
from tuned_epyc.machine import cpuset, source
from tuned_epyc.plugins import checks, internals
from tuned_epyc.plugins.loader import planned_machine
from tuned_epyc.plugins.session import Session, say
from tuned_epyc.policy import selectors


class EpycFunction(base.Function):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(*internals.function_arguments(base.Function, type(self).__name__))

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
        if (load := internals.load_in_progress()) and checks.fall_back(load.profile, message):
            return None
        if planned_machine.get() or internals.is_loading():
            raise InvalidProfileException(message)
        # Some stock plugins expand options where an exception ends the tuning thread.
        if Session.active:
            Session.active.fail(InputError(message))
        elif internals.is_verifying():
            raise InvalidProfileException(message)
        else:
            say(message)
        return None


def cpus(text: str) -> str:
    try:
        selector = selectors.parse_without_roles(text)
        machine = planned_machine.get() or source.load("/", devices=selector.needs_devices)
        return cpuset.pack(selector.select(machine))
    except EpycError as error:
        raise InputError(f"${{f:epyc_cpus:{text[:80]}}}: {error}") from None


def boot_arguments() -> str:
    return Session.active.boot_arguments() if Session.active else ""
