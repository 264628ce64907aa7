"""The backward pass for only a few prior images."""

from dataclasses import replace
from statistics import median

import pytest
import torch

from mpt_sweep import losses
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.method import Batch, Forward
from mpt_sweep.training.sampled_prior import JointLoss
from mpt_sweep.training.trainer import Trainer
from samples import SMALL, digits, finish, on_device, run_here, training

SHORTCUTS = Acceleration(shortcuts=True)


def flat_gradient(loss, model):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])])


@pytest.mark.parametrize("loss", [losses.joint_ce, losses.joint_intersection])
@pytest.mark.parametrize("normalised", [False, True])
def test_the_loss_is_exact_and_the_gradient_unbiased(loss, normalised):
    torch.manual_seed(0)
    middle = torch.nn.BatchNorm1d(6) if normalised else torch.nn.Identity()
    layers = [torch.nn.Flatten(), torch.nn.Linear(12, 6), middle, torch.nn.Tanh()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(6, 3))
    batch = Batch(torch.randn(8, 3, 2, 2), torch.arange(8) % 3, torch.randn(48, 3, 2, 2))
    network, method = Forward(model, False, normalised), JointLoss(loss, 4)
    exact = method(network, batch)[0]
    expected, draws = flat_gradient(exact, model), 400
    gradients = []
    for draw in (torch.arange(draws) + 0.5) / draws:
        value = method.shortcut(network, batch, draw)[0]
        assert value.item() == pytest.approx(exact.item(), abs=1e-6)
        gradients.append(flat_gradient(value, model))
    errors = (torch.stack(gradients) - expected) / expected.norm()
    assert errors.norm(dim=1).mean() > 0.3
    assert errors.mean(dim=0).norm() < 0.02
    assert method.shortcut_unsafe == 1
    assert not normalised or middle.num_batches_tracked == 1 + draws


@pytest.mark.parametrize(
    "settings",
    [{}, {"optimizer": "adamw", "lr": 1e-3}, {"model": {"_target_": f"{__name__}.normalised"}}],
)
def test_a_shortcut_that_fails_leaves_no_trace(settings):
    def trained(acceleration):
        trainer = Trainer(training(**settings), on_device(digits()), acceleration)
        trainer.method.heaviest_share = 0
        while not trainer.done:
            trainer.state_dict()
            trainer.method.shortcut_unsafe.zero_()
            trainer.advance()
        return trainer.state_dict()

    torch.testing.assert_close(trained(SHORTCUTS), trained(Acceleration()), rtol=0, atol=0)


def normalised(num_classes):
    layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(144, num_classes))


def test_along_real_training_the_error_is_small_and_a_resume_exact():
    settings, data = training(model=SMALL | {"width": 32}, epochs=7), on_device(digits(slice(1280)))
    trainer = Trainer(settings, data, SHORTCUTS)
    network = Forward(trainer.model, False, False)
    judge, errors, roundings = JointLoss(losses.joint_ce, 4), [], []
    while not trainer.done:
        state = {name: each.clone() for name, each in trainer.state_dict().items()}
        if trainer.step == 130:
            (resumed := Trainer(settings, data, SHORTCUTS)).load_state_dict(state)
        batch = trainer.batches.at(trainer.step)
        sampled = judge.shortcut(network, batch, trainer.batches.draw)[0]
        if not judge.shortcut_unsafe:
            exact = flat_gradient(judge(network, batch)[0], trainer.model)
            errors.append((flat_gradient(sampled, trainer.model) - exact).norm() / exact.norm())
            if len(errors) % 5 == 0:
                loss = judge(replace(network, bfloat16=True), batch)[0]
                roundings.append((flat_gradient(loss, trainer.model) - exact).norm() / exact.norm())
        trainer.advance()
    assert 40 < len(errors) < 130
    assert 0 < median(errors) < median(roundings)
    assert max(errors) < max(roundings)
    torch.testing.assert_close(finish(resumed).state_dict(), trainer.state_dict(), rtol=0, atol=0)
    exactly = finish(Trainer(settings, data, Acceleration()))
    assert trainer.curves()["loss"] != exactly.curves()["loss"]
    assert trainer.curves()["loss"] == pytest.approx(exactly.curves()["loss"], rel=0.02)


def test_float32_by_name_is_exact(tmp_path, make_trial):
    trials = [make_trial(precision=each, epochs=1) for each in ("fp32", "auto")]
    run_here(tmp_path / "results", trials)
    records = [RunFolder.of(tmp_path / "results", each.name).read_record() for each in trials]
    assert [record.environments[0].sampled_prior for record in records] == [False, True]
