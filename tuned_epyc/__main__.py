import sys

from tuned_epyc.cli.main import main

sys.exit(main())
