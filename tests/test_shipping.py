"""Stored detectors, predict's shares and probabilities, and the exported file."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax
from second_device import DEVICE, second_device

import mpt_sweep
from harness import ROOT, digit_images
from mpt_sweep import onnx_export, onnx_graphs
from mpt_sweep.cli.main import main
from mpt_sweep.data import named
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.images import Images, Shape, as_rgb
from mpt_sweep.device_images import to_input
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation import metrics, passes, scores
from samples import component, digits, run_here, training, trial

LIBRARY = "pytorch_ood.detector."
BUILT_IN = ["odin", "mahalanobis", "knn", "vim", "react"]
FROM_LIBRARY = [
    LIBRARY + name for name in ("GEN", "KLMatching", "KNN", "Mahalanobis", "RMD", "ViM", "VRA")
]


def detector(given):
    if isinstance(given, str):
        given = {"_target_" if "." in given else "name": given}
    return component("detector", given)


class Sweep:
    """One small run on digits, measured in this process."""

    def __init__(self, folder, **settings):
        self.out, self.settings = folder / "results", {"lr": 0.03, "epochs": 4} | settings
        self.cache = Cache(folder / "cache")
        photos = as_rgb("photos", named.photos(None).pixels[::8], Shape(8, 8))
        splits = {"train": digits(slice(400)), "test": digits(slice(400, 600))}
        self.train, self.test, self.ood = self.cache.get(
            "digits", "", lambda: splits | {"ood": Images.unlabelled(photos)}
        )
        self.images = splits["test"].pixels

    def measure(self, *detectors, ood=(), **evaluation):
        specs = [detector(each) for each in detectors]
        asked = trial(self.train, self.test, ood, (), specs, **self.settings)
        asked = asked.but(evaluations=[asked.evaluations[0].but(**evaluation)])
        assert run_here(self.out, [asked]) == {asked.name: "finished"}
        self.run = self.out / "runs" / asked.name
        return json.loads((self.run / "record.json").read_text())["measurements"]


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    sweep = Sweep(tmp_path_factory.mktemp("shipping"))
    sweep.figures = sweep.measure(*BUILT_IN, *FROM_LIBRARY, ood=(sweep.ood,))
    return sweep


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["mpt_sweep", *map(str, arguments)])
        returned, output = main(), capsys.readouterr()
        assert returned == status, output.err
        return output.err if status else output.out

    return run


@given(st.integers(1, 3000), st.integers(1, 1000))
def test_a_threshold_is_the_highest_that_keeps_the_share(count, thousandths):
    values = np.random.default_rng(count).normal(size=count).round(2)
    table = metrics.threshold_table(values)
    threshold = metrics.threshold_keeping(table, thousandths / 1000)
    assert (
        1000 * (values >= threshold).sum()
        >= thousandths * count
        > 1000 * (values > threshold).sum()
    )
    assert metrics.threshold_keeping(table, (thousandths - 0.7) / 1000) == threshold


@pytest.mark.parametrize("score", [*scores.SCORES, *BUILT_IN, *FROM_LIBRARY])
def test_predict_gives_the_scores_that_were_measured(measured, score):
    model = mpt_sweep.load_model(measured.run)
    values = np.sort([each.score for each in model.predict(measured.images, score)])
    for keep, rejected in ((1, 0), (0.99, 2), (0.95, 10), (0.5, 100)):
        [found] = model.predict(measured.images[:1], score, keep)
        assert found.threshold == pytest.approx(values[rejected], rel=1e-4)
    chosen = model.scores[score]
    recorded = measured.figures[chosen.threshold_key]["threshold"]
    assert model.threshold(score) == model.threshold(score, 0.9499) == recorded
    outliers = model.predict(measured.cache.load(measured.ood).pixels, score)
    separation = measured.figures[chosen.evaluation.ood_key(chosen.spec, measured.ood)]
    assert np.mean([each.in_distribution for each in outliers]) == separation["fpr95"]


def test_a_new_ood_set_reuses_the_fits_and_gets_the_same_figures(measured, tmp_path, monkeypatch):
    sweep = Sweep(tmp_path)
    sweep.measure(*BUILT_IN, *FROM_LIBRARY)
    monkeypatch.delattr(passes.Passes, "_through_training_set")
    assert sweep.measure(*BUILT_IN, *FROM_LIBRARY, ood=(sweep.ood,)) == measured.figures


@pytest.mark.parametrize("score", [*BUILT_IN, LIBRARY + "KLMatching", LIBRARY + "RMD"])
def test_a_stored_fit_follows_the_model_to_another_device(measured, score):
    model, images = mpt_sweep.load_model(measured.run), measured.images[:8]
    expected = [each.score for each in model.predict(images, score)]
    with second_device():
        found = [each.score for each in model.to(DEVICE).predict(images, score)]
    assert found == pytest.approx(expected, rel=1e-3)


def test_odin_gets_its_gradient_in_inference_mode(measured):
    model = mpt_sweep.load_model(measured.run)
    with torch.inference_mode():
        found = model.predict(model.preprocess(measured.images[:8]), "odin")
    assert found == model.predict(measured.images[:8], "odin")


def test_a_model_can_be_sent_to_another_process_and_folder(measured, tmp_path, monkeypatch):
    monkeypatch.chdir(measured.run.parent)
    model = mpt_sweep.load_model(measured.run.name)
    expected, sent = model.predict(measured.images, "vim"), pickle.loads(pickle.dumps(model))
    monkeypatch.chdir(tmp_path)
    assert sent.predict(measured.images, "vim") == expected
    assert sent.predict(measured.images, "knn", 0.9) == model.predict(measured.images, "knn", 0.9)


def test_validation_outliers_choose_the_default_score(measured, tmp_path):
    assert mpt_sweep.load_model(measured.run).default_score == "max_energy"
    record = json.loads((measured.run / "record.json").read_text())
    for best in scores.SCORES:
        record["metrics"] |= {f"validation_auroc_{s}": 0.5 + (s == best) / 4 for s in scores.SCORES}
        run = shutil.copytree(measured.run, tmp_path / best)
        (run / "record.json").write_text(json.dumps(record))
        model = mpt_sweep.load_model(run)
        assert model.predict(measured.images) == model.predict(measured.images, best)


def test_validation_images_set_the_thresholds(tmp_path):
    sweep, held_out = Sweep(tmp_path), digits(slice(600, 700))
    [validation] = sweep.cache.get("digits", "held out", lambda: {"validation": held_out})
    sweep.measure("knn", validation=validation)
    model = mpt_sweep.load_model(sweep.run)
    values = sorted(each.score for each in model.predict(held_out.pixels, "knn"))
    assert model.threshold("knn", 0.8) == pytest.approx(values[20], rel=1e-5)
    assert model.scores["knn"].threshold_set == "validation"


@pytest.mark.parametrize(
    ("loss", "alpha"),
    [("conditional_ce", 4), ("joint_ce", 3), ("label_smoothing", 1), ("logit_norm", 1)],
)
def test_probabilities_are_those_that_the_loss_fits(loss, alpha):
    logits = np.random.default_rng(0).normal(size=(5, 10))
    unit = logits / np.linalg.norm(logits, axis=1, keepdims=True)
    expected = softmax(unit / 0.04 if loss == "logit_norm" else alpha * logits, axis=1)
    expected[4], sound = 0, torch.arange(5) < 4
    found = scores.probabilities(torch.tensor(logits), sound, training(loss, alpha=alpha))
    assert found.numpy() == pytest.approx(expected)


def test_the_command_gives_a_detectors_verdicts_and_probabilities(measured, tmp_path, command):
    for index, image in enumerate(measured.images[:20]):
        Image.fromarray(image).save(tmp_path / f"{index:02}.png")
    arguments = ("predict", measured.run, tmp_path, "--score", "knn", "--keep", 0.5)
    rows = json.loads(command(*arguments, "--json", "--probabilities"))
    model = mpt_sweep.load_model(measured.run)
    shares = softmax(4 * model(model.preprocess(measured.images[:20])).detach().numpy(), axis=1)
    for row, expected in zip(rows, shares, strict=True):
        assert row["probabilities"] == pytest.approx(
            dict(zip("0123456789", expected, strict=True)), abs=1e-5
        )
        assert row["probability"] == row["probabilities"][row["class"]]
        assert (row["verdict"] == "OOD") == (row["score"] < model.threshold("knn", 0.5))
    assert {row["verdict"] for row in rows} == {"OOD", "in-distribution"}
    assert command(*arguments).split()[:5] == ["image", "class", "score", "verdict", "probability"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--score knm", "choose from softmax, energy, max_energy, odin"),
        ("--score RMD", "never imports code. If you trust the name, pass pytorch_ood.detector.RMD"),
        ("--keep 95", "a share above 0 and at most 1"),
        ("--keep nan", "a share above 0 and at most 1"),
        ("--score odin", "takes a gradient"),
        (f"--score {LIBRARY}KNN", "cannot be exported, so nothing was written"),
        ("--out record.json", "ends in .onnx"),
    ],
)
def test_what_cannot_be_shipped_is_refused(
    measured, tmp_path, monkeypatch, command, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    assert cause in command("export", measured.run, *arguments.split(), status=2)
    assert not list(tmp_path.iterdir())


def test_detectors_of_one_name_are_chosen_by_their_options(tmp_path):
    sweep = Sweep(tmp_path, epochs=1)
    sweep.measure({"name": "knn", "k": 1}, {"name": "knn", "k": 9})
    model = mpt_sweep.load_model(sweep.run)
    with pytest.raises(UserError, match=r"choose 'knn\(k=1\)' or 'knn\(k=9\)'"):
        model.predict(sweep.images, "knn")
    near, far = (model.predict(digits().pixels[:1], f"knn(k={k})")[0].score for k in (1, 9))
    assert far < near == pytest.approx(0, abs=1e-6)


def test_a_fit_that_is_damaged_or_another_runs_is_made_again(measured, tmp_path, command):
    sweep = Sweep(tmp_path, seed=1)
    sweep.measure("mahalanobis", "react")
    before = {path: path.read_bytes() for path in sweep.run.glob("*.*")}
    [damaged], [foreign] = sweep.run.glob("fit-maha*"), sweep.run.glob("fit-react*")
    damaged.write_bytes(before[damaged][:-8] + bytes(8))
    shutil.copy(measured.run / foreign.name, foreign)
    for score, cause in (("mahalanobis", "is damaged"), ("react", "not made from this run's")):
        with pytest.raises(UserError, match=f"{cause}.* refit .* --score {score}"):
            mpt_sweep.load_model(sweep.run).predict(sweep.images, score)
    assert "Give --cache-dir" in command("refit", sweep.run, status=2)
    command("refit", sweep.run, "--cache-dir", sweep.cache.folder)
    for path in (damaged, foreign, sweep.run / "record.json"):
        assert load(path) == load(path, before[path])


def load(path, content=None):
    """A file's bytes, less a safetensors header, whose order varies."""
    content = content or path.read_bytes()
    return (
        content if path.suffix == ".json" else content[8 + int.from_bytes(content[:8], "little") :]
    )


