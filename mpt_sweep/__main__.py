import sys

from mpt_sweep.cli.main import main

sys.exit(main())
