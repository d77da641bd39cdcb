"""tuned-epyc restore undoes what the journal holds."""

from __future__ import annotations

import sys
from argparse import Namespace

from tuned_epyc.cli import inputs
from tuned_epyc.host import journal, plans, rollback


def main(arguments: Namespace) -> int:
    host = inputs.host_for_root(arguments)
    if not host.exists(journal.JOURNAL) and not plans.is_applied(host):
        print("There is nothing to restore.")
        return 0
    failures = rollback.run(host, is_left=True)
    for failure in failures:
        print(f"tuned-epyc: {failure}", file=sys.stderr)
    if not failures:
        print("Restored what the epyc plugins had changed.")
        if host.exists(journal.JOURNAL):
            print("The rest follows by itself when the offline CPUs are back.")
        print("If TuneD still has their profile, choose it again, or leave it with tuned-adm off.")
    return 1 if failures else 0
