"""What is known of the named data sets without having them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KnownSet:
    """The official sizes of a named set, and where torchvision keeps it."""

    train: int
    test: int
    side: int
    classes: int
    # torchvision's class (None for bundled images), the files that it reads under data_dir,
    # and how many of them there are.
    torchvision: str | None = None
    files: str = ""
    file_count: int = 0
    class_names: tuple[str, ...] = ()


_CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"

KNOWN_SETS = {
    "cifar10": KnownSet(
        50_000, 10_000, 32, 10, "CIFAR10", "cifar-10-batches-py/*batch*", 7, tuple(_CIFAR10.split())
    ),
    "cifar100": KnownSet(50_000, 10_000, 32, 100, "CIFAR100", "cifar-100-python/[mt]*", 3),
    "mnist": KnownSet(60_000, 10_000, 28, 10, "MNIST", "MNIST/raw/*-ubyte", 4),
    "kmnist": KnownSet(60_000, 10_000, 28, 10, "KMNIST", "KMNIST/raw/*-ubyte", 4),
    "fashion_mnist": KnownSet(
        60_000, 10_000, 28, 10, "FashionMNIST", "FashionMNIST/raw/*-ubyte", 4
    ),
    "svhn": KnownSet(73_257, 26_032, 32, 10, "SVHN", "t*_32x32.mat", 2),
    "stl10": KnownSet(5_000, 8_000, 96, 10, "STL10", "stl10_binary/*.bin", 5),
    "digits": KnownSet(1_438, 359, 8, 10),
    "photos": KnownSet(0, 520, 32, 0),
}


@dataclass(frozen=True)
class OutlierSet:
    """A named set that is published as an archive of image files, and is read without labels."""

    url: str
    md5: str
    # The archive's name under data_dir, and the folder that it unpacks to.
    archive: str
    folder: str
    # Each split's folder in that one, and its number of images.
    splits: dict[str, tuple[str, int]]


# A test holds the addresses, checksums and names to those of pytorch-ood and torchvision.
OUTLIER_SETS = {
    "textures": OutlierSet(
        "https://www.robots.ox.ac.uk/~vgg/data/dtd/download/dtd-r1.0.1.tar.gz",
        "fff73e5086ae6bdbea199a49dfb8a4c1",
        "textures-r1_0_1.tar.gz",
        "dtd",
        {"test": ("images", 5_640)},
    ),
    "places365": OutlierSet(
        "http://data.csail.mit.edu/places/places365/val_256.tar",
        "e27b17d8d44f4af9a78502beb927f808",
        "val_256.tar",
        "val_256",
        {"test": ("", 36_500)},
    ),
    "lsun_crop": OutlierSet(
        "https://www.dropbox.com/s/raw/fhtsw1m3qxlwj6h/LSUN.tar.gz",
        "458a0a0ab8e5f1cb4516d7400568e460",
        "LSUN.tar.gz",
        "LSUN",
        {"test": ("test", 10_000)},
    ),
    "lsun_resize": OutlierSet(
        "https://www.dropbox.com/s/raw/moqh2wh8696c3yl/LSUN_resize.tar.gz",
        "278b7b31c8cb7e804a1465a8ce03a2dc",
        "LSUN_resize.tar.gz",
        "LSUN_resize",
        {"test": ("LSUN_resize", 10_000)},
    ),
    "tiny_imagenet": OutlierSet(
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
        "90528d7ca1a48142e341f4ef8d21d0de",
        "tiny-imagenet-200.zip",
        "tiny-imagenet-200",
        {"train": ("train", 100_000), "test": ("val", 10_000)},
    ),
}


def published_splits(name: str) -> dict[str, int]:
    """The size of each split that a named set is published in; none for any other set."""
    if name in OUTLIER_SETS:
        return {split: count for split, (_, count) in OUTLIER_SETS[name].splits.items()}
    known = KNOWN_SETS.get(name)
    return {"train": known.train, "test": known.test} if known and known.torchvision else {}


def official_count(name: str, split: str) -> int | None:
    """How many images the whole set has in `train`, `test` or `ood` (both together), if known."""
    counts = published_splits(name)
    if split == "ood":
        return sum(counts.values()) or None
    # A labelled set that shares the name of an outlier set is the user's own.
    return None if name in OUTLIER_SETS else counts.get(split)
