"""Validation images: where they come from, what is measured on them, and what they leave alone."""

import json
import math
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from second_device import DEVICE, second_device
from sklearn.metrics import roc_auc_score
from torch import nn

from harness import TINY, save_class_folders, wait_for
from mpt_sweep import cost
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.images import Images
from mpt_sweep.data.labels import hold_out_validation
from mpt_sweep.device_images import to_input
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation.evaluator import Evaluator
from mpt_sweep.models.build import build_model
from mpt_sweep.planning.compose import compose
from mpt_sweep.planning.trials import make_trials
from mpt_sweep.specs.evaluations import ChosenMeasurement
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.trainer import Trainer
from mpt_sweep.training.validation import accuracy, evaluating
from preparing import COLOUR, DIGIT_LABELS, DIGITS, contents, expected, save
from samples import component, digits, finish, image_set, on_device, run_here, training, trial

ROWS = {"train": range(40), "test": range(40, 60), "val": range(60, 80)}


def truth(rows):
    return expected(rows, list(map(str, DIGIT_LABELS[rows])))


def grow(folder, **splits):
    for split, rows in (splits or ROWS).items():
        save_class_folders(folder / split, DIGITS[rows], DIGIT_LABELS[rows])
    return {"path": folder, "size": 8}


def plan(folder, *overrides):
    composed = compose([f"out_dir={folder}/out", f"data_dir={folder}/data", *overrides])
    return make_trials(composed.points, composed.execution)[0]


@given(st.lists(st.integers(0, 30), max_size=5), st.floats(0.01, 0.99), st.integers(0, 9))
def test_each_class_gives_its_share_and_keeps_an_image(counts, share, seed):
    counts = [*counts, 2]
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts))
    whole = Images(np.arange(len(labels)), labels, tuple(map(str, range(len(counts)))))
    train, held = hold_out_validation("set", whole, share, seed)
    assert sorted([*train.pixels, *held.pixels]) == list(whole.pixels)
    assert (labels[held.pixels] == held.labels).all()
    for label, count in enumerate(counts):
        taken = (held.labels == label).sum()
        assert (0 < taken < count and abs(taken - share * count) < 1) if count > 1 else not taken


def test_a_share_comes_from_the_training_images_alone(prepare):
    whole, test = map(contents, prepare(name="digits"))
    assert prepare.validation is None
    assert "digits trains on the images that come with scikit-learn" in prepare.notes
    train, same_test = map(contents, prepare(name="digits", validation=0.1))
    held = contents(prepare.validation)
    assert (sorted(train + held), same_test) == (whole, test)
    assert set(Counter(name for name, _ in held).values()) == {14, 15}
    assert "digits validates on 10% of each class, held out from training (seed 0)" in prepare.notes


def test_the_split_seed_picks_the_images_and_the_run_seed_does_not(tmp_path):
    grow(tmp_path / "own", train=ROWS["train"], test=ROWS["test"])
    own = ("dataset=custom", f"dataset.path={tmp_path}/own", "validation=0.25")
    trials = plan(tmp_path, *own, "seed=0,1", "dataset.split_seed=0,1")
    assert sorted(Counter(each.validation for each in trials).values()) == [2, 2]
    assert len({(each.run.settings.seed, each.validation) for each in trials}) == 4


def test_a_val_folder_validates_and_leaves_the_other_splits_as_they_were(prepare, tmp_path):
    own = grow(tmp_path / "own")
    prepare(**own)
    assert contents(prepare.validation) == truth(ROWS["val"])
    assert "own validates on own/val" in prepare.notes
    described = prepare.described
    for off in (0, False):
        prepare(**own, validation=off)
        assert (prepare.validation, prepare.described) == (None, described)
        assert "own/val is not used for validation, since validation=0." in prepare.notes
    train, _ = prepare(**own, validation=0.25)
    assert sorted(contents(train) + contents(prepare.validation)) == truth(ROWS["train"])
    assert "own/val is not used for validation, since validation=0.25." in prepare.notes


