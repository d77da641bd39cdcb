"""tuned-epyc uninstall restores the host, and removes what install put there."""

from __future__ import annotations

from argparse import Namespace

from tuned_epyc.cli import inputs
from tuned_epyc.plugins import install as installer


def main(arguments: Namespace) -> int:
    host = inputs.host_for_root(arguments)
    if arguments.keep_files:
        installer.deactivate(host)
        return 0
    for path in installer.uninstall(host):
        print(f"Kept {path}, which was edited.")
    return 0
