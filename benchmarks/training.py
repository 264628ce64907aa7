"""Times training on the paper's network beside stock PyTorch, all in one process, in turns.

On a GPU it covers each batch size and data set shape; on a CPU, one of each. To hold a newer
processor to AVX2 and float32, set ONEDNN_MAX_CPU_ISA=AVX2 and ATEN_CPU_CAPABILITY=avx2.
"""

import argparse
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

import numpy as np
import torch
from torch import Tensor

import stock
from measure import header, row
from mpt_sweep import cost, hardware
from mpt_sweep.data import named
from mpt_sweep.data.images import Images, Shape
from mpt_sweep.device_images import DeviceImages
from mpt_sweep.planning.compose import compose
from mpt_sweep.runner.device import WorkerDevice
from mpt_sweep.runner.messages import Pack
from mpt_sweep.specs.components import MPT_LOSSES
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.runs import ImageSet, Run
from mpt_sweep.training.accelerate import WARM_UP_STEPS, Acceleration, on_stream
from mpt_sweep.training.trainer import Trainer

# Side, classes and training images.
SHAPES = {"cifar10": (32, 10, 50_000), "cifar100": (32, 100, 50_000), "mnist": (28, 10, 60_000)}
ALPHA, RUNS_ON_A_GPU = 6, 4
# At the paper's rate, weights that began as `he` can diverge, which would end the timing.
LR = 0.001
AT_CHANCE, LEARNING = "mpt-sweep, at chance", "mpt-sweep, learning"


class OnDigits(WorkerDevice):
    """Every set is the bundled digits, enlarged and repeated: real images that can be learnt."""

    def load(self, images: ImageSet) -> DeviceImages:
        digits = named.digits(Shape(*images.size))
        digits = digits.take(np.arange(10_240) % len(digits.labels))
        names = tuple(map(str, range(images.classes)))
        return DeviceImages.of(Images(digits.pixels, digits.labels, names), self.device)


def paper_run(shape: str, *overrides: str) -> Run:
    side, classes, count = SHAPES[shape]
    [point] = compose([f"dataset={shape}", f"alpha={ALPHA}", f"lr={LR}", *overrides]).points
    size = {"height": side, "width": side, "classes": classes, "count": count}
    train = ImageSet(name=shape, split="train", fingerprint="", **size)
    return Run(settings=point.settings, train=train)


def weights_that_have_begun_to_learn(shape: str, worker: WorkerDevice) -> dict[str, Tensor]:
    """From `he` weights, which leave chance after hundreds of steps and not thousands."""
    run = paper_run(shape, "model.init=he", "batch_size=32", "clip=2", "lr=0.003")
    fast = Acceleration(hardware.has_bfloat16(worker.device), shortcuts=True)
    trainer, light_steps = Trainer(run.settings, worker.load(run.train), fast), 0
    while light_steps < 25:
        trainer.advance()
        assert not trainer.done and trainer.step < 3000, "the network did not learn"
        light_steps = 0 if trainer.method.shortcut_unsafe else light_steps + 1
    print(f"{shape}: the prior images' weight stayed small after {trainer.step} steps.")
    return trainer.model.state_dict()


def our_steps(run: Run, worker: WorkerDevice, weights: dict[str, Tensor] | None) -> Iterator[None]:
    """With the acceleration that a worker chooses, and verifies, for a full-length run."""
    runs = RUNS_ON_A_GPU if worker.device.type == "cuda" else 1
    worker.start_pack(Pack((Trial(run=run, evaluations=()),) * runs, torch.get_num_threads()))
    data, trainers = worker.load(run.train), []
    for number in range(runs):
        with (stream := on_stream(worker.device, number))():
            trainer = Trainer(run.settings, data, worker.acceleration(run, data))
            if weights:
                trainer.model.load_state_dict(weights)
        trainers.append((trainer, stream))
    for trainer, stream in itertools.cycle(trainers):
        with stream():
            trainer.advance()
        assert not trainer.done
        yield


