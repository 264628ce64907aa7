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


def official_count(name: str, split: str) -> int | None:
    """How many images the whole set has in `train`, `test` or `ood` (both together), if known."""
    known = KNOWN_SETS.get(name)
    if known is None or known.torchvision is None:
        return None
    return {"train": known.train, "test": known.test, "ood": known.train + known.test}.get(split)
