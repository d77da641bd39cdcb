"""TuneD's own application, controller and unit manager, with no bus and no stock plugin.

Only our sections are started. The stock ones would tune this machine.
"""

import logging
import sys
import threading
from unittest.mock import Mock, patch

from tests.support import debian
from tuned_epyc.policy.pending import Cause

with patch.dict(
    sys.modules,
    dict.fromkeys(
        ["tuned.exports.dbus_exporter", "tuned.exports.dbus_exporter_with_properties", "procfs"],
        Mock(),
    ),
):
    import tuned.daemon
    import tuned.exports
    import tuned.plugins
    from tuned import consts
    from tuned.plugins.exceptions import NotSupportedPluginException
    from tuned.utils.global_config import GlobalConfig

    _loaded = {n: m for n, m in sys.modules.items() if not isinstance(m, Mock)}
sys.modules.update(_loaded)


class Daemon(logging.Handler):
    """Each method is what an administrator or systemd does, and returns when TuneD is done."""

    def __init__(self, monkeypatch, get_host):
        super().__init__()
        self.said, self.errors = [], []
        self._get_host = get_host
        self._applied = threading.Event()
        self._application = self._keep_up = None
        create = tuned.plugins.Repository.create

        def only_ours(repository, name):
            if not name.startswith("epyc_"):
                raise NotSupportedPluginException("it would tune this machine")
            return create(repository, name)

        def watcher(_, callback):
            self._keep_up = callback
            self.watcher = Mock(start=self.event, is_alive=True)
            return self.watcher

        def signal(_, profile, succeeded, why):
            if succeeded:
                self._applied.set()

        monkeypatch.setattr(tuned.plugins.Repository, "create", only_ours)
        monkeypatch.setattr("tuned.hardware.Inventory", Mock())
        monkeypatch.setattr(tuned.daemon.Application, "_init_signals", Mock())
        monkeypatch.setattr(tuned.exports, "start", Mock())
        monkeypatch.setattr(tuned.exports, "send_signal", signal)
        monkeypatch.setattr("tuned_epyc.host.keeper.Watcher", watcher)

    def emit(self, record):
        if record.levelno >= logging.ERROR:
            target = self.said if record.levelno == consts.LOG_LEVEL_CONSOLE else self.errors
            target.append(record.getMessage())

    @property
    def controller(self):
        return self._application and self._application.controller

    def load(self, names):
        """Only reads the profile."""
        self.start()
        return self._application.daemon.profile_loader.load(names)

    def variables_of(self, profile):
        owner = self._application if hasattr(self._application, "variables") else profile
        return owner.variables

    def expand(self, text):
        return self.variables_of(self._application.daemon.profile).expand(text)

    def start(self):
        """systemctl start tuned"""
        if self._application:
            return
        config = GlobalConfig(str(debian.tuned_root() / "etc/tuned/tuned-main.conf"))
        config.set(consts.CFG_DYNAMIC_TUNING, False)
        config.set("profile_dirs", ",".join(consts.LOAD_DIRECTORIES))
        self._application = tuned.daemon.Application(None, config)
        self._application.daemon._full_rollback_required = lambda: True
        if host := self._get_host():
            host.tuned = self.controller
        self._application.daemon._ensure_bootloader_unit = Mock()
        self._then_apply(self.controller.start)

    def attempt(self, names):
        """tuned-adm profile NAMES. Returns why it was refused, if it was."""
        self.start()
        if self.controller.is_running():
            succeeded, why = self._then_apply(self.controller.switch_profile, names)
        else:
            succeeded, why = self.controller.switch_profile(names)
            self._then_apply(self.controller.start)
        return "" if succeeded else why

    def switch(self, names):
        assert self.attempt(names) == ""

    def event(self, cause=Cause.NONE):
        """Without a cause it is a poll."""
        while self._keep_up(cause):
            cause = Cause.NONE

    def verify(self):
        return self.controller.verify_profile()

    def off(self):
        self.controller.disable()

    def reload(self):
        self._then_apply(self.controller.reload)

    def stop(self):
        if self._application:
            self.controller.stop()
        self._application = None
        if host := self._get_host():
            host.tuned = None

    def restart(self):
        self._get_host().systemd.jobs["tuned.service"] = "restart"
        self.stop()
        del self._get_host().systemd.jobs["tuned.service"]
        self.start()

    def shut_down(self):
        self._application.daemon._full_rollback_required = lambda: False
        self._get_host().systemd.state = "stopping"
        self.stop()
        self._get_host().systemd.state = "running"

    def crash(self):
        if self._application:
            self._application.daemon._daemon = False  # Its thread then ends with no rollback.
        self.stop()

    def _then_apply(self, action, *arguments):
        self._applied.clear()
        result = action(*arguments)
        if self.controller.is_running():
            assert self._applied.wait(20), self.errors
        return result
