"""The `export` command."""

from argparse import ArgumentParser
from pathlib import Path

from mpt_sweep.cli.predict import add_run, add_verdict
from mpt_sweep.terminal import note


def export(parser: ArgumentParser, arguments: list[str]) -> int:
    """Write a finished run as one ONNX file that gives predict's answers, and print its path."""
    add_run(parser)
    add_verdict(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE.onnx", help="by default, named after the run and score"
    )
    options = parser.parse_args(arguments)

    from mpt_sweep.onnx_export import export_model

    path = export_model(
        options.run, options.out, score=options.score, keep=options.keep, model=options.model
    )
    note(f"Wrote {path.stat().st_size / 1e6:,.2f} MB, which agree with predict in onnxruntime.")
    print(path)
    return 0
