"""Every score against its definition in float64 NumPy, on features that are hard to fit."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax, xlogy
from sklearn.metrics import roc_auc_score
from torch import nn

from mpt_sweep.data.images import Images
from mpt_sweep.device_images import to_input
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation import detector, scores
from mpt_sweep.evaluation.evaluator import Evaluator
from mpt_sweep.planning.components import parse_component
from samples import image_set, on_device, trial

TRAIN, TEST = image_set(), image_set(split="test", fingerprint="bb")
OOD = image_set("noisier", "ood", fingerprint="cc")
BUILT_IN = [{"name": name} for name in ("odin", "mahalanobis", "vim", "react")]
BUILT_IN += [{"name": "knn", "k": 3}]


def library(name, **options):
    return {"_target_": f"pytorch_ood.detector.{name}"} | options


def measure(model, sets, detectors):
    """Each score's AUROC and threshold by its name, and the test accuracy."""
    specs = [parse_component("detector", each) for each in detectors]
    asked, stored = trial(TRAIN, TEST, (OOD,), noise_levels=(), detectors=specs), {}
    evaluation = asked.evaluations[0]
    list(Evaluator(model, asked.run, evaluation, stored, sets.get).measure())
    return {
        score.name: stored[evaluation.ood_key(score, OOD)] | stored[evaluation.threshold_key(score)]
        for score in evaluation.scores
    } | stored[evaluation.accuracy_key()]


@dataclass
class Case:
    """A linear encoder and head, on images that scatter around a prototype for each class."""

    images: int = 300
    features: int = 32
    offset: float = 0
    scale: float = 1
    logit_scale: float = 1
    degenerate: bool = False
    sparse_classes: bool = False

    def __post_init__(self):
        random = np.random.default_rng(0)
        prototypes = random.uniform(100, 156, (10, 8, 8, 3))

        def drawn(labels, spread):
            pixels = random.normal(prototypes[labels], spread).clip(0, 255).astype(np.uint8)
            return on_device(Images(pixels, labels, tuple("0123456789")))

        labels = np.arange(self.images) % 10
        if self.sparse_classes:  # none of class 3, and one of class 5
            labels = np.append(labels[~np.isin(labels, (3, 5))], 5)
        others = np.arange(80) % 10
        self.sets = {TRAIN: drawn(labels, 10), TEST: drawn(others, 10), OOD: drawn(others, 11)}
        weight = random.normal(size=(self.features, 192))
        if self.degenerate:
            weight[:4], weight[4:8] = 0, weight[8:12]
        head = (prototypes.transpose(0, 3, 1, 2).reshape(10, -1) / 127.5 - 1) @ weight.T
        head *= self.logit_scale / self.features / self.scale
        self.model = nn.Sequential(
            nn.Flatten(), *map(nn.Linear, (192, len(weight)), (len(weight), 10))
        )
        shift = np.full(self.features, self.offset + self.scale)
        values = (weight * self.scale, shift, head, -head @ shift)
        for parameter, value in zip(self.model.parameters(), values, strict=True):
            parameter.data = torch.tensor(value, dtype=torch.float32)


