"""Checks, then times, training on the paper's network beside two stock baselines.

On a GPU it covers each loss, batch size and data set shape; on a CPU, one case. Linux only.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import torch

import inputs
import stock
from measure import OURS, header, measure, row
from mpt_sweep import cost, hardware
from mpt_sweep.data.images import Images
from mpt_sweep.device_images import DeviceImages
from mpt_sweep.specs.components import MPT_LOSSES
from mpt_sweep.store.records import Record
from mpt_sweep.training.accelerate import Acceleration, Replayed, on_stream
from mpt_sweep.training.batches import Batches
from mpt_sweep.training.trainer import Trainer

# Side, classes, training images, and images evaluated in a run of the paper's grid.
SHAPES = {
    "cifar10": (32, 10, 50_000, 532_289),
    "cifar100": (32, 100, 50_000, 532_289),
    "mnist": (28, 10, 60_000, 310_000),
}
ALPHA, EPOCHS = 6, 4
COLUMNS = (
    "shape; loss; batch; version; runs × images/s; × plain; × tuned; of ceiling; compile s; "
    "peak MB; images/s, whole command"
)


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
    with on_stream(device, 0)():
        data = DeviceImages.of(images, device)
        speed = Acceleration(hardware.has_bfloat16(device), on_gpu, Replayed() if on_gpu else None)
        trainer = Trainer(settings, data, speed)
        for _ in range(last + 1):
            trainer.advance()
        ours = torch.cat(
            [v.flatten() for k, v in trainer.state_dict().items() if "velocity" in k]
        ).cpu()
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
    seconds = measure(*OURS, "-m", *common, *overrides, cwd=folder, memory=False).seconds
    records = [Record(**json.loads(path.read_text())) for path in out.glob("runs/*/record.json")]
    assert all(record.status == "finished" for record in records)
    return records, seconds


def matrix_ceiling(device: torch.device) -> float:
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    products = (matrix @ matrix for _ in itertools.count())
    return 2 * side**3 * stock.timed(products, 2)[1]


@dataclass(frozen=True)
class Timing:
    rate: float  # runs × images a second, after warming up
    compile_seconds: float
    peak_bytes: int
    whole_command: str = ""


def time_ours(
    folder: Path, case: Sequence[str], runs: int, on_gpu: bool
) -> tuple[Timing, float, float]:
    """Also the arithmetic of one training image, and the seconds to evaluate one."""
    # Full-length runs are compiled by default; these short ones have to ask.
    records, whole = sweep(folder, *case, f"epochs={EPOCHS}", f"seed=range({runs})", "compile=true")
    run = records[0].run
    # Runs that did not all fit on the card took turns. The first epoch holds the warm-up.
    shares = [1 / (r.environments[0].runs_on_device if on_gpu else runs) for r in records]
    later = sum(
        s * (r.epoch_ends[-1] - r.epoch_ends[0]) for s, r in zip(shares, records, strict=True)
    )
    evaluating = sum(s * r.evaluation_seconds for s, r in zip(shares, records, strict=True))
    timing = Timing(
        rate=runs * (EPOCHS - 1) * run.train.count / later,
        compile_seconds=max(record.setup_seconds for record in records),
        peak_bytes=max(record.peak_memory_bytes for record in records),
        whole_command=f"{runs * EPOCHS * run.train.count / whole:,.0f}",
    )
    evaluated = runs * (run.train.count + 11 * records[0].evaluations[0].test.count)
    return timing, cost.training_flops(run) / (EPOCHS * run.train.count), evaluating / evaluated


def compare(
    folder: Path, device: torch.device, ceiling: float, shape: str, loss: str, batch: int
) -> float:
    """Prints one case's rows, and returns the hours that one full-length run would take."""
    side, classes, full_size, evaluated = SHAPES[shape]
    on_gpu, path = device.type == "cuda", folder / f"{shape}_train.npz"
    if not path.exists():
        count = full_size if on_gpu else 1280
        inputs.save_arrays(folder, shape, count, count // 50, side, classes)
    case = (f"dataset.path={path}", f"loss={loss}", f"batch_size={batch}", f"device={device}")
    rounds: dict[str, list[Timing]] = defaultdict(list)
    # A CPU's speed drifts with its neighbours, so the versions take turns.
    for _ in range(1 if on_gpu else 3):
        for label, tuned in (("plain", False), ("tuned stock", True)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                figures = fresh.submit(baseline, str(device), shape, loss, batch, tuned).result()
            rounds[label].append(Timing(*figures))
        for runs in [4] if on_gpu else sorted({1, len(os.sched_getaffinity(0))}):
            ours, flops, evaluation = time_ours(folder, case, runs, on_gpu)
            rounds[f"mpt-sweep, {runs} at once"].append(ours)
    # Only the first round compiles from a cold cache.
    timings = {
        label: replace(each[0], rate=median(timing.rate for timing in each))
        for label, each in rounds.items()
    }
    for label, timing in timings.items():
        ratios = [f"{timing.rate / timings[other].rate:.2f}" for other in ("plain", "tuned stock")]
        speeds = [f"{timing.rate:,.0f}", *ratios, f"{timing.rate * flops / ceiling:.0%}"]
        costs = [f"{timing.compile_seconds:.0f}", f"{timing.peak_bytes / 1e6:,.0f}"]
        row(shape, loss, batch, label, *speeds, *costs, timing.whole_command)
    *_, ours = timings.values()
    return (150 * full_size / ours.rate + evaluated * evaluation) / 3600


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, choices, on_cpu in (
        ("--shapes", SHAPES, "cifar10"),
        ("--losses", MPT_LOSSES, "joint_ce"),
        ("--batches", ("64", "128", "256"), "64"),
    ):
        parser.add_argument(
            flag, nargs="+", choices=choices, default=list(choices) if on_gpu else [on_cpu]
        )
    options = parser.parse_args()
    device = torch.device("cuda:0" if on_gpu else "cpu")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A cold cache, so that compile times are real.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        ceiling = matrix_ceiling(device)
        print(f"{hardware.describe(device)}, torch {torch.__version__}")
        print(f"A large bfloat16 matrix product reaches {ceiling / 1e12:.3g} TFLOP/s.")
        tiny = (f"dataset.path={inputs.save_arrays(folder, 'tiny', 20, 10)}", "epochs=1")
        for record in sweep(folder, *tiny, f"loss={','.join(options.losses)}")[0]:
            error = check(record, device)
            print(f"{record.run.settings.loss.name}: the gradient is {error:.1%} from float32's.")
            assert error < 0.2, "more than bfloat16's rounding"

        header(*COLUMNS.split("; "))
        cases = itertools.product(options.shapes, options.losses, map(int, options.batches))
        hours = [40 * compare(folder, device, ceiling, *case) for case in cases]
        print(f"\n{40 * len(hours)} such runs of the paper's grid: {sum(hours):,.1f} hours here.")


if __name__ == "__main__":
    main()
