"""A table for each setting that was swept, in which ± is the spread between seeds alone."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mpt_sweep.report import labels
from mpt_sweep.report.study import Study
from mpt_sweep.report.table import Table, ranked, spread
from mpt_sweep.specs.base import digest
from mpt_sweep.specs.labels import as_label
from mpt_sweep.specs.runs import as_text

# Every table has a row for each of the first two, and pools the last.
_LAID_OUT = ("dataset", "loss", "seed")


def swept_settings(study: Study) -> list[Table]:
    """A table `by_<setting>` for each setting whose values can be set side by side."""
    runs = study.counted
    keys = study.collection.settings
    told = labels.telling(runs, [key for key in keys if key != "seed"])
    swept = {key for label in told for key in label} - {*_LAID_OUT}
    order = sorted((key for key in keys if key in swept), key=lambda key: key != "alpha")
    return [table for key in order if (table := _by(study, key, told))]


def _by(study: Study, key: str, told: pd.Series) -> Table | None:
    runs = study.counted
    # The paper pools these two. Beside any other setting, each α has rows of its own.
    pooled = ["alpha"] if key == "batch_size" else ["batch_size"]
    others = told
    if key == "prior":
        # A prior brings no recipe, so runs are set side by side only if all else is the same.
        keys = [k for k in study.collection.settings if k.partition(".")[0] not in ("seed", key)]
        others = labels.telling(runs, keys)
    partners = _partners(key, told) - {*_LAID_OUT, *pooled, "model", "weights"}
    # These tables are there to set the starts side by side.
    compared = {"model": labels.PRETRAINED, "weights": labels.GIVEN_WEIGHTS}.get(key)

    def context(label: dict[str, str], start: tuple[str, ...]) -> str:
        rest = {
            name: value
            for name, value in label.items()
            if name not in (*_LAID_OUT, *pooled, key, *partners)
            and not name.startswith(f"{key}.")
            and not study.selection.pools(name)
        }
        return labels.marked(rest, [mark for mark in start if mark != compared])

    def value(label: dict[str, str], given: Any) -> str:
        options = {k.partition(".")[2]: v for k, v in label.items() if k.startswith(f"{key}.")}
        options |= {name: text for name, text in label.items() if name in partners}
        text = "default" if pd.isna(given) else label.get(key, as_text(given)) or "none"
        return f"{text}({as_label(options)})" if options else text

    frame = runs[["dataset", "loss", "seed", "status"]].assign(
        variant=list(map(context, others, labels.starts(runs))),
        value=list(map(value, told, runs[key])),
    )
    if key in study.collection.evaluation:
        # Runs that were not measured in this way have nothing to set beside the others.
        frame = frame[runs[key] != ""]
    block = ["dataset", "variant", "loss"]
    frame = frame[frame.groupby(block)["value"].transform("nunique") > 1]
    if frame.empty:
        return None
    numbers = frame["value"].str.partition("(")[0]
    frame["order"] = pd.to_numeric(numbers, errors="coerce").fillna(-np.inf)
    figures = _figures(study, frame.index)
    data = _means(study, frame, [*block, "order", "value"], figures).drop(columns="order")
    shown = "α" if key == "alpha" else key
    pooling = _pooling(runs.loc[frame.index], frame, [*block, "value"], pooled[0])
    return Table(
        name=f"by_{_file_name(key)}",
        title=f"Results by {shown}",
        caption=f"Means over the n runs; any ± is the standard deviation between seeds. {pooling}"
        + "A diverged run counts as 0. " * study.any_diverged
        + f"Bold is the best value of {shown} in its group of rows.",
        data=data.rename(columns={"value": key}),
        header=["dataset", "loss", shown, "n", "diverged", *map(labels.figure_name, figures)],
        rows=[
            row
            for _, part in data.groupby(block, sort=False)
            for row in _rows(study, part, figures)
        ],
        notices=study.notices(ood=True),
        caveats=study.caveats(ood=True),
        keys=3,
    )


def _partners(key: str, told: pd.Series) -> set[str]:
    """The settings that were swept in pairs with this one, value for value."""
    named = pd.DataFrame([label for label in told if key in label]).drop_duplicates()
    others = (name for name in named if not name.startswith(f"{key}.") and name != key)
    return {
        name
        for name in others
        if 1
        < named[key].nunique()
        == named[name].nunique()
        == len(named[[key, name]].drop_duplicates())
    }


def _file_name(key: str) -> str:
    """The options of a user's own component may have any name."""
    safe = re.sub(r"[^a-z0-9_.]", "_", key)[:40]
    return safe if safe == key else f"{safe}-{digest(key, 6)}"


def _figures(study: Study, index: pd.Index) -> list[str]:
    collection = study.collection
    wanted = ["validation_accuracy", "test_accuracy", "noise_auc"]
    wanted += [f"auroc_{score}" for score in collection.scores]
    asked = set().union(*(collection.scales[at] for at in index))
    return [figure for figure in wanted if figure in asked]


def _means(study: Study, frame: pd.DataFrame, by: list[str], figures: list[str]) -> pd.DataFrame:
    """Runs that share a seed are averaged first, as in the figures."""
    values = pd.DataFrame({f: study.collection.counted(f) for f in figures}).loc[frame.index]
    seeds = values.groupby([frame[key] for key in (*by, "seed")]).mean().groupby(level=by)
    keys = [frame[key] for key in by]
    counts = {
        "n": values["test_accuracy"].groupby(keys).count(),
        "seeds": seeds["test_accuracy"].count(),
        "diverged": (frame["status"] == "diverged").groupby(keys).sum(),
    }
    parts = [pd.DataFrame(counts), seeds.mean(), seeds.std().add_suffix("_std")]
    return pd.concat(parts, axis=1).reset_index()


def _pooling(runs: pd.DataFrame, frame: pd.DataFrame, by: list[str], key: str) -> str:
    if runs[key].groupby([frame[each] for each in by]).nunique().max() < 2:
        return ""
    return f"Each seed is first averaged over {labels.values_of(runs, key)}. "


def _rows(study: Study, block: pd.DataFrame, figures: list[str]) -> Iterator[list[str]]:
    cells = []
    for figure in figures:
        means = block[figure].tolist()
        texts = list(map(spread, means, block[f"{figure}_std"]))
        cells.append(ranked(texts, means, study.collection.scale(figure)))
    named = block[["dataset", "variant", "loss", "value", "n", "diverged"]].to_numpy()
    for (dataset, variant, *rest), *shown in zip(named, *cells, strict=True):
        yield [labels.titled(dataset, variant), *map(str, rest), *shown]
