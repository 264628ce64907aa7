"""Image files of every mode and depth, in training and in prediction."""

import itertools
import json
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin, features

from harness import TINY, Project, save_class_folders
from mpt_sweep import load_model
from mpt_sweep.data import decoding
from mpt_sweep.data.images import Shape
from mpt_sweep.errors import UserError
from preparing import COLOUR, DIGITS, GREY, LABELS, contents, expected, save

NAMES = list(map(str, LABELS))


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
    decoded = decoding.decode(tmp_path / name, Shape(8, 8)).pixels.astype(int)
    assert np.abs(decoded - GREY[0][..., None]).max() <= (2 if name.endswith("jpg") else 0)


def decoded(path, bit_depth=16):
    return decoding.decode(path, Shape(8, 8), bit_depth).pixels.astype(int)


def test_sound_pixels_are_read_whatever_the_metadata(tmp_path):
    turned = np.rot90(GREY[0])
    # Orientation 6, and XResolution as text where a fraction belongs.
    tags = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    mistyped = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    comment = PngImagePlugin.PngInfo()
    comment.add_text("comment", "x" * 2**21, zip=True)
    paths = [
        save(tmp_path / "mistyped.jpg", turned, exif=mistyped, quality=100),
        save(tmp_path / "garbled.jpg", GREY[0], exif=b"Exif\0\0garbage!", quality=100),
        save(tmp_path / "garbled.png", GREY[0], exif=b"Exif\0\0garbage!"),
        save(tmp_path / "wordy.png", turned, exif=mistyped, pnginfo=comment),
    ]
    if features.check("avif"):
        paths.append(save(tmp_path / "new.avif", GREY[0], quality=100))
    for path in paths:
        assert np.abs(decoded(path) - GREY[0][..., None]).max() <= 2, path


