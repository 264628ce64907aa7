"""Every network, loss, prior and score that was measured, in one table above the quoted ones."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from mpt_sweep.report import labels, paper
from mpt_sweep.report.study import Study
from mpt_sweep.report.table import Best, Table, number, spread
from mpt_sweep.specs.labels import as_label
from mpt_sweep.specs.runs import as_text
from mpt_sweep.training.entry import MethodEntry

# Sweeps that differ in these compare systems, and not just settings.
_SYSTEM = ("model", "model.head", "prior", "weights")
# These have a column, or are part of one.
_IN_COLUMNS = ("dataset", "model", "model.depth", "model.width", "loss", "prior", "alpha")
_POOLED = ("seed", "batch_size")
_FIGURES = ("accuracy", "auroc", "fpr95")


def _measured(study: Study) -> Iterator[dict[str, Any]]:
    collection, runs = study.collection, study.counted
    keys = [
        key for key in collection.training if key not in _POOLED and not study.selection.pools(key)
    ]
    # A row names one network and one prior.
    keys = list(dict.fromkeys(["model", "prior", *keys]))
    for dataset, own in runs.groupby("dataset"):
        # Each kind of start has a heading of its own, under which alone it is ranked.
        for variant, alike in own.groupby(labels.variants(own, collection.evaluation), sort=False):
            told = labels.telling(alike, keys)
            for _, members in alike.groupby(told.map(as_label), sort=False):
                first = members.iloc[0]
                system = {
                    "source": "measured",
                    "dataset": labels.titled(str(dataset), str(variant)),
                }
                system |= _described(first, told[first.name])
                yield from (system | each for each in _by_score(study, members))


def _described(run: pd.Series, told: dict[str, str]) -> dict[str, Any]:
    """A system's columns. `told` has the settings that tell it from the others."""
    rest = {key: value for key, value in labels.said(told).items() if key not in _IN_COLUMNS}
    options = {k.removeprefix("model."): rest.pop(k) for k in [*rest] if k.startswith("model.")}
    return {
        "model": ", ".join(filter(None, [labels.network_name(run), as_label(options)])),
        "loss": run["loss"],
        "alpha": run["alpha"],
        "prior": run["prior"] if _may_use_prior(run) else "",
        "settings": as_label(rest),
    }


def _may_use_prior(run: pd.Series) -> bool:
    """A run stores a prior even if its loss draws nothing from it."""
    if pd.notna(run.get("loss._target_")):
        return True
    entry = MethodEntry.builtins().get(run["loss"])
    return entry is not None and entry.uses_prior


def _by_score(study: Study, runs: pd.DataFrame) -> Iterator[dict[str, Any]]:
    collection = study.collection
    for score in collection.scores:
        asked = runs[[f"auroc_{score}" in collection.scales[at] for at in runs.index]]
        if (found := collection.values(asked, f"auroc_{score}")).empty:
            continue
        counted = asked.loc[found.index]
        record: dict[str, Any] = {"score": score}
        columns = ("test_accuracy", f"auroc_{score}", f"fpr95_{score}")
        for name, column in zip(_FIGURES, columns, strict=True):
            seeds = collection.values(counted, column).groupby(counted["seed"]).mean()
            record |= {name: seeds.mean(), f"{name}_std": seeds.std()}
        yield record | {
            "saved": collection.values(counted, f"saved_{score}").mean(),
            "seeds": counted["seed"].nunique(),
            "diverged": int((counted["status"] == "diverged").sum()),
            "ood_sets": len(collection.sources[found.index[0]][1].ood),
        }


def _rows(data: pd.DataFrame) -> Iterator[dict[str, str]]:
    groups = data.groupby("dataset")
    tops = {name: groups[name].transform("min" if name == "fpr95" else "max") for name in _FIGURES}
    above: dict[str, str] = {}
    for at, each in zip(data.index, data.to_dict("records"), strict=True):
        loss = [
            each["loss"],
            f"α={as_text(each['alpha'])}" * (each["alpha"] != 1),
            each["settings"],
        ]
        row = {"results": f"measured on {each['dataset']}", "model": each["model"]}
        row |= {"loss": ", ".join(filter(None, loss)), "prior": each["prior"]}
        is_same = all(above.get(key) == value for key, value in row.items())
        row["score"] = each["score"]
        for name, heading in zip(_FIGURES, ("accuracy", "AUROC", "FPR95"), strict=True):
            text = spread(each[name], each[f"{name}_std"])
            row[heading] = Best(text) if each[name] == tops[name][at] else text
        row["saved"] = "" if math.isnan(each["saved"]) else f"{each['saved']:.0%}"
        row["seeds"] = f"{each['seeds']}" + f" ({each['diverged']} div.)" * bool(each["diverged"])
        row["OOD sets"] = str(each["ood_sets"])
        # What a network's scores share is given with the first of them.
        repeated = [key for key in ("accuracy", "seeds", "OOD sets") if row[key] == above.get(key)]
        yield row | dict.fromkeys(repeated if is_same else (), "")
        above = row


def systems(study: Study) -> list[Table]:
    """The table of systems, if the runs have OOD figures and differ in network, prior or start."""
    varied = study.counted.reindex(columns=list(_SYSTEM)).nunique(dropna=False) > 1
    if not varied.any() or (measured := pd.DataFrame(_measured(study))).empty:
        return []
    order = ["dataset", "model", "prior", "loss", "settings", "alpha"]
    measured = measured.sort_values(order, kind="stable")
    quoted = paper.quoted_systems(study).rename(columns={"method": "score"})
    quoted = quoted.sort_values("model", kind="stable")
    rows = list(_rows(measured))
    rows += [
        {"results": "quoted by the paper for cifar10", "model": each["model"]}
        | {"score": each["score"], "AUROC": number(each["auroc"])}
        | {"OOD sets": str(each["ood_sets"])}
        for each in quoted.to_dict("records")
    ]
    header = [name for name in rows[0] if any(row.get(name) for row in rows)]
    counts = dict.fromkeys(("seeds", "diverged", "ood_sets"), "Int64")
    table = Table(
        name="systems",
        title="Every system",
        caption="Means over seeds, ± the standard deviation between them. AUROC and FPR95 are "
        "averaged over the OOD sets. "
        + study.pooled(["batch_size"], "Each seed is first averaged over {}. ")
        + "Saved is the share of the arithmetic that early exits spare on the test images. "
        * ("saved" in header)
        + "A diverged run counts as 0, or as 1 in FPR95. " * study.any_diverged
        + "Bold is the best measured value in its group of rows, which for FPR95 is the lowest."
        + " Quoted rows are from the paper's Table 4. Their OOD sets and training differ, so they "
        "are a guide and no fair comparison." * (not quoted.empty),
        data=pd.concat([measured, quoted], ignore_index=True).astype(counts),
        header=header,
        rows=[[row.get(name, "") for name in header] for row in rows],
        notices=study.notices(ood=True),
        caveats=study.caveats(ood=True),
        keys=header.index("score") + 1,
    )
    return [table]
