"""The host as the daemon sees it: with a connection to systemd, so that no call starts a process.

Only TuneD's own Python is sure to have the compiled dbus module, so the command uses busctl.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from tuned_epyc.errors import HostError
from tuned_epyc.host.system import SECONDS, SYSTEMD, Host, Variant


@cache
def _connection() -> Any:
    """Opens our own connection, since the shared one belongs to another thread's main loop."""
    import dbus
    import dbus.mainloop

    bus = dbus.SystemBus(private=True, mainloop=dbus.mainloop.NULL_MAIN_LOOP)
    bus.set_exit_on_disconnect(False)
    return bus


def _typed(value: object) -> Any:
    """Without a type of dbus's own, it would guess that of a variant."""
    import dbus

    if isinstance(value, Variant):
        types = {
            "ay": dbus.ByteArray,
            "t": dbus.UInt64,
            "b": dbus.Boolean,
            "s": dbus.String,
            "as": dbus.Array,
        }
        return types[value.signature](value.value)
    return type(value)(map(_typed, value)) if isinstance(value, (list, tuple)) else value


class ConnectedHost(Host):
    def get_from_systemd(self, path: str, interface: str, name: str) -> Any:
        return self.call_systemd(
            path, "org.freedesktop.DBus.Properties", "Get", "ss", interface, name
        )

    def call_systemd(
        self, path: str, interface: str, method: str, signature: str, *arguments: object
    ) -> Any:
        import dbus

        try:
            return _connection().call_blocking(
                SYSTEMD, path, interface, method, signature, _typed(arguments), timeout=SECONDS
            )
        except dbus.DBusException as error:
            if _connection.cache_info().currsize and not _connection().get_is_connected():
                _connection.cache_clear()  # The bus has been restarted.
            raise HostError(f"systemd failed at {method}: {error.get_dbus_message()}") from None
