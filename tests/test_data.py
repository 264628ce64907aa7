import gzip
import hashlib
import http.server
import io
import pickle
import re
import shutil
import struct
import threading
import unicodedata
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

from harness import save_class_folders
from mpt_sweep.data import decoding, images, named
from mpt_sweep.errors import UserError
from preparing import COLOUR, DIGITS, GREY, LABELS, contents, expected


def test_folders_give_the_same_arrays_as_an_npz(prepare, tmp_path):
    for split, rows in (("train", slice(40)), ("test", slice(40, 60))):
        np.savez(tmp_path / f"own_{split}.npz", images=COLOUR[rows], labels=LABELS[rows])
        save_class_folders(tmp_path / "own" / split, COLOUR[rows], LABELS[rows])
    for litter in (
        ".DS_Store",
        "train/.DS_Store",
        "train/3/._0003.png",
        "test/1/Thumbs.db",
        "__MACOSX/x.png",
    ):
        (tmp_path / "own" / litter).parent.mkdir(exist_ok=True)
        (tmp_path / "own" / litter).write_text("litter")
    (tmp_path / "own/train/0/0000.png").rename(tmp_path / "own/train/0/a b é.PNG")
    archive = prepare(path=tmp_path / "own_train.npz")
    assert np.array_equal(archive[0].pixels, COLOUR[:40])
    assert list(map(contents, prepare(path=tmp_path / "own", size=8))) == list(
        map(contents, archive)
    )


def test_classes_match_by_name_across_splits(prepare, tmp_path):
    names = ["a", "café", "z"]
    save_class_folders(tmp_path / "own/train", GREY[:3], [0, 1, 2], names)
    save_class_folders(
        tmp_path / "own/val", GREY[3:5], [1, 2], [unicodedata.normalize("NFD", n) for n in names]
    )
    train, test = prepare(path=tmp_path / "own")
    assert (train.class_names, test.labels.tolist()) == (tuple(names), [1, 2])
    save_class_folders(tmp_path / "own/val", GREY[:1], [0], ["stranger"])
    with pytest.raises(UserError, match="stranger"):
        prepare(path=tmp_path / "own")


def test_a_missing_test_split_is_held_out_by_class(prepare, tmp_path):
    labels = np.repeat([0, 1], [50, 10])
    np.savez(tmp_path / "own.npz", images=GREY, labels=labels)
    train, test = prepare(path=tmp_path / "own.npz")
    assert np.bincount(test.labels).tolist() == [10, 2]
    assert len({*contents(train), *contents(test)}) == 60
    assert "held out" in prepare.notes
    assert contents(prepare(path=tmp_path / "own.npz", split_seed=1)[1]) != contents(test)


def test_decoding_happens_once_and_again_when_a_file_changes(prepare, tmp_path, monkeypatch):
    save_class_folders(tmp_path / "own", GREY, LABELS)
    prepare(path=tmp_path / "own")
    before = prepare.described
    with monkeypatch.context() as patched:
        patched.setattr(decoding, "decode_all", None)
        prepare(path=tmp_path / "own")
    Image.fromarray(GREY[9]).save(tmp_path / "own/0/0000.png")
    prepare(path=tmp_path / "own")
    assert prepare.described != before


def test_a_damaged_cache_is_noticed_and_rebuilt(prepare, tmp_path):
    [expected, _] = map(contents, prepare(name="digits"))
    path = tmp_path / "cache" / f"{prepare.described[0].fingerprint}.pixels.npy"
    path.write_bytes(path.read_bytes()[:-4] + b"rot!")
    with pytest.raises(UserError, match="damaged"):
        prepare(name="digits")
    assert contents(prepare(name="digits")[0]) == expected


@pytest.mark.parametrize(
    "pixels",
    [
        COLOUR.transpose(0, 3, 1, 2),
        COLOUR.astype(np.int64),
        COLOUR.astype(np.float32),
        COLOUR / 255,
    ],
)
def test_arrays_that_can_mean_only_one_thing(prepare, tmp_path, pixels):
    np.savez(tmp_path / "a.npz", images=COLOUR, labels=LABELS)
    np.savez(tmp_path / "b.npz", images=pixels, labels=LABELS[:, None].astype(float))
    assert contents(prepare(path=tmp_path / "a.npz")[0]) == contents(
        prepare(path=tmp_path / "b.npz")[0]
    )


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": COLOUR / 127.5 - 1}, "scale is ambiguous"),
        ({"images": (COLOUR / 255) ** 0.7}, "scale is ambiguous"),
        ({"images": COLOUR * np.nan}, "scale is ambiguous"),
        ({"images": COLOUR[:, :3]}, "layout is ambiguous"),
        ({"images": GREY.reshape(60, 64)}, "must be N×H×W"),
        ({"images": np.array([print], object)}, "plain arrays"),
        ({"labels": LABELS + 2}, "out of range"),
        ({"labels": LABELS - 1}, "out of range"),
        ({"labels": LABELS[:5]}, "60 images"),
        ({"labels": LABELS / 2}, "whole numbers"),
    ],
)
def test_bad_arrays_name_the_file_and_the_cause(prepare, tmp_path, arrays, cause):
    np.savez(tmp_path / "own.npz", **{"images": COLOUR, "labels": LABELS} | arrays)
    with pytest.raises(UserError, match=rf"own\.npz.*{cause}"):
        prepare(path=tmp_path / "own.npz")


