"""The modern networks: their head, their recipes, and the advice to a run that learnt nothing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from mpt_sweep import load_model
from mpt_sweep.errors import UserError
from mpt_sweep.models.advice import advice
from mpt_sweep.models.build import build_model
from mpt_sweep.models.entry import Network
from mpt_sweep.models.heads import FixedLength
from mpt_sweep.planning.compose import compose
from mpt_sweep.planning.trials import make_trials
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.trainer import Trainer
from mpt_sweep.training.validation import accuracy
from mpt_sweep.training.verify import Reference
from samples import component, digits, finish, image_set, on_device, run_here, training, trial


def planned(*overrides):
    composed = compose([*overrides, "dry_run=true", "data_dir=/nonexistent"])
    return [each.run.settings for each in make_trials(composed.points, composed.execution)[0]]


@given(st.integers(8, 600), st.floats(0.5, 1e6), st.floats(-3, 3))
def test_the_head_sees_only_the_direction_of_the_centred_features(count, scale, shift):
    features = torch.linspace(0, 9, count, dtype=torch.float64).sin()[None]
    centred = features - features.mean()
    found = FixedLength()(scale * (features + shift))
    torch.testing.assert_close(found, 4 * centred / centred.norm(), atol=1e-3, rtol=0)


def batch_norm_network(num_classes, head=None):
    assert head in (None, "mine")
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3)]
    layers += [nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(512, num_classes)]
    return nn.Sequential(*layers)


OWN = {"_target_": f"{__name__}.batch_norm_network"}


def accuracy_after(settings):
    trainer = finish(Trainer(settings, on_device(digits(slice(1000))), Acceleration()))
    return accuracy(trainer.model.eval(), on_device(digits(slice(1000, None))), 64)


@pytest.mark.parametrize("loss", ["joint_ce", "joint_intersection"])
def test_joint_losses_learn_on_batch_norm_networks(loss):
    [compact] = planned("model=compact", "model.width=8", "epochs=3", f"loss={loss}")
    assert accuracy_after(compact) > 0.85
    assert accuracy_after(training(loss, OWN | {"head": "layer_norm"}, epochs=4)) > 0.85


def test_a_users_network_keeps_its_own_head_option_and_its_name_without_one():
    plain = component("model", OWN)
    assert component("model", OWN | {"head": None}) == plain
    mine = build_model(component("model", OWN | {"head": "mine"}), 10, 0, (8, 8))
    assert isinstance(mine[-1], nn.Linear)
    changed = build_model(component("model", OWN | {"head": "layer_norm"}), 10, 0, (8, 8))
    assert changed.head.weight.equal(mine[-1].weight)
    assert all(module.training for module in changed.modules())


class TwoNames(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body = nn.Linear(192, num_classes)
        self.fc = self.classifier = nn.Linear(num_classes, num_classes)

    def forward(self, images):
        return self.classifier(self.body(images.flatten(1)))


def test_the_head_loads_with_a_class_or_an_instance_and_leaves_that_whole(tmp_path, make_trial):
    asked = make_trial(model={"_target_": f"{__name__}.TwoNames", "head": "layer_norm"})
    run_here(tmp_path / "out", [asked])
    folder, images, mine = tmp_path / "out/runs" / asked.name, torch.rand(2, 3, 8, 8), TwoNames(10)
    weights, before = load_file(folder / "weights.safetensors"), mine(images)
    features = images.flatten(1) @ weights["backbone.0.body.weight"].T
    features = FixedLength()(features + weights["backbone.0.body.bias"])
    expected = features @ weights["head.weight"].T + weights["head.bias"]
    for model in (TwoNames, mine, mine):
        torch.testing.assert_close(load_model(folder, model)(images), expected)
    assert mine(images).equal(before)


def ends_otherwise(num_classes, last):
    end = nn.LogSoftmax(1) if last == "softmax" else nn.ReLU(inplace=True)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, num_classes), end)


@pytest.mark.parametrize("last", ["softmax", "in place"])
def test_the_head_is_refused_where_it_would_change_more_than_the_last_layer(last):
    model = {"_target_": f"{__name__}.ends_otherwise", "head": "layer_norm", "last": last}
    with pytest.raises(UserError, match=r"logits are the output of an nn\.Linear"):
        build_model(component("model", model), 10, 0, (8, 8))


def test_recipes_follow_the_network_and_the_data_and_yield_to_the_user():
    cifar, mnist, small = planned("model=resnet18", "dataset=cifar10,mnist,digits")
    assert (cifar.optimizer, cifar.epochs, cifar.batch_size, cifar.crop) == ("sgd", 30, 128, 2)
    assert (cifar.flip, mnist.flip, small.batch_size, small.crop) == (True, False, 32, 0)
    [typed] = planned("model=resnet18", "dataset=cifar10", "optimizer=adamw", "epochs=7", "clip=0")
    assert (typed.lr, typed.epochs, typed.clip, typed.warmup) == (0.003, 7, 0, 0.1)
    assert planned("dataset=cifar10", "lr=auto", "epochs=auto") == planned("dataset=cifar10")
    assert len(planned("model=compact", "lr=auto,0.01")) == 1


def test_a_network_may_bring_the_size_of_its_images():
    for typed, sizes in (([], [None, 224]), (["dataset.size=64"], [64, 64])):
        points = compose(["model=compact,pretrained", *typed]).points
        assert [point.data.dataset.size for point in points] == sizes


def test_the_upgrade_step_gives_a_stored_resnet_its_name():
    old = "model.head=linear optimizer=sgd lr=0.01 weight_decay=0 schedule=constant warmup=0 clip=0"
    old += " epochs=150 batch_size=64 crop=0 flip=false prior_ratio=1"
    found = planned("model=resnet18,wrn40", "dataset=cifar10", *old.split())
    assert [each.name[-12:] for each in found] == ["1493f47de0b1", "6f1636d565ab"]  # as in 0.1.0


@pytest.mark.parametrize("side", [2, 8, 33])
def test_the_compact_network_takes_any_size_at_the_cost_that_it_states(side):
    entry = Network.named("compact")(width=8)
    with FlopCounterMode(display=False) as counted:
        logits = entry.build(10, (side, side)).eval()(torch.zeros(1, 3, side, side))
    assert logits.shape == (1, 10)
    assert counted.get_total_flops() - 2 * 32 * 10 == entry.forward_flops(image_set(side=side))


def test_the_compact_network_compiles_in_bfloat16():
    [settings] = planned("model=compact", "model.width=4")
    reference = Reference(settings, on_device(digits()), bfloat16=True, captured=False)
    reference.check(Acceleration(bfloat16=True, compile=True))


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"model": {"name": "crelu", "depth": 3}}, "model.init=he"),
        ({"model": OWN}, "++model.head=layer_norm"),
        ({"model": OWN, "loss": "cross_entropy"}, "more epochs"),
        ({"model": {"name": "compact"}, "epochs": 50}, "lr=0.001,0.1, with warmup"),
        ({"model": {"name": "crelu", "depth": 3}, "epochs": 0}, "Check model.input_mean"),
    ],
)
def test_advice_fits_the_run(settings, remedy):
    [line] = advice((trial(**settings).run, accuracy) for accuracy in (0.1, 0.16, 0.2))
    assert line.startswith("2 runs ended at or near chance.") and remedy in line


def test_a_sweep_says_what_to_try(project):
    output = project.run("model.init=default", "epochs=1", "lr=1e-9", "noise_levels=[]")
    assert "1 run ended at or near chance." in output and "try model.init=he" in output
