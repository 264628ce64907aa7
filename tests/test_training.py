import numpy as np
import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.flop_counter import FlopCounterMode

from mpt_sweep import cost, losses
from mpt_sweep.evaluation.entry import DetectorEntry
from mpt_sweep.evaluation.measurement_entry import MeasurementEntry
from mpt_sweep.installation import CONF_DIR
from mpt_sweep.models.build import build_model
from mpt_sweep.models.entry import Network
from mpt_sweep.planning.components import parse_component
from mpt_sweep.training.accelerate import WARM_UP_STEPS, Acceleration
from mpt_sweep.training.batches import Batches
from mpt_sweep.training.entry import MethodEntry, PriorEntry
from mpt_sweep.training.method import Forward
from mpt_sweep.training.trainer import Trainer
from sabotage import taped
from samples import digits, finish, image_set, on_device, training, trial


def plain_forward(weights, images):
    *hidden, last = zip(weights[::2], weights[1::2], strict=True)
    for weight, bias in hidden:
        images = functional.conv2d(images, weight, bias)
        images = torch.cat([images.relu(), (-images).relu()], dim=1)
    return functional.conv2d(images, *last).flatten(2).max(dim=2).values


def batches_of(data, settings):
    return Batches(data, settings, Forward(nn.Identity(), False, False), with_prior=True)


def images_at(batches, step):
    return batches.at(step).images.clone()


def test_the_papers_network():
    model = build_model(parse_component("model", {"name": "crelu"}), 10, 0, (32, 32))
    assert sum(weight.numel() for weight in model.parameters()) == 751_242
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(model(images), plain_forward(list(model.parameters()), images))


def test_he_initialisation():
    model = build_model(parse_component("model", {"name": "crelu", "init": "he"}), 10, 0, (32, 32))
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    expected = [27**-0.5] + [(2 / 1152) ** 0.5] * 10 + [0.1 * (2 / 1152) ** 0.5]
    assert [layer.weight.std().item() for layer in layers] == pytest.approx(expected, rel=0.05)
    assert not any(layer.bias.any() for layer in layers)


@pytest.mark.parametrize(
    ("name", "side"), [("crelu", 32), ("crelu", 28), ("resnet18", 32), ("wrn40", 32)]
)
def test_the_cost_model_counts_what_torch_counts(name, side):
    run = trial(model={"name": name}, train=image_set(side=side)).run
    model = build_model(run.settings.model, 10, 0, (side, side)).eval()
    with FlopCounterMode(display=False) as counter:
        assert model(torch.zeros(1, 3, side, side)).shape == (1, 10)
    assert cost.forward_flops(run) == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize("loss", ["conditional_ce", "joint_ce", "joint_intersection"])
@pytest.mark.parametrize(
    "extras",
    [
        {},
        {"weight_decay": 0.01, "schedule": "cosine"},
        {"momentum": 0, "clip": 0.3, "warmup": 0.5},
        {"optimizer": "adamw", "lr": 1e-4, "weight_decay": 20, "warmup": 3, "schedule": "cosine"},
    ],
)
def test_training_equals_a_textbook_loop(loss, extras):
    settings, data = training(loss, **extras), on_device(digits())
    trainer, batches = Trainer(settings, data, Acceleration()), batches_of(data, settings)
    weights = [w.detach().double().requires_grad_() for w in trainer.model.parameters()]
    if settings.optimizer == "adamw":
        optimiser = torch.optim.AdamW(weights, 1e-4, weight_decay=20)
    else:
        optimiser = torch.optim.SGD(weights, 0.01, settings.momentum, 0, settings.weight_decay)
    schedules = [lr_scheduler.LinearLR(optimiser, 1 / 3 if settings.warmup else 1, total_iters=2)]
    if settings.schedule == "cosine":
        schedules.append(lr_scheduler.CosineAnnealingLR(optimiser, 6))
    summed = []
    for step, real in enumerate([64, 64, 22] * 2):
        batch = batches.at(step)
        inputs, labels = torch.cat([batch.images, batch.prior_images]), batch.labels
        assert len(inputs) == 2 * real
        logits = plain_forward(weights, inputs.double())
        prior = [] if loss == "conditional_ce" else [logits[real:]]
        value = getattr(losses, loss)(logits[:real], labels, 4, *prior)
        optimiser.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(weights, settings.clip or float("inf"))
        optimiser.step()
        summed.append(value.item() * real)
        for schedule in schedules:
            schedule.step()
    for ours, theirs in zip(finish(trainer).model.parameters(), weights, strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=1e-5, rtol=1e-4)
    assert trainer.curves()["loss"] == pytest.approx(
        [sum(summed[:3]) / 150, sum(summed[3:]) / 150], rel=1e-5
    )