def test_too_much_is_refused_before_it_is_decoded(prepare, tmp_path, monkeypatch):
    save_class_folders(tmp_path / "own", GREY, LABELS)
    monkeypatch.setattr(images, "MAX_BYTES", 10**6)
    monkeypatch.setattr(decoding, "decode", None)
    with pytest.raises(UserError, match="over the limit"):
        prepare(path=tmp_path / "own", size=100)


def test_ood_images_are_resized_padded_or_kept(prepare, tmp_path):
    np.savez(tmp_path / "data/small_test.npz", images=COLOUR)
    fitted = {
        fit: prepare(["small"], fit, name="digits", size=12)[2].pixels
        for fit in ("resize", "pad", "keep")
    }
    assert np.array_equal(fitted["keep"], COLOUR)
    assert np.array_equal(fitted["pad"], np.pad(COLOUR, [(0, 0), (2, 2), (2, 2), (0, 0)]))
    shrunk = prepare(["small"], "keep", name="digits", size=3)[2].pixels
    for ours, side in ((fitted["resize"], 12), (shrunk, 3)):
        floats = torch.tensor(COLOUR).permute(0, 3, 1, 2).float()
        theirs = torch.nn.functional.interpolate(floats, side, mode="bilinear", antialias=True)
        assert np.abs(ours - theirs.permute(0, 2, 3, 1).numpy()).max() <= 1.01


def test_a_subset_is_marked_and_a_missing_split_named(prepare, tmp_path):
    np.savez(tmp_path / "data/mnist_test.npz", images=DIGITS[60:69], labels=LABELS[:9])
    with pytest.raises(UserError, match=r"mnist_train\.npz is missing"):
        prepare(name="mnist")
    np.savez(tmp_path / "data/mnist_train.npz", images=GREY, labels=LABELS)
    prepare(name="mnist")
    assert [(e.count, e.subset_of) for e in prepare.described] == [(60, 60_000), (9, 10_000)]
    np.savez(tmp_path / "own.npz", images=COLOUR, labels=LABELS)
    prepare(["mnist"], path=tmp_path / "own.npz")
    assert (prepare.described[2].count, prepare.described[2].subset_of) == (69, 70_000)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves a small MNIST on loopback, in torchvision's place."""
    served, resources = tmp_path / "served", []
    served.mkdir()
    for prefix, rows in (("train", slice(40)), ("t10k", slice(40, 60))):
        for kind, array in (
            ("images-idx3", GREY[rows]),
            ("labels-idx1", LABELS[rows].astype(np.uint8)),
        ):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            content, name = gzip.compress(header + array.tobytes()), f"{prefix}-{kind}-ubyte.gz"
            (served / name).write_bytes(content)
            resources.append((name, hashlib.md5(content).hexdigest()))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(datasets.MNIST, "resources", resources)
        yield served
        server.shutdown()


@pytest.mark.parametrize("mode", [0o755, 0o555])
def test_a_set_is_downloaded_once(prepare, tmp_path, mirror, mode):
    (tmp_path / "data").chmod(mode)
    train, test = prepare(name="mnist")
    assert np.array_equal(train.pixels[..., 1], GREY[:40])
    assert np.array_equal(test.labels, LABELS[40:])
    assert (tmp_path / "data/MNIST").exists() == (mode == 0o755)
    for path in mirror.iterdir():
        path.unlink()
    np.savez(tmp_path / "own.npz", images=COLOUR, labels=LABELS)
    assert len(prepare(["mnist"], path=tmp_path / "own.npz")[2].labels) == 60


def test_compressed_mnist_files_are_read_where_they_lie(prepare, tmp_path, mirror):
    raw = tmp_path / "data/MNIST/raw"
    raw.parent.mkdir()
    mirror.rename(raw)
    train, test = prepare(name="mnist")
    assert contents(train) == expected(range(40), list(map(str, LABELS[:40])))
    assert contents(test) == expected(range(40, 60), list(map(str, LABELS[40:])))
    assert {path.suffix for path in raw.iterdir()} == {".gz"}
    (raw / "t10k-images-idx3-ubyte.gz").write_bytes(b"\x1f\x8b")
    with pytest.raises(UserError, match="incomplete or damaged"):
        prepare(name="mnist")


