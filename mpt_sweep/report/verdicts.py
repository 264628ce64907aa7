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


def _views(panel: Panel, figure: str, label: str) -> Iterator[tuple[str, pd.Series]]:
    yield label, panel.values(figure)
    # Counted as 0, divergence alone can make any metric look better.
    if (panel.runs["status"] == "diverged").any():
        yield f"{label}, without diverged", panel.values(figure, with_diverged=False)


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
            for label, found in _views(panel, metric, measure):
                effect = statistics.paired_effect(runs, found, sides, ["batch_size"])
                yield f"{candidate} at α > 1 beats {name}", label, effect


def _effects(panel: Panel) -> Iterator[tuple[str, str, Effect]]:
    runs, views = panel.runs, partial(_views, panel)
    loss, alpha = runs["loss"], runs["alpha"].where(runs["loss"].isin(MPT_LOSSES))
    above_one = partial(
        statistics.paired_effect, runs, sides=(alpha > 1, alpha == 1), match=["loss", "batch_size"]
    )
    for joint in JOINT_LOSSES:
        for label, found in views("test_accuracy", f"test accuracy of {joint}"):
            sides = (loss == joint, loss == "conditional_ce")
            effect = statistics.paired_effect(runs, found, sides, ["alpha", "batch_size"])
            yield _JOINT, label, effect
    yield _STABLE, "share not diverged", above_one(panel.survived, is_share=True)
    for label, found in views("test_accuracy", "test accuracy"):
        yield _STABLE, label, above_one(found)
    for score in panel.scores[:3]:
        for label, found in views(f"auroc_{score}", f"AUROC {score}"):
            yield _OOD, label, above_one(found)
    yield from _against_baselines(panel)


def _interval(effect: Effect) -> str:
    if effect.seeds < 2:
        return "none: one seed" if effect.seeds else "none: no pairs"
    if pd.isna(effect.low):
        return "none: all seeds alike"
    return f"{effect.low:+.3f} to {effect.high:+.3f}"


def verdicts(study: Study) -> Table:
    """Each conclusion's effects in each panel, with their intervals and verdicts."""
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
        "for each seed and a 95% t-interval over the seeds, which is widened where divergence "
        "enters. Supported: the interval is above 0. Contradicted: below 0. Seeds that are all "
        "alike give no interval, and decide only if there are six or more. A diverged run counts "
        "as 0 unless the row leaves its pair out. "
        "There is no correction for the number of tests.",
        data=pd.DataFrame(records).rename(columns={"mean": "effect"}),
        header=["dataset", "conclusion", "measure", "seeds", "effect", "95% interval", "verdict"],
        rows=rows,
        notices=study.notices(ood=True),
        caveats=study.caveats(ood=True),
    )