def stock_versions(
    run: Run, worker: WorkerDevice, weights: dict[str, Tensor]
) -> dict[str, Iterator[None]]:
    """A plain script, and each tuning that could be the fastest on this device."""
    data, settings = worker.load(run.train), run.settings
    images, labels = stock.to_floats(data.pixels.cpu().numpy()), data.labels.cpu()
    bfloat16 = hardware.has_bfloat16(worker.device)
    tunings = {
        "plain": None,
        "stock, compiled": stock.Tuning(bfloat16, channels_last=True, compile=True),
        "stock, channels-last": stock.Tuning(bfloat16, channels_last=True, compile=False),
        "stock, contiguous": stock.Tuning(bfloat16, channels_last=False, compile=False),
    }
    versions = {}
    for label, tuning in tunings.items():
        network = stock.Network(run.train.classes).to(worker.device)
        for theirs, ours in zip(network.parameters(), weights.values(), strict=True):
            theirs.data.copy_(ours)
        case = (settings.loss.name, ALPHA, settings.batch_size)
        versions[label] = stock.steps(network, images, labels, *case, tuning, LR)
    return versions


def seconds_for(steps: Iterator[object], count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        next(steps)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def step_seconds(versions: dict[str, Iterator[None]], rounds: int) -> dict[str, float]:
    """The median over rounds. A machine's speed drifts, so the versions take turns."""
    on_gpu = torch.cuda.is_initialized()
    # Both of a joint loss's steps are captured in each run.
    warm_up, turn = (2 * RUNS_ON_A_GPU * (WARM_UP_STEPS + 2), 200) if on_gpu else (2, 2)
    for steps in versions.values():
        seconds_for(steps, warm_up)
    found = defaultdict(list)
    for _ in range(rounds):
        for label, steps in versions.items():
            found[label].append(seconds_for(steps, turn) / turn)
    return {label: median(seconds) for label, seconds in found.items()}


def matrix_ceiling(device: torch.device) -> float:
    side = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if hardware.has_bfloat16(device) else torch.float32
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    products = (matrix @ matrix for _ in itertools.count())
    ceiling = 2 * side**3 * 5 / min(seconds_for(products, 5) for _ in range(3))
    print(f"A large matrix product in {dtype} reaches {ceiling / 1e12:.3g} TFLOP/s.")
    return ceiling


def compare(
    run: Run, worker: WorkerDevice, weights: dict[str, Tensor], rounds: int, ceiling: float
) -> dict[str, float]:
    """Prints one case's rows, and returns the seconds that a step of each version takes."""
    settings, versions = run.settings, stock_versions(run, worker, weights)
    if settings.loss.name != "conditional_ce":
        versions[AT_CHANCE] = our_steps(run, worker, None)
    versions[LEARNING] = our_steps(run, worker, weights)
    seconds = step_seconds(versions, rounds)
    tuned = min(value for label, value in seconds.items() if not label.startswith("mpt-sweep"))
    flops = cost.training_flops(run) / cost.steps(run)
    for label, value in seconds.items():
        ratios = (f"{other / value:.2f}" for other in (seconds["plain"], tuned))
        case = (settings.dataset, settings.loss.name, settings.batch_size, label)
        rate = f"{settings.batch_size / value:,.1f}"
        row(*case, rate, *ratios, f"{flops / value / ceiling:.0%}")
    return {"tuned": tuned, AT_CHANCE: seconds[LEARNING]} | seconds


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, choices, on_cpu in (
        ("--shapes", SHAPES, ["cifar10"]),
        ("--losses", MPT_LOSSES, MPT_LOSSES),
        ("--batches", ("64", "128", "256"), ["64"]),
    ):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices if on_gpu else on_cpu)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    worker = OnDigits(compose([]).execution, "cuda:0" if on_gpu else "cpu", lambda _: None)
    print(f"{hardware.describe(worker.device)}, torch {torch.__version__}")
    ceiling, hours = (
        matrix_ceiling(worker.device),
        dict.fromkeys(("tuned", AT_CHANCE, LEARNING), 0.0),
    )
    weights = {shape: weights_that_have_begun_to_learn(shape, worker) for shape in options.shapes}

    ratios = ("× plain", "× best stock", "full arithmetic / ceiling")
    header("shape", "loss", "batch", "version", "real images/s", *ratios)
    cases = list(itertools.product(options.shapes, options.losses, options.batches))
    for shape, loss, batch in cases:
        run = paper_run(shape, f"loss={loss}", f"batch_size={batch}")
        seconds = compare(run, worker, weights[shape], options.rounds, ceiling)
        for label in hours:
            hours[label] += 40 * cost.steps(run) * seconds[label] / 3600
    print(f"\nTraining {40 * len(cases)} such runs of the paper's grid here would take:")
    for label, value in hours.items():
        print(f"  {label}: {value:,.1f} hours ({hours['tuned'] / value:.2f}× best stock)")


if __name__ == "__main__":
    main()
