"""TuneD's own loader, plugin repository and unit manager, with no daemon around them.

Only our sections are started. The stock ones would tune this machine.
"""

import logging
from unittest.mock import Mock

import tuned.logs
import tuned.plugins
import tuned.profiles
import tuned.profiles.variables
import tuned.storage
import tuned.units
from tuned import consts
from tuned.utils.commands import commands
from tuned.utils.global_config import GlobalConfig

from tests.support import debian


class Daemon(logging.Handler):
    def __init__(self, folders):
        super().__init__()
        self.said, self.errors = [], []
        config = GlobalConfig(str(debian.tuned_root() / "etc/tuned/tuned-main.conf"))
        config.set(consts.CFG_DAEMON, False)
        self.variables = tuned.profiles.variables.Variables()
        self.repository = tuned.plugins.Repository(
            Mock(),
            tuned.storage.Factory(Mock()),
            Mock(),
            Mock(),
            Mock(),
            tuned.plugins.instance.Factory(),
            config,
            self.variables,
        )
        self._manager = tuned.units.Manager(self.repository, Mock(), 0, Mock(), config)
        profiles = tuned.profiles
        self._loader = profiles.Loader(
            profiles.Locator(folders), profiles.Factory(), profiles.Merger(), config, self.variables
        )

    def emit(self, record):
        if record.levelno >= logging.ERROR:
            target = self.said if record.levelno == consts.LOG_LEVEL_CONSOLE else self.errors
            target.append(record.getMessage())

    def load(self, names):
        return self._loader.load(names)

    def start(self, profile):
        self._manager.create({n: u for n, u in profile.units.items() if u.type.startswith("epyc_")})
        commands().save_active_profile(profile.name, True)
        self._manager.start_tuning()

    def verify(self):
        return self._manager.verify_tuning(False)

    def stop(self):
        self._manager.stop_tuning(getattr(consts, "ROLLBACK_FULL", True))
        self._manager.destroy_all()

    def crash(self):
        self._manager.destroy_all()