def test_a_val_folder_that_is_tested_on_does_not_validate(prepare, tmp_path):
    own = grow(tmp_path / "own")
    _, test = prepare(**own, test_path=tmp_path / "own/val")
    assert (contents(test), prepare.validation) == (truth(ROWS["val"]), None)
    shutil.rmtree(tmp_path / "own/test")
    _, test = prepare(**own)
    assert (contents(test), prepare.validation) == (truth(ROWS["val"]), None)
    with pytest.raises(UserError, match=r"add validation=0\.1"):
        prepare(**own, validation_ood=["photos"])
    train, test = prepare(**own, validation=0.25)
    assert contents(test) == truth(ROWS["val"])
    assert sorted(contents(train) + contents(prepare.validation)) == truth(ROWS["train"])


def test_tables_archives_and_stated_paths_bring_validation_splits(prepare, tmp_path):
    lines = {split: [] for split in ROWS}
    for split, rows in ROWS.items():
        np.savez(tmp_path / f"data/pets_{split}.npz", x=DIGITS[rows], y=DIGIT_LABELS[rows])
        for row in rows:
            save(tmp_path / f"own/images/{row}.png", DIGITS[row])
            lines[split].append(f"{row}.png,{DIGIT_LABELS[row]}")
        (tmp_path / f"own/{split}.csv").write_text("\n".join(lines[split]))
    together = [f"{line},{split}" for split in ROWS for line in lines[split]]
    (tmp_path / "own/all.csv").write_text("\n".join(["image,label,split", *together]))
    grow(tmp_path / "odd", a=ROWS["train"], b=ROWS["test"], c=ROWS["val"])
    odd = {"test_path": tmp_path / "odd/b", "validation_path": tmp_path / "odd/c"}
    for dataset in (
        {"path": tmp_path / "own/train.csv"},
        {"path": tmp_path / "own/all.csv"},
        {"path": tmp_path / "data/pets_train.npz"},
        {"name": "pets"},
        {"path": tmp_path / "odd/a", **odd},
    ):
        found = [*prepare(size=8, **dataset), prepare.validation]
        assert list(map(contents, found)) == list(map(truth, ROWS.values())), dataset


def test_a_class_with_one_image_stays_in_training(prepare, tmp_path):
    own = grow(tmp_path / "own", train=range(19), test=ROWS["test"])
    train, _ = prepare(**own, validation=0.1)
    assert (sorted(train.labels), sorted(prepare.validation.labels)) == ([*range(10)], [*range(9)])
    assert "own has no validation image of 9, for want of two training images" in prepare.notes
    with pytest.raises(UserError, match="no class has two training images"):
        prepare(**grow(tmp_path / "few", train=range(10), test=ROWS["test"]), validation=0.1)


def test_repeats_are_counted_and_the_same_set_is_refused(prepare, tmp_path):
    own = grow(
        tmp_path / "own", train=range(40), test=range(40, 60), val=[0, 1, 40, *range(60, 70)]
    )
    np.savez(tmp_path / "near.npz", images=DIGITS[69:90])
    np.savez(tmp_path / "far.npz", images=DIGITS[88:100])
    prepare([tmp_path / "far.npz"], **own, validation_ood=[tmp_path / "near.npz"])
    assert "of 13 images, 2 repeat training images and 1 repeat test images" in prepare.notes
    assert "near: of 21 images, 1 repeat own validation images" in prepare.notes
    assert (
        "near in validation_ood: of 21 images, 2 repeat images of the OOD set far" in prepare.notes
    )
    shutil.copy(tmp_path / "far.npz", tmp_path / "copy.npz")
    for ood, tuning in (("far.npz", "copy.npz"), ("own/val", "far.npz"), ("far.npz", "own/test")):
        with pytest.raises(UserError, match="nearly all within the other"):
            prepare([tmp_path / ood], **own, validation_ood=[tmp_path / tuning])
    same = grow(tmp_path / "same", **ROWS | {"val": ROWS["test"]})
    with pytest.raises(UserError, match=r"20 repeat test images(?s:.*)give validation=0"):
        prepare(**same)
    with pytest.raises(UserError, match="nearly all within the other"):
        prepare(**grow(tmp_path / "inner", train=range(40), test=range(20)), validation=0.5)


