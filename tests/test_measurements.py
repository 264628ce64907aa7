import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_ood.metrics.functional import calibration_error
from second_device import DEVICE, second_device
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss, roc_auc_score
from torch import nn

import mpt_sweep
from harness import ROOT
from mpt_sweep import cost
from mpt_sweep.data import named
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.images import Shape
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation import attack, metrics, passes
from mpt_sweep.evaluation.detector import Detector
from mpt_sweep.evaluation.evaluator import Evaluator
from mpt_sweep.planning.components import parse_component
from mpt_sweep.report.collect import collect
from mpt_sweep.specs.components import Component, Quantity
from mpt_sweep.specs.evaluations import labels_of
from mpt_sweep.specs.judged_sets import ShiftedSet
from mpt_sweep.specs.measurements import Scale
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.plans import save_plan
from mpt_sweep.store.scores import ScoreFiles
from mpt_sweep.store.states import Backlog
from samples import digits, image_set, on_device, planned, run_here, trial

TRAIN, TEST = image_set(), image_set(split="test", fingerprint="bb")
PHOTOS = image_set("photos", "ood", fingerprint="cc")
DATA = {
    TRAIN: on_device(digits(slice(100))),
    TEST: on_device(digits(slice(100, 300))),
    PHOTOS: on_device(named.photos(Shape(8, 8))),
}
INPUTS = DATA[TEST].pixels.permute(0, 3, 1, 2) / 127.5 - 1


