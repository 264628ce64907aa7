"""Trees of folders and tables of labels, as people have them."""

import re

import pytest

from mpt_sweep.errors import UserError
from preparing import DIGITS, contents, expected, save

PETS = ["cat", "dog"] * 3


def grow(top, *patterns):
    """Six images for each pattern, in which {} is the class. Gives each pattern's contents."""
    truths = []
    for number, pattern in enumerate(patterns):
        rows = range(6 * number, 6 * number + 6)
        for row, name in zip(rows, PETS, strict=True):
            save(top / pattern.format(name) / f"{row}.png", DIGITS[row])
        truths.append(expected(rows, PETS))
    return truths


def table(path, line, number, header=None, names=PETS):
    """A row for each image that `grow` made of its pattern with this number."""
    rows = [line.format(id=6 * number + at, label=name) for at, name in enumerate(names)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *rows] if header else rows) + "\n")
    return path


@pytest.mark.parametrize(
    "tree",
    [
        "seg_train/seg_train/{} seg_test/seg_test/{} seg_pred/seg_pred",
        "seg_train/{} seg_test/{}",
        "Train/{} TEST/{}",
        "Training/{} Validation/{}",
        "train_set/{} test_set/{}",
        "trainset/{} testset/{}",
        "training_set/training_set/{} test_set/test_set/{}",
        "archive/pets/train/{} archive/pets/test/{}",
        "train/train/{} test/{}",
        "train/images/{} val/images/{}",
        "train/{}/images test/{}/images",
        "train/{}/2020/may test/{}/2021",
        "train/{} valid/{} test",
        "train/{} valid/{} test/test",
        "train/{} valid/{} test/unknown",
        "train/{} test/{} val/{}",
        "train/{} test/{} pets/train/{} pets/test/{}",
        "TrainData/{} ValData/{} test1",
    ],
)
def test_splits_are_found_and_named(prepare, tmp_path, tree):
    truths = grow(tmp_path / "own", *tree.split())
    (tmp_path / "own/README.txt").write_text("Cats and dogs, 2 classes\n")
    assert list(map(contents, prepare(path=tmp_path / "own", size=8))) == truths[:2]
    train, test = (pattern.partition("/{}")[0] for pattern in tree.split()[:2])
    assert prepare.notes.splitlines()[:3] == [
        "own has 2 classes: cat, dog",
        f"own trains on own/{train}",
        f"own tests on own/{test}",
    ]
    validates = tree.endswith("test/{} val/{}")
    assert (prepare.validation is not None) == validates
    assert ("used" in prepare.notes) == (len(truths) > 2 and not validates)


@pytest.mark.parametrize(
    ("tree", "classes"),
    [
        ("{}", "cat, dog"),
        ("PetImages/{}", "cat, dog"),
        ("{}/images", "cat, dog"),
        ("{0}/{0}1 {0}/{0}2", "cat, dog"),
        ("train/{} test", "cat, dog"),
        ("train/{} pred", "cat, dog"),
        ("bullet_train test_tube", "bullet_train, test_tube"),
        ("control test", "control, test"),
        ("bus car plane train", "bus, car, plane, train"),
    ],
)
def test_classes_without_a_test_split(prepare, tmp_path, tree, classes):
    grow(tmp_path / "own", *tree.split())
    prepare(path=tmp_path / "own")
    assert f"classes: {classes}\n" in prepare.notes
    assert "held out" in prepare.notes