def test_a_failed_download_says_where_to_put_the_set(prepare, tmp_path, mirror):
    next(mirror.iterdir()).unlink()
    with pytest.raises(UserError, match=rf"mnist is missing: put .* in {tmp_path / 'data'}"):
        prepare(name="mnist")


def test_torchvisions_other_layouts(prepare, tmp_path, monkeypatch):
    """Small files in each set's own format, with the checksums of the real ones set aside."""
    every = np.stack([np.asarray(Image.fromarray(i).resize((32, 32))) for i in COLOUR])
    cifar10, cifar100, svhn, stl10 = every[:20], every[20:40], every[40:], every[:20, ::-1]
    data = tmp_path / "data"
    for module in (datasets.cifar, datasets.svhn, datasets.stl10):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    for folder in ("cifar-10-batches-py", "cifar-100-python", "stl10_binary"):
        (data / folder).mkdir()

    def batch(pixels):
        rows = pixels.transpose(0, 3, 1, 2).reshape(10, -1)
        names = {"label_names": [], "fine_label_names": []}
        return pickle.dumps({"data": rows, "labels": list(range(10))} | names)

    for name in ("batches.meta", *(f"data_batch_{n}" for n in range(1, 6))):
        (data / "cifar-10-batches-py" / name).write_bytes(batch(cifar10[:10]))
    (data / "cifar-10-batches-py/test_batch").write_bytes(batch(cifar10[10:]))
    (data / "cifar-100-python/meta").write_bytes(batch(cifar100[:10]))
    for split, rows in (("train", slice(10)), ("test", slice(10, 20))):
        (data / "cifar-100-python" / split).write_bytes(batch(cifar100[rows]))
        matrix = io.BytesIO()
        savemat(matrix, {"X": svhn[rows].transpose(1, 2, 3, 0), "y": np.arange(1, 11)[:, None]})
        (data / f"{split}_32x32.mat").write_bytes(matrix.getvalue())
        large = stl10[rows].repeat(3, axis=1).repeat(3, axis=2)
        (data / f"stl10_binary/{split}_X.bin").write_bytes(large.transpose(0, 3, 2, 1).tobytes())
        (data / f"stl10_binary/{split}_y.bin").write_bytes(bytes(range(1, 11)))
    (data / "stl10_binary/unlabeled_X.bin").touch()

    # One set is still in its archive, in a folder that cannot be written to.
    archive = Path(
        shutil.make_archive(data / "cifar-100-python", "gztar", data, "cifar-100-python")
    )
    shutil.rmtree(data / "cifar-100-python")
    monkeypatch.setattr(datasets.CIFAR100, "tgz_md5", hashlib.md5(archive.read_bytes()).hexdigest())
    monkeypatch.setattr(named, "download", None)
    data.chmod(0o555)

    _, test, *ood = prepare(["svhn", "stl10", "cifar100"], name="cifar10")
    assert np.array_equal(test.pixels, cifar10[10:])
    assert test.class_names[3] == "cat"
    assert np.array_equal(ood[0].pixels, cifar100)
    assert np.abs(ood[1].pixels.astype(int) - stl10).mean() < 4
    assert np.array_equal(ood[2].pixels, svhn)


def test_arrays_named_by_split_with_classes_as_bytes(prepare, tmp_path):
    for split, rows in (("train", slice(40)), ("test", slice(40, 60))):
        arrays = {"images": GREY[rows], "labels": LABELS[rows] % 2, "classes": [b"a", b"b"]}
        np.savez(tmp_path / f"data/{split}.npz", **arrays)
    for path in ("data/train.npz", "data"):
        train, test = prepare(path=tmp_path / path)
        assert (train.class_names, len(test.labels)) == (("a", "b"), 20)
        assert prepare.described[0].name == "data"


ROTATED = list("1234567890")


@pytest.mark.parametrize(
    ("train", "test", "first", "names"),
    [
        ({"classes": ROTATED}, {}, 0, ROTATED),
        ({}, {"classes": ROTATED}, 0, list("0123456789")),
        ({"classes": list("abcdefghij")}, {}, 0, list("abcdefghij")),
        ({}, {}, 1, [str(n) for n in range(1, 11)]),
        ({"classes": list("abcdefghij")}, {}, 1, list("abcdefghij")),
        ({"classes": list("abcdefghij")}, {"classes": list("abcdefghij")}, 1, list("abcdefghij")),
    ],
)
def test_a_label_means_the_same_in_both_splits(prepare, tmp_path, train, test, first, names):
    # The test split lacks the first and last classes, so it alone does not show where they start.
    rows = [row for row in range(40, 60) if 0 < LABELS[row] < 9]
    np.savez(tmp_path / "x_train.npz", images=GREY[:40], labels=LABELS[:40] + first, **train)
    np.savez(tmp_path / "x_test.npz", images=GREY[rows], labels=LABELS[rows] + first, **test)
    found = prepare(path=tmp_path / "x_train.npz")
    assert [each.class_names for each in found] == [tuple(names)] * 2
    assert [each.labels.tolist() for each in found] == [LABELS[:40].tolist(), LABELS[rows].tolist()]