def linear(classes=10):
    """The nearest class mean, which is right about most digits."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, classes)).requires_grad_(False)
    means = torch.stack([INPUTS[DATA[TEST].labels == k].mean(0).flatten() for k in range(classes)])
    model[1].weight[:], model[1].bias[:] = means / 20, -means.square().sum(dim=1) / 40
    return model


def figures(model, settings=(), data=DATA, **evaluation):
    asked, stored = trial(TRAIN, TEST, (PHOTOS,), (), **dict(settings)), {}
    evaluation = asked.evaluations[0].but(**evaluation)
    list(Evaluator(model, asked.run, evaluation, stored, data.get).measure())
    return evaluation.figures(stored)


def run(folder, trials):
    save_plan(folder / "results", trials)
    assert set(run_here(folder / "results", trials).values()) <= {"finished", "diverged"}
    return RunFolder.of(folder / "results", trials[0].name)


@given(st.lists(st.tuples(st.floats(0.07, 1), st.booleans()), min_size=1, max_size=60))
def test_ece_weighs_the_gaps_of_scikit_learns_reliability_curve(predictions):
    confidence, right = map(np.array, zip(*predictions, strict=True))
    accuracy, mean = calibration_curve(right, confidence, n_bins=15, pos_label=True)
    counts = np.bincount(np.searchsorted(np.linspace(0, 1, 16), confidence))
    expected = np.average(abs(accuracy - mean), weights=counts[counts > 0])
    assert metrics.calibration_error(confidence, right) == pytest.approx(expected)


def test_ece_is_pytorch_oods_where_bins_of_equal_width_hold_equally_many():
    random = np.random.default_rng(0)
    confidence = (np.arange(15).repeat(40) + random.random(600)) / 15
    right = random.random(600) < 0.2 + 0.6 * confidence
    expected = calibration_error(torch.tensor(confidence), torch.tensor(right), p="1", beta=40)
    assert metrics.calibration_error(confidence, right) == pytest.approx(expected)


def test_calibration_is_that_of_the_probabilities_with_alpha():
    model, labels = linear(), DATA[TEST].labels.numpy()
    found = figures(model, {"alpha": 3}, calibration=True, validation=TRAIN)
    probabilities = (3 * model(INPUTS).double()).softmax(dim=1).numpy()
    right = probabilities.argmax(axis=1) == labels
    assert found["nll"] == pytest.approx(log_loss(labels, probabilities), 1e-5)
    assert found["ece"] == pytest.approx(
        metrics.calibration_error(probabilities.max(axis=1), right), 1e-4
    )
    assert found["validation_nll"] > found["nll"]


def test_a_network_that_overflows_is_as_badly_calibrated_as_a_diverged_one():
    model = linear()
    model[1].bias[0] = math.nan
    found = figures(model, calibration=True)
    scales = trial().evaluations[0].but(calibration=True).scales()
    assert (found["nll"], found["ece"]) == (math.inf, 1)
    assert (scales["nll"], scales["ece"]) == (Scale(False, math.inf), Scale(False, 1))


def test_a_detectors_quantities_become_figures(monkeypatch):
    class Bright(Detector):
        def with_quantities(self, outputs, labels):
            light = outputs.images.mean(dim=(1, 2, 3))
            return -light, {"light": light, "threes": labels == 3}

    monkeypatch.setattr(passes, "build_detector", lambda *_: Bright())
    reported = (
        Quantity(name="light", higher_is_better=False),
        Quantity(name="threes", needs_labels=True),
    )
    detectors = [Component(name="bright", quantities=reported)]
    found = figures(linear(), detectors=detectors)
    outside = pytest.approx(DATA[PHOTOS].pixels.double().mean().item() / 127.5 - 1, abs=1e-6)
    expected = {
        "light_bright": pytest.approx(INPUTS.mean().item()),
        "ood_light_bright@photos": outside,
        "ood_light_bright": outside,
        "threes_bright": (DATA[TEST].labels == 3).sum().item() / 200,
    }
    assert {k: v for k, v in found.items() if "light" in k or "threes" in k} == expected
    scales = trial(ood=[PHOTOS], noise_levels=(), detectors=detectors).evaluations[0].scales()
    assert scales.keys() == {name for name in found if "@" not in name}
    assert scales["ood_light_bright"] == Scale(False, None)


def test_stored_runs_get_their_calibration_without_training(tmp_path):
    results = shutil.copytree(ROOT / "tests/stored_sweep", tmp_path / "results")
    before = collect([results])
    assert "ece" not in before.runs and not any("ece" in each for each in before.scales)
    trials = planned(tmp_path, *(results / "overrides").read_text().split())
    lost, *kept = sorted(results.glob("runs/*/weights.safetensors"))
    lost.unlink()
    weights = [path.read_bytes() for path in kept]
    run(tmp_path, [each.trial for each in Backlog(results, trials).pending if each.record])
    after = collect([results]).runs
    assert ([path.read_bytes() for path in kept], lost.exists()) == (weights, False)
    same = ["run", "state", "evaluated", "test_accuracy", "auroc_energy", "train_seconds"]
    assert after[same].equals(before.runs[same])
    assert set(after["run"][after["ece"].notna()]) == {path.parent.name for path in kept}


def test_kept_scores_are_added_later_and_go_with_their_weights(tmp_path):
    tiny = ("epochs=3", "model.width=4", "noise_levels=[]", "validation=0.1")
    folder = run(tmp_path, plain := planned(tmp_path, *tiny))
    with pytest.raises(UserError, match="keep_scores=true"):
        mpt_sweep.load_scores(folder.path)
    run(tmp_path, keeping := planned(tmp_path, *tiny, "keep_scores=true", "detector=mahalanobis"))
    scores, row = (
        mpt_sweep.load_scores(folder.path),
        mpt_sweep.load_runs(tmp_path / "results").iloc[0],
    )
    assert scores["set"].value_counts().to_dict() == {"photos": 520, "test": 359, "validation": 143}
    judged, test = scores[scores["set"] != "validation"], scores[scores["set"] == "test"]
    for score in ("softmax", "mahalanobis"):
        assert roc_auc_score(~judged["ood"], judged[score]) == pytest.approx(row[f"auroc_{score}"])
    assert (test["label"] == test["predicted"]).mean() == pytest.approx(row["test_accuracy"])
    assert scores["label"].isna().equals(scores["ood"])
    asked = keeping[0].evaluations[0]
    pixels = Cache(tmp_path / "cache").load(asked.test).pixels
    (answer,) = mpt_sweep.load_model(folder.path).predict(pixels[7:8], "softmax")
    (kept,) = test[test["index"] == 7].itertuples()
    assert (kept.predicted, kept.softmax) == (answer.label, pytest.approx(answer.score, 1e-4))
    files = ScoreFiles(folder, folder.read_record())
    shares = (
        np.searchsorted(np.sort(test["energy"]), files.quantiles(asked)["test"]["energy"]) / 359
    )
    assert shares == pytest.approx((np.arange(200) + 0.5) / 200, abs=1 / 359)

    next(folder.path.glob("scores-*/*.npz")).write_bytes(b"PK")
    with pytest.raises(UserError, match="damaged; delete its folder"):
        mpt_sweep.load_scores(folder.path)
    shutil.rmtree(*folder.path.glob("scores-*"))
    assert [Backlog(tmp_path / "results", each).done for each in (plain, keeping)] == [1, 0]
    run(tmp_path, keeping)
    assert mpt_sweep.load_scores(folder.path).equals(scores)
    folder.record.unlink()
    run(tmp_path, plain)
    assert not list(folder.path.glob("scores-*"))


def attacked(model, data=DATA, **options):
    chosen = [parse_component("measurement", {"name": "pgd"} | options)]
    return figures(model, data=data, chosen=chosen)["pgd"]


def worst_case(model, labels, eps):
    """Of a linear model: against each other class, every value goes to one end of its range."""
    weight, bias, clean = model[1].weight, model[1].bias, INPUTS.flatten(1)[:, None]
    gain = weight - weight[labels, None]
    worst = (clean + 2 * eps * gain.sign()).clamp(-1, 1)
    return (((gain * worst).sum(dim=2) + bias - bias[labels, None]) <= 0).all(dim=1).double().mean()


@pytest.mark.parametrize("scale", [1e-3, 1, 1e6])
def test_pgd_finds_the_worst_case_of_a_linear_model_however_sure_it_is(scale):
    model = linear(2)
    labels = model(INPUTS).argmax(dim=1)
    data = {name: replace(DATA[TEST], labels=labels) for name in DATA}
    exact = [worst_case(model, labels, levels / 255).item() for levels in (0, 8, 32)]
    assert 1 == exact[0] > exact[1] > exact[2] > 0
    for each in model.parameters():
        each *= scale
    assert [attacked(model, data, eps=eps) for eps in (0, "8/255", 32 / 255)] == exact


def test_pgd_on_ten_classes_is_near_the_worst_case_whatever_the_batches(monkeypatch):
    model = linear()
    exact, found = worst_case(model, DATA[TEST].labels, 0.08).item(), attacked(model, eps=0.08)
    assert exact <= found <= exact + 0.02 < attacked(model, eps=0) - 0.05
    random_start = attacked(model, eps=0.9, step_size=0, steps=1)
    assert attacked(model, eps=0.08, images=40) * 40 in range(
        int(40 * found) - 8, int(40 * found) + 8
    )
    monkeypatch.setattr(attack, "_POOL_VALUES", 192 * 33)
    assert attacked(model, eps=0.9, step_size=0, steps=1) == random_start < attacked(model, eps=0)


def test_pgd_is_swept_named_and_costed(tmp_path):
    (plain,), (swept,) = (
        planned(tmp_path, *more)
        for more in ([], ["measurement=pgd", f"measurement.eps=8/255,{8 / 255},0.01"])
    )
    chosen = swept.evaluations[0].chosen
    assert list(labels_of(chosen).values()) == ["pgd(eps=8/255)", "pgd(eps=0.01)"]
    assert swept.evaluations[0].scales()["pgd"] == Scale(True, 0)
    extra = cost.evaluation_flops(swept) - cost.evaluation_flops(plain)
    assert extra == 2 * 359 * 42 * cost.forward_flops(plain.run)
    for eps in (8, "8/0", "much", True, -0.1, "nan"):
        with pytest.raises(UserError, match=r"measurement\.eps.* such as 8/255"):
            parse_component("measurement", {"name": "pgd", "eps": eps})


def test_another_device_gives_the_same_figures():
    asked = {
        "calibration": True,
        "kept": ["softmax"],
        "shifted": [ShiftedSet(name="again", parts=[TRAIN], severities=5)],
        "chosen": [parse_component("measurement", {"name": "pgd", "eps": 0.1, "steps": 3})],
    }
    expected = figures(linear(), **asked)
    with second_device():
        data = {
            name: replace(each, pixels=each.pixels.to(DEVICE), labels=each.labels.to(DEVICE))
            for name, each in DATA.items()
        }
        assert figures(linear().to(DEVICE), data=data, **asked) == pytest.approx(expected, 1e-4)
