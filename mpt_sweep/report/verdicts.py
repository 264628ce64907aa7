"""The paper's three conclusions, each tested on paired seeds."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

import pandas as pd

from mpt_sweep.report import statistics
from mpt_sweep.report.statistics import Effect
from mpt_sweep.report.study import Panel, Study
from mpt_sweep.report.table import Best, Table, number
from mpt_sweep.specs.components import JOINT_LOSSES, MPT_LOSSES

_JOINT = "1. joint beats conditional"
_STABLE = "2. α > 1 improves stability and accuracy"
_OOD = "3. α > 1 improves AUROC"


def _views(runs: pd.DataFrame, metric: str, label: str) -> Iterator[tuple[str, pd.Series]]:
    yield label, statistics.values(runs, metric)
    # Counted as 0, divergence alone can make any metric look better.
    if (runs["status"] == "diverged").any():
        yield f"{label}, without diverged", statistics.values(runs, metric, with_diverged=False)


def _against_baselines(panel: Panel) -> Iterator[tuple[str, str, Effect]]:
    """Only for sweeps that go beyond the paper's losses."""
    runs = panel.runs
    loss, regularised = runs["loss"], runs["alpha"] > 1
    if loss.isin(MPT_LOSSES).all():
        return
    candidates = loss[regularised].unique()
    baselines = [
        name
        for name in loss[runs["alpha"] == 1].unique()
        if name == "conditional_ce" or name not in (*MPT_LOSSES, *candidates)
    ]
    measures = {"test_accuracy": "test accuracy", "auroc_max_energy": "AUROC max_energy"}
    for candidate, baseline in itertools.product(candidates, baselines):
        sides = ((loss == candidate) & regularised, (loss == baseline) & (runs["alpha"] == 1))
        name = "plain cross entropy" if baseline == "conditional_ce" else baseline
        for metric, measure in list(measures.items())[: 2 if panel.scores else 1]:
            for label, found in _views(runs, metric, measure):
                effect = statistics.paired_effect(runs, found, *sides, ["batch_size"])
                yield f"{candidate} at α > 1 beats {name}", label, effect


def _effects(panel: Panel) -> Iterator[tuple[str, str, Effect]]:
    runs = panel.runs[panel.runs["loss"].isin(MPT_LOSSES)]
    loss, alpha, views = runs["loss"], runs["alpha"], partial(_views, runs)

    def above_one(found: pd.Series) -> Effect:
        return statistics.paired_effect(runs, found, alpha > 1, alpha == 1, ["loss", "batch_size"])

    for joint in JOINT_LOSSES:
        for label, found in views("test_accuracy", f"test accuracy of {joint}"):
            sides = (loss == joint, loss == "conditional_ce")
            yield (
                _JOINT,
                label,
                statistics.paired_effect(runs, found, *sides, ["alpha", "batch_size"]),
            )
    yield _STABLE, "share not diverged", above_one(statistics.values(runs, "survived"))
    for label, found in views("test_accuracy", "test accuracy"):
        yield _STABLE, label, above_one(found)
    for score in panel.scores[:3]:
        for label, found in views(f"auroc_{score}", f"AUROC {score}"):
            yield _OOD, label, above_one(found)
    yield from _against_baselines(panel)


def _interval(effect: Effect) -> str:
    if effect.seeds < 2:
        return "none: one seed" if effect.seeds else "none: no pairs"
    same = " (all seeds alike)" if effect.high - effect.low < 1e-12 else ""
    return f"{effect.low:+.3f} to {effect.high:+.3f}{same}"


def verdicts(study: Study) -> Table:
    found = [(panel.title, *effect) for panel in study.panels for effect in _effects(panel)]
    records = [
        {"dataset": title, "conclusion": claim, "measure": measure}
        | asdict(effect)
        | {"verdict": effect.verdict}
        for title, claim, measure, effect in found
    ]
    rows = [
        [
            *names,
            str(effect.seeds),
            number(effect.mean, "+.3f"),
            _interval(effect),
            (str if effect.verdict == "undecided" else Best)(effect.verdict),
        ]
        for *names, effect in found
    ]
    return Table(
        name="verdicts",
        title="The paper's conclusions, tested",
        caption="Each effect is a mean difference between runs matched in all else, with one value "
        "for each seed and a 95% t-interval over the seeds. Supported: the interval is above 0. "
        "Contradicted: below 0. A diverged run counts as 0 unless the row leaves its pair out. "
        "There is no correction for the number of tests.",
        data=pd.DataFrame(records).rename(columns={"mean": "effect"}),
        header=["dataset", "conclusion", "measure", "seeds", "effect", "95% interval", "verdict"],
        rows=rows,
        notices=study.notices(ood=True),
        caveats=study.caveats(ood=True),
    )
