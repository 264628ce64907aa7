"""Short names for runs and evaluations, made of the settings in which they differ."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mpt_sweep.specs.base import digest
from mpt_sweep.specs.evaluations import Evaluation
from mpt_sweep.specs.runs import AXES, ImageSet, Training, as_text

UNKNOWN_LOSS = "unknown"
# Named wherever they vary, even if another setting would do.
_KINDS = ("dataset", "loss", "model", "prior", "weights")
_LISTS = ("ood", "validation_ood", "shifted")
_TESTS = (*_LISTS, "noise_levels")
_MOST_SETS = 3
_HASHES_AND_PATHS = ("_data", "._target_", ".code", ".fingerprint", ".arguments")


def _obscurity(key: str) -> int:
    """Of two settings that vary together, the less obscure is named. A recipe follows the rest."""
    if key.endswith(_HASHES_AND_PATHS):
        return 2
    return 0 if "." in key or key == "optimizer" else 1


def _stands_for(named: str, other: str) -> bool:
    """Whether a setting may go unnamed if it follows from a named one. No rate implies epochs."""
    are_tests = named.startswith(_TESTS) and other.startswith(_TESTS)
    return _obscurity(other) != 1 or _obscurity(named) == 0 or are_tests


def _fewest_keys(
    rows: Sequence[Mapping[str, str]], keys: Sequence[str], given: Sequence[str] = ()
) -> list[str]:
    """The fewest of the keys that tell the rows apart, with the help of those that are `given`."""

    def distinct(some: Sequence[str]) -> int:
        return len({tuple(map(row.get, (*given, *some))) for row in rows})

    kept = [key for key in keys if len({row.get(key) for row in rows}) > 1]
    for key in sorted(kept, key=_obscurity)[::-1]:
        leading = [named for named in kept if named != key and _stands_for(named, key)]
        if distinct(leading) == distinct([*leading, key]):
            kept.remove(key)
    return kept


def _with_short_lists(labels: list[dict[str, str]]) -> list[dict[str, str]]:
    """A long list of sets goes by its first and its length, where that still tells it apart."""
    for key in _LISTS:
        lists = {label[key]: label[key].split("+") for label in labels if key in label}
        short = {
            text: text if len(sets) <= _MOST_SETS else f"{sets[0]} and {len(sets) - 1} more"
            for text, sets in lists.items()
        }
        if len(set(short.values())) == len(short):
            labels = [each | {key: short[each[key]]} if key in each else each for each in labels]
    return labels


def _fewest_within(
    rows: Sequence[Mapping[str, str]],
    alike: Sequence[str],
    keys: Sequence[str],
    given: Sequence[str] = (),
) -> list[list[str]]:
    """For each row, the fewest of the keys that tell apart those that agree with it on `alike`."""
    kinds = [tuple(map(row.get, alike)) for row in rows]
    groups: dict[tuple[str | None, ...], list[Mapping[str, str]]] = {}
    for kind, row in zip(kinds, rows, strict=True):
        groups.setdefault(kind, []).append(row)
    fewest = {kind: _fewest_keys(members, keys, given) for kind, members in groups.items()}
    return [fewest[kind] for kind in kinds]


def telling_apart(rows: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Of each row of settings, the fewest that tell it from the rows that differ from it.

    The data set, loss, model, prior, starting weights, α and seed are named if they vary, and a
    model's options if they vary for that model. Any other setting is named only among rows that
    agree on the first five, so a recipe that merely follows the network is left out, and so is one
    that follows a component's options or the optimiser.
    """
    keys = list(dict.fromkeys(key for row in rows for key in row))
    options = [key for key in keys if key.startswith("model.")]
    others = [key for key in keys if key not in (*_KINDS, *AXES, *options)]
    always = [key for key in (*_KINDS, "alpha", "seed") if _fewest_keys(rows, [key])]
    named = zip(
        _fewest_within(rows, ["dataset", "model"], options),
        _fewest_within(rows, _KINDS, ["batch_size"], options),
        _fewest_within(rows, _KINDS, others, options),
        strict=True,
    )
    shown = (set(always).union(*parts) for parts in named)
    pairs = zip(rows, shown, strict=True)
    return _with_short_lists(
        [{k: row[k] for k in keys if k in row and k in own} for row, own in pairs]
    )


def as_label(settings: Mapping[str, str]) -> str:
    """Such as `model=wrn40, lr=0.1`."""
    return ", ".join(f"{key}={value or 'none'}" for key, value in settings.items())


def listed_settings(settings: Training) -> dict[str, Any]:
    """A run's settings as lists and tables give them."""
    flat = settings.flat()
    if settings.weights and not settings.epochs and not settings.weights.loss_is_known:
        flat["loss"] = UNKNOWN_LOSS
    return flat


def with_options_following(keys: Iterable[str]) -> list[str]:
    """The keys in their order, but with each component's options straight after it."""
    by_head: dict[str, list[str]] = {}
    for key in keys:
        by_head.setdefault(key.partition(".")[0], []).append(key)
    return [key for group in by_head.values() for key in group]


def describe_images(images: ImageSet) -> str:
    """Such as `1437×8×8:03f266f1`."""
    return f"{images.count}×{images.height}×{images.width}:{images.fingerprint[:8]}"


def evaluation_settings(evaluation: Evaluation) -> dict[str, str | None]:
    """How a run is measured, under the columns of runs.csv. None is for what does not apply."""

    def fingerprint(sets: Sequence[ImageSet]) -> str:
        return digest([images.fingerprint for images in sets], 8)

    validation, outliers = evaluation.validation, evaluation.validation_ood
    shifted = [part for each in evaluation.shifted for part in each.parts]
    return {
        "test_data": describe_images(evaluation.test),
        "ood": "+".join(images.name for images in evaluation.ood),
        "ood_fit": evaluation.ood_fit,
        "ood_data": fingerprint(evaluation.ood),
        "noise_levels": "+".join(map(as_text, evaluation.noise_levels)),
        "validation_data": describe_images(validation) if validation else None,
        "validation_ood": "+".join(images.name for images in outliers) or None,
        "validation_ood_data": fingerprint(outliers) if outliers else None,
        "ood_split": None if evaluation.ood_split == "all" else evaluation.ood_split,
        "ood_groups": " ".join(f"{g}:{'+'.join(sets)}" for g, sets in evaluation.ood_groups)
        or None,
        "shifted": "+".join(each.name for each in evaluation.shifted) or None,
        "shifted_data": fingerprint(shifted) if shifted else None,
    }


def evaluation_labels(evaluations: Sequence[Evaluation]) -> list[str]:
    """A name for each, such as `ood=svhn+mnist` or `ood_fit=pad`; empty if all are alike."""
    described = map(evaluation_settings, evaluations)
    rows = [{key: value or "" for key, value in each.items()} for each in described]
    return [as_label(label) for label in telling_apart(rows)]
