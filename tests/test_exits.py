"""MSDNet, the training of all its exits, and MOOD."""

import io
from functools import partial
from itertools import accumulate

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import logsumexp
from second_device import DEVICE, second_device
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from mpt_sweep import export_model, load_model, losses
from mpt_sweep.data import named
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.images import Images, Shape, as_rgb
from mpt_sweep.device_images import to_input
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation.detector import outputs_for
from mpt_sweep.evaluation.mood import Mood, band_limits
from mpt_sweep.evaluation.png import png_sizes
from mpt_sweep.models.exits import WithExits
from mpt_sweep.models.heads import with_head
from mpt_sweep.models.networks.msdnet import MSDNet
from mpt_sweep.planning.preflight import preflight
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.method import Batch, Forward, LossOnLogits
from mpt_sweep.training.sampled_prior import JointLoss
from mpt_sweep.training.trainer import Trainer
from samples import component, digits, finish, image_set, on_device, run_here, training, trial

SHORT = {"name": "msdnet", "blocks": 2}
MOOD = component("detector", "mood")
BAND = 185


def test_msdnet_has_the_operations_that_mood_publishes():
    """They count for CIFAR-100, and add one for each bias and each rectified or pooled value."""
    network, counts = MSDNet().build(100, (32, 32)).eval(), []

    def count(layer, given, made):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            counts.append(made.numel() * (layer.weight[0].numel() + (layer.bias is not None)))
        elif isinstance(layer, nn.ReLU | nn.AdaptiveAvgPool2d):
            counts.append(given[0].numel())
        elif layer in network.exits:
            so_far.append(sum(counts))

    so_far = []
    for layer in network.modules():
        layer.register_forward_hook(count)
    network.at_exits(torch.zeros(1, 3, 32, 32))
    assert so_far == [26621540, 51598536, 68873004, 88417936, 105102580]


@pytest.mark.parametrize(("blocks", "size"), [(5, (32, 32)), (2, (1, 1)), (3, (9, 21))])
def test_msdnet_takes_any_size_at_the_cost_that_it_states(blocks, size):
    entry, images = MSDNet(blocks=blocks), torch.rand(1, 3, *size)
    network = entry.build(10, size).eval()
    with FlopCounterMode(display=False) as counted, torch.no_grad():
        logits = network.at_exits(images)
    assert logits.shape == (1, blocks, 10) and network(images).equal(logits[:, -1])
    stated = entry.forward_flops(image_set().but(height=size[0], width=size[1]))
    assert counted.get_total_flops() == stated


class Block(nn.Linear):
    def forward(self, maps):
        return [super().forward(maps[0].flatten(1)).tanh()]


def three_exits():
    torch.manual_seed(0)
    exits = [with_head(nn.BatchNorm1d(12), nn.Linear(12, 3), "linear") for _ in range(3)]
    batch = Batch(torch.randn(8, 3, 2, 2), torch.arange(8) % 3, torch.randn(48, 3, 2, 2))
    return WithExits([Block(12, 12) for _ in exits], exits, None), batch


def flat_gradient(loss, model):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])])


def test_a_loss_is_the_sum_of_those_of_the_networks_that_end_at_each_exit():
    model, batch = three_exits()
    loss = partial(losses.joint_ce, alpha=4)
    cut = [WithExits(model.blocks[:n], model.exits[:n], None) for n in (1, 2, 3)]
    pairs = [
        Forward(each, False, True).with_prior(batch.images, batch.prior_images) for each in cut
    ]
    expected = sum(loss(real, batch.labels, prior_logits=prior) for real, prior in pairs)
    gradient = flat_gradient(expected, model)
    for method in (LossOnLogits(loss, True), JointLoss(losses.joint_ce, 4)):
        found, logits = method(Forward(model, False, True), batch)
        torch.testing.assert_close((found, logits), (expected, pairs[-1][0]))
        torch.testing.assert_close(flat_gradient(found, model), gradient)


def test_the_sampled_prior_is_unbiased_at_every_exit_and_heeds_the_worst():
    model, batch = three_exits()
    network, method = Forward(model, False, True), JointLoss(losses.joint_ce, 4)
    exact = method(network, batch)[0]
    values = [method.shortcut(network, batch, draw)[0] for draw in (torch.arange(100) + 0.5) / 100]
    assert torch.allclose(torch.stack(values), exact)
    expected = flat_gradient(exact, model)
    errors = torch.stack([flat_gradient(each, model) - expected for each in values])
    assert errors.mean(dim=0).norm() < 0.1 * errors.norm(dim=1).mean()

    exits = network.at_exits(batch.images, batch.prior_images)
    sums = [[(4 * f).exp().sum().item() for f in pair] for pair in exits]
    _, second, worst = sorted(prior / (real + prior) for real, prior in sums)
    for method.heaviest_share, unsafe in (((second + worst) / 2, 1), (worst + 1e-4, 0)):
        method.shortcut(network, batch, torch.tensor(0.5))
        assert method.shortcut_unsafe == unsafe


def test_msdnet_with_the_godin_head_ends_the_same_after_a_checkpoint():
    settings = training(model=SHORT | {"head": "godin"}, epochs=1, batch_size=8, weight_decay=0.01)
    whole, resumed = (Trainer(settings, on_device(digits(slice(17))), Acceleration()) for _ in "ab")
    whole.advance()
    resumed.load_state_dict({name: each.clone() for name, each in whole.state_dict().items()})
    expected, found = (finish(each).state_dict() for each in (whole, resumed))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def written_by_pillow(pixels):
    """With all five filters and zlib's default strategy, as OpenCV sets libpng up."""
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", optimize=True, compress_type=0)
    return file.tell()


