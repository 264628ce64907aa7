import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_ood import detector
from pytorch_ood.metrics import OODMetrics
from sklearn import metrics as sklearn
from torch import nn

from harness import ROOT
from mpt_sweep.data import named
from mpt_sweep.data.images import Shape
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation import batching, metrics, scores
from mpt_sweep.evaluation import detector as ours
from mpt_sweep.evaluation.evaluator import Evaluator
from mpt_sweep.evaluation.inputs import Inputs
from mpt_sweep.inference import load_model
from mpt_sweep.planning.components import parse_component
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.trainer import Trainer
from samples import digits, finish, image_set, on_device, training, trial

SCORES = st.lists(st.integers(-6, 6) | st.floats(-9, 9), min_size=1, max_size=70)
TRAIN, TEST = image_set(), image_set(split="test", fingerprint="bb")
PHOTOS = image_set("photos", "ood", fingerprint="cc")


@given(SCORES, SCORES)
def test_metrics_agree_with_scikit_learn_ties_included(inside, outside):
    truth, values = [1] * len(inside) + [0] * len(outside), inside + outside
    false, true, _ = sklearn.roc_curve(truth, values, drop_intermediate=False)
    assert metrics.separation(np.array(inside, float), np.array(outside, float)) == pytest.approx(
        {
            "auroc": sklearn.roc_auc_score(truth, values),
            "fpr95": false[np.argmax(true >= 0.95)],
            "aupr": sklearn.average_precision_score(truth, values),
        }
    )


def test_confident_predictions_do_not_tie():
    found = scores.softmax(torch.tensor([[0.0, 0], [50, 0], [60, 0]]))
    assert found.tolist() == pytest.approx([np.log(0.5), -np.exp(-50), -np.exp(-60)], abs=0)


def test_noise_is_uniform_clamped_and_the_same_each_time():
    data = on_device(digits())
    clean, noisy, again = (
        next(iter(Inputs(lambda: data, torch.channels_last, s)))[0] for s in (0, 0.3, 0.3)
    )
    added = (noisy - clean)[clean.abs() < 0.7]
    assert noisy.equal(again)
    assert (noisy.min(), noisy.max()) == (-1, 1)
    assert np.histogram(added, 3, (-0.3, 0.3))[0] / len(added) == pytest.approx(1 / 3, abs=0.02)


@pytest.fixture(scope="module")
def sets():
    images = {
        TRAIN: digits(slice(1000)),
        TEST: digits(slice(1000, 1400)),
        PHOTOS: named.photos(Shape(8, 8)),
    }
    return {described: on_device(content) for described, content in images.items()}


@pytest.fixture(scope="module")
def model(sets):
    return finish(Trainer(training(epochs=6), sets[TRAIN], Acceleration())).model.eval()


def inputs(data):
    return data.pixels.permute(0, 3, 1, 2) / 127.5 - 1


def evaluate(model, sets, *detectors, measured=None, load=None):
    asked = trial(
        TRAIN, TEST, (PHOTOS,), detectors=[parse_component("detector", d) for d in detectors]
    )
    measured, evaluation = {} if measured is None else measured, asked.evaluations[0]
    list(Evaluator(model, asked.run, evaluation, measured, load or sets.get).measure())
    return {s.name: measured[evaluation.ood_key(s, PHOTOS)] for s in evaluation.scores}


def theirs(fitted, sets):
    judge = OODMetrics()
    with torch.no_grad():
        judge.update(fitted(inputs(sets[TEST])), sets[TEST].labels)
        judge.update(fitted(inputs(sets[PHOTOS])), torch.full((520,), -1))
    return judge.compute()


def test_scores_and_metrics_agree_with_pytorch_ood(model, sets):
    measured = {}
    ours = evaluate(model, sets, measured=measured)
    pairs = {
        "softmax": detector.MaxSoftmax,
        "energy": detector.EnergyBased,
        "max_energy": detector.MaxLogit,
    }
    logits = model(inputs(sets[TEST])).detach()
    for name, kind in pairs.items():
        expected = theirs(kind(model), sets)
        assert ours[name]["auroc"] == pytest.approx(expected["AUROC"], abs=1e-4)
        assert ours[name]["aupr"] == pytest.approx(expected["AUPR-IN"], abs=2e-3)
        score = scores.SCORES[name](logits)
        torch.testing.assert_close(
            (score.exp() if name == "softmax" else score).float(),
            -kind(None).predict_logits(logits),
        )
        # Their positive class is OOD, so their FPR is ours with the roles exchanged.
        outside = scores.SCORES[name](model(inputs(sets[PHOTOS])).detach())
        exchanged = metrics.separation(-outside.numpy(), -score.numpy())
        assert exchanged["fpr95"] == pytest.approx(expected["FPR95TPR"], abs=1e-6)
    right = sklearn.accuracy_score(sets[TEST].labels, logits.argmax(dim=1))
    assert measured["bb/noise=0.0"]["accuracy"] == pytest.approx(right)


def test_named_detectors_equal_pytorch_oods_own_use(model, sets):
    def encoder(images):
        return model.backbone(images).mean(dim=(2, 3))

    def with_logits(images):
        return torch.cat([encoder(images), model(images)], dim=1)

    direct = {
        "odin": detector.ODIN(model, eps=0.0028),
        "mahalanobis": detector.Mahalanobis(encoder),
        "knn": detector.KNN(encoder),
        "react": detector.ReAct(model.backbone, model.head),
        "vim": detector.ViM(with_logits, 13, torch.eye(26)[16:], torch.zeros(10)),
    }
    ours = evaluate(model, sets, *({"name": name} for name in direct))
    for name, each in direct.items():
        fitted = each.to("cpu").fit([(inputs(sets[TRAIN]), sets[TRAIN].labels)])
        assert ours[name]["auroc"] == pytest.approx(theirs(fitted, sets)["AUROC"], abs=2e-3), name
    assert ours["knn"]["auroc"] > 0.8


