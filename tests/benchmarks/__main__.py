"""make bench: we and our peers, side by side in one run. ARGS names the parts to run."""

import sys

from . import control, counts, quiet, tools

PARTS = {
    "tools": tools.run,
    "control": control.run,
    "defaults": control.run_defaults,
    "commands": control.run_commands,
    "daemon": control.run_daemon,
    "counts": counts.run,
    "quiet": quiet.run,
    "ticking": quiet.run_ticking,
}

for part in sys.argv[1:] or PARTS:
    print(f"\n== {part}", flush=True)
    PARTS[part]()
