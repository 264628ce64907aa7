"""Times each command at a usual size and at ten times it, with peak memory. Linux only."""

import argparse
import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from pytorch_ood import detector
from pytorch_ood.metrics import OODMetrics
from torch.utils.data import DataLoader, TensorDataset

import inputs
import stock
from measure import OURS, Cost, header, measure, row
from mpt_sweep.data.cache import Cache
from mpt_sweep.device_images import DeviceImages
from mpt_sweep.evaluation.evaluator import Evaluator
from mpt_sweep.inference import load_model
from mpt_sweep.specs.measurements import TRAIN_KEY
from mpt_sweep.store.records import Record

Rows = Iterator[tuple[str, object]]
NARROW = ("dataset=custom", "model.width=16", "model.init=he", "epochs=1", "noise_levels=[]")


def ours(folder: Path, *arguments: object) -> Cost:
    return measure(*OURS, *arguments, cwd=folder)


def only_run(folder: Path) -> Path:
    return next(folder.glob("results/runs/*"))


def start(folder: Path, scale: int) -> Rows:
    if scale == 1:
        yield "`--help`", ours(folder, "--help")
        yield "the demo", ours(folder, "-m", "alpha=1,2,4,8")
        yield "the demo, repeated", ours(folder, "-m", "alpha=1,2,4,8")
        script = "import mpt_sweep; mpt_sweep.sweep('alpha=1,2,4,8', 'out_dir=python')"
        for label in ("the demo by `mpt_sweep.sweep`", "the same, repeated"):
            yield label, measure(sys.executable, "-c", script, cwd=folder)


def tiny(folder: Path, scale: int) -> Rows:
    grid = ("-m", "alpha=2,4,6,8", f"seed=range({3 * scale})")
    yield "sweep of 12 digits runs", (mine := ours(folder, *grid))
    theirs = measure(
        sys.executable, Path(__file__).with_name("stock_sweep.py").resolve(), *grid, cwd=folder
    )
    yield (
        "the same, stock Hydra and a plain script",
        f"{theirs} ({theirs.seconds / mine.seconds:.1f}×)",
    )


def large(folder: Path, scale: int) -> Rows:
    path = inputs.save_arrays(folder, "own", 512 * scale, 64 * scale)
    grid = ("-m", "seed=0,1", "dataset=custom", f"dataset.path={path}", "epochs=1")
    yield "sweep of 2 runs of the paper's network, 512 images", ours(folder, *grid)


def evaluation(folder: Path, scale: int) -> Rows:
    path = inputs.save_arrays(folder, "own", 5000 * scale, 1000 * scale)
    np.savez(folder / "other.npz", images=inputs.patches(2000 * scale, 32, seed=9))
    command = (*NARROW, "loss=conditional_ce", "lr=1e-3", f"dataset.path={path}")
    ours(folder, *command)
    command += ("ood=[other.npz]",)
    yield "a new OOD set of 2,000; 1,000 test images", ours(folder, *command)
    mine, theirs = _three_scores(folder)
    yield "three scores, in-process", f"{mine:.1f} s"
    yield "the same by pytorch-ood", f"{theirs:.1f} s ({theirs / mine:.1f}×)"
    for name in ("odin", "mahalanobis", "knn", "vim", "react"):
        yield (
            f"`detector={name}`, 5,000 training images",
            ours(folder, *command, f"detector={name}"),
        )
    images = inputs.save_files(folder / "images", 1000 * scale, 32, "png")
    yield "`predict`, 1,000 PNG files", ours(folder, "predict", only_run(folder), images)
    knn = (only_run(folder), "--score", "knn")
    yield "the same with `--score knn`", ours(folder, "predict", *knn, images)
    yield "`export`", ours(folder, "export", only_run(folder))
    yield "`export --score knn`", ours(folder, "export", *knn)
    np.savez(folder / "third.npz", images=inputs.patches(2000 * scale, 32, seed=10))
    again = (*command, "detector=knn", "extra_ood=[third.npz]")
    yield "another OOD set of 2,000 with the stored `knn`", ours(folder, *again)


def frozen(folder: Path, scale: int) -> Rows:
    """Downloads ResNet-18's weights."""
    path = inputs.save_arrays(folder, "own", 1000 * scale, 200 * scale, side=64)
    command = ("dataset=custom", f"dataset.path={path}", "dataset.size=64", "noise_levels=[0.2]")
    command += ("model=pretrained", "model.frozen=true")
    ours(folder, "prepare", *command)
    yield "frozen ResNet-18, 1,000 images of 64×64, first run", ours(folder, *command)
    yield "ten more runs", ours(folder, *command, "seed=range(1,11)")