def test_a_run_of_format_1_gets_other_shares_by_refit(project, command):
    shutil.copytree(ROOT / "tests/stored_sweep", project / "results")
    run = project.files("weights.safetensors")[0].parent
    record, (images, _) = (run / "record.json").read_bytes(), digit_images()
    usual = mpt_sweep.load_model(run).predict(images[:50])
    with pytest.raises(UserError, match="without training: python -m mpt_sweep refit "):
        mpt_sweep.load_model(run).predict(images, keep=0.99)
    project.run("prepare")
    command("refit", run)
    model = mpt_sweep.load_model(run)
    assert model.threshold(keep=0.9499) == pytest.approx(usual[0].threshold, rel=1e-5)
    assert model.threshold(keep=0.99) < usual[0].threshold
    assert (model.predict(images[:50]), (run / "record.json").read_bytes()) == (usual, record)


OWN_DETECTORS = """
import numpy as np, torch
from pytorch_ood.api import LogitsDetector
from scipy.spatial import KDTree

class Plain(LogitsDetector):
    requires_fit = True

    def __init__(self, model):
        self.model, self.parts, self.layer = model, {}, torch.nn.Linear(10, 1)

    def fit_logits(self, logits, labels):
        self.parts[3, "mean"] = [logits.numpy().mean(0), np.float32(2), None, {1}]
        self.layer.weight.data = logits[:1].clone()

    def predict_logits(self, logits):
        mean, power, *_ = self.parts[3, "mean"]
        return (logits - torch.from_numpy(mean)).norm(dim=1) ** power + self.layer(logits)[:, 0]

class Tree(Plain):
    def fit_logits(self, logits, labels):
        self.tree = KDTree(logits)

    def predict_logits(self, logits):
        return torch.tensor(self.tree.query(logits)[0])

class Hidden(Plain):
    def __init__(self, model):
        centre = torch.zeros(10)
        self.fit_logits = lambda logits, labels: centre.copy_(logits[0] + 9)
        self.predict_logits = lambda logits: (logits - centre).norm(dim=1)
"""