@pytest.mark.parametrize(
    ("tree", "shown"),
    [
        ("a/a/{} b/b/{}", "holds a/, b/, which look like splits"),
        ("fold1/{} fold2/{}", r"the same folders \(cat, dog\)"),
        ("{}/train {}/test", r"the same folders \(test, train\)"),
        ("{} extra/{}", "extra/ holds folders named like the others"),
        ("{} test", "test/ is not the name of a class"),
        ("{} test_set", "test_set/ is not the name of a class"),
        ("data/{} test", "test/ is not the name of a class"),
        ("seg_train/{} seg_pred", "seg_train/ is not the name of a class"),
        ("train/images train/masks test/images", "images/ is not the name of a class"),
        ("train/{} train/train/{} test/{}", "train/ holds folders named like the others"),
        ("images masks", "images/ is not the name of a class"),
        ("train/{} holdout/{}", "holds holdout/, train/, but no test/"),
        ("car train", "holds car/, train/, but no test/"),
        ("train1/{} train2/{} test/{}", "several training folders, train1, train2"),
        ("train test", r"train/0\.png has no class"),
        ("seg_train/seg_train seg_test/seg_test", "only one class|has no class"),
        ("train/{} test/{} test", r"test/12\.png has no class"),
        ("train/{} test/bird", "label bird is out of range"),
        ("train/part1/{} train/part2/{} test/part1/{}", r"the same folders \(cat, dog\)"),
        ("cat", "only one class, cat"),
    ],
)
def test_an_unclear_tree_is_refused_with_what_was_found(prepare, tmp_path, tree, shown):
    grow(tmp_path / "own", *tree.split())
    with pytest.raises(UserError, match=shown):
        prepare(path=tmp_path / "own")


def test_an_unclear_tree_can_be_explained(prepare, tmp_path):
    own = tmp_path / "own"
    truths = grow(own, "a/{}", "b/{}")
    assert list(map(contents, prepare(path=own / "a", test_path=own / "b", size=8))) == truths
    assert prepare(path=own, layout="classes")[0].class_names == ("a", "b")


def test_an_empty_class_folder_matters_only_in_training(prepare, tmp_path):
    truths = grow(tmp_path / "own", "train/{}", "test/{}")
    prepare(path=tmp_path / "own", size=8)
    for split in ("test", "train"):
        (tmp_path / "own" / split / "bird").mkdir()
        if split == "test":
            assert list(map(contents, prepare(path=tmp_path / "own", size=8))) == truths
    with pytest.raises(UserError, match="class folders with no images, bird"):
        prepare(path=tmp_path / "own", size=8)


def test_a_link_in_a_circle_is_refused(prepare, tmp_path):
    grow(tmp_path / "own", "train/{}")
    (tmp_path / "own/train/cat/again").symlink_to("..")
    with pytest.raises(UserError, match="link to a folder that holds it"):
        prepare(path=tmp_path / "own")


def test_tiny_imagenet(prepare, tmp_path):
    own = tmp_path / "own"
    truths = grow(own, "train/{}/images", "val/images", "test/images")
    table(own / "train/cat/cat_boxes.txt", "{id}.png\t0\t1\t7\t7", 0)
    table(own / "val/val_annotations.txt", "{id}.png\t{label}\t0\t1\t7\t7", 1)
    (own / "wnids.txt").write_text("cat\ndog\n")
    assert list(map(contents, prepare(path=own, size=8))) == truths[:2]
    assert "tests on own/val/val_annotations.txt (images in own/val/images)" in prepare.notes
    assert "own/test has no labelled images" in prepare.notes


@pytest.mark.parametrize("folder", ["train", "train_images", "train/train", "images", "."])
@pytest.mark.parametrize("suffix", ["", ".png"])
def test_kaggles_tables(prepare, tmp_path, folder, suffix):
    own = tmp_path / "own"
    truths = grow(own, folder, folder.replace("train", "test"))
    table(own / "train.csv", f"{{id}}{suffix},7,{{label}}", 0, "id,age,label")
    table(own / "sample_submission.csv", f"{{id}}{suffix},cat", 1, "id,label")
    table(own / "test.csv", f"{{id}}{suffix},7", 1, "id,age")
    train, test = prepare(path=own, size=8)
    assert sorted(contents(train) + contents(test)) == truths[0]
    table(own / "test.csv", f"{{id}}{suffix},{{label}}", 1, "id,label")
    for path in (own, own / "train.csv"):
        assert list(map(contents, prepare(path=path, size=8))) == truths
        assert prepare.described[0].name == "own"


