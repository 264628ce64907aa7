"""Chooses runs and sorts them into panels, within which they may be pooled."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from mpt_sweep.errors import UserError, suggestion
from mpt_sweep.report import protocol, statistics
from mpt_sweep.report.collect import CIRCUMSTANCES, Collection
from mpt_sweep.report.where import matching
from mpt_sweep.specs.evaluations import Evaluation, Scale, current_revision
from mpt_sweep.specs.runs import AXES, DEMO_NOTICE, ImageSet, as_text
from mpt_sweep.store.states import STATES, StoredRun
from mpt_sweep.terminal import plural

# Settings that follow from another: pooled along with it, and named only if they add something.
_FOLLOWERS = {"train_data": ("test_data",), "ood": ("ood_data",), "ood_fit": ("ood_data",)}
_FINGERPRINTS = ("train_data", "test_data", "ood_data")
# Figures can be compared only between runs that agree on these.
_TASK = ("dataset", *_FINGERPRINTS, "noise_levels")
TRIANGLE = ("test_accuracy", "noise_auc", "auroc_max_energy")


@dataclass(frozen=True)
class Selection:
    """The report's options: which runs to keep, and which settings to split by or pool."""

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
    scales: list[dict[str, Scale]]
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
        """How these runs depart from the paper's protocol."""
        return protocol.differences(self.dataset, self.runs, self.image_sets)

    def asked(self, figure: str) -> pd.DataFrame:
        """The runs for which this figure was requested."""
        return self.runs[[figure in scales for scales in self.scales]]

    def scale(self, figure: str) -> Scale:
        """How a figure counts, as the first run that was asked for it says."""
        return next((scales[figure] for scales in self.scales if figure in scales), Scale())

    def values(self, figure: str, part: str = "", *, with_diverged: bool = True) -> pd.Series:
        """Each run's value, of `figure@part` if a part is named. A run without one is left out.

        A diverged run counts as the figure's scale says, if the figure was asked of it.
        """
        column = f"{figure}@{part}" if part else figure
        found = self.runs.get(column, pd.Series(None, self.runs.index)).astype(float)
        if with_diverged:
            counts_as = [
                each[figure].if_diverged if figure in each else None for each in self.scales
            ]
            diverged = self.runs["status"] == "diverged"
            found = found.mask(diverged, pd.Series(counts_as, self.runs.index, float))
        return found.dropna()

    @cached_property
    def survived(self) -> pd.Series:
        """1 for each finished run and 0 for each diverged one."""
        return self.runs["status"].map({"finished": 1.0, "diverged": 0.0}).dropna()

    def triangle_means(self) -> pd.DataFrame:
        """For each loss, α and batch size, its three means, `n` and how many `diverged`."""
        frame = pd.DataFrame({figure: self.values(figure) for figure in TRIANGLE}).dropna()
        runs = self.runs.loc[frame.index]
        frame["diverged"] = runs["status"] == "diverged"
        groups = frame.groupby([runs[key] for key in ("loss", "alpha", "batch_size")])
        counts = {"n": groups.size(), "diverged": groups["diverged"].sum()}
        return groups[list(TRIANGLE)].mean().assign(**counts).reset_index()


@dataclass(frozen=True)
class Study:
    """The chosen runs in their panels, and what a reader of any table must know about them."""

    collection: Collection
    selection: Selection
    runs: pd.DataFrame
    panels: list[Panel]

    @property
    def row_keys(self) -> list[str]:
        """Axes that split a table's rows but not the panels, whose figures and tests need them."""
        return [key for key in ("alpha", "seed") if key in self.selection.group_by]

    @cached_property
    def triangle(self) -> pd.DataFrame:
        """Every panel's three means, with its title as `dataset`.

        A setting is `unbeaten` if none on the same data and evaluation, in whichever panel, is
        higher on all three.
        """
        rivals: dict[object, list[pd.DataFrame]] = {}
        for panel in self.panels:
            task = tuple(frozenset(panel.runs[key]) for key in _TASK)
            rivals.setdefault(task, []).append(panel.triangle_means().assign(dataset=panel.title))
        judged = (
            each.assign(unbeaten=statistics.unbeaten(each[list(TRIANGLE)].to_numpy()))
            for each in map(pd.concat, rivals.values())
        )
        return pd.concat(judged, ignore_index=True)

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

    @cached_property
    def _outdated_detectors(self) -> list[str]:
        sources = (source for panel in self.panels for source in panel.sources)
        asked = {each.key: each for _, evaluation in sources for each in evaluation.detectors}
        return sorted({d.name for d in asked.values() if d.revision < current_revision(d)})

    def caveats(self, *, ood: bool) -> list[str]:
        """What must stay with the figures even in a bare CSV."""
        subsets = protocol.subsets([s for panel in self.panels for s in panel.image_sets], ood=ood)
        lines = self.incomplete
        if subsets:
            lines.append(f"SUBSET, so not a reproduction: {'; '.join(subsets)}.")
        if self.selection.where:
            lines.append(f"Only runs with {' and '.join(self.selection.where)}.")
        if self.selection.pool:
            lines.append(f"Pooled on request over {', '.join(self.selection.pool)}.")
        return lines

    def notices(self, *, ood: bool) -> list[str]:
        """The caveats, and all else that goes under a table or figure."""
        lines = self.caveats(ood=ood)
        if any(panel.dataset == "digits" for panel in self.panels):
            lines.append(DEMO_NOTICE)
        if any(
            p.dataset in protocol.paper_grid()["dataset"] and p.differences for p in self.panels
        ):
            lines.append("Not the paper's full experiment; beside_paper says what differs.")
        if stuck := int(self.runs["at_chance"].sum()):
            lines.append(f"{plural(stuck, 'run')} ended at chance accuracy, counted as measured.")
        if any(panel.runs["trained_in"].nunique() > 1 for panel in self.panels):
            lines.append("precision=auto gave some runs bf16 and others fp32; see trained_in.")
        versions = sorted(
            {v for each in self.runs["made_by"].dropna().unique() for v in each.split()}
        )
        if len(versions) > 1:
            lines.append(
                f"These runs mix versions of mpt-sweep: {', '.join(versions)}; see made_by."
            )
        if ood and self._outdated_detectors:
            lines.append(
                f"Values of {', '.join(self._outdated_detectors)} come from an earlier version "
                "that could round them wrongly. Repeat the sweep to measure them again."
            )
        if self.collection.duplicates:
            lines.append(f"{plural(self.collection.duplicates, 'duplicate run')} counted once.")
        return lines + self.collection.conflicts


def make_study(collection: Collection, selection: Selection) -> Study:
    """Apply the selection, and give runs that differ in more than the grid's axes a panel each."""
    runs = collection.runs
    settings = [*collection.settings, *CIRCUMSTANCES]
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
            scales = [collection.scales[at] for at in members.index]
            asked = set().union(*scales)
            scores = [score for score in collection.scores if f"auroc_{score}" in asked]
            panels.append(Panel(str(dataset), str(variant), members, sources, scales, scores))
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