def test_all_corrupt_images_are_named_in_one_pass(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_PARALLEL_BYTES", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    save_class_folders(tmp_path / "own/train", GREY, LABELS)
    save_class_folders(tmp_path / "own/test", DIGITS[60:70], LABELS[:10])
    cut = [*sorted(tmp_path.glob("own/train/*/*"))[:25], tmp_path / "own/test/3/0003.png"]
    for path in cut:
        path.write_bytes(path.read_bytes()[:60])
    (link := tmp_path / "own/test/4/link.png").symlink_to("gone.png")
    with pytest.raises(UserError, match="25 files cannot be read") as refusal:
        prepare(path=tmp_path / "own")
    listing = Path(re.search(r"(\S+) lists them all", str(refusal.value))[1])
    named = re.findall(r"(\S+) cannot be read as", f"{refusal.value}\n{listing.read_text()}")
    assert set(named) == set(map(str, [*cut, link]))


def deep(pixels, bits):
    return (pixels.astype(np.uint16) << (bits - 8)) | (pixels >> (16 - bits))


def save_deep_png(path, values):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


@pytest.mark.parametrize("bits", [12, 16])
def test_deep_colour_keeps_its_low_bytes(tmp_path, bits):
    opaque = np.full((8, 8), 255, np.uint8)
    grey = np.dstack([GREY[0]] * 3)
    for channels, truth in (
        (COLOUR[0], COLOUR[0]),
        (np.dstack([COLOUR[0], opaque]), COLOUR[0]),
        (np.dstack([GREY[0], opaque]), grey),
    ):
        path = save_deep_png(tmp_path / "deep.png", deep(channels, bits))
        assert np.array_equal(decoded(path, bits), truth)
        assert decoding.decode(path, Shape(8, 8)).peak == deep(truth, bits).max()


def test_deep_colour_without_its_low_bytes_is_read_only_at_full_range(prepare, tmp_path):
    for bits, row in itertools.product((12, 16), range(4)):
        path = tmp_path / f"own{bits}/{row % 2}/{row}.ppm"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"P6 8 8 65535 " + deep(COLOUR[row], bits).astype(">u2").tobytes())
    train, test = prepare(path=tmp_path / "own16", size=8)
    assert {*map(bytes, train.pixels), *map(bytes, test.pixels)} == {*map(bytes, COLOUR[:4])}
    with pytest.raises(UserError, match="save it as PNG"):
        prepare(path=tmp_path / "own12")


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_set_has_one_depth(prepare, tmp_path, bits):
    pixels = GREY.copy()
    pixels[0] //= 128  # a dark image is not stretched, nor refused
    save_class_folders(tmp_path / "bytes", pixels, LABELS)
    save_class_folders(tmp_path / "own", deep(pixels, bits), LABELS)
    save_class_folders(tmp_path / "dim", deep(DIGITS[60:70] // 5, bits), LABELS[:10])
    truth = list(map(contents, prepare(path=tmp_path / "bytes", size=8)))
    *splits, dim = prepare([tmp_path / "dim"], path=tmp_path / "own", size=8)
    assert list(map(contents, splits)) == truth
    assert np.array_equal(dim.pixels[..., 0], DIGITS[60:70] // 5)
    assert [each.bit_depth for each in prepare.described] == [bits, None, None]
    assert f"own: 16-bit files are read as {bits} bits" in prepare.notes


def test_an_unclear_depth_must_be_stated(prepare, tmp_path):
    save_class_folders(tmp_path / "own/train", deep(GREY, 12), LABELS)
    save_class_folders(tmp_path / "own/test", deep(DIGITS[60:70], 16), LABELS[:10])
    with pytest.raises(UserError, match=r"own/train: the scale is ambiguous.*dataset\.bit_depth"):
        prepare(path=tmp_path / "own")
    with pytest.raises(UserError, match=r"test/0/0000\.png reaches .* dataset\.bit_depth=12"):
        prepare(path=tmp_path / "own", bit_depth=12)
    train, _ = prepare(path=tmp_path / "own", bit_depth=16, size=8)
    assert train.pixels.max() == 15


def test_npy_files_are_images_where_there_are_no_others(prepare, tmp_path):
    for row in range(60):
        folder = tmp_path / "own" / ("train" if row < 40 else "test") / NAMES[row]
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{row}.npy", GREY[row] if row % 2 else GREY[row, None] / 255)
    truth = [expected(range(40), NAMES[:40]), expected(range(40, 60), NAMES[40:])]
    assert list(map(contents, prepare(path=tmp_path / "own", size=8))) == truth
    save_class_folders(tmp_path / "own/train", GREY[:10], LABELS[:10])
    assert contents(prepare(path=tmp_path / "own", size=8)[0]) == expected(range(10), NAMES[:10])
    assert "Passed over 40 files" in prepare.notes


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A project with one run on 12-bit files, and what its sweep printed."""
    project = Project(tmp_path_factory.mktemp("trained"))
    save_class_folders(project / "scans/Train", deep(GREY, 12), LABELS)
    save_class_folders(project / "scans/Test", deep(DIGITS[60:70], 12), LABELS[:10])
    arguments = ("dataset=custom", "dataset.path=scans", "dataset.size=8", "model=small", *TINY)
    output = project.run(*arguments)
    return project, project.files("record.json")[0].parent, output


def test_a_sweep_says_what_it_read(trained):
    project, _, output = trained
    assert "scans has 10 classes: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9\n" in output
    assert f"scans trains on {project / 'scans/Train'}\n" in output
    assert f"scans tests on {project / 'scans/Test'}\n" in output


def test_prediction_keeps_the_training_depth(trained, tmp_path):
    project, run, _ = trained
    model, dark = load_model(run), GREY[0] // 20
    path = save(tmp_path / "dark.png", deep(dark, 12))
    truth = torch.tensor(dark / 127.5 - 1).float().expand(1, 3, 8, 8)
    with Image.open(path) as image:
        for given in (path, image, deep(dark, 12)[None], dark[None]):
            torch.testing.assert_close(model.preprocess(given), truth)
    output = project.run("predict", run, path, "--json")
    [row] = json.loads(output[output.index("[") :])
    assert row["score"] == pytest.approx(model.predict(truth)[0].score, abs=1e-5)

    full = save(tmp_path / "full.png", deep(GREY[0], 16))
    with pytest.raises(UserError, match="exceeds the model's depth of 12 bits"):
        model.predict(full)
    model.bit_depth = None  # as after training on 8-bit files
    assert model.predict(full) == model.predict([GREY[0]])
    with pytest.raises(UserError, match="--bit-depth"):
        model.predict(save(tmp_path / "twelve.png", deep(GREY[0], 12)))


def test_a_batch_on_a_wrong_scale_is_refused(trained):
    model = load_model(trained[1])
    raw = torch.tensor(COLOUR).permute(0, 3, 1, 2)
    batch = model.preprocess(COLOUR)
    resized = torch.nn.functional.interpolate(raw[..., :6, :6] / 255, size=8, mode="bilinear")
    with_nan, with_raw = batch.clone(), batch.clone()
    with_nan[7, 0, 0, 0], with_raw[7] = torch.nan, raw[7]
    for wrong, cause in (
        (raw.float(), "values from 0 to 255"),
        (raw.float() / 60, "values from 0 to 4.25"),
        (raw / 255, "values from 0 to 1"),
        ((raw / 255 - 0.45) / 0.225, "values from -2 to 2.4"),
        ((raw / 255).half(), "values from 0 to 1"),
        (resized, "values from 0 to 1"),
        ((resized - 0.45) / 0.225, "values from -2 to 2.4"),
        (with_raw, "values from -1 to 255"),
        (raw, "torch.uint8"),
        (with_nan, "NaN"),
        (batch[0], r"shape \(3, 8, 8\)"),
        (batch.permute(0, 2, 3, 1), "shape"),
        (batch.repeat(1, 1, 2, 2), "shape"),
        (batch.numpy(), "scale is ambiguous"),
        (COLOUR * np.nan, "scale is ambiguous"),
        (list(raw), "not Tensor"),
        ([], "no images"),
    ):
        with pytest.raises(UserError, match=cause):
            model.predict(wrong)
    with pytest.raises(UserError, match="not Tensor"):
        model.preprocess(raw.float())


def test_dark_bright_and_noisy_batches_are_accepted(trained):
    model = load_model(trained[1])
    noise = torch.randn(60, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    for pixels in (COLOUR, COLOUR // 64, 255 - COLOUR // 4, 0 * COLOUR, np.zeros(COLOUR.shape)):
        batch = model.preprocess(pixels)
        for given in (batch, batch.bfloat16(), *(batch + s * noise for s in (0.01, 0.3, 0.5))):
            labels = [model.class_names[at] for at in model(given.float()).argmax(dim=1)]
            assert [each.label for each in model.predict(given)] == labels