class Reference:
    """Only the network's own float32 outputs come from torch."""

    def __init__(self, case):
        self.model = case.model.requires_grad_(False)
        self.encoder, _, self.w, self.b = (p.double().numpy() for p in self.model.parameters())
        self.train, self.train_logits = self.run(to_input(case.sets[TRAIN].pixels))
        self.labels = case.sets[TRAIN].labels.numpy()
        self.means = np.array(
            [self.train[self.labels == c].mean(0) for c in np.unique(self.labels)]
        )
        self.within = self.train - self.means[np.unique(self.labels, return_inverse=True)[1]]

    def run(self, images):
        return [part(images).double().numpy() for part in (self.model[:2], self.model)]

    def stepped(self, images, direction, eps):
        step = torch.tensor(eps * np.sign(direction @ self.encoder), dtype=torch.float32)
        return self.run(images + step.view(images.shape))

    @staticmethod
    def precision_root(rows):
        _, singular, axes = np.linalg.svd(rows)
        return axes.T / np.sqrt(np.pad(singular, (0, len(axes) - len(singular))) ** 2 + 1e-6)

    def distances(self, z):
        root = self.precision_root(self.within)
        return np.square((z[:, None] - self.means) @ root).sum(2)

    def scores(self, images):
        z, logits = self.run(images)
        train, w, b, top = self.train, self.w, self.b, logits.argmax(1)
        p, rest = softmax(logits, 1), np.where(np.eye(10)[top], -np.inf, logits)

        def odds(logits):
            ranked = np.sort(logits)
            return ranked[:, -1] - logsumexp(ranked[:, :-1], 1)

        def unit(rows):
            return rows / np.linalg.norm(rows, axis=1, keepdims=True)

        found = {"softmax": odds(logits), "energy": logsumexp(logits, 1)}
        found["max_energy"] = logits.max(1)
        ascent = w[top] - softmax(rest / 1000, 1) @ w
        found["odin"] = odds(self.stepped(images, ascent, 0.0028)[1] / 1000)
        found["mahalanobis"] = found["Mahalanobis"] = -self.distances(z).min(1) / 2
        found["knn"] = found["KNN"] = -np.sort(cdist(unit(z), unit(train)))[:, 2]
        clipped = np.minimum(z, np.quantile(train, 0.9))
        found["react"] = found["ReAct"] = logsumexp(clipped @ w.T + b, 1)

        origin = np.linalg.lstsq(w, -b)[0]
        _, singular, axes = np.linalg.svd(train - origin)
        rank = (singular > 1e-7 * np.linalg.norm(singular)).sum()
        residual = axes[len(axes) // 2 if len(axes) // 2 < rank else rank // 2 :].T
        lengths = [np.linalg.norm((each - origin) @ residual, axis=1) for each in (train, z)]
        virtual = self.train_logits.max(1).mean() * lengths[1] / lengths[0].mean()
        found["vim"] = found["ViM"] = found["energy"] - virtual

        floored = p.clip(1e-7)  # the library's floor
        found["Entropy"] = (floored * np.log(floored)).sum(1)
        guessed = self.train_logits.argmax(1)
        typical = [softmax(self.train_logits[guessed == c], 1).mean(0) for c in np.unique(guessed)]
        divergences = [(xlogy(p, p) - xlogy(p, each)).sum(1) for each in typical]
        found["KLMatching"] = -np.min(divergences, 0)
        if len(self.means) == 10:
            stored = [train[(guessed == c) & (self.labels == c)].mean(0) for c in range(10)]
            found["SHE"] = (z * np.array(stored)[top]).sum(1)
        exact = z @ w.T + b
        to_boundaries = (exact.max(1)[:, None] - exact) / (cdist(w, w) + np.eye(10))[top]
        found["fDBD"] = to_boundaries.sum(1) / 9 / np.linalg.norm(z - train.mean(0), axis=1)
        kept = z * (np.argsort(np.argsort(z)) >= round(0.65 * z.shape[1]))
        found["ASH"] = logsumexp(kept * np.exp(z.sum(1) / kept.sum(1))[:, None] @ w.T + b, 1)
        whole = np.square((z - train.mean(0)) @ self.precision_root(train - train.mean(0))).sum(1)
        found["RMD"] = whole - self.distances(z).min(1)
        root = self.precision_root(self.within)
        descent = (self.means[self.distances(z).argmin(1)] - z) @ root @ root.T
        moved = self.stepped(images, descent, 0.002)[0]
        found["MahalanobisODIN"] = -self.distances(moved).min(1) / 2
        return found


CASES = {
    "ordinary": {},
    "few images": {"images": 20, "features": 16},
    "fewer images than features": {"images": 100, "features": 160, "scale": 3},
    "fewer images than principal dimensions": {"images": 30, "features": 96},
    "constant and duplicated features": {"degenerate": True},
    "a large offset": {"offset": 3000},
    "a class with one image and one with none": {"sparse_classes": True},
    "large logits": {"logit_scale": 1e5},
}


@pytest.mark.parametrize("name", CASES)
def test_every_score_equals_its_definition_in_float64(name):
    case = Case(**CASES[name])
    reference = Reference(case)
    inside, outside = (reference.scores(to_input(case.sets[s].pixels)) for s in (TEST, OOD))
    if name == "fewer images than principal dimensions":
        del inside["ViM"]  # the library's choice among the unused dimensions is arbitrary
    options = {"KNN": {"k": 3}}
    named = [library(n, **options.get(n, {})) for n in inside if n != n.lower()]
    found = measure(case.model, case.sets, BUILT_IN + named)
    for score, values in inside.items():
        expected = roc_auc_score([1] * 80 + [0] * 80, [*values, *outside[score]])
        assert found[score]["auroc"] == pytest.approx(expected, abs=2e-3), score
        threshold = np.sort(values)[4]
        threshold = -np.logaddexp(0, -threshold) if score == "softmax" else threshold
        assert found[score]["threshold"] == pytest.approx(threshold, rel=2e-3), score


def test_mahalanobis_with_a_step_equals_its_definition():
    case = Case()
    reference = Reference(case)
    expected = np.sort(reference.scores(to_input(case.sets[TEST].pixels))["MahalanobisODIN"])[4]
    found = measure(case.model, case.sets, [{"name": "mahalanobis", "eps": 0.002}])
    assert found["mahalanobis"]["threshold"] == pytest.approx(expected, rel=1e-4)
    assert parse_component("detector", {"name": "mahalanobis", "eps": 0}).options == {}


@pytest.mark.parametrize("scale", [1e-7, 1e7])
def test_mahalanobis_ranks_alike_whatever_the_features_unit(scale):
    cases = (Case(degenerate=True, scale=each) for each in (1, scale))
    usual, scaled = (measure(c.model, c.sets, BUILT_IN[1:2])["mahalanobis"] for c in cases)
    assert scaled["auroc"] == pytest.approx(usual["auroc"], abs=2e-3)


def test_a_detector_that_needs_every_class_says_so():
    case = Case(sparse_classes=True)
    with pytest.raises(UserError, match="a training image of every class"):
        measure(case.model, case.sets, [library("SHE")])


@given(
    st.integers(1, 30) | st.integers(500, 1500),
    st.integers(1, 12),
    st.sampled_from([1, 1e-2, 1e-3, 1e-5]),
)
def test_knn_is_exact_across_blocks_and_in_tight_clusters(count, k, spread):
    random = torch.Generator().manual_seed(count)
    centres = torch.randn(2, 6, generator=random)
    train, test = (
        centres[torch.arange(n) % 2] + spread * torch.randn(n, 6, generator=random)
        for n in (count, 9)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(detector, "_ROWS", 150)
        patch.setattr(detector, "_MOST_DISTANCES", 4000)
        knn = detector.NearestNeighbours(nn.Sequential(nn.Linear(6, 2)), test, k)
        knn.fit(train, torch.zeros(count), train.device)
        found = knn(detector.Outputs(test, test, test))
    unit = [nn.functional.normalize(each.double()).numpy() for each in (test, train)]
    expected = np.sort(cdist(*unit))[:, min(k, count) - 1]
    assert -found.numpy() == pytest.approx(expected, rel=1e-4, abs=2e-7)


class Overflowing(nn.Module):
    """Puts `value` into the logits or features of images whose first byte is 255."""

    def __init__(self, case, where, value):
        super().__init__()
        self.encoder, self.where, self.value = case.model[:2], where, value
        # It clips, so that an infinite feature leaves the logits finite.
        self.head = nn.Sequential(nn.Hardtanh(-99, 99), case.model[2])
        self.head.register_forward_hook(lambda _, given, logits: self.spoil("logit", logits))

    def spoil(self, where, values):
        if where != self.where:
            return values
        return values.where(~self.marked[:, None] | (torch.arange(values.shape[1]) > 0), self.value)

    def forward(self, images):
        self.marked = images[:, 0, 0, 0] > 0.99
        return self.head(self.spoil("feature", self.encoder(images)))


@pytest.mark.parametrize(
    ("where", "value"),
    [("logit", np.inf), ("logit", np.nan), *(("feature", v) for v in (np.inf, -np.inf, np.nan))],
)
def test_an_overflow_is_the_most_out_of_distribution_and_never_right(where, value):
    case = Case()
    model, detectors = Overflowing(case, where, value), [*BUILT_IN, library("KNN"), library("RMD")]
    case.sets[OOD].pixels[:, 0, 0, 0] = case.sets[TRAIN].pixels[:7, 0, 0, 0] = 255
    found = measure(model, case.sets, detectors)
    assert found.pop("accuracy") == 1
    assert {each["auroc"] for each in found.values()} == {1}
    case.sets[TEST].pixels[::10, 0, 0, 0] = 255  # class 0, whose logit is the spoilt one
    assert measure(model, case.sets, [])["accuracy"] == 0.9
    case.sets[TRAIN].pixels[:, 0, 0, 0] = 255
    assert measure(model, case.sets, detectors)["mahalanobis"]["auroc"] == 0.5


def test_a_masked_class_changes_nothing():
    case = Case()
    masked = nn.Sequential(*case.model[:2], nn.Linear(32, 11))
    masked[2].weight.data[:10] = case.model[2].weight.data
    masked[2].bias.data = torch.cat([case.model[2].bias.data, torch.tensor([-np.inf])])
    usual, found = (measure(each, case.sets, BUILT_IN) for each in (case.model, masked))
    assert found == {name: pytest.approx(values, rel=1e-3) for name, values in usual.items()}


@pytest.mark.parametrize("score", scores.SCORES.values())
def test_one_class_left_is_sound_and_none_is_not(score):
    found = score(torch.tensor([[0, -np.inf], [0, -1], [-np.inf, -np.inf], [np.inf, 0]]))
    assert [value > -2 for value in found[:2].tolist()] == [True, True]
    assert found[2:].tolist() == [scores.LOWEST] * 2
