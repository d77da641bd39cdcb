"""These files have systemd run the hooks."""

from __future__ import annotations

from tuned_epyc.host.journal import JOURNAL
from tuned_epyc.host.rollback import FINISHER
from tuned_epyc.host.systemd import TUNED_UNIT

_FOLDER = "/usr/lib/systemd/system"
_HOOK = "/usr/bin/python3 -I -m tuned_epyc.plugins.hooks"
_IF_TUNED = f"-/bin/sh -c 'test ! -e {JOURNAL} || exec {_HOOK}"

DROP_IN = f"{_FOLDER}/{TUNED_UNIT}.d/tuned-epyc.conf"
FILES = {
    DROP_IN: f"""\
# Restores the tuning of tuned-epyc when TuneD starts or stops without it.
[Service]
ExecStartPre={_IF_TUNED} before-start'
ExecStopPost={_IF_TUNED} after-stop'
""",
    f"{_FOLDER}/{FINISHER}": f"""\
[Unit]
Description=Finish a rollback of tuned-epyc
Documentation=man:tuned-epyc(1)
StartLimitIntervalSec=0

[Service]
ExecStart={_HOOK} finish
""",
}
