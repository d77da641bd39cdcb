"""tuned-epyc restore undoes what the journal holds."""

from __future__ import annotations

import sys
from argparse import Namespace

from tuned_epyc.cli import inputs
from tuned_epyc.host import journal, plans, reconciler


def main(arguments: Namespace) -> int:
    host = inputs.host_for_root(arguments)
    if not host.exists(journal.JOURNAL) and not plans.is_applied(host):
        print("There is nothing to restore.")
        return 0
    failures = reconciler.restore(host)
    plans.forget_tuning(host)
    for failure in failures:
        print(f"tuned-epyc: {failure}", file=sys.stderr)
    if not failures:
        print("Restored what the epyc plugins had changed.")
        print("If TuneD still has their profile, choose it again, or leave it with tuned-adm off.")
    return 1 if failures else 0
