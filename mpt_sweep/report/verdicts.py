"""The paper's three conclusions, each tested on paired seeds."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

import pandas as pd

from mpt_sweep.report import statistics
from mpt_sweep.report.labels import PRETRAINED
from mpt_sweep.report.statistics import Effect
from mpt_sweep.report.study import Panel, Study
from mpt_sweep.report.table import Best, Table, number
from mpt_sweep.report.tuned import PLAIN, is_plain
from mpt_sweep.specs.components import JOINT_LOSSES, MPT_LOSSES

_JOINT = "1. joint beats conditional"
_STABLE = "2. α > 1 improves stability and accuracy"
_OOD = "3. α > 1 improves AUROC"
CONTROL = "control: α = 1 at lr/α"
NO_CONTROL = "; no control"
WITHOUT_DIVERGED = ", without diverged"
# Each conclusion as a claim, and the runs that it takes to test it.
CLAIMS = {
    _JOINT: (
        "Joint training beats conditional",
        "conditional_ce and a joint loss, alike in all else",
    ),
    _STABLE: ("α > 1 improves stability and accuracy", "an MPT loss at α = 1 and above"),
    _OOD: ("α > 1 improves OOD detection", "an MPT loss at α = 1 and above, with OOD sets"),
}

_COLUMNS = [
    *("dataset", "conclusion", "measure", "seeds", "pairs"),
    *("mean", "low", "high", "verdict", "against"),
]

# A conclusion, the measure, what it is set against, and the effect.
_Tests = Iterator[tuple[str, str, str, Effect]]


def _views(panel: Panel, figure: str, label: str) -> Iterator[tuple[str, pd.Series]]:
    yield label, panel.values(figure)
    # Counted as 0, divergence alone can make any metric look better.
    if (panel.runs["status"] == "diverged").any():
        yield label + WITHOUT_DIVERGED, panel.values(figure, with_diverged=False)


def _against_baselines(panel: Panel) -> _Tests:
    """Only for sweeps that go beyond the paper's losses."""
    runs = panel.runs
    loss, regularised = runs["loss"], runs["alpha"] > 1
    if loss.isin(MPT_LOSSES).all():
        return
    candidates, names = loss[regularised].unique(), loss.mask(is_plain(runs), PLAIN)
    baselines = [
        n for n in names[runs["alpha"] == 1].unique() if n not in (*MPT_LOSSES, *candidates)
    ]
    measures = {"test_accuracy": "test accuracy", "auroc_max_energy": "AUROC max_energy"}
    for candidate, name in itertools.product(candidates, baselines):
        sides = ((loss == candidate) & regularised, (names == name) & (runs["alpha"] == 1))
        for metric, measure in list(measures.items())[: 2 if panel.scores else 1]:
            for label, found in _views(panel, metric, measure):
                effect = statistics.paired_effect(runs, found, sides, ["batch_size"])
                yield f"{candidate} at α > 1 beats {name}", label, f"{name}, same lr", effect


def _on_alpha(panel: Panel, match: list[str], against: str) -> _Tests:
    """The runs at α > 1 against those at α = 1 that match them."""
    runs, views = panel.runs, partial(_views, panel)
    alpha = runs["alpha"].where(runs["loss"].isin(MPT_LOSSES))
    above_one = partial(statistics.paired_effect, runs, sides=(alpha > 1, alpha == 1), match=match)
    yield _STABLE, "share not diverged", against, above_one(panel.survived, is_share=True)
    for label, found in views("test_accuracy", "test accuracy"):
        yield _STABLE, label, against, above_one(found)
    for score in panel.scores[:3]:
        for label, found in views(f"auroc_{score}", f"AUROC {score}"):
            yield _OOD, label, against, above_one(found)


def _effects(panel: Panel, controlled: Panel) -> _Tests:
    runs, loss = panel.runs, panel.runs["loss"]
    for joint in (each for each in JOINT_LOSSES if {each, "conditional_ce"} <= set(loss)):
        for label, found in _views(panel, "test_accuracy", f"test accuracy of {joint}"):
            sides = (loss == joint, loss == "conditional_ce")
            effect = statistics.paired_effect(runs, found, sides, ["alpha", "batch_size"])
            yield _JOINT, label, "conditional_ce", effect
    has_control = not controlled.runs.empty
    against = "α = 1, same lr" + ("" if has_control else NO_CONTROL)
    if runs["alpha"].nunique() > 1:
        yield from _on_alpha(panel, ["loss", "batch_size"], against)
    if has_control:
        yield from _on_alpha(controlled, ["control"], CONTROL)
    yield from _against_baselines(panel)


