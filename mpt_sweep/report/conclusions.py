"""The report's tests summed up, in a sentence for each claim."""

from dataclasses import dataclass

import pandas as pd

from mpt_sweep.report import labels, verdicts
from mpt_sweep.report.study import Study
from mpt_sweep.report.table import Table
from mpt_sweep.report.tuned import ANSWERS, PLAIN
from mpt_sweep.specs.components import MPT_LOSSES
from mpt_sweep.terminal import plural

_MOST_NAMED = 3


@dataclass(frozen=True)
class Conclusion:
    """One of the paper's claims, with our verdict, a sentence on it, and what qualifies that."""

    claim: str
    verdict: str
    sentence: str
    qualifiers: str = ""


def conclusions(study: Study, tested: Table, tuned: Table | None) -> list[Conclusion]:
    """From the table of verdicts, and from that of each method at its best if there is one."""
    return _of_verdicts(study, tested.data) + (_of_tuned(tuned.data) if tuned else [])


def _verdict(tests: pd.DataFrame) -> str:
    decided = set(tests["verdict"]) - {"undecided"}
    if len(decided) != 1:
        return "mixed" if decided else "undecided"
    return "partly " * (tests["verdict"].nunique() > 1) + decided.pop()


def _effects(tests: pd.DataFrame) -> str:
    """What the tests of one panel were set against, and what they found."""
    clauses = []
    seeds = plural(tests["seeds"].max(), "seed")
    for verdict in ("supported", "contradicted", "undecided"):
        if len(own := tests[tests["verdict"] == verdict]):
            named = labels.joined([f"{t.measure} ({t.effect:+z.3f})" for t in own.itertuples()])
            verb, change = "is" if len(own) == 1 else "are", f"change{'s' * (len(own) > 1)}"
            clauses.append(
                f"the {change} in {named} could be chance, with {seeds}"
                if verdict == "undecided"
                else f"{named} {verb} {'higher' if verdict == 'supported' else 'lower'}"
            )
    against = tests["against"].iloc[0].partition(",")[0]
    return f"{against}, {'; '.join(clauses)}."


def _where(tests: pd.DataFrame) -> str:
    """The verdicts of several panels in a sentence, without its capital and full stop."""
    places: dict[str, list[str]] = {}
    for title, own in tests.groupby("dataset", sort=False):
        places.setdefault(_verdict(own), []).append(str(title))
    total = sum(map(len, places.values()))
    if total == 1:
        return next(iter(places))
    return "; ".join(
        f"{verdict} on {labels.joined(titles)}"
        if total <= _MOST_NAMED
        else f"{verdict} in {len(titles)} of {total} groups of runs"
        for verdict, titles in places.items()
    )


def _of_verdicts(study: Study, data: pd.DataFrame) -> list[Conclusion]:
    """All three or, if the sweep bears on none of them, its first tests against baselines."""
    claims = verdicts.CLAIMS
    if not data["conclusion"].isin(claims).any():
        claims = {name: (name, "") for name in data["conclusion"].unique()[: len(claims)]}
    found, papers = [], {panel.title for panel in study.panels if panel.is_papers_method}
    for name, (claim, needs) in claims.items():
        tests = data[data["conclusion"] == name]
        controlled = tests["against"] == verdicts.CONTROL
        without = tests["measure"].str.endswith(verdicts.WITHOUT_DIVERGED)
        # Where the paper's own method was tested, other runs have no say in the verdict.
        beyond = ~tests["dataset"].isin(papers) & tests["dataset"].isin(papers).any()
        tests, further = tests[~beyond], tests[beyond & ~controlled & ~without]
        controlled, without = controlled[~beyond], without[~beyond]
        if (main := tests[~controlled & ~without]).empty:
            if (main := tests[~without]).empty:
                found.append(Conclusion(claim, "not tested", f"That needs results for {needs}."))
                continue
            without, controlled = without & controlled, controlled & False
        sentence = _sentence(main, is_only=len(study.panels) == 1 and bool(papers))
        verdict, notes = _verdict(main), []
        for lead, others in (
            ("Without the diverged runs", tests[without & ~controlled]),
            ("Against α = 1 at the smaller rate lr/α", tests[controlled & ~without]),
            ("With another prior or start", further),
        ):
            # That more tests decide nothing either goes without saying.
            if len(others) and {verdict, _verdict(others)} != {"undecided"}:
                left = _where(others) if others["seeds"].any() else "nothing is left to compare"
                notes.append(f"{lead}: {'the same' if left == _where(main) else left}.")
        if verdict != "undecided" and main["against"].str.endswith(verdicts.NO_CONTROL).any():
            notes.append("Not tested against a smaller learning rate.")
        found.append(Conclusion(claim, verdict, sentence, " ".join(notes)))
    return found


def _sentence(tests: pd.DataFrame, *, is_only: bool) -> str:
    """What the tests found. It names their runs, unless those are the only ones."""
    if tests["dataset"].nunique() > 1:
        text = _where(tests)
        return f"{text[0].upper()}{text[1:]}."
    lead = "Against" if is_only else f"On {tests['dataset'].iloc[0]}, against"
    return f"{lead} {_effects(tests)}"


def _of_tuned(data: pd.DataFrame) -> list[Conclusion]:
    """Whether MPT helps once each method has its own best settings, if any had a choice."""
    verdict_of = {answer: verdict for verdict, answer in ANSWERS.items()}
    tests = pd.DataFrame(
        {
            "dataset": labels.titled(row["dataset"], row["variant"]),
            "measure": f"{name} of {row['method']}",
            "verdict": verdict_of[row[f"{figure}_answer"]],
            "effect": row[f"{figure}_gain"],
            "seeds": row[f"{figure}_pairs"],
            "against": PLAIN,
        }
        for figure, name in (("test_accuracy", "test accuracy"), ("auroc", "AUROC"))
        for row in data.to_dict("records")
        if row["loss"] in MPT_LOSSES and row[f"{figure}_answer"]
    )
    if tests.empty or data["settings_tried"].max() < 2:
        return []
    sentence = _sentence(tests, is_only=len(data[["dataset", "variant"]].drop_duplicates()) == 1)
    claim = f"With each at its best settings, the MPT losses beat {PLAIN}"
    return [Conclusion(claim, _verdict(tests), sentence)]
