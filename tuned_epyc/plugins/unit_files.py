"""The files that we install for systemd."""

from __future__ import annotations

from tuned_epyc.host.journal import JOURNAL
from tuned_epyc.host.rollback import FINISHER
from tuned_epyc.host.service_files import ACTIVE_PROFILE, LASTING_PROFILE, LASTING_UNITS
from tuned_epyc.host.system import STATE_FOLDER
from tuned_epyc.host.systemd import TUNED_UNIT

_FOLDER = "/usr/lib/systemd/system"
_HOOK = "/usr/bin/python3 -I -m tuned_epyc.plugins.hooks"
_IF_TUNED = f"-/bin/sh -c 'test ! -e {JOURNAL} || exec {_HOOK}"

DROP_IN = f"{_FOLDER}/{TUNED_UNIT}.d/tuned-epyc.conf"
TIMER = "tuned-epyc-metrics.timer"
GENERATOR = "/usr/lib/systemd/system-generators/tuned-epyc-generator"
# Where /lib is not /usr/lib, as on Debian 11, systemd looks for generators only there.
GENERATOR_LINK = GENERATOR.removeprefix("/usr")
FILES = {
    GENERATOR: f"""\
#!/bin/sh
# At a boot, has the services of each pool start in it, and after TuneD.
# Once TuneD has run, its own drop-ins do that.
[ -d {LASTING_UNITS} ] && [ ! -e {STATE_FOLDER} ] || exit 0
[ "$(cat {LASTING_PROFILE})" = "$(cat {ACTIVE_PROFILE})" ] || exit 0
exec cp -R {LASTING_UNITS}/. "$1"
""",
    DROP_IN: f"""\
# Restores the tuning of tuned-epyc when TuneD starts or stops without it.
[Service]
ExecStartPre={_IF_TUNED} before-start'
ExecStopPost={_IF_TUNED} after-stop'
""",
    f"{_FOLDER}/tuned-epyc-metrics.service": """\
[Unit]
Description=Write the metrics of tuned-epyc for node_exporter
Documentation=man:tuned-epyc(1)
After=tuned.service

[Service]
Type=oneshot
Environment=FILE=/var/lib/prometheus/node-exporter/tuned-epyc.prom
ExecStart=/usr/bin/python3 -I -m tuned_epyc status --prometheus --output ${FILE}
Nice=10
""",
    f"{_FOLDER}/{TIMER}": """\
[Unit]
Description=Write the metrics of tuned-epyc every minute
Documentation=man:tuned-epyc(1)

[Timer]
OnActiveSec=0
OnUnitInactiveSec=1min
AccuracySec=1s

[Install]
WantedBy=timers.target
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
