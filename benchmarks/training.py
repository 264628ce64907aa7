"""Checks, then times, training on the paper's network beside two stock baselines.

On a GPU it covers each loss, batch size and data set shape; on a CPU, one case. Linux only.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import inputs
import stock
from measure import OURS, header, measure, row
from mpt_sweep.data.images import Images
from mpt_sweep.science import hardware
from mpt_sweep.science.accelerate import Replayed, lane
from mpt_sweep.science.batches import Batches, DeviceImages
from mpt_sweep.science.trainer import Speed, Trainer
from mpt_sweep.specs import cost
from mpt_sweep.specs.components import MPT_LOSSES
from mpt_sweep.store.records import Record

# Side, classes, training images, and images evaluated in a run of the paper's grid.
SHAPES = {
    "cifar10": (32, 10, 50_000, 532_289),
    "cifar100": (32, 100, 50_000, 532_289),
    "mnist": (28, 10, 60_000, 310_000),
}
BATCHES = (64, 128, 256)
ALPHA = 6


def check(record: Record, device: torch.device) -> float:
    """How far our gradient lies from the baseline's in float32, past the capture of the graph."""
    side, classes, _, _ = SHAPES["cifar10"]
    changes = {"momentum": 0.0, "lr": 1e-12, "batch_size": 16}
    model = record.run.settings.model
    changes["model"] = model.model_copy(update={"options": model.options | {"init": "he"}})
    settings = record.run.settings.model_copy(update=changes)
    labels = torch.arange(160).numpy() % classes
    images = Images(inputs.patches(160, side), labels, tuple(map(str, range(classes))))
    on_gpu, last = device.type == "cuda", 5
    with lane(device, 0)():
        data = DeviceImages.of(images, device)
        speed = Speed(hardware.has_bfloat16(device), on_gpu, Replayed() if on_gpu else None)
        trainer = Trainer(settings, data, speed)
        for _ in range(last + 1):
            trainer.advance()
        ours = torch.cat([v.flatten() for k, v in trainer.state().items() if "velocity" in k]).cpu()
        rows = 16 * int(settings.images_per_example)
        x = torch.empty(rows, 3, side, side, device=device, memory_format=torch.channels_last)
        y = torch.empty(16, dtype=torch.int64, device=device)
        Batches(data, settings).fill(last, x, y)
        x, y, weights = x.cpu(), y.cpu(), [weight.cpu() for weight in trainer.model.parameters()]
    network = stock.Network(classes)
    for theirs, weight in zip(network.parameters(), weights, strict=True):
        theirs.data.copy_(weight)
    stock.objective(settings.loss.name, network(x), y, ALPHA).backward()
    exact = torch.cat([weight.grad.flatten() for weight in network.parameters()])
    return float((ours - exact).norm() / exact.norm())


def baseline(
    device: str, shape: str, loss: str, batch: int, tuned: bool
) -> tuple[float, float, int]:
    side, classes, _, _ = SHAPES[shape]
    images, labels = stock.to_floats(inputs.patches(10_240, side)), torch.arange(10_240) % classes
    training = stock.steps(
        stock.Network(classes).to(device), images, labels, loss, ALPHA, batch, tuned=tuned
    )
    warm_up, rate = stock.timed(training, 20 if device == "cpu" else 1.5)
    return rate * batch, warm_up, hardware.peak_memory(torch.device(device))


def sweep(folder: Path, *overrides: str) -> tuple[list[Record], float]:
    out = Path(tempfile.mkdtemp(dir=folder))
    common = ("dataset=custom", f"alpha={ALPHA}", f"out_dir={out}", f"cache_dir={folder}/cache")
    seconds = measure(*OURS, "-m", *common, *overrides, cwd=folder).seconds
    records = [Record(**json.loads(path.read_text())) for path in out.glob("runs/*/record.json")]
    assert all(record.status == "finished" for record in records)
    return records, seconds


