"""What a training setting becomes when it is `auto`: values that suit the network and the data.

docs/models.md lists them, and says how they were chosen.
"""

from typing import Any

from mpt_sweep.specs.runs import ImageSet

Recipe = dict[str, Any]

PAPER: Recipe = {
    "optimizer": "sgd",
    "lr": 0.01,
    "weight_decay": 0,
    "schedule": "constant",
    "warmup": 0,
    "clip": 0,
    "epochs": 150,
    "batch_size": 64,
    "crop": 0,
    "flip": False,
    "prior_ratio": 1,
}
# A mirrored digit, letter or X-ray may belong to another class, so other sets are not mirrored.
_MIRRORED = ("cifar10", "cifar100", "stl10", "fashion_mnist")


def _shared(train: ImageSet, epochs: int) -> Recipe:
    """`epochs` is for 40,000 images or more. A small set gets more of them, in smaller batches."""
    more = 1 if train.count >= 40_000 else 2 if train.count >= 5_000 else 3
    return {
        "schedule": "cosine",
        "warmup": 0.1,
        "clip": 1,
        "epochs": epochs * more,
        "batch_size": {1: 128, 2: 64, 3: 32}[more],
        "crop": min(train.size) // 16,
        "flip": train.name in _MIRRORED,
        "prior_ratio": 0.125,
    }


def _update(optimizer: str, **rules: tuple[float, float]) -> Recipe:
    return dict(zip(("lr", "weight_decay"), rules[optimizer], strict=True), optimizer=optimizer)


def from_scratch(train: ImageSet, optimizer: str | None) -> Recipe:
    """For a large batch-norm network with random weights."""
    update = _update(optimizer or "sgd", sgd=(0.1, 5e-4), adamw=(0.003, 0.1))
    return _shared(train, 30) | update


def quick(train: ImageSet, optimizer: str | None) -> Recipe:
    """For a small one in few epochs, where AdamW gets further."""
    update = _update(optimizer or "adamw", sgd=(0.1, 5e-4), adamw=(0.01, 0.1))
    return _shared(train, 12) | update


def fine_tuning(train: ImageSet, optimizer: str | None) -> Recipe:
    """For a new last layer on a pretrained backbone, which learns at a share of this rate."""
    update = _update(optimizer or "adamw", sgd=(0.1, 1e-4), adamw=(0.003, 0.01))
    return _shared(train, 3) | update


def continued(recipe: Recipe) -> Recipe:
    """The same for weights that are trained already."""
    return recipe | {"lr": recipe["lr"] / 10, "epochs": max(1, recipe["epochs"] // 3)}


def backbone_share(has_batch_norm: bool) -> float:
    """The share of `lr` for a backbone. One that suits a ResNet undoes a transformer's weights."""
    return 0.3 if has_batch_norm else 0.003


def on_frozen(train: ImageSet, optimizer: str | None) -> Recipe:
    """For the last layer alone. Without augmentation, each image's features are computed once."""
    update = _update(optimizer or "adamw", sgd=(0.3, 1e-4), adamw=(0.003, 0.01))
    return _shared(train, 10) | update | {"crop": 0, "flip": False}
