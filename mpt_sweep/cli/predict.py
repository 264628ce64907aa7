"""The `predict` command."""

import json
from argparse import ArgumentParser
from pathlib import Path

from mpt_sweep.data import decoding, depth, files
from mpt_sweep.errors import UserError
from mpt_sweep.specs.components import LOGIT_SCORES
from mpt_sweep.terminal import columns, note

_IMAGES_AT_ONCE = 20_000


def predict(parser: ArgumentParser, arguments: list[str]) -> int:
    """Give each image's class, OOD score and verdict, from a finished run."""
    parser.add_argument("run", type=Path, metavar="RUN", help="a folder under out_dir/runs")
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGES", help="files or folders")
    parser.add_argument("--score", choices=LOGIT_SCORES, default="max_energy")
    parser.add_argument(
        "--model", metavar="TARGET", help="the _target_ of your own model, to allow its import"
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
    from mpt_sweep.hardware import tune_process
    from mpt_sweep.inference import load_model

    model, rows = load_model(options.run, options.model), []
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    tune_process(device)
    model.to(device)
    size = inference_batch(device, model.shape.height, model.shape.width)
    bits = options.bit_depth or model.bit_depth
    for start in range(0, len(paths), _IMAGES_AT_ONCE):
        chosen = paths[start : start + _IMAGES_AT_ONCE]
        images = decoding.decode_all("the arguments", chosen, model.shape, bits or 16)
        depth.check_for_model(images.peaks, bits)
        for batch in torch.from_numpy(images.pixels).split(size):
            rows += model.predict(to_input(batch.to(device)), options.score)

    header = ("image", "class", "score", "verdict")
    results = [
        (path, row.label, row.score, "in-distribution" if row.in_distribution else "OOD")
        for path, row in zip(paths, rows, strict=True)
    ]
    note(f"OOD: {options.score} below {rows[0].threshold:.6g}, which 95% of the test images reach.")
    if options.json:
        print(json.dumps([dict(zip(header, result, strict=True)) for result in results], indent=1))
    else:
        print(columns(header, ((p, c, f"{s:.6g}", v) for p, c, s, v in results)))
    return 0