@pytest.mark.parametrize(
    "name", ["Entropy", "KLMatching", "SHE", "fDBD", "ASH", "RMD", "MahalanobisODIN", "ViM"]
)
def test_other_detectors_work_on_a_model_that_ends_in_a_linear_layer(sets, name):
    torch.manual_seed(0)
    own = nn.Sequential(nn.Flatten(), nn.Linear(192, 24), nn.ReLU(), nn.Linear(24, 10))
    optimiser = torch.optim.Adam(own.parameters(), 0.01)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(own(inputs(sets[TRAIN])), sets[TRAIN].labels).backward()
        optimiser.step()
    found = evaluate(own, sets, {"_target_": f"pytorch_ood.detector.{name}"})
    assert found[name]["auroc"] > 0.6


def test_a_detector_that_cannot_fit_the_model_says_why(model, sets):
    with pytest.raises(UserError, match=r"ends in an nn\.Linear"):
        evaluate(model, sets, {"_target_": "pytorch_ood.detector.SHE"})


def test_only_what_is_new_is_computed(model, sets):
    measured, loaded = {}, []
    evaluate(model, sets, measured=measured)
    del measured["bb/noise=0.5"]
    evaluate(
        model, sets, measured=measured, load=lambda images: loaded.append(images) or sets[images]
    )
    assert loaded == [TEST]


class Limited(nn.Module):
    """Fails as the CPU's allocator does on more than `most` images, and notes each batch's size."""

    def __init__(self, model, most=10**9, between=None):
        super().__init__()
        self.backbone, self.head, self.most, self.sizes = model.backbone, model.head, most, []
        self.between = between or (lambda features: features)

    def forward(self, images):
        self.sizes.append(len(images))
        if len(images) > self.most:
            torch.empty(2**60, dtype=torch.uint8)
        return self.head(self.between(self.backbone(images)))


DETECTORS = [{"name": name} for name in ("odin", "mahalanobis", "knn", "vim", "react")]


def everything(model, sets, *detectors):
    measured = {}
    evaluate(model, sets, *detectors, measured=measured)
    return {(key, name): value for key, each in measured.items() for name, value in each.items()}


def test_results_do_not_depend_on_memory(model, sets, monkeypatch):
    monkeypatch.setattr(ours, "MOST_MAP_VALUES", 10_000)  # so that ReAct sees a sample
    expected = pytest.approx(everything(model, sets, *DETECTORS), rel=1e-4)
    small = Limited(model, 70)
    assert everything(small, sets, *DETECTORS) == expected
    assert sum(size > 70 for size in small.sizes) < 20  # what fits is remembered

    monkeypatch.setattr(batching, "memory_budget", lambda device: 2**20)
    sized = Limited(model)
    assert everything(sized, sets, *DETECTORS) == expected
    assert 16 <= max(sized.sizes) <= 128
    with pytest.raises(RuntimeError, match="allocate"):
        everything(Limited(model, 0), sets)


@pytest.mark.parametrize(
    "between",
    [lambda maps: maps + 1e-3 * torch.randn_like(maps), lambda maps: maps - maps.mean(dim=0)],
    ids=["random", "batch statistics"],
)
def test_a_model_whose_results_depend_on_the_batch_gets_the_same_batches_everywhere(
    model, sets, monkeypatch, between
):
    sets = {name: on_device(digits(slice(at, at + 90))) for at, name in enumerate(sets)}
    own = {"_target_": "pytorch_ood.detector.Entropy"}
    monkeypatch.setattr(batching, "fixed_batch", lambda *size: 32)
    found = []
    for budget in (2**16, 2**30):
        monkeypatch.setattr(batching, "memory_budget", lambda device, budget=budget: budget)
        coupled = Limited(model, between=between)
        found.append(everything(coupled, sets, own))
        assert max(coupled.sizes) == 32
    assert found[0] == found[1]


def test_detectors_share_the_forward_passes(model, sets):
    counted = Limited(model)
    evaluate(counted, sets, *DETECTORS)
    # Each set once, the test set again with noise, and ODIN's stepped images.
    assert sum(size for size in counted.sizes if size > 2) == 1000 + 400 + 2 * (400 + 520)


def test_predict_flags_an_overflow_and_recovers_from_running_out_of_memory():
    trained = load_model(next(ROOT.glob("tests/stored_sweep/runs/*/weights.safetensors")).parent)
    images = trained.preprocess(digits(slice(9)).pixels)
    expected = trained.predict(images)
    trained.network = Limited(trained.network, 2)
    found = trained.predict(images)
    assert [each.score for each in found] == pytest.approx([each.score for each in expected], 1e-5)
    trained.network.head.register_forward_hook(
        lambda *call: call[2].index_fill(1, torch.tensor(3), np.inf)
    )
    trained.thresholds["energy"] = scores.LOWEST
    for score in scores.SCORES:
        found = {(p.label, p.score, p.in_distribution) for p in trained.predict(images, score)}
        assert found == {("", scores.LOWEST, False)}