def test_png_sizes_are_those_of_real_files():
    photos = as_rgb("photos", named.photos(None).pixels[::16], Shape(32, 32))
    noise = np.random.default_rng(0).integers(256, size=(1, 80, 70, 3), dtype=np.uint8)
    for pixels in (photos, digits(slice(30)).pixels, noise):
        expected = [written_by_pillow(each) for each in pixels]
        found = png_sizes(torch.tensor(pixels))
        assert found.tolist() == pytest.approx(expected, rel=0.02)  # it has another zlib
    assert found == 45 + (80 * 211 + 5 * 2 + 6) + 12 * 3  # stored as it is, in three chunks


def test_the_bands_are_moods_at_its_size():
    assert band_limits(5, 32 * 32, None) == band_limits(5, 64, 540) == [540, 1080, 1620, 2160]


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A short MSDNet with its sets. The bands send both digits and photographs to both exits."""
    folder = tmp_path_factory.mktemp("mood")
    photos = Images.unlabelled(as_rgb("photos", named.photos(None).pixels[::8], Shape(8, 8)))
    sets = {"train": digits(slice(320)), "test": digits(slice(320, 420)), "ood": photos}
    train, test, ood = Cache(folder / "cache").get("digits", "", lambda: sets)
    detectors = [
        component("detector", {"name": "mood", "band": BAND}),
        component("detector", "vim"),
    ]
    recipe = {"optimizer": "adamw", "schedule": "cosine", "batch_size": 32, "epochs": 3}
    asked = trial(train, test, (ood,), (), detectors, model=SHORT, loss="cross_entropy", **recipe)
    assert run_here(folder / "out", [asked]) == {asked.name: "finished"}
    return load_model(folder / "out/runs" / asked.name), sets


@torch.no_grad()
def by_definition(model, sets, name):
    """Each image's exit, class and score."""
    train, logits = (
        model.network.at_exits(to_input(torch.tensor(sets[each].pixels))).double().numpy()
        for each in ("train", name)
    )
    exits = (png_sizes(torch.tensor(sets[name].pixels[..., ::-1].copy())) > BAND).astype(int)
    assert 0 < exits.mean() < 1
    chosen = logits[np.arange(len(exits)), exits]
    return exits, chosen.argmax(1), logsumexp(chosen, 1) - logsumexp(train, 2).mean(0)[exits]


def test_moods_figures_follow_its_definition(shipped):
    model, sets = shipped
    (exits, classes, inside), (ood_exits, _, outside) = (
        by_definition(model, sets, name) for name in ("test", "ood")
    )
    costs = []
    for count in (1, 2):
        with FlopCounterMode(display=False) as counted:
            cut = WithExits(model.network.blocks[:count], model.network.exits[:count], None)
            cut(torch.zeros(1, 3, 8, 8))
        costs.append(counted.get_total_flops())
    operations = np.array([*accumulate(map(sum, MSDNet(blocks=2).multiply_adds(10, (8, 8))))])
    expected = {
        "auroc_mood": roc_auc_score([1] * len(inside) + [0] * len(outside), [*inside, *outside]),
        "accuracy_mood": np.mean(classes == sets["test"].labels),
        "saved_mood": np.mean(exits == 0) * (1 - costs[0] / costs[1]),
        "ood_saved_mood": np.mean(ood_exits == 0) * (1 - costs[0] / costs[1]),
        "operations_mood": operations[exits].mean(),
    }
    assert {name: model.record.metrics[name] for name in expected} == pytest.approx(expected)
    assert expected["accuracy_mood"] > 0.75 and expected["auroc_mood"] > 0.9


def test_predict_with_mood_runs_later_blocks_only_on_the_images_that_need_them(shipped):
    model, sets = shipped
    exits, classes, values = by_definition(model, sets, "test")
    model.predict(sets["test"].pixels, "mood")  # the first call tries two images for their memory
    seen = []
    with model.network.blocks[1].register_forward_pre_hook(lambda _, a: seen.append(len(a[0][0]))):
        found = model.predict(sets["test"].pixels, "mood")
    assert sum(seen) == exits.sum()
    assert [int(each.label) for each in found] == classes.tolist()
    assert [each.score for each in found] == pytest.approx(values, abs=1e-4)
    with pytest.raises(UserError, match="mood compresses each image as a PNG"):
        export_model(model.folder.path, score="mood")


@pytest.mark.filterwarnings("ignore:.*to a meta parameter")
def test_moods_fit_follows_the_model_to_another_device(shipped):
    model, images = load_model(shipped[0].folder.path), shipped[1]["test"].pixels[:8]
    expected = [each.score for each in model.predict(images, "mood")]
    with second_device():
        found = [each.score for each in model.to(DEVICE).predict(images, "mood")]
    assert found == pytest.approx(expected, abs=1e-4)


@torch.no_grad()
def test_mood_can_use_the_largest_logit():
    model, batch = three_exits()
    images, mood = batch.images.tanh(), Mood(model.eval(), 1000, "max_energy")
    mood.fit(mood.view(outputs_for([mood], model, images)), batch.labels, images.device)
    largest = model.at_exits(images)[:, 0].amax(dim=1).double()
    torch.testing.assert_close(mood.alone(model, images)[1], largest - largest.mean())


def test_mood_is_refused_without_trained_exits():
    with pytest.raises(UserError, match="choose model=msdnet in place of crelu"):
        preflight([trial(detectors=[MOOD])])
    model, batch = three_exits()
    Forward(model, False, True)(batch.images)
    with pytest.raises(UserError, match="only the last was trained"):
        Mood(model, None).fit(torch.zeros(8, 3), batch.labels, torch.device("cpu"))