def _three_scores(folder: Path) -> tuple[float, float]:
    """On the same network, threads and float32. Imports and decoding are left out of both."""
    model, cache = load_model(only_run(folder)), Cache(folder / "results/cache")
    asked, cpu = model.record.evaluations[-1], torch.device("cpu")
    inside, outside = cache.load(asked.test), cache.load(asked.ood[0])
    plain = stock.Network(10, width=16).eval()
    for theirs, weight in zip(plain.parameters(), model.parameters(), strict=True):
        theirs.data.copy_(weight)
    images = stock.to_floats(np.concatenate([inside.pixels, outside.pixels]))
    labels = torch.from_numpy(np.concatenate([inside.labels, outside.labels - 1]))

    started = time.perf_counter()
    for kind in (detector.MaxSoftmax, detector.EnergyBased, detector.MaxLogit):
        judge, score = OODMetrics(), kind(plain)
        with torch.no_grad():
            for x, y in DataLoader(TensorDataset(images, labels), 128):
                judge.update(score(x), y)
        expected = judge.compute()["AUROC"]
    between, measured = time.perf_counter(), {TRAIN_KEY: {}}
    evaluator = Evaluator(
        model.network,
        model.record.run,
        asked,
        measured,
        functools.cache(lambda images: DeviceImages.of(cache.load(images), cpu)),
    )
    list(evaluator.measure())
    ended = time.perf_counter()
    assert abs(measured[asked.ood_key(asked.scores[2], asked.ood[0])]["auroc"] - expected) < 1e-3
    return ended - between, between - started


def prepare(folder: Path, scale: int) -> Rows:
    for label, path in (
        ("6,000 PNG files of 32×32", inputs.save_files(folder / "small", 6000 * scale, 32, "png")),
        (
            "1,000 JPEG files of 1024×1024",
            inputs.save_files(folder / "big", 1000 * scale, 1024, "jpg"),
        ),
        (
            "an .npz of 60,000 images",
            inputs.save_arrays(folder, "own", 50_000 * scale, 10_000 * scale),
        ),
    ):
        command = ("prepare", "dataset=custom", f"dataset.path={path}")
        yield f"`prepare`, {label}", ours(folder, *command)
        yield f"`prepare`, {label}, repeated", ours(folder, *command)


def results(folder: Path, scale: int) -> Rows:
    grid = ("-m", "experiment=paper", f"seed=range({5 * scale})", "hydra/launcher=slurm")
    yield "dry run of 1,080 runs", ours(folder, *grid[:-1], "dry_run=true")
    ours(folder, "epochs=1")
    template = Record(**json.loads((only_run(folder) / "record.json").read_text()))
    sweep = inputs.save_sweep(folder / "sweep", template, 5 * scale)
    yield "`status`, 1,080 finished runs", ours(folder, "status", sweep)
    yield "`show`, one of them", ours(folder, "show", min(sweep.glob("runs/*")))
    yield "`report`, 1,080 runs", ours(folder, "report", sweep)
    validated = inputs.save_sweep(folder / "validated", template, 5 * scale, validated=True)
    yield "the same with validation", ours(folder, "report", validated)
    yield "`best`", ours(folder, "best", validated, "--where", "dataset=first")
    forget = ("forget", sweep, "--where", "alpha=1", "--delete-results")
    yield "`forget` of an eighth of them", ours(folder, *forget)


def slurm(folder: Path, scale: int) -> Rows:
    """Submits held jobs to the cluster that sbatch finds, and cancels them. Only on request."""
    (folder / "data").mkdir()
    for name in ("cifar10", "cifar100", "mnist", "kmnist", "fashion_mnist", "svhn", "stl10"):
        inputs.save_arrays(folder / "data", name, 100, 100)
    grid = ("-m", "experiment=paper", f"seed=range({5 * scale})", "hydra/launcher=slurm")
    ours(folder, "prepare", *grid)
    try:
        held = "+hydra.launcher.additional_parameters.hold=true"
        yield "planning and submitting 1,080 runs", ours(folder, *grid, held)
        yield "`status`, 1,080 queued runs", ours(folder, "status", "results")
    finally:
        cancelled = ours(folder, "cancel", "results")
    yield "`cancel`", cancelled


PARTS: dict[str, Callable[[Path, int], Rows]] = {
    part.__name__: part
    for part in (start, tiny, large, evaluation, frozen, prepare, results, slurm)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS)[:-1])
    parser.add_argument("--usual-only", action="store_true", help="leave out ten times the size")
    options = parser.parse_args()
    header("command", "usual size", "ten times")
    for name in options.parts:
        columns = []
        for scale in (1,) if options.usual_only else (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                columns.append(dict(PARTS[name](Path(folder), scale)))
        for label, usual in columns[0].items():
            row(label, usual, *(column.get(label, "") for column in columns[1:]))


if __name__ == "__main__":
    main()