def test_a_users_detector_is_stored_if_its_fit_is_plain_data(tmp_path, monkeypatch):
    source = tmp_path / "own_detectors.py"
    source.write_text(OWN_DETECTORS)
    monkeypatch.syspath_prepend(tmp_path)
    own = [f"own_detectors.{name}" for name in ("Plain", "Tree", "Hidden")]
    sweep, at_once = Sweep(tmp_path, epochs=1), Sweep(tmp_path / "at_once", epochs=1)
    sweep.measure(*own)
    later, first = (each.measure(*own[1:], ood=(sweep.ood,)) for each in (sweep, at_once))
    assert later.items() >= first.items()

    model = mpt_sweep.load_model(sweep.run)
    values = sorted(each.score for each in model.predict(sweep.images, own[0]))
    assert model.threshold(own[0]) == pytest.approx(values[10], rel=1e-4)
    for name, cause in zip(own[1:], ("self.tree, a KDTree", "gives other scores"), strict=True):
        with pytest.raises(UserError, match=f"not used afterwards: .*{cause}"):
            model.predict(sweep.images, name)
    source.write_text(OWN_DETECTORS + "edited = True")
    with pytest.raises(UserError, match="has been edited"):
        mpt_sweep.load_model(sweep.run).predict(sweep.images, own[0])