def _with_pairs(tests: _Tests) -> _Tests:
    """Without the tests of runs that are not there. One that divergence leaves no pairs stays."""
    was_tested = False
    for test in tests:
        if not test[1].endswith(WITHOUT_DIVERGED):
            was_tested = test[-1].pairs > 0
        if was_tested:
            yield test


def _claim_order(test: tuple[str, str, str, Effect]) -> int:
    return [*CLAIMS, test[0]].index(test[0])


def _on_controls(study: Study) -> list[str]:
    """Says which runs at α > 1 lack a control, and for which a smaller rate is none."""
    runs = study.with_result
    treated = runs[runs["loss"].isin(MPT_LOSSES) & (runs["alpha"] > 1) & (runs["epochs"] > 0)]
    given = treated.reindex(columns=["optimizer", "model", "model.frozen"]).astype(str)
    frozen = (given["model"] == PRETRAINED) & (given["model.frozen"] == "True")
    exempt = frozen | (given["optimizer"] == "adamw")
    return _uncontrolled(study, treated[~exempt]) + [
        "Under AdamW or on a frozen backbone, α acts as a larger rate in the last layer, so α = 1 "
        "at lr/α is no fair control. Sweep lr with validation images, and compare each method at "
        "its best settings."
    ] * bool(exempt.any())


def _uncontrolled(study: Study, treated: pd.DataFrame) -> list[str]:
    if (lacking := treated[~treated.index.isin(study.control_of.index)]).empty:
        return []
    rates = sorted({float(f"{rate:.4g}") for rate in lacking["lr"] / lacking["alpha"]})
    which = "" if len(lacking) == len(treated) else f" for {len(lacking)} of {len(treated)} runs"
    return [
        f"No control has been run{which}, so a gain from α may be only that of a smaller learning "
        f"rate. To tell, repeat the sweep with alpha=1 lr={','.join(map(str, reversed(rates)))}."
    ]


def _interval(effect: Effect) -> str:
    if effect.seeds < 2:
        return "none: one seed" if effect.seeds else "none: no pairs"
    if pd.isna(effect.low):
        return "none: all seeds alike"
    return f"{effect.low:+.3f} to {effect.high:+.3f}"


def verdicts(study: Study) -> Table:
    """Each conclusion's effects in each panel, with their intervals and verdicts."""
    found = [
        (panel.title, *test)
        for panel in study.panels
        for test in sorted(_with_pairs(_effects(panel, study.controlled(panel))), key=_claim_order)
    ]
    records = [
        {"dataset": title, "conclusion": claim, "measure": measure}
        | asdict(effect)
        | {"verdict": effect.verdict, "against": against}
        for title, claim, measure, against, effect in found
    ]
    rows = [
        [
            title,
            claim,
            against,
            measure,
            str(effect.seeds),
            number(effect.mean, "+.3f"),
            _interval(effect),
            (str if effect.verdict == "undecided" else Best)(effect.verdict),
        ]
        for title, claim, measure, against, effect in found
    ]
    return Table(
        name="verdicts",
        title="The paper's conclusions, tested",
        caption="Each effect is a mean difference between runs matched in all else, with one value "
        "for each seed and a 95% t-interval over the seeds, which is widened where divergence "
        "enters. Supported: the interval is above 0. Contradicted: below 0. Bold is either. "
        "Seeds that are all alike give no interval, and decide only if there are six or more. "
        "A diverged run counts as 0 unless the row leaves its pair out. "
        "There is no correction for the number of tests.",
        data=pd.DataFrame(records, columns=_COLUMNS).rename(columns={"mean": "effect"}),
        header=[
            *("dataset", "conclusion", "against", "measure"),
            *("seeds", "effect", "95% interval", "verdict"),
        ],
        rows=rows,
        notices=study.with_controls.notices(ood=True) + _on_controls(study),
        caveats=study.with_controls.caveats(ood=True),
        keys=4,
    )
