"""Times each loss that stands on a prior beside stock PyTorch, and `weights=` as a command.

python benchmarks/systems.py
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from pytorch_ood.loss import EnergyRegularizedLoss, OutlierExposureLoss
from pytorch_ood.model import WideResNet
from torch import Tensor
from torch.nn import functional

import stock
from inputs import save_arrays
from measure import OURS, header, measure, row
from mpt_sweep import hardware
from mpt_sweep.planning.compose import compose
from mpt_sweep.planning.trials import make_trials
from mpt_sweep.runner.device import WorkerDevice
from mpt_sweep.training.trainer import Trainer

WIDTH, ROUNDS, SECONDS = 16, 3, 1.0
SYSTEMS = (
    ("outlier_exposure", "others"),
    ("energy_margin", "others"),
    ("joint_ce", "others"),
    ("joint_ce", "langevin"),
    ("jem", "langevin"),
)
# What a user without mpt-sweep would write to measure the same file.
STOCK_MEASURING = """
import sys, numpy, torch
from pytorch_ood.model import WideResNet
network = WideResNet(10).eval()
network.load_state_dict(torch.load(sys.argv[1]))
with torch.no_grad():
    for path in sys.argv[2:]:
        data = numpy.load(path)
        images = torch.from_numpy(data["images"]).permute(0, 3, 1, 2).contiguous()
        found = torch.cat([network(each / 127.5 - 1).argmax(1) for each in images.split(256)])
        print((found.numpy() == data["labels"]).mean())
"""


def stock_step(loss: str, prior: str, batch: int) -> Callable[[], None]:
    """Channels-last and bfloat16 where there is any, with pytorch-ood's losses."""
    layout, bfloat16 = torch.channels_last, hardware.has_bfloat16(torch.device("cpu"))
    network = stock.Network(10, width=WIDTH).to(memory_format=layout)
    optimiser = torch.optim.SGD(network.parameters(), 1e-9, 0.9, fused=True)
    real, stored = ((2 * torch.rand(5000, 3, 32, 32) - 1).to(memory_format=layout) for _ in "ab")
    marked = torch.cat([labels := torch.randint(10, (batch,)), torch.full((batch,), -1)])
    library = {"outlier_exposure": OutlierExposureLoss(), "energy_margin": EnergyRegularizedLoss()}

    def call(images: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, bfloat16):
            return network(images).float()

    def step() -> None:
        extra = stored[rows := torch.randint(len(stored), (batch,))]
        for _ in range(20 if prior == "langevin" else 0):
            density = call(extra.requires_grad_()).logsumexp(1).sum()
            extra = extra + torch.autograd.grad(density, extra)[0] + 0.01 * torch.randn_like(extra)
            stored[rows] = extra = extra.detach().clamp(-1, 1)
        logits = call(torch.cat([real[rows], extra]))
        if loss in library:
            value = library[loss](logits, marked)
        elif loss == "jem":
            inside, outside = logits.logsumexp(1).view(2, -1).mean(1)
            value = functional.cross_entropy(logits[:batch], labels) - inside + outside
        else:
            value = stock.objective(loss, logits, labels, 4)
        optimiser.zero_grad()
        value.backward()
        optimiser.step()

    return step


def our_step(folder: Path, loss: str, prior: str, batch: int) -> Callable[[], None]:
    prior = str(folder / "others_train.npz") if prior == "others" else prior
    settings = [f"loss={loss}", f"prior={prior}", f"batch_size={batch}", "prior_ratio=1", "lr=1e-9"]
    data = ["dataset=custom", f"dataset.path={folder / 'main_train.npz'}", f"out_dir={folder}"]
    composed = compose([*settings, *data, "model=crelu", f"model.width={WIDTH}"])
    run = make_trials(composed.points, composed.execution)[0][0].run
    device = WorkerDevice(composed.execution, "cpu", lambda _: None)
    images = device.training_data(run)
    return Trainer(run.settings, images, device.acceleration(run, images)).advance


def rates(steps: list[Callable[[], None]]) -> list[float]:
    """Steps a second of each, the median of rounds in which they take turns."""

    def rate(step: Callable[[], None]) -> float:
        started, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < SECONDS:
            step()
            count += 1
        return count / seconds

    _, *rounds = ([rate(step) for step in steps] for _ in range(ROUNDS + 1))
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def main(folder: Path) -> None:
    for name in ("main", "others"):
        save_arrays(folder, name, 6400, 10)
    header("real images a second", "batch", "stock", "ours")
    for loss, prior in SYSTEMS:
        for batch in (32, 320):
            theirs, ours = rates(
                [stock_step(loss, prior, batch), our_step(folder, loss, prior, batch)]
            )
            shown = f"{batch * theirs:,.0f}", f"{batch * ours:,.0f} ({ours / theirs:.2f}×)"
            row(f"`loss={loss} prior={prior}`", batch, *shown)

    header("`epochs=0`, WideResNet-40-2", "a plain script", "ours")
    torch.save(WideResNet(10).state_dict(), weights := folder / "wrn.pt")
    for count in (1000, 10_000):
        train = save_arrays(folder, f"set{count}", count, count)
        data = ["dataset=custom", f"dataset.path={train}", "noise_levels=[]", f"out_dir=out{count}"]
        model = ["model=wrn40", "model.head=linear", f"weights={weights}", "epochs=0"]
        files = (weights, train, folder / f"set{count}_test.npz")
        theirs = measure(sys.executable, "-c", STOCK_MEASURING, *files, cwd=folder)
        row(f"{2 * count:,} images", theirs, measure(*OURS, *data, *model, cwd=folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
