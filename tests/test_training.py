import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from mpt_sweep import cost, losses
from mpt_sweep.models.networks import build_model
from mpt_sweep.specs import targets
from mpt_sweep.specs.components import Component, parse_component
from mpt_sweep.training.accelerate import WARM_UP_STEPS, Replayed
from mpt_sweep.training.batches import Batches
from mpt_sweep.training.batchnorm import batch_norms, statistics_from_first
from mpt_sweep.training.objective import Objective
from mpt_sweep.training.trainer import Speed, Trainer
from samples import digits, finish, image_set, on_device, training, trial


def plain_forward(weights, images):
    *hidden, last = zip(weights[::2], weights[1::2], strict=True)
    for weight, bias in hidden:
        images = functional.conv2d(images, weight, bias)
        images = torch.cat([images.relu(), (-images).relu()], dim=1)
    return functional.conv2d(images, *last).flatten(2).max(dim=2).values


def batch_at(batches, step, priors=0):
    real = batches.size(step)
    inputs = torch.empty(real + priors, 3, 8, 8, memory_format=torch.channels_last)
    labels = torch.empty(real, dtype=torch.int64)
    batches.fill(step, inputs, labels)
    return inputs, labels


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
@pytest.mark.parametrize("extras", [{}, {"weight_decay": 0.01, "schedule": "cosine"}])
def test_training_equals_a_textbook_loop(loss, extras):
    settings, data = training(loss, **extras), on_device(digits())
    trainer, batches = Trainer(settings, data, Speed()), Batches(data, settings)
    weights = [w.detach().double().requires_grad_() for w in trainer.model.parameters()]
    optimiser = torch.optim.SGD(weights, 0.01, 0.9, weight_decay=settings.weight_decay)
    schedule, summed = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 6), []
    for step, real in enumerate([64, 64, 22] * 2):
        inputs, labels = batch_at(batches, step, priors=real)
        logits = plain_forward(weights, inputs.double())
        prior = [] if loss == "conditional_ce" else [logits[real:]]
        value = getattr(losses, loss)(logits[:real], labels, 4, *prior)
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        summed.append(value.item() * real)
        if extras:
            schedule.step()
    for ours, theirs in zip(finish(trainer).model.parameters(), weights, strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=1e-5, rtol=1e-4)
    assert trainer.curves()["loss"] == pytest.approx(
        [sum(summed[:3]) / 150, sum(summed[3:]) / 150], rel=1e-5
    )