def test_test_labels_that_fit_no_training_class_are_refused(prepare, tmp_path):
    np.savez(tmp_path / "x_test.npz", images=GREY[40:], labels=LABELS[40:])
    for labels in (LABELS[:40] + 1, np.array(list("abcdefghij"))[LABELS[:40]]):
        np.savez(tmp_path / "x_train.npz", images=GREY[:40], labels=labels)
        with pytest.raises(UserError, match=r"x_test\.npz: label \d is out of range"):
            prepare(path=tmp_path / "x_train.npz")


@pytest.mark.parametrize(
    ("images", "labels"),
    [("{}_images", "{}_labels"), ("x_{}", "y_{}"), ("X{}", "Y{}"), ("{}X", "{}Y"), ("{}", None)],
)
def test_all_splits_in_one_npz_or_in_npy_files(prepare, tmp_path, images, labels):
    arrays, truth = {}, []
    for split, rows in (("train", range(30)), ("test", range(30, 50)), ("val", range(50, 60))):
        arrays[images.format(split)] = GREY[rows]
        arrays[(labels or "{}_labels").format(split)] = LABELS[rows, None].astype(np.uint8)
        truth.append(expected(rows, list(map(str, LABELS[rows]))))
    for name, array in arrays.items():
        np.save(tmp_path / f"data/{name}.npy", array)
    paths = [tmp_path / "data", tmp_path / f"data/{images.format('train')}.npy"]
    np.savez(tmp_path / "all.npz", **arrays)
    for path in (*paths, tmp_path / "all.npz"):
        assert list(map(contents, prepare(path=path))) == truth[:2]
        assert re.search(r"tests on \S*test", prepare.notes)
        assert re.search(r"validates on \S*val", prepare.notes)
        assert contents(prepare.validation) == truth[2]
    np.savez(tmp_path / "own.npz", images=COLOUR, labels=LABELS)
    ood = [tmp_path / "all.npz", tmp_path / f"data/{images.format('val')}.npy"]
    found = prepare(ood, path=tmp_path / "own.npz")[2:]
    assert list(map(contents, found)) == [expected(range(60)), expected(range(50, 60))]


def test_a_refusal_does_not_grow_with_the_input(prepare, tmp_path):
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        for number in range(3000):
            archive.writestr(f"pets/{'cat' * 50}/{number}.png", b"")
    np.savez(tmp_path / "many.npz", **{f"{'a' * 200}{n}": np.zeros(1) for n in range(300)})
    for name, cause in (("pets.zip", "unpack it"), ("many.npz", "no array named images")):
        with pytest.raises(UserError, match=cause) as refusal:
            prepare(path=tmp_path / name)
        assert len(str(refusal.value)) < 1000


def test_repeated_images_are_counted(prepare, tmp_path):
    for name, rows in (
        ("x_train", range(40)),
        ("x_test", [0, 1, 1, *range(40, 57)]),
        ("near", [*range(35, 42), *range(100, 120)]),
    ):
        np.savez(tmp_path / f"{name}.npz", images=DIGITS[rows], labels=np.array(rows) % 2)
    prepare([tmp_path / "near.npz", "photos"], path=tmp_path / "x_train.npz")
    assert [line for line in prepare.notes.splitlines() if "repeat" in line] == [
        "x test: of 20 images, 3 repeat training images. They count in the results.",
        "the OOD set near: of 27 images, 5 repeat x training images and 2 repeat x test images. "
        "They count in the results.",
    ]


@pytest.mark.parametrize("rows", [range(39, -1, -1), range(5), range(400), [*range(30), 99]])
def test_the_same_set_a_part_of_it_or_more_is_refused(prepare, tmp_path, rows):
    np.savez(tmp_path / "own.npz", images=GREY[:40], labels=LABELS[:40])
    np.savez(tmp_path / "other.npz", images=DIGITS[rows], labels=np.array(rows) % 10)
    for use in ({"test_path": tmp_path / "other.npz"}, {"ood": [tmp_path / "other.npz"]}):
        with pytest.raises(UserError, match="nearly all within the other"):
            prepare(path=tmp_path / "own.npz", **use)


def test_copies_within_one_set_are_counted_but_not_refused(prepare, tmp_path):
    np.savez(tmp_path / "own.npz", images=GREY[[0, 1] * 10], labels=[0, 1] * 10)
    prepare(path=tmp_path / "own.npz")
    assert "of 4 images, 4 repeat training images" in prepare.notes
