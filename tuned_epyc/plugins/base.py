"""The base of our plugins. It overrides only hooks that are alike from TuneD 2.15 to 2.28."""

from __future__ import annotations

from typing import Any

from tuned.plugins import base

from tuned_epyc.plugins import internals, loader
from tuned_epyc.plugins.session import Session
from tuned_epyc.policy.planner import POLICIES, Policy


class EpycPlugin(base.Plugin):  # type: ignore[misc]
    """Each instance hands its section to the session. The last one acts for all of them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        internals.keep_device_filter_small(self)
        self._session = Session.join()

    @classmethod
    def _policy(cls) -> Policy:
        return POLICIES[cls.__module__.rpartition(".plugin_")[2]]

    @classmethod
    def _get_config_options(cls) -> dict[str, str | None]:
        return {option.name: option.default or None for option in cls._policy().options}

    @classmethod
    def get_config_options_hints(cls) -> dict[str, str]:
        return {option.name: option.help for option in cls._policy().options}

    def _get_effective_options(self, options: dict[str, str]) -> dict[str, str]:
        """TuneD would drop an unknown option. The policy reports it, and has the defaults."""
        return options

    def _instance_init(self, instance: Any) -> None:
        internals.mark_static(instance)
        variables = internals.variables_of(self, instance)
        section = loader.section_of(instance, self.name, instance.devices_expression, variables)
        self._session.add(section, variables)

    def _instance_cleanup(self, instance: Any) -> None:
        self._session.close()

    def cleanup(self) -> None:
        super().cleanup()
        del self._session  # TuneD 2.15 never lets go of a plugin.

    def _is_last(self, instance: Any) -> bool:
        return bool(instance.name == self._session.sections[-1].name)

    def _instance_apply_static(self, instance: Any) -> None:
        if self._is_last(instance):
            self._session.apply(watch=internals.runs_as_daemon(self))

    def _instance_verify_static(self, instance: Any, ignore_missing: bool, devices: object) -> bool:
        return not self._is_last(instance) or self._session.verify()

    def _instance_unapply_static(self, instance: Any, rollback: bool | int = False) -> None:
        if self._is_last(instance):
            self._session.unapply(rollback)