def test_the_same_names_in_two_folders(prepare, tmp_path):
    own = tmp_path / "own"
    [truth] = grow(own, "train")
    for row in range(6):
        save(own / f"test/{row}.png", DIGITS[50 + row])
    path = table(own / "trainLabels.csv", "{id},{label}", 0, "id,label")
    train, test = prepare(path=own, size=8)
    assert sorted(contents(train) + contents(test)) == truth
    path = path.rename(own / "labels.csv")
    with pytest.raises(UserError, match=r"more than one folder.*dataset\.image_dir"):
        prepare(path=path)
    assert contents(prepare(path=path, image_dir=own / "train", size=8)[0]) == contents(train)


def test_openoods_lists(prepare, tmp_path):
    grow(tmp_path / "images_classic", "pets/train/{}", "pets/test/{}", "far away/test")
    lists, numbers = tmp_path / "benchmark_imglist/pets", ["0", "1"] * 3
    for number, split in enumerate(("train", "test")):
        rows = (f"pets/{split}/{PETS[at]}/{6 * number + at}.png {at % 2}\n" for at in range(6))
        table(lists / f"{split}_pets.txt", "", 0).write_text("".join(rows))
    far = table(lists / "test_far.txt", "far away/test/{id}.png -1", 2)
    assert list(map(contents, prepare([far], path=lists / "train_pets.txt", size=8))) == [
        expected(range(6), numbers),
        expected(range(6, 12), numbers),
        expected(range(12, 18)),
    ]
    with pytest.raises(UserError, match="can only be an OOD set"):
        prepare(path=far)


def test_one_table_for_all_splits(prepare, tmp_path):
    own = tmp_path / "own"
    truths = grow(own, "train", "test")
    path = table(own / "labels.csv", "{id}.png,{label}", 0, "file,class", PETS * 2)
    assert list(map(contents, prepare(path=own, size=8))) == truths
    rows = [
        f"{row},{'test' if row < 6 else 'train'},{row}.png,{PETS[row % 2]}" for row in range(12)
    ]
    path.write_text("\n".join([",split,file,kind", *rows]))
    assert list(map(contents, prepare(path=path, size=8))) == truths[::-1]


@pytest.mark.parametrize("separator", ", ")
@pytest.mark.parametrize(
    ("heading", "train", "test"),
    [("split", "train", "test"), ("is_train", "1", "0"), ("is_valid", "0", "1")],
)
def test_a_column_of_splits(prepare, tmp_path, separator, heading, train, test):
    truths = grow(tmp_path / "own", "img", "img")
    rows = [f"{row}.png,{PETS[row % 2]},{train if row < 6 else test}" for row in range(12)]
    path = tmp_path / "own/labels.csv"
    path.write_text("\n".join([f"file,label,{heading}", *rows]).replace(",", separator))
    assert list(map(contents, prepare(path=path, size=8))) == truths


def test_test_rows_are_never_trained_on_for_an_odd_split(prepare, tmp_path):
    truths = grow(tmp_path / "own", "img", "img")
    rows = [f"{n}.png,{PETS[n % 2]},{'Training' if n < 6 else 'PublicTest'}" for n in range(12)]
    path, text = tmp_path / "own/labels.csv", "\n".join(["file,label,Usage", *rows])
    path.write_text(text)
    assert list(map(contents, prepare(path=path, size=8))) == truths
    for odd in ("dev", ""):
        path.write_text(text.replace("PublicTest", odd))
        with pytest.raises(UserError, match=f"line 8, has the split '{odd}'"):
            prepare(path=path)


def test_a_folder_named_like_a_table_keeps_its_name(prepare, tmp_path):
    grow(tmp_path / "pets.csv", "{}")
    prepare(path=tmp_path / "pets.csv")
    assert prepare.described[0].name == "pets.csv"


def test_folders_that_a_table_cuts_across_are_not_classes(prepare, tmp_path):
    own = tmp_path / "own"
    truths = grow(own, "part_1", "part_2")
    path = table(own / "metadata.csv", "{id},{label},adult", 0, "image_id,dx,age", PETS * 2)
    with pytest.raises(UserError, match=r"labels in \S*metadata\.csv are not the folders"):
        prepare(path=own)
    train, test = prepare(path=path, size=8)
    assert sorted(contents(train) + contents(test)) == sorted(truths[0] + truths[1])


