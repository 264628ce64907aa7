"""Each method at its own best settings: chosen on validation, and shown on the test images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mpt_sweep.report import labels, statistics
from mpt_sweep.report.choice import DEFAULT_CRITERION, Choice, Criterion, choose, contest, criterion
from mpt_sweep.report.collect import Collection
from mpt_sweep.report.study import Study
from mpt_sweep.report.table import Best, Table, number
from mpt_sweep.specs.components import MPT_LOSSES
from mpt_sweep.specs.measurements import Scale
from mpt_sweep.specs.runs import UNIFORM_PRIOR, as_text

PLAIN = "plain cross entropy"
_PAPERS_SCORE = "max_energy"
_FIGURES = {"test_accuracy": "test accuracy", "noise_auc": "noise AUC", "auroc": "AUROC"}
ANSWERS = {"supported": "better", "contradicted": "worse", "undecided": "undecided"}
# Options of a network that are tuned like any setting, and do not make it another network.
_TUNED_OPTIONS = ("model.head", "model.init", "model.backbone_lr")


def is_plain(runs: pd.DataFrame) -> pd.Series:
    """The runs of `cross_entropy` or, if there are none, of `conditional_ce` at α = 1."""
    named = runs["loss"] == "cross_entropy"
    return named if named.any() else (runs["loss"] == "conditional_ce") & (runs["alpha"] == 1)


@dataclass(frozen=True)
class _Tuned:
    """A method's chosen settings, with their runs."""

    method: str
    choice: Choice
    settings: str
    runs: pd.DataFrame


def _tune(collection: Collection, runs: pd.DataFrame, by: Criterion) -> Iterator[_Tuned]:
    """Each method among runs on one data set and network, plain cross entropy first."""
    usual_prior = runs["prior"] == UNIFORM_PRIOR.name
    methods = runs["loss"].where(usual_prior, runs["loss"] + ", prior=" + runs["prior"])
    methods = methods.mask(is_plain(runs), PLAIN)
    named_elsewhere = ("loss", "prior", "prior.fingerprint", "weights.fingerprint", "seed")
    keys = [key for key in collection.training if key not in named_elsewhere]
    varying = {"alpha", *(key for key in keys if runs[key].nunique() > 1)}
    for method in sorted(methods.unique(), key=lambda method: method != PLAIN):
        own = runs[methods == method]
        if choice := choose(collection, own, by):
            chosen = own.loc[choice.members]
            # An option is not stored while it has its default.
            tried = [key for key in keys if own[key].nunique(dropna=False) > 1]
            settings = chosen.iloc[0][[key for key in keys if key in varying or key in tried]]
            settings = settings.mask(
                settings.isna() & settings.index.isin(tried), "default"
            ).dropna()
            takes_alpha = own["loss"].isin(MPT_LOSSES).any() or (own["alpha"] != 1).any()
            if method == PLAIN or not takes_alpha:
                settings = settings.drop("alpha")
            text = ", ".join(f"{key}={as_text(value)}" for key, value in settings.items())
            yield _Tuned(method, choice, text, chosen)


def chosen_score(collection: Collection, runs: pd.DataFrame) -> tuple[str, bool]:
    """The OOD score to show, and whether validation outliers chose it."""
    # The paper's score comes first, and so wins a tie.
    order = sorted(collection.scores, key=lambda score: score != _PAPERS_SCORE)
    found = {score: collection.values(runs, f"validation_auroc_{score}") for score in order}
    by_seed = pd.DataFrame(found).rename(index=runs["seed"]).T.dropna(how="all")
    if by_seed.empty:
        return _PAPERS_SCORE, False
    return contest(by_seed, Scale())[-1].means.index[0], True


def _compared(collection: Collection, tuned: list[_Tuned], runs: pd.DataFrame) -> list[dict]:
    """A record for each method that is among these runs, which were all tested alike."""
    records: dict[str, dict[str, Any]] = {}
    parts: dict[str, list[pd.Series]] = {figure: [] for figure in _FIGURES}
    runs = runs.assign(method="")
    for each in tuned:
        if (own := runs[runs.index.isin(each.runs.index)]).empty:
            continue
        runs.loc[own.index, "method"] = each.method
        score, was_chosen = chosen_score(collection, own)
        for figure, found in parts.items():
            found.append(collection.values(own, f"auroc_{score}" if figure == "auroc" else figure))
        records[each.method] = {
            "method": each.method,
            "loss": own["loss"].iloc[0],
            "settings": each.settings,
            "settings_tried": each.choice.tried,
            "seeds_compared": len(each.choice.rounds[0].seeds),
            "seeds": len(parts["test_accuracy"][-1]),
            "diverged": int((own["status"] == "diverged").sum()),
            "score": score if len(parts["auroc"][-1]) else "",
            "score_chosen_on_validation": was_chosen,
        }
    for figure, found in parts.items():
        for method, figures in _summaries(runs, pd.concat(found), list(records)):
            records[method] |= {f"{figure}{suffix}": value for suffix, value in figures.items()}
    return list(records.values())