def test_an_epoch_shows_each_image_once_and_seeds_pair_runs():
    images = digits()

    def epoch(number, **settings):
        batches = batches_of(on_device(images), training(**settings))
        return torch.cat([images_at(batches, 3 * number + step) for step in range(3)])

    seen = ((epoch(0) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).numpy()
    assert sorted(map(bytes, seen.reshape(150, -1))) == sorted(
        map(bytes, images.pixels.reshape(150, -1))
    )
    assert epoch(0).equal(epoch(0, loss="conditional_ce", alpha=9))
    assert not epoch(0).equal(epoch(1))
    assert not epoch(0).equal(epoch(0, seed=1))


def test_prior_images_are_fresh_and_uniform():
    batches = batches_of(on_device(digits()), training())
    first, second = (batches.at(step).prior_images.clone() for step in (0, 1))
    assert not (first == second).any()
    assert np.histogram(first, 4, (-1, 1))[0] / first.numel() == pytest.approx(0.25, abs=0.02)


def test_augmentation_takes_shifted_and_mirrored_windows():
    data = on_device(digits())
    plain = images_at(batches_of(data, training()), 0)
    moved = images_at(batches_of(data, training(crop=1, flip=True)), 0)
    used = set()
    for before, after in zip(functional.pad(plain, [1] * 4, value=-1), moved, strict=True):
        windows = [
            before[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)
        ]
        windows += [window.flip(2) for window in windows]
        used.add([window.equal(after) for window in windows].index(True))
    assert len(used) > 12


def test_the_step_of_divergence_is_exact():
    trainer = Trainer(training(batch_size=4), on_device(digits()), Acceleration())
    for _ in range(5):
        trainer.advance()
    next(trainer.model.parameters()).data.fill_(float("nan"))
    assert finish(trainer).diverged_at_step == 5
    assert trainer.step == 32


def test_bfloat16_gradients_agree_with_float32():
    def first_update(speed):
        trainer = Trainer(training(), on_device(digits()), speed)
        trainer.advance()
        return torch.cat([v.flatten() for k, v in trainer.state_dict().items() if "velocity" in k])

    exact, rounded = first_update(Acceleration()), first_update(Acceleration(bfloat16=True))
    assert 0 < (exact - rounded).norm() / exact.norm() < 0.08


@pytest.mark.parametrize(
    ("loss", "extras"),
    [
        ("conditional_ce", {}),
        ("joint_ce", {"clip": 1}),
        ("joint_intersection", {"optimizer": "adamw", "lr": 1e-3, "warmup": 4}),
        ("logit_norm", {}),
    ],
)
def test_a_step_can_be_captured_and_replayed(loss, extras):
    settings = training(loss, epochs=4, schedule="cosine", crop=1, **extras)
    data = on_device(digits())
    replaying = Trainer(settings, data, Acceleration(shortcuts=True, capture=taped))
    expected = finish(Trainer(settings, data, Acceleration(shortcuts=True))).state_dict()
    torch.testing.assert_close(finish(replaying).state_dict(), expected, atol=0, rtol=0)
    assert replaying.steps > WARM_UP_STEPS + 4


def test_every_entry_has_a_config_file_with_its_defaults():
    for base in (Network, MethodEntry, PriorEntry, DetectorEntry, MeasurementEntry):
        for name, entry in base.builtins().items():
            written = yaml.safe_load((CONF_DIR / base.kind / f"{name}.yaml").read_text())
            written = written.get(base.kind, written)  # one with a recipe is in the global package
            written.pop("defaults", None)
            required = {key: value for key, value in written.items() if value == "???"}
            unwritten = {"fingerprint", "arguments", "input_mean", "input_std", *entry.measured}
            defaults = entry(**required).model_dump(exclude=unwritten)
            # Stored runs without a head have the linear one, but new runs should not.
            head = {"head": "layer_norm"} if defaults.get("head") else {}
            automatic = {key: value for key, value in written.items() if value == "auto"}
            assert written == {"name": name} | defaults | head | automatic
