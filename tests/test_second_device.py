"""Training, evaluation and prediction on a simulated accelerator give what the CPU gives."""

import copy
from dataclasses import replace

import pytest
import torch
from pytorch_ood import api, detector
from second_device import DEVICE, OnDevice, second_device
from torch import nn

from mpt_sweep.evaluation.entry import DetectorEntry
from mpt_sweep.evaluation.evaluator import Evaluator
from mpt_sweep.models.build import build_model
from mpt_sweep.planning.components import parse_component
from mpt_sweep.runner.tensors import read_tensors, write_tensors
from mpt_sweep.training import batchnorm
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.entry import MethodEntry
from mpt_sweep.training.trainer import Trainer
from samples import SMALL, digits, finish, image_set, on_device, training, trial

# The simulation borrows the meta device's label, but its copies are real.
pytestmark = pytest.mark.filterwarnings("ignore:.*to a meta parameter")

TRAIN, TEST = image_set(), image_set(split="test", fingerprint="bb")
OOD = image_set("others", "ood", fingerprint="cc")
ROWS = {TRAIN: slice(120), TEST: slice(120, 160), OOD: slice(160, 200)}


def test_the_simulation_refuses_what_a_gpu_refuses():
    with second_device():
        there = torch.ones(2).to(DEVICE)
        assert (there * torch.tensor(3.0)).cpu().tolist() == [3, 3]
        with pytest.raises(RuntimeError, match="same device"):
            there + torch.ones(2)
        with pytest.raises(RuntimeError, match="generator"):
            there.uniform_(generator=torch.Generator())
        with pytest.raises((RuntimeError, TypeError)):
            there.numpy()


def trainer(settings, device):
    data = on_device(digits(slice(72)), device)
    if settings.prior.name == "set":
        data = replace(data, prior_pixels=on_device(digits(slice(72, 99)), device).pixels)
    made = Trainer(settings, data, Acceleration(shortcuts=True))
    if made.has_shortcut:
        made.method.heaviest_share = 2  # so that an untrained network takes the shortcut
    return made


@pytest.mark.parametrize(
    "changes",
    [
        *({"loss": name} for name in MethodEntry.builtins()),
        {"optimizer": "adamw", "warmup": 3, "clip": 1, "crop": 1, "flip": True},
        {"prior": {"name": "langevin", "steps": 2, "chains": 50}, "input_noise": 0.1},
        {"prior": {"name": "set", "images": "others"}, "crop": 1, "flip": True},
        {"model": {"name": "wrn40", "width": 1, "input_mean": 0.4, "input_std": 0.3}},
    ],
    ids=lambda changes: str(next(iter(changes.values()))),
)
def test_training_and_resuming(changes, tmp_path, monkeypatch):
    monkeypatch.setattr("mpt_sweep.host.has_only_avx2", lambda: False)  # the same layout on both
    # And the same rounding: a CPU has a batch norm of its own, which test_models.py checks.
    monkeypatch.setattr(batchnorm._ByFirstRows, "apply", batchnorm._by_first_rows)
    settings = training(batch_size=32, **changes)
    expected = finish(trainer(settings, "cpu"))
    with second_device():
        first, resumed = trainer(settings, DEVICE), trainer(settings, DEVICE)
        assert first.has_shortcut == settings.loss.name.startswith("joint")
        for _ in range(4):
            first.advance()
        write_tensors(tmp_path / "checkpoint", first.state_dict())
        resumed.load_state_dict(read_tensors(tmp_path / "checkpoint").tensors)
        state = finish(resumed).model.state_dict()
        assert all(isinstance(each, OnDevice) for each in state.values())
        weights, curves = {name: each.cpu() for name, each in state.items()}, resumed.curves()
    torch.testing.assert_close(weights, expected.model.state_dict(), atol=1e-6, rtol=1e-5)
    assert curves["loss"] == pytest.approx(expected.curves()["loss"], rel=1e-4)


def measured(model, device, detectors):
    sets = {images: on_device(digits(rows), device) for images, rows in ROWS.items()}
    specs = [parse_component("detector", each, lambda target: None) for each in detectors]
    asked, stored = trial(TRAIN, TEST, (OOD,), detectors=specs), {}
    placed = copy.deepcopy(model).to(device)
    list(Evaluator(placed, asked.run, asked.evaluations[0], stored, sets.get).measure())
    return {(key, name): value for key, each in stored.items() for name, value in each.items()}


@pytest.mark.parametrize("capacity", [10**9, 100_000], ids=["roomy", "out of memory"])
def test_built_in_detectors(capacity):
    model = build_model(parse_component("model", SMALL | {"head": "godin"}), 10, 0, (8, 8))
    detectors = [{"name": name} for name in DetectorEntry.builtins() if name != "mood"]
    expected = measured(model, "cpu", detectors)
    with second_device() as device:
        device.capacity = capacity
        assert measured(model, DEVICE, detectors) == pytest.approx(expected, rel=1e-3)


@pytest.fixture(scope="module")
def ends_in_linear():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 24), nn.ReLU(), nn.Linear(24, 10))
    data, optimiser = on_device(digits(ROWS[TRAIN])), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        logits = model(data.pixels.permute(0, 3, 1, 2) / 127.5 - 1)
        nn.functional.cross_entropy(logits, data.labels).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model


# They need a list of layers, text features or weights of their own, which no config can give.
NEED_A_SUBCLASS = {"Gram", "MultiMahalanobis", "NACUE", "MCM", "WeightedEBO"}
LIBRARY = [n for n, each in vars(detector).items() if isinstance(each, type)]


@pytest.mark.parametrize("name", sorted({*LIBRARY} - NEED_A_SUBCLASS))
def test_pytorch_oods_detectors(ends_in_linear, name):
    options = {"DICE": {"p": 0.7}, "MCD": {"samples": 2, "mode": "mean"}}.get(name, {})
    detectors = [{"_target_": f"pytorch_ood.detector.{name}"} | options]
    expected = measured(ends_in_linear, "cpu", detectors)
    with second_device():
        assert measured(ends_in_linear, DEVICE, detectors) == pytest.approx(expected, rel=1e-3)


class FitsOnImages(api.Detector):
    """The distance to the mean logits, which it leaves on the host."""

    requires_fit = True

    def __init__(self, model):
        self.model = model

    @torch.no_grad()
    def fit(self, data_loader):
        self.mean = torch.cat([self.model(images).cpu() for images, _ in data_loader]).mean(dim=0)

    def predict(self, images):
        return (self.model(images) - self.mean).norm(dim=1)


def test_fitting_recovers_from_running_out_of_memory():
    torch.manual_seed(0)
    detectors = [
        {"_target_": "pytorch_ood.detector.fDBD"},
        {"_target_": f"{__name__}.FitsOnImages"},
    ]
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Flatten(), nn.AdaptiveAvgPool1d(110))
    model.append(nn.Linear(110, 10))
    expected = measured(model, "cpu", detectors)
    with second_device() as device:
        device.capacity = 100_000  # below 120 images' maps, and their features in float64
        assert measured(model, DEVICE, detectors) == pytest.approx(expected, rel=1e-3)
