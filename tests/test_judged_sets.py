"""Groups and test splits of OOD sets, the sets that come as archives, shifted sets and priors."""

import hashlib
import http.server
import shutil
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_ood.dataset import img
from torchvision import datasets, transforms

import mpt_sweep
from harness import save_class_folders
from mpt_sweep import cost
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.prepare import Preparer
from mpt_sweep.errors import UserError
from mpt_sweep.planning.compose import compose
from mpt_sweep.planning.sets import prepare_sets, prior_set
from mpt_sweep.specs.catalogue import OUTLIER_SETS
from mpt_sweep.specs.evaluations import Evaluation
from mpt_sweep.store.plans import save_plan
from preparing import COLOUR, DIGIT_LABELS, DIGITS, GREY, LABELS, contents, expected, save
from samples import planned, run_here

NOISE = np.random.default_rng(0).integers(256, size=(40, 6, 6), dtype=np.uint8)
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with digits in own.npz, and noise as `mnist` and as `svhn`."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    np.savez("own.npz", images=DIGITS[100:400], labels=DIGIT_LABELS[100:400])
    for at, name in enumerate(("mnist_train", "mnist_test", "svhn_train", "svhn_test")):
        np.savez(f"data/{name}.npz", images=NOISE[10 * at : 10 * at + 10 - at])
    return tmp_path


OWN = ("dataset=custom", "dataset.path=own.npz", "model=small", "noise_levels=[]")


def sets_of(*overrides, prior=None):
    composed = compose(
        [*OWN[2:], *overrides] if "dataset=cifar10" in overrides else [*OWN, *overrides]
    )
    preparer = Preparer(Cache(Path("cache"), composed.execution.dry_run))
    sets = prepare_sets(request := composed.points[0].data, preparer)
    return prior_set(request, sets, prior, preparer) if prior else sets


def load(images):
    return Cache(Path("cache")).load(images)


