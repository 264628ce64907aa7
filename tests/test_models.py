"""Networks as users write them: batch norm with prior images, frozen layers, odd outputs."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from mpt_sweep.errors import UserError
from mpt_sweep.models.build import build_model
from mpt_sweep.planning.preflight import try_out
from mpt_sweep.specs.components import Component
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.batchnorm import StatisticsFromRealImages
from mpt_sweep.training.trainer import Trainer
from samples import digits, finish, on_device, training, trial


def own(name, **options):
    return {"_target_": f"{__name__}.{name}", **options}


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}])
def test_batch_norm_takes_its_statistics_from_real_images_alone(options):
    torch.manual_seed(0)
    layer = nn.BatchNorm2d(3, **options)
    weight, bias = (
        map(nn.init.normal_, layer.parameters())
        if layer.affine
        else (torch.ones(3), torch.zeros(3))
    )
    alone = copy.deepcopy(layer)
    inputs = torch.cat([torch.randn(6, 3, 4, 4), 9 + torch.rand(3, 3, 4, 4)]).requires_grad_()
    with StatisticsFromRealImages(6, 9):
        outputs = layer(inputs)
    alone(inputs[:6])
    torch.testing.assert_close(layer.state_dict(), alone.state_dict())
    mean = inputs[:6].mean((0, 2, 3), keepdim=True)
    variance = ((inputs[:6] - mean) ** 2).mean((0, 2, 3), keepdim=True)
    expected = (inputs - mean) / (variance + 1e-5).sqrt() * weight[:, None, None]
    expected = expected + bias[:, None, None]
    torch.testing.assert_close(outputs, expected)
    gradients = [torch.autograd.grad(values.sin().sum(), inputs) for values in (outputs, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_batch_norm_with_prior_images_has_its_first_and_second_derivatives():
    torch.manual_seed(0)
    given = [torch.randn(size).double().requires_grad_() for size in ((5, 2, 2), 2, 2)]

    def normalised(values, weight, bias):
        with StatisticsFromRealImages(3, 5):
            return functional.batch_norm(values, None, None, weight, bias, training=True)

    assert torch.autograd.gradcheck(normalised, given)
    assert torch.autograd.gradgradcheck(normalised, given)


class WithActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(2 * x + 1).tanh()


class Functional(nn.Module):
    def forward(self, x):
        return functional.batch_norm(x, None, None, training=True).relu()


class Lowest(nn.Module):
    def forward(self, x):
        return torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-5, False)


@pytest.mark.parametrize(
    "make", [lambda: WithActivation(3), Functional, Lowest, lambda: nn.SyncBatchNorm(3)]
)
def test_one_image_gives_the_same_as_a_real_and_as_a_prior_image(make):
    layer, real = make(), torch.randn(6, 3, 4, 4)
    with StatisticsFromRealImages(6, 8):
        outputs = layer(torch.cat([real, real[:1], 9 + real[:1]]))
    torch.testing.assert_close(outputs[:6], layer(real))
    torch.testing.assert_close(outputs[6], outputs[0])


@pytest.mark.parametrize("name", ["resnet18", "wrn40"])
def test_prior_images_leave_a_resnets_running_statistics_alone(name):
    def after_one_step(ratio):
        settings = training(model={"name": name}, prior_ratio=ratio, batch_size=16)
        trainer = Trainer(settings, on_device(digits()), Acceleration())
        trainer.advance()
        return dict(trainer.model.named_buffers())

    torch.testing.assert_close(after_one_step(1), after_one_step(0), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("ratio", [0, 1])
def test_batch_norm_survives_a_last_batch_of_one(ratio):
    settings = training(model={"name": "resnet18"}, batch_size=4, prior_ratio=ratio, epochs=1)
    trainer = finish(Trainer(settings, on_device(digits(slice(5))), Acceleration()))
    assert (trainer.step, trainer.diverged_at_step) == (2, None)
    assert all(module.training for module in trainer.model.modules())


def strided_convolution():
    return nn.Conv2d(24, 12, 3, stride=2, padding=1)


@pytest.mark.parametrize("height", [1, 4])
def test_a_strided_convolution_has_its_gradient_in_bfloat16_on_maps_one_value_wide(height):
    safe = build_model(training(model=own("strided_convolution")).model, 10, 0, (8, 8))
    plain, maps = strided_convolution(), torch.randn(36, 24, height, 1)
    plain.load_state_dict(safe.to(memory_format=torch.channels_last).state_dict())
    [expected] = torch.autograd.grad(plain(maps).square().sum(), plain.weight)
    for _ in range(3):
        torch.full((12 * 24 * 9,), 1e30)  # left in memory, for a faulty kernel to find
        with torch.autocast("cpu", torch.bfloat16):
            [found] = torch.autograd.grad(safe(maps).float().square().sum(), safe.weight)
        assert (found - expected).norm() < 0.02 * expected.norm()


def partly_frozen(num_classes, how):
    early = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout())
    last = nn.LazyLinear(num_classes) if how == "lazy" else nn.Linear(144, num_classes)
    network = nn.Sequential(early, nn.BatchNorm2d(4), nn.Flatten(), last)
    early.requires_grad_(how == "statistics only").eval()
    return network.eval() if how == "from a hub" else network


@pytest.mark.parametrize("how", ["plain", "statistics only", "lazy", "from a hub"])
def test_layers_left_frozen_stay_so_and_the_rest_train(how):
    settings = training(model=own("partly_frozen", how=how))
    early, later, *_ = finish(Trainer(settings, on_device(digits()), Acceleration())).model
    assert not any(module.training for module in early.modules())
    assert early[1].running_mean.tolist() == [0] * 4
    assert later.num_batches_tracked == 6


class FreezesItself(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(192, num_classes))

    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


def test_a_model_that_overrides_train_is_asked():
    model = build_model(training(model=own("FreezesItself")).model, 10, 0, (8, 8))
    assert [module.training for module in model] == [False, True, True]


class Faulty(nn.Linear):
    def __init__(self, num_classes, fault):
        super().__init__(192, num_classes)
        self.fault = fault
        self.requires_grad_(fault != "frozen")

    def forward(self, images):
        logits = super().forward(images.flatten(1))
        if self.training and self.fault == "in place":
            return logits.sigmoid().mul_(2)
        wrong = {"tuple": (logits, logits), "dict": {"out": logits}, "shape": logits[:, :3]}
        return wrong.get(self.fault, logits) if self.training else logits


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("tuple", "in training, model Faulty returns a tuple"),
        ("dict", "in training, model Faulty returns a dict"),
        ("shape", r"in training, model Faulty gives logits of shape \(2, 3\)"),
        ("in place", "fails in training .* inplace operation"),
        ("frozen", "no trainable parameters"),
    ],
)
def test_what_shows_only_in_training_is_found_before_any_run(fault, cause):
    with pytest.raises(UserError, match=cause):
        try_out([trial(model=own("Faulty", fault=fault))])


@pytest.mark.parametrize("target", ["torchvision.models.resnet18", f"{__name__}.lazy"])
def test_users_models_as_they_are_usually_written(target):
    model = build_model(Component(name="own", target=target), 7, 0, (8, 8))
    assert list(model.parameters())[-2].shape[0] == 7


def lazy(num_classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(num_classes))
