import gzip
import hashlib
import http.server
import io
import pickle
import struct
import threading
import unicodedata
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

from harness import digit_images, save_class_folders
from mpt_sweep.data import files, images
from mpt_sweep.data.cache import Cache
from mpt_sweep.data.images import Shape
from mpt_sweep.data.prepare import Preparer
from mpt_sweep.errors import UserError
from mpt_sweep.specs.requests import DataRequest

GREY, LABELS = (array[:60] for array in digit_images())
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], axis=-1)


@pytest.fixture
def prepare(tmp_path):
    def run(ood=(), ood_fit="resize", **dataset):
        request = DataRequest(
            data_dir=tmp_path / "data",
            dataset=dataset,
            ood=ood,
            extra_ood=(),
            ood_fit=ood_fit,
            noise_levels=(),
        )
        preparer = Preparer(Cache(tmp_path / "cache"))
        train, test = preparer.train_and_test(request)
        run.described = [train, test, *preparer.ood(request, train)]
        run.notes = preparer.notes
        return [preparer.cache.load(each) for each in run.described]

    (tmp_path / "data").mkdir()
    return run


def contents(loaded):
    return sorted(zip(loaded.labels.tolist(), map(np.ndarray.tobytes, loaded.pixels), strict=True))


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
        tmp_path / "own/val", GREY[:2], [1, 2], [unicodedata.normalize("NFD", n) for n in names]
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
    assert "held out" in prepare.notes[-1]
    assert contents(prepare(path=tmp_path / "own.npz", split_seed=1)[1]) != contents(test)


def test_decoding_happens_once_and_again_when_a_file_changes(prepare, tmp_path, monkeypatch):
    save_class_folders(tmp_path / "own", GREY, LABELS)
    prepare(path=tmp_path / "own")
    before = prepare.described
    with monkeypatch.context() as patched:
        patched.setattr(files, "decode_all", None)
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


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(GREY[0])), {"exif": exif}


def palette():
    image = Image.fromarray(255 - GREY[0]).convert("P")
    image.putpalette([255 - value for value in range(256) for _ in range(3)])
    return image, {}


def ink_on_nothing():
    return Image.fromarray(np.dstack([0 * GREY[0]] * 3 + [255 - GREY[0]])), {}


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("grey.png", lambda: (Image.fromarray(GREY[0]), {})),
        ("deep.png", lambda: (Image.fromarray(GREY[0].astype(np.uint16) * 257), {})),
        ("deep.tif", lambda: (Image.fromarray(GREY[0].astype(np.uint16) * 257), {})),
        ("opaque.png", lambda: (Image.fromarray(GREY[0]).convert("RGBA"), {})),
        ("print.jpg", lambda: (Image.fromarray(GREY[0]).convert("CMYK"), {"quality": 100})),
        ("large.bmp", lambda: (Image.fromarray(GREY[0]).convert("RGB"), {})),
        ("sideways.png", rotated),
        ("palette.gif", palette),
        ("ink.png", ink_on_nothing),
    ],
)
def test_one_picture_saved_in_many_ways(tmp_path, name, make):
    image, options = make()
    image.save(tmp_path / name, **options)
    decoded = files.decode(tmp_path / name, Shape(8, 8)).astype(int)
    assert np.abs(decoded - GREY[0][..., None]).max() <= (2 if name.endswith("jpg") else 0)


def test_a_corrupt_image_is_named(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PARALLEL_BYTES", 0)
    save_class_folders(tmp_path / "own", GREY, LABELS)
    path = tmp_path / "own/3/0003.png"
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(UserError, match=r"0003\.png cannot be read"):
        prepare(path=tmp_path / "own")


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
        ({"labels": LABELS + 1}, "out of range"),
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
    monkeypatch.setattr(files, "decode", None)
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
    np.savez(tmp_path / "data/mnist_test.npz", images=GREY[:9], labels=LABELS[:9])
    with pytest.raises(UserError, match=r"mnist_train\.npz is missing"):
        prepare(name="mnist")
    np.savez(tmp_path / "data/mnist_train.npz", images=GREY, labels=LABELS)
    prepare(["mnist"], name="mnist")
    assert [(each.count, each.subset_of) for each in prepare.described] == [
        (60, 60_000),
        (9, 10_000),
        (69, 70_000),
    ]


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
    assert len(prepare(["mnist"], name="mnist")[2].labels) == 60


def test_a_failed_download_says_where_to_put_the_set(prepare, tmp_path, mirror):
    next(mirror.iterdir()).unlink()
    with pytest.raises(UserError, match=rf"mnist is missing: put .* in {tmp_path / 'data'}"):
        prepare(name="mnist")


def test_torchvisions_other_layouts(prepare, tmp_path, monkeypatch):
    """Small files in each set's own format, with the checksums of the real ones set aside."""
    square = np.stack([np.asarray(Image.fromarray(i).resize((32, 32))) for i in COLOUR[:10]])
    large = square.repeat(3, axis=1).repeat(3, axis=2)
    data = tmp_path / "data"
    for module in (datasets.cifar, datasets.svhn, datasets.stl10):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    for folder in ("cifar-10-batches-py", "cifar-100-python", "stl10_binary"):
        (data / folder).mkdir()
    rows = square.transpose(0, 3, 1, 2).reshape(10, -1)
    batch = pickle.dumps(
        {"data": rows, "labels": list(range(10)), "label_names": [], "fine_label_names": []}
    )
    for name in ("batches.meta", "test_batch", *(f"data_batch_{n}" for n in range(1, 6))):
        (data / "cifar-10-batches-py" / name).write_bytes(batch)
    for name in ("meta", "train", "test"):
        (data / "cifar-100-python" / name).write_bytes(batch)
    for split in ("train", "test"):
        matrix = io.BytesIO()
        savemat(matrix, {"X": square.transpose(1, 2, 3, 0), "y": np.arange(1, 11)[:, None]})
        (data / f"{split}_32x32.mat").write_bytes(matrix.getvalue())
        (data / f"stl10_binary/{split}_X.bin").write_bytes(large.transpose(0, 3, 2, 1).tobytes())
        (data / f"stl10_binary/{split}_y.bin").write_bytes(bytes(range(1, 11)))
    (data / "stl10_binary/unlabeled_X.bin").touch()

    _, test, cifar100, stl10, svhn = prepare(["svhn", "stl10", "cifar100"], name="cifar10")
    assert np.array_equal(test.pixels, square)
    assert test.class_names[3] == "cat"
    for both_splits in (cifar100, svhn):
        assert np.array_equal(both_splits.pixels, np.concatenate([square] * 2))
    assert np.abs(stl10.pixels[:10].astype(int) - square).mean() < 4


def test_splits_under_other_names_are_not_taken_for_classes(prepare, tmp_path):
    for split in ("seg_train", "seg_test"):
        save_class_folders(tmp_path / "own" / split, GREY, LABELS)
    with pytest.raises(UserError, match="look like splits"):
        prepare(path=tmp_path / "own")


def test_arrays_named_by_split_with_classes_as_bytes(prepare, tmp_path):
    for split in ("train", "test"):
        np.savez(
            tmp_path / f"data/{split}.npz", images=GREY, labels=LABELS % 2, classes=[b"a", b"b"]
        )
    train, test = prepare(path=tmp_path / "data/train.npz")
    assert (train.class_names, len(test.labels), prepare.described[0].name) == (
        ("a", "b"),
        60,
        "data",
    )