SIDES = st.integers(1, 40) | st.integers(1, 400)


@pytest.fixture(scope="module")
def resizing():
    return onnxruntime.InferenceSession(onnx_graphs.resizing(14, 23).SerializeToString())


@given(SIDES, SIDES)
def test_the_exported_resizing_is_pillows(resizing, rows, columns):
    images = np.random.default_rng(rows).integers(256, size=(2, rows, columns, 3), dtype=np.uint8)
    expected = [Image.fromarray(i).resize((23, 14), Image.Resampling.BILINEAR) for i in images]
    assert np.array_equal(resizing.run(None, {"images": images})[0], expected)


WITHOUT_US = """
import json, sys
sys.modules.update(dict.fromkeys(["mpt_sweep", "torch", "onnx", "onnxscript", "PIL"]))
import numpy as np, onnxruntime

batches, answers = np.load("batches.npz"), {}
for file in sys.argv[1:]:
    session = onnxruntime.InferenceSession(file)
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    rows = answers[facts["score"]] = []
    for name in batches:
        classes, shares, scores, threshold, inside = session.run(None, {"images": batches[name]})
        for at, *rest in zip(classes, shares.tolist(), scores.tolist(), inside.tolist()):
            rows.append([facts["class_names"][at], float(threshold), *rest])
print(json.dumps(answers))
"""