def matrix_ceiling(device: torch.device) -> float:
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    products = (matrix @ matrix for _ in itertools.count())
    return 2 * side**3 * stock.timed(products, 2)[1]


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=list(SHAPES) if on_gpu else ["cifar10"]
    )
    parser.add_argument(
        "--losses", nargs="+", choices=MPT_LOSSES, default=MPT_LOSSES if on_gpu else ["joint_ce"]
    )
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES if on_gpu else [64])
    options = parser.parse_args()
    device = torch.device("cuda:0" if on_gpu else "cpu")
    side_by_side = 4 if on_gpu else len(os.sched_getaffinity(0))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A cold cache, so that compile times are real.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        ceiling = matrix_ceiling(device)
        print(f"{hardware.describe(device)}, torch {torch.__version__}, CUDA {torch.version.cuda}")
        print(f"A large bfloat16 matrix product reaches {ceiling / 1e12:.3g} TFLOP/s.")
        tiny = inputs.save_arrays(folder, "tiny", 20, 10)
        for record in sweep(
            folder, f"dataset.path={tiny}", "epochs=1", f"loss={','.join(options.losses)}"
        )[0]:
            error = check(record, device)
            print(
                f"{record.run.settings.loss.name}: the gradient is within {error:.1%} of float32's."
            )
            assert error < 0.2, "more than bfloat16's rounding"

        header(
            *(
                "shape",
                "loss",
                "batch",
                "version",
                "runs × images/s",
                "× plain",
                "× tuned",
                "of ceiling",
            ),
            *("compile s", "peak MB", "images/s, whole command"),
        )
        hours = []
        for shape, loss, batch in itertools.product(
            options.shapes, options.losses, options.batches
        ):
            side, classes, full_size, evaluated = SHAPES[shape]
            count, epochs = (full_size, 4) if on_gpu else (1280, 4)
            path = folder / f"{shape}_train.npz"
            if not path.exists():
                inputs.save_arrays(folder, shape, count, count // 50, side, classes)
            results = {}
            for label, tuned in (("plain", False), ("tuned stock", True)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    results[label] = (
                        *fresh.submit(baseline, str(device), shape, loss, batch, tuned).result(),
                        "",
                    )
            # Full-length runs are compiled by default; these short ones have to ask.
            case = (
                f"dataset.path={path}",
                f"loss={loss}",
                f"batch_size={batch}",
                f"epochs={epochs}",
                "compile=true",
            )
            for runs in [side_by_side] if on_gpu else dict.fromkeys([1, side_by_side]):
                records, whole = sweep(folder, *case, f"seed=range({runs})", f"device={device}")
                images, stepping = (
                    runs * epochs * count,
                    [r.train_seconds - r.setup_seconds for r in records],
                )
                # Runs that did not all fit on the card took turns.
                at_once = records[0].environments[0].runs_on_device if on_gpu else runs
                rate = images / (sum(stepping) / at_once)
                peak, setup = (
                    max(r.peak_memory_bytes for r in records),
                    max(r.setup_seconds for r in records),
                )
                results[f"mpt-sweep, {runs} at once"] = (
                    rate,
                    setup,
                    peak,
                    f"{images / whole:,.0f}",
                )
            flops = cost.training_flops(records[0].run) / (epochs * count)
            for label, (speed, setup, peak, whole) in results.items():
                ratios = (f"{speed / results[other][0]:.2f}" for other in ("plain", "tuned stock"))
                share = f"{speed * flops / ceiling:.0%}"
                row(
                    shape,
                    loss,
                    batch,
                    label,
                    f"{speed:,.0f}",
                    *ratios,
                    share,
                    f"{setup:.0f}",
                    f"{peak / 1e6:,.0f}",
                    whole,
                )
            per_image = (
                max(r.evaluation_seconds for r in records) / at_once / (count + 11 * (count // 50))
            )
            hours.append(40 * (150 * full_size / rate + evaluated * per_image) / 3600)
        print(f"\n{40 * len(hours)} such runs of the paper's grid: {sum(hours):,.1f} hours here.")


if __name__ == "__main__":
    main()
