"""tuned-epyc install, uninstall and restore."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from pathlib import Path

from tuned_epyc.errors import HostError
from tuned_epyc.host import applied, journal, tuner
from tuned_epyc.host.system import Host
from tuned_epyc.plugins import install as installer


def install(arguments: Namespace) -> int:
    places = installer.find_places(arguments.site_dir, arguments.profile_dir)
    if arguments.root:
        installer.copy_files(places, Path(arguments.root).absolute())
        return 0
    installer.install(_host_for_root(arguments), places)
    print(f"Installed the plugins in {places.site}/tuned and the profiles in {places.profiles[0]}.")
    print("Nothing is tuned until you choose a profile: tuned-adm profile epyc-throughput")
    return 0


def uninstall(arguments: Namespace) -> int:
    host = _host_for_root(arguments)
    if arguments.keep_files:
        installer.deactivate(host)
        return 0
    for path in installer.uninstall(host):
        print(f"Kept {path}, which was edited.")
    return 0


def restore(arguments: Namespace) -> int:
    host = _host_for_root(arguments)
    if not host.exists(journal.JOURNAL) and not host.exists(applied.PLAN):
        print("There is nothing to restore.")
        return 0
    failures = tuner.restore(host)
    for failure in failures:
        print(f"tuned-epyc: {failure}", file=sys.stderr)
    if not failures:
        print("Restored what the epyc plugins had changed.")
        print("If TuneD still has their profile, choose it again, or leave it with tuned-adm off.")
    return 1 if failures else 0


def _host_for_root(arguments: Namespace) -> Host:
    if os.geteuid():
        raise HostError(f"{arguments.verb} needs root; use sudo")
    return Host()
