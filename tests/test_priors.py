"""Langevin chains, sets of outliers, and the losses that stand on them."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_ood.loss import EnergyRegularizedLoss, OutlierExposureLoss
from scipy import stats
from torch import nn

from mpt_sweep import cost, losses
from mpt_sweep.errors import UserError
from mpt_sweep.specs.evaluations import labels_of
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.build import PriorSetting
from mpt_sweep.training.chains import Chains
from mpt_sweep.training.method import Forward
from mpt_sweep.training.trainer import Trainer
from samples import digits, on_device, planned, run_here, training


@st.composite
def real_and_outlier_logits(draw):
    real, outliers, classes = (draw(st.integers(2, 9)) for _ in range(3))
    random = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    logits = draw(st.sampled_from([1, 20])) * torch.randn(
        real + outliers, classes, generator=random
    )
    labels = torch.randint(classes, (real,), generator=random)
    return logits.double(), labels, torch.cat([labels, torch.full((outliers,), -1)])


@given(real_and_outlier_logits())
def test_the_outlier_losses_are_those_of_pytorch_ood(case):
    logits, labels, marked = case
    real, outliers = logits[marked >= 0], logits[marked < 0]
    theirs = EnergyRegularizedLoss(alpha=0.1, margin_in=-23, margin_out=-5)(logits, marked)
    torch.testing.assert_close(losses.energy_margin(real, labels, outliers), theirs)
    # Its own mean is over all rows at once, where the published loss has one for each kind.
    each = OutlierExposureLoss(alpha=0.5, reduction="none")(logits.float(), marked)
    theirs = each[marked >= 0].mean() + each[marked < 0].mean()
    torch.testing.assert_close(losses.outlier_exposure(real, labels, outliers).float(), theirs)


def test_jems_gradient_is_that_of_the_joint_likelihood():
    # Three possible images, with probabilities 1/2, 1/4 and 1/4, which four samples meet exactly.
    table = torch.tensor([[3.0, 1], [1, 1], [0.5, 1.5]]).log().requires_grad_()
    images, labels = torch.tensor([0, 2, 2]), torch.tensor([1, 0, 1])
    exact = -(table[images, labels] - table.logsumexp(dim=(0, 1))).mean()
    ours = losses.jem(table[images], labels, table[[0, 0, 1, 2]])
    torch.testing.assert_close(*(torch.autograd.grad(each, table)[0] for each in (ours, exact)))


class Gaussians(nn.Module):
    """A logit for each centre, so that exp LSE(f) is a mixture of Gaussians."""

    def __init__(self, centres, weights, spread):
        super().__init__()
        self.centres, self.weights, self.spread = *map(torch.tensor, (centres, weights)), spread

    def forward(self, images):
        assert not self.training
        distances = (images.flatten(1)[:, None] - self.centres[:, None]).square().sum(dim=2)
        return self.weights.log() - distances / (2 * self.spread**2)


def chains_on(network, alpha=1, **options):
    forward, generator = Forward(network, False, False), torch.Generator().manual_seed(0)
    return Chains(PriorSetting(forward, generator, 0, alpha, (1, 1)), **{"restart": 0} | options)


@pytest.mark.parametrize(
    ("centres", "weights", "alpha"),
    [([0.2], [1.0], 1), ([0.2], [1.0], 4), ([-0.1, 0.2], [0.3, 0.7], 1)],
)
def test_langevin_samples_have_the_distribution_of_their_energy(centres, weights, alpha):
    network, spread = Gaussians(centres, weights, 0.2), 0.2 / math.sqrt(alpha)
    step = spread**2 / 40
    chains = chains_on(
        network, alpha, steps=60, step_size=step, noise=(2 * step) ** 0.5, chains=1500
    )
    # One call is too short to get there, so the chains must last.
    first, *_, last = (chains(torch.empty(1500, 3, 1, 1)).flatten(1)[:, 0] for _ in range(10))

    def distance(samples):
        def cdf(x):
            return sum(
                w * stats.norm.cdf(x, c, spread) for c, w in zip(centres, weights, strict=True)
            )

        return stats.kstest(samples.numpy(), cdf).statistic

    assert distance(last) < 0.04 < distance(first)
    assert network.training


def test_only_drawn_chains_move_and_a_share_of_them_restarts():
    options = {"steps": 1, "step_size": 0.01, "noise": 0, "chains": 4000, "restart": 0.25}
    chains = chains_on(Gaussians([0.0], [1.0], 1), **options)
    chains.images.fill_(0.5)
    drawn = chains(torch.empty(2000, 3, 1, 1))
    assert (chains.images == 0.5).all(dim=1).sum() == 2000
    carried_on = torch.isclose(drawn, torch.tensor(0.5 - 0.01 * 0.5)).all(dim=1)
    assert carried_on.float().mean() == pytest.approx(0.75, abs=0.03)


def test_outliers_are_padded_mirrored_and_noised_as_the_real_images_are():
    halves = torch.full((5, 8, 8, 3), 255, dtype=torch.uint8)
    halves[:, :, 4:] = 191
    data = on_device(digits())
    data = replace(data, pixels=halves[:1].repeat(150, 1, 1, 1), prior_pixels=halves)
    settings = training(crop=1, flip=True, batch_size=150, input_noise=0.01)
    batch = Trainer(settings, data, Acceleration()).batches.at(0)
    real, prior = (
        (2 * each).round().flatten(1).unique(dim=0) for each in (batch.images, batch.prior_images)
    )
    assert len(real) == 3 * 3 * 2 and real.equal(prior)
    for images in (batch.images, batch.prior_images):
        assert images[(images - 0.5).abs() < 0.2].std() == pytest.approx(0.01, rel=0.05)


@pytest.fixture
def blobs(tmp_path):
    """Smooth colour images, which are neither digits nor among the photographs."""
    coarse = torch.rand(300, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    smooth = nn.functional.interpolate(coarse, size=8, mode="bilinear").permute(0, 2, 3, 1)
    np.savez(tmp_path / "blobs.npz", images=(255 * smooth).byte().numpy())
    return tmp_path / "blobs.npz"


def test_a_set_is_known_by_its_images_and_each_loss_gets_its_usual_prior(tmp_path, blobs):
    moved = tmp_path / "2027_01" / blobs.name
    moved.parent.mkdir()
    moved.write_bytes(blobs.read_bytes())
    trials = planned(tmp_path, "loss=cross_entropy,joint_ce,jem", f"prior=auto,{blobs},{moved}")
    flat = [each.run.settings.flat() for each in trials]
    assert [(each["loss"], each["prior"]) for each in flat] == [
        ("cross_entropy", "uniform"),
        ("joint_ce", "uniform"),
        ("joint_ce", "blobs"),
        ("jem", "langevin"),
        ("jem", "blobs"),
    ]
    # Three passes over a real image and a sample, and twenty steps of two over the sample.
    assert cost.training_flops(trials[3].run) / cost.training_flops(trials[0].run) == 46 / 3
    assert len(planned(tmp_path, "prior_ratio=0", f"prior=uniform,langevin,{blobs}")) == 1
    np.savez(moved, images=np.load(blobs)["images"][1:])
    assert planned(tmp_path, f"prior={moved}")[0].name != trials[2].name


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["prior=photos"], "photos"),
        (["prior={blobs}", "extra_ood=[{blobs}]"], "blobs"),
        (["loss=jem", "prior.steps=3"], "prior.steps needs prior=langevin"),
        (["prior=langevn"], "Did you mean langevin"),
        (["loss=outlier_exposure", "prior_ratio=0"], "needs prior images"),
        (["prior=langevin", "prior.chains=63"], "draws 64"),
        (
            ["loss=jem", "dataset=cifar10", "dataset.size=300", "dry_run=true"],
            "the most at this size is 7407",
        ),
        (["loss=energy_margin", "loss.margin_in=0"], "must not exceed"),
    ],
)
def test_priors_that_cannot_be_right_are_refused(tmp_path, blobs, overrides, cause):
    with pytest.raises(UserError, match=cause):
        planned(tmp_path, *(each.format(blobs=blobs) for each in overrides))


@pytest.mark.parametrize(
    "overrides",
    [
        "loss=outlier_exposure prior={blobs}",
        "loss=energy_margin prior={blobs}",
        "loss=joint_intersection prior={blobs}",
        "loss=joint_ce prior=langevin prior.steps=3 prior_ratio=0.5",
        "loss=jem prior=langevin prior.steps=3 lr=0.001",
    ],
)
def test_each_system_learns_and_ends_the_same_after_a_stop(tmp_path, blobs, overrides):
    quick = ("epochs=5", "model.width=8", "noise_levels=[]")
    [trial] = planned(tmp_path, *overrides.format(blobs=blobs).split(), *quick)
    assert run_here(tmp_path / "whole", [trial]) == {trial.name: "finished"}
    asked = iter(range(10**6))
    stopped = run_here(tmp_path / "cut", [trial], stopping=lambda: next(asked) > 50)
    whole, cut = (RunFolder.of(tmp_path / name, trial.name) for name in ("whole", "cut"))
    assert stopped == {trial.name: "stopped"} and cut.checkpoint.exists()
    run_here(tmp_path / "cut", [trial])
    assert cut.weights.read_bytes() == whole.weights.read_bytes()
    figures = cut.read_record().metrics
    assert figures["test_accuracy"] > 0.7 and figures["auroc_max_energy"] > 0.9, figures


def test_table4_has_every_quoted_row_with_and_without_mpt_on_the_same_sets(tmp_path):
    trials = planned(
        tmp_path, "experiment=table4", "dry_run=true", "seed=0", "_outliers=svhn", "ood=[mnist]"
    )
    rows = {
        (flat["model"], flat["loss"], flat["prior"], score.name)
        for each in trials
        for flat in [each.run.settings.flat()]
        for score in each.evaluations[0].scores
    }
    quoted = [("wrn40", name) for name in ("odin", "mahalanobis", "energy", "godin")]
    quoted += [("msdnet", name) for name in ("mood", "mahalanobis", "energy")]
    assert rows >= {
        (m, loss, "uniform", s) for m, s in quoted for loss in ("cross_entropy", "joint_ce")
    }
    assert rows >= {
        ("crelu", "joint_intersection", "uniform", "max_energy"),
        *(("crelu", loss, "langevin", "energy") for loss in ("jem", "joint_ce")),
        *(
            ("wrn40", loss, "svhn", "energy")
            for loss in ("outlier_exposure", "energy_margin", "joint_ce")
        ),
    }
    assert len(trials) == 17
    moods = {
        (each.run.settings.loss.name, score.options.get("score", "energy"))
        for each in trials
        for score in each.evaluations[0].detectors
        if score.name == "mood"
    }
    scores = [score for each in trials for score in each.evaluations[0].detectors]
    assert {"mood", "mood(score=max_energy)", "odin"} <= {*labels_of(scores).values()}
    assert moods == {("cross_entropy", "energy"), ("joint_ce", "max_energy")}
    assert len({each.protocol for trial in trials for each in trial.evaluations}) == 1
    models = [each.run.settings.model for each in trials]
    assert {each.options["width"] for each in models if each.name == "wrn40"} == {4}