def test_the_file_gives_predicts_answers_without_this_package(
    measured, tmp_path, monkeypatch, command
):
    monkeypatch.chdir(tmp_path)
    exported = ["max_energy", "mahalanobis", "knn", "vim", "react", LIBRARY + "Mahalanobis"]
    files = [command("export", measured.run, "--score", s, "--keep", 0.9).strip() for s in exported]
    assert sorted(files) == sorted(path.name for path in tmp_path.iterdir())
    photos = named.photos(None).pixels
    enlarged = as_rgb("digits", measured.images[:30], Shape(45, 67))
    batches = [measured.images[:40], enlarged, photos[::40], photos[:1, :1, :5], photos[7:8]]
    np.savez("batches.npz", *batches)
    answers = json.loads(subprocess.check_output([sys.executable, "-I", "-c", WITHOUT_US, *files]))

    model = mpt_sweep.load_model(measured.run)
    for score in exported:
        expected = model.predict([Image.fromarray(i) for each in batches for i in each], score, 0.9)
        for theirs, ours in zip(answers[score], expected, strict=True):
            label, threshold, shares, value, inside = theirs
            assert (label, threshold) == (ours.label, ours.threshold)
            assert shares == pytest.approx(list(ours.probabilities.values()), abs=1e-5)
            assert value == pytest.approx(ours.score, rel=1e-4, abs=1e-5)
            # The image that set the threshold may round either way.
            assert inside == ours.in_distribution or value == pytest.approx(threshold, rel=1e-4)
        assert {each.in_distribution for each in expected} == {True, False}
    content = (tmp_path / files[0]).read_bytes()
    onnx.checker.check_model(content, full_check=True)
    assert str(ROOT).encode() not in content


class Extreme(torch.nn.Module):
    """Very sure of most images, and overflowing on those whose first pixel is white."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        spoilt = (images[:, :1, 0, 0] > 0.99) & (torch.arange(10) == 3)
        return 40 * self.network(images).masked_fill(spoilt, torch.nan)


def test_the_file_keeps_confident_images_apart_and_flags_an_overflow(
    measured, tmp_path, monkeypatch
):
    model, images = mpt_sweep.load_model(measured.run), measured.images[:30].copy()
    model.network, images[0, 0, 0] = Extreme(model.network), 255
    monkeypatch.setattr(onnx_export, "load_model", lambda *_: model)
    path = mpt_sweep.export_model(measured.run, tmp_path / "a.onnx", score="softmax")
    classes, shares, values, _, inside = onnxruntime.InferenceSession(path).run(
        None, {"images": images}
    )
    assert (classes[0], shares[0].sum(), values[0], inside[0]) == (-1, 0, scores.LOWEST, False)
    expected = np.array([each.score for each in model.predict(images, "softmax")])
    assert -1e-20 < expected.max() < 0
    assert values == pytest.approx(expected, rel=1e-3, abs=0)


def test_export_without_its_extra_gives_the_install_command(measured, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install onnx onnxscript onnxruntime" in command("export", measured.run, status=2)


def test_a_file_that_disagrees_with_predict_is_not_kept(measured, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "to_input", lambda pixels: to_input(pixels.flip(1)))
    (path := tmp_path / "a.onnx").write_text("the one before")
    with pytest.raises(UserError, match="in onnxruntime it gives other scores"):
        mpt_sweep.export_model(measured.run, path)
    assert path.read_text() == "the one before"