def corruptions(folder, names, rows=slice(60)):
    """As CIFAR-10-C is published: five severities in each file, and their labels once."""
    folder.mkdir(parents=True)
    np.save(folder / "labels.npy", np.tile(DIGIT_LABELS[rows], 5).astype(np.uint8))
    for at, name in enumerate(names):
        levels = [
            np.roll(DIGITS[rows], level // 2, axis=1 + at % 2) // (1 + at) for level in range(5)
        ]
        np.save(folder / f"{name}.npy", np.stack([np.concatenate(levels)] * 3, axis=-1))


def test_groups_shifted_sets_and_files_from_the_command_to_the_table(here):
    corruptions(here / "digits-C", ["fog", "snow", "spatter"])
    save_class_folders(here / "scans", GREY[:30], LABELS[:30])
    for at in range(3):
        save(here / f"2027_01/{at}.png", 255 - GREY[at])
    asked = (
        "ood={near:[2027_01],far:[mnist,svhn]}",
        "shifted=[digits-C,scans]",
        "keep_scores=true",
    )
    trials = planned(here, *OWN, "epochs=12", "loss=cross_entropy", "lr=0.05", *asked)
    save_plan(here / "results", trials)
    run_here(here / "results", trials)
    row = mpt_sweep.load_runs("results").iloc[0]

    assert row["ood_groups"] == "near:2027_01 far:mnist+svhn"
    for figure in ("auroc_energy", "fpr95_softmax"):
        near, mnist, svhn = (row[f"{figure}@{name}"] for name in ("2027_01", "mnist", "svhn"))
        means = [row[figure + part] for part in ("@near", "@far", "")]
        assert means == pytest.approx([near, (mnist + svhn) / 2, (near + mnist + svhn) / 3])

    model = mpt_sweep.load_model(row["folder"])

    def right(pixels, labels):
        with torch.no_grad():
            return model(model.preprocess(pixels)).argmax(dim=1).numpy() == labels

    fog, snow, spatter = (
        right(np.load(f"digits-C/{name}.npy"), np.tile(LABELS, 5)).reshape(5, 60).mean(axis=1)
        for name in ("fog", "snow", "spatter")
    )
    scans, corrupted = right(GREY[:30], LABELS[:30]).mean(), np.mean([fog, snow])
    assert len({fog[0], fog[4], snow[4]}) == 3
    wanted = {
        "": (scans + corrupted) / 2,
        "@scans": scans,
        "@digits-C": corrupted,
        "@digits-C/fog": fog.mean(),
        "@digits-C/spatter": spatter.mean(),
        "@digits-C/snow/severity3": snow[2],
        "@digits-C/severity5": (fog[4] + snow[4]) / 2,
    }
    assert {part: row[f"shifted_accuracy{part}"] for part in wanted} == pytest.approx(wanted)

    scores = mpt_sweep.load_scores(row["folder"], "cache").dropna(subset="file")
    assert scores["file"].tolist() == [str(here / f"2027_01/{at}.png") for at in range(3)]


def test_groups_and_lists_replace_each_other(here):
    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/groups.yaml").write_text("# @package _global_\nood: {a: [1.10], b: svhn}")

    def asked(*overrides):
        points = compose(["--config-dir", "own", "experiment=groups", *overrides]).points
        return [(each.data.ood_sets, dict(each.data.ood_groups)) for each in points]

    assert asked() == [(("1.10", "svhn"), {"a": ("1.10",), "b": ("svhn",)})]
    assert asked("ood=[mnist],{c:[x,1.10]},[y,{d:x}]") == [
        (("mnist",), {}),
        (("x", "1.10"), {"c": ("x", "1.10")}),
        (("y", "x"), {"d": ("x",)}),
    ]


def test_held_out_images_keep_their_files(here):
    save_class_folders(here / "scans", GREY, LABELS)
    test = sets_of("dataset.path=scans", "dataset.size=8").splits.test
    from_files = [np.asarray(Image.open(path)) for path in Cache(here / "cache").image_files(test)]
    assert np.array_equal(from_files, load(test).pixels[..., 0])


@pytest.mark.parametrize("layout", ["folders", "splits", "table", "npz", "npy"])
def test_shifted_classes_are_matched_by_name(here, layout):
    np.savez("own.npz", images=DIGITS[100:400], labels=DIGIT_LABELS[100:400] + 1, classes=WORDS)
    rows = np.flatnonzero(LABELS > 6)
    names, path = [WORDS[label] for label in LABELS[rows]], "new"
    save_class_folders(
        here / ("new/test" if layout == "splits" else "new"), GREY[rows], LABELS[rows], WORDS
    )
    if layout == "splits":
        save_class_folders(here / "new/train", GREY[:9], LABELS[:9], WORDS)
    elif layout == "table":
        lines = [f"{file},{file.parent.name}\n" for file in Path("new").glob("*/*")]
        Path(path := "new.csv").write_text("".join(["file,label\n", *lines]))
    elif layout == "npz":
        np.savez(
            path := "new.npz", images=GREY[rows], labels=9 - LABELS[rows], classes=WORDS[:6:-1]
        )
    elif layout == "npy":  # bare numbers count as the training labels do
        np.save(path := "images.npy", GREY[rows])
        np.save("labels.npy", LABELS[rows] + 1)
    (shifted,) = sets_of(f"shifted=[{path}]").shifted
    assert (shifted.severities, contents(load(*shifted.parts))) == (1, expected(rows, names))


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("shifted=[words]", "label eight is out of range, not being one of the training"),
        ("shifted=[words/two]", "has no labelled images"),
        ("shifted=[own.npz]", "repeat own training images"),
        ("shifted=[nowhere]", "shifted: nowhere does not exist"),
        ("shifted=[short]", r"300 images, but labels has shape \(60,\)"),
        ("ood={mnist:[svhn],far:[mnist]}", "mnist is the name of a group and of a set"),
        ("ood={near:[]}", "the group near needs a list of sets"),
        ("ood=[texture]", "Did you mean textures"),
    ],
)
def test_bad_sets_are_refused_with_their_cause(here, override, cause):
    save_class_folders(here / "words", GREY[:10], LABELS[:10], WORDS)
    corruptions(here / "short", ["fog"])
    np.save("short/labels.npy", LABELS)
    with pytest.raises(UserError, match=cause):
        planned(here, *OWN, override)