def test_a_faulty_val_folder_says_how_to_do_without_it(prepare, tmp_path):
    own = grow(tmp_path / "own")
    save(tmp_path / "own/val/stranger/0.png", COLOUR[0])
    with pytest.raises(UserError, match=r"stranger(?s:.*)give validation=0"):
        prepare(**own)
    assert contents(prepare(**own, validation=0)[0]) == truth(ROWS["train"])


def test_validation_images_take_the_depth_of_training_and_have_no_say_in_it(prepare, tmp_path):
    for split, rows in ROWS.items():
        deep = DIGITS[rows].astype(np.uint16) << (2 if split == "val" else 4)
        save_class_folders(tmp_path / "own" / split, deep, DIGIT_LABELS[rows])
    prepare(path=tmp_path / "own", size=8)
    assert prepare.validation.pixels.max() == 255 >> 2
    save(tmp_path / "own/val/0/bright.png", DIGITS[0].astype(np.uint16) << 8)
    with pytest.raises(UserError, match="exceeds the training set's depth of 12 bits"):
        prepare(path=tmp_path / "own", size=8)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("validation=1", "validation=1: must be less than 1"),
        ("validation=-0.1", "validation=-0.1: must be greater"),
        ("validation=true", "must be a share such as 0.1"),
        ("validation=pets/val", "dataset.validation_path"),
        ("validation_ood=[photos]", "add validation=0.1"),
        ("validation=0.1 validation_ood=[svhn]", "svhn is in validation_ood and in ood"),
        ("validation=0.1 ood=[{0}] validation_ood=[{0}/.]", "is in validation_ood and in ood"),
        ("validation=0.1 validation_ood=[fotos]", "Did you mean photos"),
    ],
)
def test_mistakes_are_refused_without_the_data(tmp_path, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        plan(tmp_path, "dataset=cifar10", "dry_run=true", *overrides.format(tmp_path).split())


def test_a_dry_run_stands_in_for_absent_sets_and_counts_their_cost(tmp_path):
    asked = ("validation=0.1", "validation_ood=[photos,digits]", "epochs=3", "ood=[]")
    [planned] = plan(tmp_path, "dataset=cifar10", "dry_run=true", "noise_levels=[]", *asked)
    assert [each.count for each in planned.image_sets] == [45_000, 10_000, 5_000, 520, 1_797]
    assert not any(each.subset_of for each in planned.image_sets)
    swept = plan(tmp_path, "dataset=cifar10", "dry_run=true", "validation=0,0.2")
    assert [each.run.train.count for each in swept] == [50_000, 40_000]
    one = cost.forward_flops(planned.run)
    assert (cost.curve_flops(planned), cost.evaluation_flops(planned)) == (
        15_000 * one,
        62_317 * one,
    )


def count_validation(model, sets):
    return sum(len(labels) for _, labels in sets.validation) if sets.validation else -1


def test_figures_and_thresholds_come_from_the_validation_images():
    rows = {"aa": slice(150), "bb": slice(150, 210), "cc": slice(210, 310), "dd": slice(310, 350)}
    data = {key: on_device(digits(at)) for key, at in rows.items()}
    data["dd"].pixels.bitwise_not_()
    data["ee"] = on_device(Images.unlabelled(COLOUR.copy()))
    held, tuning, judged = (
        image_set(name, split, fingerprint=key)
        for name, split, key in (("v", "validation", "cc"), ("t", "ood", "dd"), ("j", "ood", "ee"))
    )
    plain = trial(ood=(judged,), detectors=(component("detector", "knn"),))
    count = ChosenMeasurement(name="count", target=f"{__name__}.count_validation")
    without = plain.evaluations[0].but(chosen=(count,))
    asked = without.but(validation=held, validation_ood=(tuning,))
    model = finish(Trainer(plain.run.settings, data["aa"], Acceleration())).model

    def measure(evaluation, stored):
        list(
            Evaluator(model, plain.run, evaluation, stored, lambda s: data[s.fingerprint]).measure()
        )
        return evaluation.figures(stored)

    stored = {}
    before, figures = measure(without, stored), measure(asked, stored)
    assert figures == measure(asked, {})
    assert (before.pop("count"), figures["count"]) == (-1, 100)
    assert before.items() <= figures.items()
    assert {name for name in figures if "@" not in name} == asked.scales().keys()
    assert "validation_aupr_knn@t" in figures
    assert not asked.scales()["validation_fpr95_knn"].higher_is_better

    with torch.no_grad():
        test, inside, outside = (model(to_input(data[key].pixels)) for key in ("bb", "cc", "dd"))
    right = (inside.argmax(dim=1) == data["cc"].labels).sum().item()
    assert figures["validation_accuracy"] == right / 100
    energies = torch.cat([inside, outside]).double().logsumexp(dim=1)
    auroc = roc_auc_score([1] * 100 + [0] * 40, energies)
    assert figures["validation_auroc_energy"] == pytest.approx(auroc)
    for evaluation, logits, rank in ((asked, inside, 5), (without, test, 3)):
        threshold = stored[evaluation.threshold_key(asked.scores[1])]["threshold"]
        assert threshold == pytest.approx(logits.logsumexp(dim=1).sort().values[rank].item())


CALLS = []


class Restless(nn.Module):
    """Each call, in either mode, changes all that its later calls in training depend on."""

    def __init__(self, num_classes):
        super().__init__()
        self.frozen, self.norm = nn.BatchNorm1d(192).eval(), nn.BatchNorm1d(192)
        self.head, self.seen, self.scale = nn.Linear(192, num_classes), 0, np.ones(1)
        self.generator = torch.Generator().manual_seed(0)
        self.register_buffer("level", torch.zeros(()))
        CALLS.clear()

    def forward(self, images):
        CALLS.append(len(images))
        self.seen += 1
        self.scale *= 0.99
        self.level += 0.01
        self.head.weight.data *= 0.999
        if not self.training:
            self.judged = True
        noise = torch.rand(192, generator=self.generator) + torch.rand(192)
        gain = (
            self.level + self.scale[0] + 0.01 * (self.seen + len(CALLS) + hasattr(self, "judged"))
        )
        return self.head(self.norm(self.frozen(images.flatten(1))) + 0.1 * noise) * gain


@pytest.mark.parametrize(
    "model", [{"name": "wrn40", "width": 1}, {"_target_": f"{__name__}.Restless"}]
)
def test_the_curve_leaves_training_as_it_was(model):
    settings, data = training("conditional_ce", model, epochs=3), on_device(digits(slice(96)))
    plain = finish(Trainer(settings, data, Acceleration()))
    watched = finish(Trainer(settings, data, Acceleration(), on_device(digits(slice(96, 130)))))
    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    modes = [[each.training for each in trainer.model.modules()] for trainer in (plain, watched)]
    assert modes[0] == modes[1]
    curves = watched.curves()
    assert len(curves.pop("validation_accuracy")) == 3
    assert curves == plain.curves()


class Remembers(nn.Linear):
    """Like timm's LeViT and TinyViT, it keeps what it derives from its weights until `train()`."""

    def __init__(self, num_classes):
        super().__init__(192, num_classes)
        self.kept = None

    def train(self, mode=True):
        self.kept = None if mode else self.kept
        return super().train(mode)

    def forward(self, images):
        if not self.training and self.kept is None:
            self.kept = self.weight.detach().clone()
        return images.flatten(1) @ (self.weight if self.training else self.kept).T


def test_a_network_is_told_when_training_goes_on():
    network, images = Remembers(10), torch.ones(1, 3, 8, 8)
    for weight in (1, 2):
        nn.init.constant_(network.weight, weight)
        with evaluating(network):
            assert network(images)[0, 0] == 192 * weight


def test_each_point_is_the_accuracy_at_the_end_of_its_epoch():
    settings, held = (
        training("conditional_ce", epochs=3, lr=0.05),
        on_device(digits(slice(150, 450))),
    )
    trainer, shares = Trainer(settings, on_device(digits()), Acceleration(), held), []
    copy = build_model(settings.model, 10, 0, (8, 8)).eval()
    while not trainer.done:
        trainer.advance()
        if trainer.epochs_done > len(shares):
            copy.load_state_dict(trainer.model.state_dict())
            right = copy(to_input(held.pixels)).argmax(dim=1) == held.labels
            shares.append(right.sum().item() / 300)
    assert trainer.curves()["validation_accuracy"] == pytest.approx(shares)
    assert len(set(shares)) > 1


@pytest.mark.filterwarnings("ignore:.*to a meta parameter")
def test_the_curve_is_the_same_on_another_device_and_never_waits_for_it():
    def curve(device):
        data, held = (on_device(digits(rows), device) for rows in (slice(64), slice(64, 100)))
        return finish(Trainer(training("conditional_ce"), data, Acceleration(), held)).curves()

    with second_device():
        there = curve(DEVICE)
    assert there["validation_accuracy"] == curve("cpu")["validation_accuracy"]
    # Nothing on the meta device can be read.
    assert accuracy(nn.Flatten(), on_device(digits(), "meta"), 8).is_meta


def test_an_overflow_counts_as_wrong():
    held = on_device(digits(slice(20)))
    logits = nn.functional.one_hot(held.labels).float()
    logits[0, 0], logits[1, 1] = math.inf, math.nan
    assert accuracy(lambda images: logits, held, 64) == 0.9


def test_a_curve_never_mixes_two_validation_sets(tmp_path, make_trial):
    plain, out = make_trial(loss="conditional_ce"), tmp_path / "out"

    def validated_on(rows):
        [held] = Cache(tmp_path / "cache").get("digits", rows, lambda: {"validation": digits(rows)})
        return plain.but(evaluations=(plain.evaluations[0].but(validation=held),))

    first, second = validated_on(slice(400, 450)), validated_on(slice(450, 500))
    calls = iter(range(1000))
    assert run_here(out, [first], stopping=lambda: next(calls) > 6) == {plain.name: "stopped"}
    run_here(out, [second])
    record = RunFolder.of(out, plain.name).read_record()
    unknown, last = record.curves["validation_accuracy"]
    assert math.isnan(unknown)
    assert last == record.metrics["validation_accuracy"]


def test_a_killed_run_ends_the_same_and_outliers_are_added_without_training(project):
    sweep = (*TINY, "epochs=12", "validation=0.1", "threads=1", "ood=[]")
    output = project.call(*sweep, "out_dir=calm")
    assert re.search(r"train +val +test", output)
    process = project.start(*sweep, "checkpoint_seconds=0")

    def epochs_saved():
        for path in project.files("checkpoint.safetensors"):
            content = path.read_bytes()
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            return len(json.loads(header["__metadata__"]["note"])["epoch_ends"])
        return 0

    wait_for(epochs_saved)
    project.end_processes()
    assert process.returncode == -9
    assert 0 < epochs_saved() < 12
    output = project.run(*sweep)
    assert "starts again" not in output
    assert project.numbers() == project.numbers("calm")

    [before], [weights] = project.records().values(), project.files("weights.safetensors")
    written = weights.stat().st_mtime_ns
    assert "val AUROC" in project.call(*sweep, "validation_ood=[photos]")
    [after] = project.records().values()
    assert (weights.stat().st_mtime_ns, after["curves"]) == (written, before["curves"])
    assert len(after["curves"]["validation_accuracy"]) == 12
    assert after["metrics"].keys() - before["metrics"].keys() == {
        f"validation_{metric}_{score}"
        for metric in ("auroc", "fpr95", "aupr")
        for score in ("softmax", "energy", "max_energy")
    }