CLEAN = "file,label\n" + "".join(f"img/{row}.png,{name}\n" for row, name in enumerate(PETS))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "  "),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("file,label", "Bild,Tier"),
        CLEAN.partition("\n")[2],
        re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
        re.sub(r"(.*),(.*)", r"\2,\1", CLEAN),
        "\n".join(CLEAN.split()[:1] + CLEAN.split()[:0:-1]),
        CLEAN + CLEAN,
        CLEAN.replace(".png", ".0"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Pets, as labelled in May\n\n" + CLEAN,
        "\ufeffMy pets;\r\n;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n;\r\n\r\n"),
    ],
)
def test_a_table_as_spreadsheets_save_it(prepare, tmp_path, text):
    grow(tmp_path / "own", "img")
    grow(tmp_path / "folders", "{}")
    prepare(path=tmp_path / "folders", name="own")
    truth = prepare.described
    (tmp_path / "own/labels.csv").write_bytes(text.encode())
    prepare(path=tmp_path / "own/labels.csv")
    assert prepare.described == truth


def test_numbers_as_labels(prepare, tmp_path):
    grow(tmp_path / "own", "img")
    names = ["10", "2", "1", "10.0", "2.0", "1"]
    path = table(tmp_path / "own/labels.csv", "{id},{label}", 0, "id,label", names)
    train, test = prepare(path=path, size=8)
    assert train.class_names == ("1", "2", "10")
    assert sorted(contents(train) + contents(test)) == expected(range(6), names[:3] * 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("0.png", "9.png"), r"1 of 6 rows name no image .* line 2 \(img/9\.png\)"),
        (CLEAN.replace(".png", "").replace("/0", "/9"), r"line 2 \(img/9\)"),
        (CLEAN.partition("\n")[2].replace(".png", "").replace("/0", "/9"), r"line 1 \(img/9\)"),
        (CLEAN + "gone.png,cat\n" * 9000, "9,000 of 9,006 rows"),
        (CLEAN.replace("img/", "gone/"), r"no row .* set dataset\.image_dir"),
        (CLEAN.replace("3.png,dog", "3.png,"), "line 5, has no label"),
        (CLEAN.replace("3.png,dog", "3.png,#N/A"), "line 5, has no label"),
        (CLEAN.replace("3.png,dog", "3.png,-1"), "line 5, has the label -1"),
        (CLEAN.replace("3.png,dog", "3.png,0.5"), r"line 5, has the label 0\.5"),
        (CLEAN.replace("3.png,dog", "3.png,Dog"), "how they are typed: dog, Dog"),
        (CLEAN.replace("3.png,dog", "3.png,dog."), r"how they are typed: dog, dog\."),
        (re.sub(",(cat|dog)", r",,\1", CLEAN), "line 2, has more cells than the header"),
        (re.sub(",(cat|dog)", ",", CLEAN), "no classes"),
        (CLEAN + "img/0.png,dog\n", "lines 2 and 8, give .* two classes"),
        (CLEAN.replace("label", "a").replace("\n", ",b\n"), r"dataset\.label_column.*: a, b"),
        (CLEAN.replace("3.png,dog", '3.png,"dog'), "line 5, has a quote that is not closed"),
        (CLEAN.replace("3.png,dog", "3.png,dog, hot"), "line 5, has more cells than the header"),
        (CLEAN.replace("cat", "1").replace("dog", "01"), "how they are typed: 1, 01"),
        (CLEAN.encode("utf-16"), "save it as CSV in UTF-8"),
        ("", "no row"),
    ],
    ids=lambda value: str(len(value)),
)
def test_a_faulty_table_is_refused_with_its_line(prepare, tmp_path, text, cause):
    grow(tmp_path / "own", "img")
    (tmp_path / "own/labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(UserError, match=cause):
        prepare(path=tmp_path / "own/labels.csv")


def test_a_label_column_can_be_chosen(prepare, tmp_path):
    grow(tmp_path / "own", "img")
    path = table(tmp_path / "own/labels.csv", "{id},young,{label}", 0, "id,label,animal")
    assert prepare(path=path, label_column="animal")[0].class_names == ("cat", "dog")
