"""The `best` command."""

from argparse import ArgumentParser
from pathlib import Path

from mpt_sweep.cli.report import add_by, add_where


def best(parser: ArgumentParser, arguments: list[str]) -> int:
    """Choose settings by their mean validation figure over seeds, and then their best run.

    The last line is that run's folder and nothing else.
    """
    parser.add_argument("dirs", nargs="+", type=Path, metavar="DIR", help="a sweep's out_dir")
    add_by(parser)
    add_where(parser, "choose among")
    options = parser.parse_intermixed_args(arguments)

    from mpt_sweep.launch.states import observed_survey
    from mpt_sweep.report import choice
    from mpt_sweep.report.collect import collect

    by = options.by or choice.DEFAULT_CRITERION
    run, account = choice.best(collect(options.dirs, observed_survey), by, options.where)
    print(account, run["folder"], sep="\n")
    return 0
