"""The drop-ins that start a service in its pool.

/run is empty at a boot, and TuneD starts late. So each drop-in has a lasting copy, which a
generator hands to systemd until TuneD has run. The copy is in /etc, since /var may not be mounted
when generators run.
"""

from __future__ import annotations

from collections.abc import Mapping

from tuned_epyc.host.system import Host
from tuned_epyc.host.systemd import RUNTIME_UNITS, TUNED_UNIT

LASTING = "/etc/tuned-epyc"
LASTING_UNITS = f"{LASTING}/units"
LASTING_PROFILE = f"{LASTING}/profile"  # The copies serve only this profile.
ACTIVE_PROFILE = "/etc/tuned/active_profile"
_NAME = "zz-tuned-epyc-pool.conf"


def text_of(unit_slice: str, *, waits: bool) -> str:
    order = f"[Unit]\nAfter={TUNED_UNIT}\n" if waits else ""
    return f"{order}[Service]\nSlice={unit_slice}"


def read(host: Host, unit: str) -> str:
    return host.get(f"{RUNTIME_UNITS}/{unit}.d/{_NAME}")


def write(host: Host, unit: str, text: str, folder: str = RUNTIME_UNITS) -> None:
    if host.get(f"{folder}/{unit}.d/{_NAME}") != text:
        host.save(f"{folder}/{unit}.d/{_NAME}", text + "\n")


def remove(host: Host, unit: str, folder: str = RUNTIME_UNITS) -> None:
    for name in (_NAME, f"{_NAME}.new"):
        host.remove(f"{folder}/{unit}.d/{name}")
    host.remove_if_empty(f"{folder}/{unit}.d")


def keep_for_boot(host: Host, texts: Mapping[str, str]) -> None:
    for unit in {name.removesuffix(".d") for name in host.entries(LASTING_UNITS)} - texts.keys():
        remove(host, unit, LASTING_UNITS)
    for unit, text in texts.items():
        write(host, unit, text, LASTING_UNITS)
    if not texts:
        host.remove(LASTING_PROFILE)
        host.remove_if_empty(LASTING_UNITS)
        host.remove_if_empty(LASTING)
    elif host.get(LASTING_PROFILE) != (profile := host.get(ACTIVE_PROFILE)):
        host.save(LASTING_PROFILE, profile + "\n")