def _summaries(
    runs: pd.DataFrame, found: pd.Series, methods: list[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each method's mean of one figure and its difference from plain, by the columns' suffixes."""
    means = statistics.over_seeds(runs, found, ["method"]).reindex(methods)
    counts = runs.loc[found.index, "method"].value_counts()
    for method, (mean, low, high) in zip(methods, means.to_numpy(), strict=True):
        effect = statistics.Effect(0, 0, math.nan)
        if method != PLAIN:
            sides = (runs["method"] == method, runs["method"] == PLAIN)
            effect = statistics.paired_effect(runs, found, sides, [])
        figures = {"": mean, "_low": low, "_high": high, "_n": int(counts.get(method, 0))}
        figures |= {"_gain": effect.mean, "_gain_low": effect.low, "_gain_high": effect.high}
        figures |= {"_pairs": effect.seeds}
        yield method, figures | {"_answer": ANSWERS[effect.verdict] if effect.seeds else ""}


def _blocks(study: Study, by: Criterion) -> Iterator[list[dict[str, Any]]]:
    """The records of each data set, network, start and way of testing."""
    collection = study.collection
    network = [
        key
        for key in collection.training
        if key.partition(".")[0] in ("model", "weights")
        and key not in _TUNED_OPTIONS
        and not study.selection.pools(key)
    ]
    for dataset, runs in by.runs.groupby("dataset"):
        # Tuning may skip the costly tests, so how a run was tested does not bear on the choice.
        contests = labels.variants(runs, [*by.same_for_rivals, *network])
        for variant, rivals in runs.groupby(contests, sort=False):
            if not (tuned := list(_tune(collection, rivals, by))):
                continue
            chosen = pd.concat(each.runs for each in tuned)
            # What a tuning stage measured says nothing more, once the OOD sets have been added.
            with_ood = chosen["ood"].astype(bool)
            chosen = chosen[with_ood | ~chosen["run"].isin(chosen.loc[with_ood, "run"])]
            tests = labels.differing(chosen, collection.evaluation)
            for test, alike in chosen.groupby(tests, sort=False):
                where = {"dataset": dataset, "variant": ", ".join(filter(None, (variant, test)))}
                networks = {each.method: labels.network_name(each.runs.iloc[0]) for each in tuned}
                yield [
                    where | {"network": networks[record["method"]]} | record
                    for record in _compared(collection, tuned, alike)
                ]


def _with_interval(record: dict[str, Any], name: str, form: str) -> str:
    mean, low, high = (number(record[name + end], form) for end in ("", "_low", "_high"))
    return mean if math.isnan(record[f"{name}_low"]) else f"{mean} ({low} to {high})"


def _rows(block: list[dict[str, Any]]) -> Iterator[list[str]]:
    """A line for each method, and under it a line for its difference from plain cross entropy."""
    for record in block:
        means, gains = [], []
        for figure in _FIGURES:
            count, answer = record[f"{figure}_n"], record[f"{figure}_answer"]
            fewer = f", n={count}" * (0 < count < record["seeds"])
            means.append(_with_interval(record, figure, ".3f") + fewer)
            gain = f"{_with_interval(record, f'{figure}_gain', '+.3f')}: {answer}" * bool(answer)
            gains.append(gain if answer in ("", "undecided") else Best(gain))
        is_fixed = record["score"] and not record["score_chosen_on_validation"]
        yield [
            labels.titled(record["dataset"], record["variant"]),
            *(record[key] for key in ("network", "method", "settings")),
            str(record["settings_tried"]),
            f"{record['seeds']}" + f" ({record['diverged']} div.)" * bool(record["diverged"]),
            *means,
            record["score"] + " (not chosen)" * bool(is_fixed),
        ]
        if any(gains):
            yield ["", "", "", f"minus {PLAIN}", "", str(record["test_accuracy_pairs"]), *gains, ""]


def tuned_methods(study: Study) -> list[Table]:
    """The table of tuned methods, if any run has validation figures or `--by` asks for it."""
    if study.selection.by is None and study.runs["validation_data"].isna().all():
        return []
    by = criterion(study.collection, study.runs, study.selection.by or DEFAULT_CRITERION)
    blocks = list(_blocks(study, by))
    notes = []
    if absent := len(set(study.runs["run"]) - set(by.runs["run"])):
        notes.append(f"Runs without {by.name}, {absent} in all, take no part.")
    if any(block[0]["method"] != PLAIN for block in blocks):
        notes.append(f"Where {PLAIN} has no row, add loss=cross_entropy to compare with it.")
    whole, records = study.with_controls, [record for block in blocks for record in block]
    header = ["dataset", "network", "method", "chosen settings", "tried", "seeds"]
    table = Table(
        name="tuned",
        title="Each method at its best settings",
        caption=f"Settings are chosen by their mean {by.name} on the seeds that they share, among "
        "as many as were tried. The OOD score is chosen by AUROC on the validation outliers, if "
        "there are any. Figures are means on the test images over all seeds of the chosen "
        "settings, a diverged run counting as 0, with 95% intervals; one seed, or seeds that are "
        "all alike, give none. Differences pair the seeds. Bold is a difference whose interval "
        "excludes 0. "
        "There is no correction for the number of tests.",
        data=pd.DataFrame(records, columns=None if records else ["dataset"]).assign(by=by.name),
        header=[*header, *_FIGURES.values(), "score"],
        rows=[row for block in blocks for row in _rows(block)],
        notices=whole.notices(ood=True) + notes,
        caveats=whole.caveats(ood=True),
        keys=3,
    )
    return [table]
