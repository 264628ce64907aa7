"""Generalized ODIN's head and score, against their formulas in NumPy."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import expit
from torch import nn

from mpt_sweep import load_model
from mpt_sweep.data import named
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.images import Images, Shape, as_rgb
from mpt_sweep.device_images import to_input
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation.generalized_odin import GeneralizedOdin
from mpt_sweep.models.build import build_model
from mpt_sweep.models.heads import Decomposed, with_head
from mpt_sweep.models.networks.pretrained import ENCODER, Pretrained
from mpt_sweep.planning.preflight import preflight
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.trainer import Trainer
from samples import SMALL, component, digits, on_device, run_here, training, trial

GODIN = component("detector", "godin")


@pytest.mark.parametrize("kind", ["godin", "godin_inner", "godin_euclidean"])
@torch.no_grad()
def test_the_logits_are_h_over_g(kind):
    torch.manual_seed(0)
    last, features = nn.Linear(6, 3).double(), torch.randn(9, 6).double()
    head = Decomposed(last, kind).double()
    head.g[1].weight.fill_(1.5), head.g[1].bias.fill_(-0.3)
    f, w, b, v = (each.numpy() for each in (features, last.weight, last.bias, head.g[0].weight))
    h = {
        "godin": 1 - cdist(f, w, "cosine"),
        "godin_inner": f @ w.T + b,
        "godin_euclidean": -cdist(f, w, "sqeuclidean"),
    }[kind]
    z = f @ v.T
    g = expit(1.5 * (z - z.mean()) / np.sqrt(z.var() + 1e-5) - 0.3)
    np.testing.assert_allclose(head(features), h / g)


@torch.no_grad()
def test_the_step_is_the_one_that_raises_the_training_images_cosines_most():
    torch.manual_seed(0)
    images = to_input(torch.tensor(digits(slice(40)).pixels))
    x = images.flatten(1).double().numpy()
    model = with_head(
        nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), nn.Linear(3, 30), "godin_plain"
    )
    a, c, w = (each.double().numpy() for each in [*model.eval().parameters()][:3])

    def top(x):
        return (1 - cdist(x @ a.T + c, w, "cosine")).max(1)

    slopes = np.stack([top(x + 1e-6 * each) - top(x - 1e-6 * each) for each in np.eye(192)], 1)
    sizes = x.std(ddof=1) * np.array([0.0025, 0.005, 0.01, 0.02, 0.04, 0.08])
    after = np.array([top(x + size * np.sign(slopes)) for size in sizes])
    best = after.mean(1).argmax()
    assert 0 < best < 5

    fitted = GeneralizedOdin(model, images[:2], None)
    fitted.fit_images(lambda size: [(each, None) for each in images.split(size)], 16, images.device)
    assert fitted.state_dict()["eps"] == pytest.approx(sizes[best])
    given = {eps: GeneralizedOdin(model, images[:2], eps) for eps in (0, sizes[5])}
    for detector, expected in (
        (fitted, after[best]),
        (given[0], top(x)),
        (given[sizes[5]], after[5]),
    ):
        np.testing.assert_allclose(detector.alone(model, images)[1], expected, atol=1e-4)


def two_layers(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), nn.Linear(16, num_classes))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_h_alone_has_no_weight_decay_in_a_users_network_too(optimizer):
    def after_a_step(decay):
        model = {"_target_": f"{__name__}.two_layers", "head": "godin_inner"}
        settings = training(model=model, optimizer=optimizer, weight_decay=decay)
        trainer = Trainer(settings, on_device(digits()), Acceleration())
        trainer.advance()
        return dict(trainer.model.named_parameters())

    plain, decayed = after_a_step(0), after_a_step(1)
    same = {name for name in plain if plain[name].equal(decayed[name])}
    assert same == {"head.weight", "head.bias", "head.g.1.bias"}  # the last starts at 0


def test_it_learns_the_digits_under_a_joint_loss_and_tells_them_from_photographs(tmp_path):
    photos = Images.unlabelled(as_rgb("photos", named.photos(None).pixels[::8], Shape(8, 8)))
    sets = {"train": digits(slice(640)), "test": digits(slice(640, 800)), "ood": photos}
    train, test, ood = Cache(tmp_path / "cache").get("digits", "", lambda: sets)
    model = SMALL | {"width": 16, "head": "godin"}
    asked = trial(train, test, (ood,), (), [GODIN], model=model, epochs=10, prior_ratio=0.25)
    run_here(tmp_path / "out", [asked])
    loaded = load_model(tmp_path / "out/runs" / asked.name)
    figures = loaded.record.metrics
    assert figures["test_accuracy"] > 0.8 and figures["auroc_godin"] > 0.9
    accepted = [each.in_distribution for each in loaded.predict(photos.pixels, "godin")]
    assert np.mean(accepted) == figures["fpr95_godin"]


@pytest.mark.parametrize("head", ["godin", "godin_plain"])
def test_a_head_trained_on_frozen_features_fits_the_whole_network(head):
    spec = Pretrained(backbone="test_resnet", frozen=True, head=head, features=96).component()
    whole, alone = (build_model(spec, 3, 0, (8, 8), on_features=on).eval() for on in (False, True))
    images = torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(whole(images), alone(whole.get_submodule(ENCODER)(images)))


def test_the_detector_is_refused_without_its_head():
    with pytest.raises(UserError, match=r"trained with model\.head=godin"):
        preflight([trial(detectors=[GODIN])])