def test_an_epoch_shows_each_image_once_and_seeds_pair_runs():
    images = digits()

    def epoch(number, **settings):
        batches = Batches(on_device(images), training(**settings))
        return torch.cat([batch_at(batches, 3 * number + step)[0] for step in range(3)])

    seen = ((epoch(0) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).numpy()
    assert sorted(map(bytes, seen.reshape(150, -1))) == sorted(
        map(bytes, images.pixels.reshape(150, -1))
    )
    assert epoch(0).equal(epoch(0, loss="conditional_ce", alpha=9))
    assert not epoch(0).equal(epoch(1))
    assert not epoch(0).equal(epoch(0, seed=1))


def test_prior_images_are_fresh_and_uniform():
    batches = Batches(on_device(digits()), training())
    first, second = (batch_at(batches, step, priors=64)[0][64:] for step in (0, 1))
    assert not (first == second).any()
    assert np.histogram(first, 4, (-1, 1))[0] / first.numel() == pytest.approx(0.25, abs=0.02)


def test_augmentation_takes_shifted_and_mirrored_windows():
    data = on_device(digits())
    plain, _ = batch_at(Batches(data, training()), 0)
    moved, _ = batch_at(Batches(data, training(crop=1, flip=True)), 0)
    used = set()
    for before, after in zip(functional.pad(plain, [1] * 4, value=-1), moved, strict=True):
        windows = [
            before[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)
        ]
        windows += [window.flip(2) for window in windows]
        used.add([window.equal(after) for window in windows].index(True))
    assert len(used) > 12


def test_the_step_of_divergence_is_exact():
    trainer = Trainer(training(batch_size=4), on_device(digits()), Speed())
    for _ in range(5):
        trainer.advance()
    next(trainer.model.parameters()).data.fill_(float("nan"))
    assert finish(trainer).diverged_at_step == 5
    assert trainer.step == 32


def test_bfloat16_gradients_agree_with_float32():
    def first_update(speed):
        trainer = Trainer(training(), on_device(digits()), speed)
        trainer.advance()
        return torch.cat([v.flatten() for k, v in trainer.state().items() if "velocity" in k])

    exact, rounded = first_update(Speed()), first_update(Speed(bfloat16=True))
    assert 0 < (exact - rounded).norm() / exact.norm() < 0.08


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: replays the recorded kernels on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "the host waited"
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, result in self.calls:
            fresh = function(*args, **kwargs)
            outputs = [v if isinstance(v, list | tuple) else [v] for v in (result, fresh)]
            for old, new in zip(*outputs, strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.mark.parametrize("loss", ["conditional_ce", "joint_ce", "joint_intersection", "logit_norm"])
def test_a_step_can_be_captured_and_replayed(loss):
    settings, data = training(loss, epochs=4, schedule="cosine", crop=1), on_device(digits())
    tape = Tape()

    def capture(step):
        before = copy.deepcopy(replaying.state())
        with tape:
            step()
        replaying.restore(before)  # a capture runs nothing
        return tape.replay

    replaying = Trainer(settings, data, Speed(replayed=Replayed(capture)))
    expected = finish(Trainer(settings, data, Speed())).state()
    torch.testing.assert_close(finish(replaying).state(), expected, atol=0, rtol=0)
    assert tape.calls
    assert replaying.steps > WARM_UP_STEPS + 4


def test_batch_norm_takes_its_statistics_from_real_images_alone():
    torch.manual_seed(0)
    layer = nn.BatchNorm2d(3)
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    alone = copy.deepcopy(layer)
    inputs = torch.cat([torch.randn(6, 3, 4, 4), 9 + torch.rand(3, 3, 4, 4)]).requires_grad_()
    with statistics_from_first([layer], 6, 9):
        outputs = layer(inputs)
    alone(inputs[:6])
    torch.testing.assert_close(layer.state_dict(), alone.state_dict())
    mean = inputs[:6].mean((0, 2, 3), keepdim=True)
    variance = ((inputs[:6] - mean) ** 2).mean((0, 2, 3), keepdim=True)
    expected = (inputs - mean) / (variance + 1e-5).sqrt() * layer.weight[
        :, None, None
    ] + layer.bias[:, None, None]
    torch.testing.assert_close(outputs, expected)
    gradients = [torch.autograd.grad(values.sin().sum(), inputs) for values in (outputs, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["resnet18", "wrn40"])
def test_prior_images_leave_a_resnets_running_statistics_alone(name):
    def after_one_step(ratio):
        settings = training(model={"name": name}, prior_ratio=ratio, batch_size=16)
        trainer = Trainer(settings, on_device(digits()), Speed())
        trainer.advance()
        return [(norm.running_mean, norm.running_var) for norm in batch_norms(trainer.model)]

    torch.testing.assert_close(after_one_step(1), after_one_step(0), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("ratio", [0, 1])
def test_batch_norm_survives_a_last_batch_of_one(ratio):
    settings = training(model={"name": "resnet18"}, batch_size=4, prior_ratio=ratio, epochs=1)
    trainer = finish(Trainer(settings, on_device(digits(slice(5))), Speed()))
    assert (trainer.step, trainer.diverged_at_step) == (2, None)
    assert all(module.training for module in trainer.model.modules())


class Scaled(nn.Module):
    def __init__(self, alpha=1.0):
        super().__init__()
        self.alpha = alpha

    def forward(self, logits, labels):
        return self.alpha * logits.sum()


def loosely(logits, labels, **others):
    return others["alpha"] * logits.sum()


@pytest.mark.parametrize("name", ["Scaled", "loosely"])
def test_a_users_loss_gets_alpha(name):
    loss = Component(name=name, target=f"{__name__}.{name}")
    assert targets.loss_takes_alpha(targets.resolve(loss.target))
    objective = Objective(training().model_copy(update={"loss": loss}))
    assert objective(torch.ones(1, 2), torch.zeros(1)) == 8
    assert not targets.loss_takes_alpha(nn.CrossEntropyLoss)


@pytest.mark.parametrize("target", ["torchvision.models.resnet18", f"{__name__}.lazy"])
def test_users_models_as_they_are_usually_written(target):
    model = build_model(Component(name="own", target=target), 7, 0, (8, 8))
    assert list(model.parameters())[-2].shape[0] == 7


def lazy(num_classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(num_classes))
