"""tuned-epyc install puts the plugins and profiles where TuneD looks."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from tuned_epyc.cli import inputs
from tuned_epyc.plugins import install as installer


def main(arguments: Namespace) -> int:
    places = installer.find_places(arguments.site_dir, arguments.profile_dir)
    if arguments.root:
        installer.copy_files(places, Path(arguments.root).absolute())
        return 0
    installer.install(inputs.host_for_root(arguments), places)
    print(f"Installed the plugins in {places.site}/tuned and the profiles in {places.profiles[0]}.")
    print("Nothing is tuned until you choose a profile: tuned-adm profile epyc-throughput")
    return 0