def test_only_the_test_images_of_each_ood_set(here):
    for split, rows in (("train", slice(4)), ("test", slice(4, 7))):
        save_class_folders(here / "tree" / split, 255 - GREY[rows], LABELS[rows])
    np.savez("both.npz", x_train=GREY[:5] // 2, x_test=GREY[5:7] // 2)
    ood = "ood=[mnist,tree,both.npz,photos]"
    whole, tests = (sets_of(ood, f"ood_split={split}").ood for split in ("all", "test"))
    assert [(s.count, s.subset_of) for s in whole] == [
        (7, None),
        (19, 70_000),
        (520, None),
        (7, None),
    ]
    assert [(s.count, s.subset_of) for s in tests] == [
        (2, None),
        (9, 10_000),
        (520, None),
        (3, None),
    ]
    (trial,) = planned(here, *OWN, ood, "ood_split=test")
    assert Evaluation.model_validate_json(trial.evaluations[0].model_dump_json()).ood == tests


def test_a_dry_run_counts_what_it_cannot_read(here):
    corruptions(here / "digits-C", ["fog", "snow"])
    absent = ("dataset=cifar10", "dry_run=true", "ood={far:[kmnist,textures]}", "ood_split=test")
    (plain,), (shifted,) = (planned(here, *absent, *more) for more in ([], ["shifted=[digits-C]"]))
    assert [(s.count, s.subset_of) for s in plain.evaluations[0].ood] == [
        (10_000, None),
        (5640, None),
    ]
    extra = cost.evaluation_flops(shifted) - cost.evaluation_flops(plain)
    assert extra == 600 * cost.forward_flops(plain.run)
    assert str(sets_of(*absent, prior="tiny_imagenet")) == "tiny_imagenet train: 100,000 images"
    with pytest.raises(UserError, match="is the set kmnist in ood"):
        sets_of(*absent, prior="kmnist")


def test_a_prior_is_the_training_split_whatever_the_evaluation(here):
    prior = sets_of("ood=[mnist]", prior="svhn")
    assert (prior.count, prior.size, prior.subset_of) == (8, (8, 8), 73_257)
    assert sets_of("ood=[mnist]", "ood_fit=pad", "ood_split=test", prior="svhn") == prior


def test_a_prior_loses_the_images_that_the_data_has_too(here):
    np.savez("mixed.npz", images=DIGITS[[0, 100, 1, 399, 2]])
    prior = sets_of("ood=[]", prior="mixed.npz")
    assert contents(Cache(here / "cache").load(prior)) == expected([0, 1, 2])


@pytest.mark.parametrize(
    ("overrides", "prior", "cause"),
    [
        ("ood=[mnist] ood_split=test", "mnist", "is the set mnist in ood"),
        ("validation=0.1 validation_ood=[svhn]", "data/svhn_train.npz", "svhn in validation_ood"),
        ("ood=[link.npz]", "one.npz", "is the set link.npz in ood"),
        ("ood=[mnist]", "one.npz", "1 of its 9 images are also images of the judged set mnist"),
        ("ood=[mnist] ood_fit=pad", "one.npz", "1 of its 9 .* judged set mnist"),
        ("ood=[mnist] ood_split=test", "one.npz", "1 of its 9 .* judged set mnist"),
        ("shifted=[digits-C]", "first.npz", "5 of its 5 .* judged set digits-C"),
        ("ood=[]", "digits", "the prior digits: of 1,797 images, 240 repeat own training"),
    ],
)
def test_a_prior_that_is_also_judged_is_refused(here, overrides, prior, cause):
    np.savez("one.npz", images=NOISE[[0, *range(20, 28)]])
    np.savez("first.npz", images=GREY[:5])
    Path("link.npz").symlink_to("one.npz")
    corruptions(here / "digits-C", ["fog"])
    with pytest.raises(UserError, match=cause):
        sets_of(*overrides.split(), prior=prior)


def test_the_archives_are_those_that_the_libraries_download():
    kinds = {"textures": img.Textures, "lsun_crop": img.LSUNCrop, "lsun_resize": img.LSUNResize}
    for name, kind in (kinds | {"tiny_imagenet": img.TinyImageNet}).items():
        ours = OUTLIER_SETS[name]
        assert (ours.url, ours.md5, ours.archive) == (kind.url, kind.tgz_md5, kind.filename)
        assert name not in kinds or Path(ours.folder, ours.splits["test"][0]) == Path(
            kind.base_folder
        )
    ours, (file, md5) = OUTLIER_SETS["places365"], datasets.Places365._IMAGES_META["val", True]
    assert (ours.url, ours.md5, ours.archive) == (datasets.Places365._BASE_URL + file, md5, file)


# A file of each split, where the published archive has it.
ARCHIVED = {
    "textures": ["dtd/images/banded/banded_0002.jpg"],
    "places365": ["val_256/Places365_val_00000001.jpg"],
    "lsun_crop": ["LSUN/test/0.png"],
    "lsun_resize": ["LSUN_resize/LSUN_resize/0.jpg"],
    "tiny_imagenet": [
        "tiny-imagenet-200/train/n01443537/images/n01443537_0.JPEG",
        "tiny-imagenet-200/val/images/val_0.JPEG",
    ],
}


@pytest.fixture
def served(here, monkeypatch):
    """Serves a small archive of each set on loopback, in the publishers' place."""
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=here / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for at, (name, files) in enumerate(ARCHIVED.items()):
            for number, file in enumerate(files):
                pixels = COLOUR[10 * number + at].repeat(4 if name == "textures" else 2, axis=1)
                save(here / "made" / file, pixels.repeat(2, axis=0))
            known = OUTLIER_SETS[name]
            form = {"gz": "gztar"}.get(suffix := known.archive.rpartition(".")[2], suffix)
            archive = Path(shutil.make_archive(here / "served" / name, form, "made", known.folder))
            url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
            md5 = hashlib.md5(archive.read_bytes()).hexdigest()
            monkeypatch.setitem(OUTLIER_SETS, name, replace(known, url=url, md5=md5))
        yield here / "served"
        server.shutdown()


def test_each_archive_is_downloaded_once_and_read_as_published(served):
    ood = f"ood=[{','.join(ARCHIVED)}]"
    found = {images.name: images for images in sets_of(ood).ood}
    as_in_mood = transforms.Compose([transforms.Resize(8), transforms.CenterCrop(8)])
    for name, files in ARCHIVED.items():
        wanted = [np.asarray(as_in_mood(Image.open(f"made/{file}"))) for file in files]
        assert np.array_equal(load(found[name]).pixels, wanted), name
    assert (found["textures"].subset_of, found["tiny_imagenet"].subset_of) == (5640, 110_000)
    shutil.rmtree(served)
    shutil.rmtree("data/LSUN")  # its archive is still there
    Path("data/dtd").rename("dtd")
    shutil.move("dtd", "data/dtd/dtd")  # as torchvision keeps it
    assert list(sets_of(ood).ood) == list(found.values())


def test_a_failed_download_leaves_no_set_and_a_users_own_comes_first(served):
    (served / "lsun_crop.tar.gz").write_bytes(b"<html>")
    with pytest.raises(UserError, match=r"lsun_crop is missing: put the folder LSUN, .* failed"):
        sets_of("ood=[lsun_crop]")
    assert not Path("data/LSUN").exists()
    np.savez("data/lsun_crop_test.npz", images=NOISE[:4])
    Path("made/val_256").rename("textures")
    assert [images.count for images in sets_of("ood=[lsun_crop,textures]").ood] == [4, 1]
    assert not Path("data/dtd").exists()
