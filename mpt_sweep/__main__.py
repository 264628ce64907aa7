import gc
import sys

# A command mostly makes objects that it keeps, so searching them for garbage is wasted time.
gc.set_threshold(50_000)

from mpt_sweep.cli.main import main  # noqa: E402

status = main()
gc.freeze()  # spares the last search, at exit
sys.exit(status)
