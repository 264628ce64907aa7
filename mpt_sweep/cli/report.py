"""The `report` command."""

from argparse import ArgumentParser
from pathlib import Path


def _keys(text: str) -> list[str]:
    return [key.strip() for key in text.split(",")]


def add_where(parser: ArgumentParser, verb: str) -> None:
    """Add `--where`, whose conditions `report.where.matching` applies."""
    parser.add_argument(
        "--where",
        "--filter",
        action="append",
        default=[],
        metavar="CONDITION",
        help=f"{verb} only some runs: 'alpha>2', dataset=cifar10,mnist; repeat it for more",
    )


def add_by(parser: ArgumentParser) -> None:
    """Add `--by`, the figure that `report.choice` chooses settings by."""
    parser.add_argument(
        "--by",
        metavar="FIGURE",
        help="the validation figure that chooses settings: validation_accuracy by default, or "
        "one such as validation_auroc_energy",
    )


def report(parser: ArgumentParser, arguments: list[str]) -> int:
    """Turn the records of one or more sweeps into tables, figures, verdicts and one page."""
    parser.add_argument(
        "dirs", nargs="+", type=Path, metavar="DIR", help="a sweep's out_dir, or one run's folder"
    )
    add_where(parser, "keep")
    add_by(parser)
    for flag, text in (
        ("--group-by", "split the tables by these settings, such as alpha"),
        ("--pool", "pool runs although they differ in these settings, such as epochs"),
    ):
        parser.add_argument(
            flag, action="extend", type=_keys, default=[], metavar="KEYS", help=text
        )
    parser.add_argument(
        "--out", type=Path, help="where to write; report/ in the first DIR by default"
    )
    options = parser.parse_intermixed_args(arguments)

    from mpt_sweep.launch.states import observed_survey
    from mpt_sweep.report.build import build_report
    from mpt_sweep.report.study import Selection

    selection = Selection(options.where, options.group_by, options.pool, options.by)
    print(build_report(options.dirs, selection, options.out, observed_survey))
    return 0
