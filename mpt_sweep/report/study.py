"""Chooses runs and sorts them into panels, within which they may be pooled."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from mpt_sweep.errors import UserError, suggestion
from mpt_sweep.report import method
from mpt_sweep.report.collect import Collection
from mpt_sweep.report.where import matching
from mpt_sweep.specs.components import LOGIT_SCORES
from mpt_sweep.specs.evaluations import Evaluation
from mpt_sweep.specs.runs import AXES, DEMO_NOTICE, ImageSet, as_text
from mpt_sweep.store.states import STATES, StoredRun
from mpt_sweep.terminal import plural

# Settings that follow from another: pooled along with it, and named only if they add something.
_FOLLOWERS = {"train_data": ("test_data",), "ood": ("ood_data",), "ood_fit": ("ood_data",)}
_FINGERPRINTS = ("train_data", "test_data", "ood_data")


@dataclass(frozen=True)
class Selection:
    where: Sequence[str] = ()
    group_by: Sequence[str] = ()
    pool: Sequence[str] = ()


@dataclass(frozen=True)
class Panel:
    """Runs on one data set that differ in nothing but the grid's axes."""

    dataset: str
    variant: str
    runs: pd.DataFrame
    sources: list[tuple[StoredRun, Evaluation]]
    scores: list[str]

    @property
    def title(self) -> str:
        return f"{self.dataset} [{self.variant}]" if self.variant else self.dataset

    @cached_property
    def image_sets(self) -> list[ImageSet]:
        sets = ((entry.trial.run.train, each.test, *each.ood) for entry, each in self.sources)
        return list(dict.fromkeys(images for group in sets for images in group))

    @cached_property
    def differences(self) -> list[str]:
        return method.differences(self)

    def subsets(self, *, ood: bool) -> list[str]:
        partial = (images for images in self.image_sets if images.subset_of)
        return list(dict.fromkeys(str(each) for each in partial if ood or each.split != "ood"))

    def asked(self, score: str) -> pd.DataFrame:
        """The runs for which this score was requested."""
        if score in LOGIT_SCORES:
            return self.runs
        return self.runs[[score in names for names in self.runs["detectors"]]]


@dataclass(frozen=True)
class Study:
    collection: Collection
    selection: Selection
    runs: pd.DataFrame
    panels: list[Panel]

    @property
    def row_keys(self) -> list[str]:
        """Axes that split a table's rows but not the panels, whose figures and tests need them."""
        return [key for key in ("alpha", "seed") if key in self.selection.group_by]

    @cached_property
    def gaps(self) -> dict[str, int]:
        status = self.runs["status"]
        absent = [state for state in ("missing", *STATES) if state not in ("finished", "diverged")]
        counts: dict[str, int] = {state: int((status == state).sum()) for state in absent}
        counts["not fully evaluated"] = int(
            ((status == "finished") & ~self.runs["evaluated"]).sum()
        )
        return {name: count for name, count in counts.items() if count}

    @property
    def incomplete(self) -> list[str]:
        parts = [f"{count} {name}" for name, count in self.gaps.items()]
        text = f"of {plural(len(self.runs), 'run')}, {', '.join(parts)}" if parts else ""
        if self.collection.unreadable:
            text += "; " * bool(text) + plural(len(self.collection.unreadable), "unreadable file")
        return [f"INCOMPLETE sweep: {text}. These are left out, not counted as 0."] if text else []

    def caveats(self, *, ood: bool) -> list[str]:
        """What must stay with the figures even in a bare CSV."""
        subsets = dict.fromkeys(text for panel in self.panels for text in panel.subsets(ood=ood))
        lines = self.incomplete
        if subsets:
            lines.append(f"SUBSET, so not a reproduction: {'; '.join(subsets)}.")
        if self.selection.where:
            lines.append(f"Only runs with {' and '.join(self.selection.where)}.")
        if self.selection.pool:
            lines.append(f"Pooled on request over {', '.join(self.selection.pool)}.")
        return lines

    def notices(self, *, ood: bool) -> list[str]:
        lines = self.caveats(ood=ood)
        if any(panel.dataset == "digits" for panel in self.panels):
            lines.append(DEMO_NOTICE)
        if any(p.dataset in method.PAPER_DATASETS and p.differences for p in self.panels):
            lines.append("Not the paper's full experiment; beside_paper says what differs.")
        if stuck := int(self.runs["at_chance"].sum()):
            lines.append(f"{plural(stuck, 'run')} ended at chance accuracy, counted as measured.")
        if any(panel.runs["trained_in"].nunique() > 1 for panel in self.panels):
            lines.append("precision=auto gave some runs bf16 and others fp32; see trained_in.")
        if self.collection.duplicates:
            lines.append(f"{plural(self.collection.duplicates, 'duplicate run')} counted once.")
        return lines + self.collection.conflicts


def make_study(collection: Collection, selection: Selection) -> Study:
    runs = collection.runs
    settings = [*collection.settings, "trained_in", "hardware"]
    for key in (*selection.group_by, *selection.pool):
        if key in ("detector", "detectors"):
            raise UserError("detectors are never pooled: each has its own column in Table 3")
        if key not in settings:
            raise UserError(f"no run has a setting named {key}.{suggestion(key, settings)}")
    if fixed := {"dataset", "loss"} & set(selection.pool):
        raise UserError(f"the tables are laid out by {fixed.pop()}, so it cannot be pooled")
    runs = matching(runs, selection.where)

    def pooled(key: str) -> bool:
        return any(
            key == asked or key.startswith(f"{asked}.") or key in _FOLLOWERS.get(asked, ())
            for asked in selection.pool
        )

    apart = [key for key in collection.settings if key not in AXES and not pooled(key)]
    apart += [
        k for k in selection.group_by if k not in (*apart, "dataset", "loss", "alpha", "seed")
    ]
    of_loss = [key for key in apart if key.startswith("loss.")]
    labelled = runs.copy()
    for name, group in runs.groupby("loss"):
        details = _labels(group, of_loss).str.replace("loss.", "")
        labelled.loc[group.index, "loss"] = [f"{name}({d})" if d else name for d in details]
    panels = []
    for dataset, group in labelled.groupby("dataset"):
        variants = _labels(group, [key for key in apart if key not in of_loss])
        for variant, members in group.groupby(variants, sort=False):
            if members["run"].duplicated().any():
                raise UserError(
                    "--pool would count one run several times, once for each way in which it was "
                    "evaluated; choose one with --where"
                )
            sources = [collection.sources[at] for at in members.index]
            asked = {*LOGIT_SCORES}.union(*members["detectors"])
            scores = [score for score in collection.scores if score in asked]
            has_ood = any(evaluation.ood for _, evaluation in sources)
            panels.append(Panel(str(dataset), str(variant), members, sources, scores * has_ood))
    return Study(collection, selection, runs, panels)


def _labels(runs: pd.DataFrame, keys: list[str]) -> pd.Series:
    """`key=value` for each of the keys that vary among these runs."""
    varying = [key for key in keys if runs[key].nunique(dropna=False) > 1]
    labels = pd.Series("", index=runs.index)
    for key in sorted(varying, key=lambda key: key in _FINGERPRINTS):
        parts = runs[key].map(
            lambda value, key=key: "" if pd.isna(value) else f", {key}={as_text(value)}"
        )
        longer = labels + parts
        minor = key in _FINGERPRINTS or key.endswith(("._target_", ".code"))
        if not minor or longer.nunique() > labels.nunique():
            labels = longer
    return labels.str.removeprefix(", ")
