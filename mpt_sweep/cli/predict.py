"""The `predict` command."""

import json
from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpt_sweep.data import decoding, depth, files
from mpt_sweep.errors import UserError
from mpt_sweep.terminal import columns, note

if TYPE_CHECKING:
    from mpt_sweep.inference import Prediction, TrainedModel

_IMAGES_AT_ONCE = 20_000


def add_run(parser: ArgumentParser) -> None:
    """The arguments that choose a finished run."""
    parser.add_argument("run", type=Path, metavar="RUN", help="a folder under out_dir/runs")
    parser.add_argument(
        "--model", metavar="TARGET", help="the _target_ of your own model, to allow its import"
    )


def add_verdict(parser: ArgumentParser) -> None:
    """The arguments that decide which images are called OOD."""
    parser.add_argument(
        "--score",
        metavar="NAME",
        help="max_energy, energy, softmax, or the name or _target_ of a detector that the run was "
        "measured with; by default the best of the three on validation_ood, or else max_energy",
    )
    parser.add_argument(
        "--keep",
        type=float,
        default=0.95,
        metavar="SHARE",
        help="the share of the validation images, or else of the test images, that the threshold "
        "accepts (0.95)",
    )


def describe_verdict(model: "TrainedModel", score: str, keep: float) -> str:
    """Which images are called OOD, in a sentence."""
    return (
        f"OOD: {score} below {model.threshold(score, keep):.6g}, which {100 * keep:g}% of the "
        f"{model.score_named(score).threshold_set} images reach."
    )


def predict(parser: ArgumentParser, arguments: list[str]) -> int:
    """Give each image's class, OOD score, verdict and probability, from a finished run."""
    add_run(parser)
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGES", help="files or folders")
    add_verdict(parser)
    parser.add_argument(
        "--probabilities", action="store_true", help="give the probability of every class too"
    )
    parser.add_argument(
        "--bit-depth",
        type=int,
        choices=range(8, 17),
        metavar="BITS",
        help="the bits in use in 16-bit files, if not as in training",
    )
    parser.add_argument("--json", action="store_true", help="print the same for a program to read")
    options = parser.parse_intermixed_args(arguments)
    paths: list[str] = []
    for path in options.images:
        if not path.exists():
            raise UserError(f"{path} does not exist")
        if (path / "record.json").exists():
            raise UserError(f"{options.run} and {path} are both runs; give one")
        found, notes = files.image_files(files.Folder(path)) if path.is_dir() else ([str(path)], [])
        paths += found
        for line in notes:
            note(line)

    import torch

    from mpt_sweep.device_images import inference_batch, to_input
    from mpt_sweep.inference import load_model, on_best_device

    model = load_model(options.run, options.model)
    device = on_best_device(model)
    options.score = options.score or model.default_score
    model.judge(options.score, options.keep)  # refuses before any image is decoded
    size = inference_batch(device, model.shape.height, model.shape.width)
    bits = options.bit_depth or model.bit_depth
    rows: list[dict[str, Any]] = []
    for start in range(0, len(paths), _IMAGES_AT_ONCE):
        chosen = paths[start : start + _IMAGES_AT_ONCE]
        images = decoding.decode_all("the arguments", chosen, model.shape, bits or 16)
        depth.check_for_model(images.peaks, bits)
        for batch in torch.from_numpy(images.pixels).split(size):
            for each in model.predict(to_input(batch.to(device)), options.score, options.keep):
                rows.append(_row(paths[len(rows)], each, options.probabilities))

    note(describe_verdict(model, options.score, options.keep))
    print(json.dumps(rows, indent=1) if options.json else _table(rows))
    return 0


def _row(path: str, found: "Prediction", every_class: bool) -> dict[str, Any]:
    return {
        "image": path,
        "class": found.label,
        "score": found.score,
        "verdict": "in-distribution" if found.in_distribution else "OOD",
        "probability": found.probability,
    } | ({"probabilities": found.probabilities} if every_class else {})


def _table(rows: list[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        shares = (row["probability"], *row.get("probabilities", {}).values())
        words = [row["image"], row["class"], f"{row['score']:.6g}", row["verdict"]]
        return words + [f"{share:.4f}" for share in shares]

    classes = (f"p({name})" for name in rows[0].get("probabilities", ()))
    return columns(
        ("image", "class", "score", "verdict", "probability", *classes), map(cells, rows)
    )
