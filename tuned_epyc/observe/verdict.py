"""Asks TuneD for the verdict of tuned-adm verify, which covers the stock sections too."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import subprocess
from typing import NamedTuple

from tuned_epyc.errors import HostError
from tuned_epyc.host.system import SECONDS, Host
from tuned_epyc.host.systemd import Systemd


class Verdict(NamedTuple):
    is_running: bool
    passes: bool = False
    reasons: tuple[str, ...] = ()  # Each error that it logged, if this user may ask for them.


def ask(host: Host, profile: str) -> Verdict:
    if not Systemd(host).is_running:  # busctl comes with systemd.
        verify = subprocess.run(["tuned-adm", "verify"], capture_output=True, check=False)
        return Verdict(True, verify.returncode == 0)
    try:
        active = host.call_tuned("active_profile")
    except HostError:
        return Verdict(is_running=False)
    if active != profile:
        return Verdict(True, False, (f"TuneD has {active or 'no profile'}, not {profile}",))
    # For any other user, polkit would ask for a password.
    token = "" if os.geteuid() else host.call_tuned("log_capture_start", logging.ERROR, SECONDS)
    log = ""
    try:
        passes = bool(host.call_tuned("verify_profile"))
    except HostError as error:
        return Verdict(True, False, (f"TuneD gave no verdict: {error}",))
    finally:
        with contextlib.suppress(HostError):
            log = host.call_tuned("log_capture_finish", token) if token else ""
    errors = re.findall(r"(?m)^ERROR +\S+ (?:verify: failed: )?(.*)$", log)
    return Verdict(True, passes, () if passes else tuple(errors))
