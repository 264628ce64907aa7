"""The `check` command."""

import tempfile
from argparse import ArgumentParser

from mpt_sweep.cli.sweep import site_of
from mpt_sweep.launch.check import Workload, check_here
from mpt_sweep.planning.compose import compose
from mpt_sweep.planning.trials import make_trials


def check(parser: ArgumentParser, arguments: list[str]) -> int:
    """Try each way of training on this machine or a SLURM node, and time the paper's grid there.

    It needs no data, and takes about two minutes.
    """
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="such as site=site.yaml or device=cuda:1"
    )
    overrides = parser.parse_args(arguments).overrides
    keys = {each.partition("=")[0] for each in overrides}
    launcher = ["hydra/launcher=slurm"] * ("site" in keys and "hydra/launcher" not in keys)
    with tempfile.TemporaryDirectory() as nothing:
        # Absent sets stand in at their full size, and none is read.
        no_data = [f"data_dir={nothing}", f"cache_dir={nothing}", "dry_run=true"]
        composed = compose(["experiment=paper", *launcher, *overrides, *no_data])
        workload = Workload.of(make_trials(composed.points, composed.execution)[0])
    if site := site_of(composed):
        from mpt_sweep.launch.slurm.check import check_on_a_node

        print(check_on_a_node(workload, composed.execution, site))
    else:
        for line in check_here(workload, composed.execution, expects_gpu=False):
            print(line, flush=True)
    return 0
