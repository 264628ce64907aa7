"""Chooses runs and sorts them into panels, within which they may be pooled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from mpt_sweep.errors import UserError, suggestion
from mpt_sweep.report import controls, labels, protocol, statistics
from mpt_sweep.report.collect import CIRCUMSTANCES, Collection
from mpt_sweep.report.where import matching
from mpt_sweep.specs.evaluations import Evaluation, current_revision
from mpt_sweep.specs.labels import UNKNOWN_LOSS
from mpt_sweep.specs.measurements import Scale
from mpt_sweep.specs.runs import AXES, DEMO_NOTICE, UNIFORM_PRIOR, ImageSet
from mpt_sweep.store.states import STATES, StoredRun
from mpt_sweep.terminal import plural

# Settings that follow from another: pooled along with it, and named only if they add something.
_FOLLOWERS = {
    "train_data": ("test_data", "validation_data"),
    "ood": ("ood_data", "ood_groups"),
    "ood_split": ("ood_data",),
    "shifted": ("shifted_data",),
    "ood_fit": ("ood_data", "validation_ood_data"),
    "validation_ood": ("validation_ood_data",),
}
# Test figures can be compared only between runs that agree on these.
_TASK = ("dataset", "train_data", "test_data", "ood_data", "noise_levels")
_ON_STARTS = {
    labels.PRETRAINED: "Runs marked pretrained have learnt from other images, which may resemble "
    "the OOD sets. The paper's network is trained from scratch.",
    labels.GIVEN_WEIGHTS: "Runs with given weights build on earlier training, which their epochs "
    "do not count. The paper's network is trained from scratch.",
}
TRIANGLE = ("test_accuracy", "noise_auc", "auroc_max_energy")


@dataclass(frozen=True)
class Selection:
    """The report's options: which runs to keep, what to split by or pool, and what to tune by."""

    where: Sequence[str] = ()
    group_by: Sequence[str] = ()
    pool: Sequence[str] = ()
    by: str | None = None

    def pools(self, key: str) -> bool:
        """Whether `--pool` names this setting, its component or a setting that it follows from."""
        return any(
            key == asked or key.startswith(f"{asked}.") or key in _FOLLOWERS.get(asked, ())
            for asked in self.pool
        )


@dataclass(frozen=True)
class Panel:
    """Runs on one data set that differ in nothing but the grid's axes."""

    dataset: str
    variant: str
    runs: pd.DataFrame
    collection: Collection

    @property
    def title(self) -> str:
        return labels.titled(self.dataset, self.variant)

    @cached_property
    def start(self) -> tuple[str, ...]:
        """The marks that say where these runs' weights began; none for a start from scratch."""
        return labels.starts(self.runs[:1]).iloc[0]

    @property
    def is_papers_method(self) -> bool:
        """Whether these runs start from scratch, and any prior that they have is the paper's."""
        return not self.start and bool((self.runs["prior"] == UNIFORM_PRIOR.name).all())

    @cached_property
    def sources(self) -> list[tuple[StoredRun, Evaluation]]:
        return [self.collection.sources[at] for at in self.runs.index]

    @cached_property
    def scales(self) -> list[dict[str, Scale]]:
        return [self.collection.scales[at] for at in self.runs.index]

    @cached_property
    def scores(self) -> list[str]:
        """The OOD scores that were asked of any of these runs."""
        asked = set().union(*self.scales)
        return [score for score in self.collection.scores if f"auroc_{score}" in asked]

    @cached_property
    def evaluations(self) -> list[Evaluation]:
        return list({id(each): each for _, each in self.sources}.values())

    @cached_property
    def image_sets(self) -> list[ImageSet]:
        trained = (entry.trial.run.train for entry, _ in self.sources)
        judged = (images for each in self.evaluations for images in (each.test, *each.ood))
        return list(dict.fromkeys((*trained, *judged)))

    @cached_property
    def ood_sets(self) -> list[str]:
        return list(dict.fromkeys(images.name for each in self.evaluations for images in each.ood))

    @cached_property
    def ood_groups(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.evaluations for name, _ in each.ood_groups))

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
        """What each run counts as; see `Collection.values`."""
        return self.collection.values(self.runs, figure, part, with_diverged=with_diverged)

    @cached_property
    def with_result(self) -> pd.DataFrame:
        return self.runs.loc[self.survived.index]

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
    # The runs that serve only as controls for α, and so are in none of those panels.
    controls: list[Panel]

    @cached_property
    def with_controls(self) -> "Study":
        """For the notices of a table that the controls are part of."""
        return replace(self, panels=self.panels + self.controls, controls=[])

    @cached_property
    def with_result(self) -> pd.DataFrame:
        return self.runs[self.runs["status"].isin(["finished", "diverged"])]

    @cached_property
    def control_of(self) -> pd.Series:
        """By the index of a run at α > 1, that of its control, if this has a result."""
        return controls.control_of(self.with_result, self.collection.settings)

    def controlled(self, panel: Panel) -> Panel:
        """Those of a panel's runs that have a control, and their controls.

        `control` is the index of a pair's control, and `for_alpha` the α that the pair is about.
        """
        pairs = self.control_of[self.control_of.index.isin(panel.runs.index)]
        treated = self.runs.loc[pairs.index].assign(control=pairs)
        alphas = treated.groupby("control")["alpha"].first()
        twins = self.runs.loc[alphas.index].assign(control=alphas.index, for_alpha=alphas)
        return replace(panel, runs=pd.concat([treated.assign(for_alpha=treated["alpha"]), twins]))

    @cached_property
    def counted(self) -> pd.DataFrame:
        """The runs that are in the panels."""
        return self.runs.drop([at for panel in self.controls for at in panel.runs.index])

    @cached_property
    def any_diverged(self) -> bool:
        return bool((self.runs["status"] == "diverged").any())

    def pooled(self, keys: Sequence[str], sentence: str) -> str:
        """The sentence with the values of those keys that vary within a panel's loss, if any do."""
        parts = [self._pooled_values[key] for key in keys if key in self._pooled_values]
        return sentence.format(labels.joined(parts)) if parts else ""

    @cached_property
    def _pooled_values(self) -> dict[str, str]:
        keys = ["alpha", "batch_size", "seed"]
        parts = [panel.with_result[["loss", *keys]] for panel in self.panels]
        runs = pd.concat(parts, keys=range(len(parts)), names=["panel", "at"])
        varies = runs.groupby(["panel", "loss"]).transform("nunique") > 1
        return {key: labels.values_of(runs[varies[key]], key) for key in keys if varies[key].any()}

    @property
    def row_keys(self) -> list[str]:
        """Axes that split a table's rows but not the panels, whose figures and tests need them."""
        return [key for key in ("alpha", "seed") if key in self.selection.group_by]

    @cached_property
    def triangle(self) -> pd.DataFrame:
        """Every panel's three means, with its title as `dataset` and that of its rivals as `task`.

        A setting is `unbeaten` if none on the same data and evaluation, in whichever panel, is
        higher on all three. Pretrained networks compete only with each other, and so do runs from
        given weights.
        """
        rivals: dict[object, list[Panel]] = {}
        for panel in self.panels:
            task = (panel.start, *(frozenset(panel.runs[key]) for key in _TASK))
            rivals.setdefault(task, []).append(panel)
        judged = []
        for panels in rivals.values():
            each = pd.concat(p.triangle_means().assign(dataset=p.title) for p in panels)
            each["unbeaten"] = statistics.unbeaten(each[list(TRIANGLE)].to_numpy())
            first = panels[0]
            is_all = len(panels) == sum(p.dataset == first.dataset for p in self.panels)
            others = f" and {len(panels) - 1} more" * (len(panels) > 1)
            whole = labels.titled(first.dataset, ", ".join(first.start))
            name = whole if is_all and others else first.title + others
            judged.append(each.assign(task=name))
        return pd.concat(judged, ignore_index=True)

    @cached_property
    def gaps(self) -> dict[str, int]:
        status = self.counted["status"]
        absent = [state for state in ("missing", *STATES) if state not in ("finished", "diverged")]
        counts: dict[str, int] = {state: int((status == state).sum()) for state in absent}
        counts["not fully evaluated"] = int(
            ((status == "finished") & ~self.counted["evaluated"]).sum()
        )
        return {name: count for name, count in counts.items() if count}

    @property
    def incomplete(self) -> list[str]:
        parts = [f"{count} {name}" for name, count in self.gaps.items()]
        text = f"of {plural(len(self.counted), 'run')}, {', '.join(parts)}" if parts else ""
        if self.collection.unreadable:
            text += "; " * bool(text) + plural(len(self.collection.unreadable), "unreadable file")
        return [f"INCOMPLETE sweep: {text}. These are left out, not counted as 0."] if text else []

    @property
    def at_chance(self) -> list[str]:
        stuck = int(self.counted["at_chance"].sum())
        return [f"{plural(stuck, 'run')} ended at chance accuracy, counted as measured."] * (
            stuck > 0
        )

    @cached_property
    def _outdated_detectors(self) -> list[str]:
        evaluations = (each for panel in self.panels for each in panel.evaluations)
        asked = {each.key: each for evaluation in evaluations for each in evaluation.detectors}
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
        """The caveats, and all else that goes under a table or figure in a file of its own."""
        outdated = (
            f"Values of {', '.join(self._outdated_detectors)} come from an earlier version "
            "that could round them wrongly. Repeat the sweep to measure them again."
        )
        return (
            self.caveats(ood=ood)
            + self._remarks
            + [outdated] * bool(ood and self._outdated_detectors)
        )

    def general_notices(self) -> list[str]:
        """Those of the whole report, for a page or a terminal that gives each once."""
        own = [line for line in self.notices(ood=True) if line not in self.incomplete]
        return self.with_controls.incomplete + own

    def own_notices(self, notices: Sequence[str]) -> list[str]:
        """Those among a table's notices that are about it alone."""
        return [line for line in notices if line not in self._shared_notices]

    @cached_property
    def _shared_notices(self) -> set[str]:
        views = (self, self.with_controls)
        return {line for each in views for ood in (True, False) for line in each.notices(ood=ood)}

    @cached_property
    def _remarks(self) -> list[str]:
        lines = []
        if any(panel.dataset == "digits" for panel in self.panels):
            lines.append(DEMO_NOTICE)
        if any(
            p.dataset in protocol.paper_grid()["dataset"] and p.differences for p in self.panels
        ):
            lines.append("Not the paper's full experiment; beside_paper says what differs.")
        marks = {mark for panel in self.panels for mark in panel.start}
        lines += [notice for mark, notice in _ON_STARTS.items() if mark in marks]
        if (self.runs["loss"] == UNKNOWN_LOSS).any():
            lines.append(f"The loss is {UNKNOWN_LOSS} for weights that were only measured here.")
        if aside := len(self.runs) - len(self.counted):
            lines.append(
                f"Left out: {plural(aside, 'control run')}, with α = 1 at a smaller lr; "
                "see controls and verdicts."
            )
        lines += self.at_chance
        if any(panel.runs["trained_in"].nunique() > 1 for panel in self.panels):
            lines.append("precision=auto gave some runs bf16 and others fp32; see trained_in.")
        versions = sorted(
            {v for each in self.runs["made_by"].dropna().unique() for v in each.split()}
        )
        if len(versions) > 1:
            lines.append(
                f"These runs mix versions of mpt-sweep: {', '.join(versions)}; see made_by."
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
    apart = [key for key in collection.settings if key not in AXES and not selection.pools(key)]
    apart += [
        k for k in selection.group_by if k not in (*apart, "dataset", "loss", "alpha", "seed")
    ]
    aside = controls.only_controls(runs, collection.training)
    aside &= "lr" not in (*selection.group_by, *selection.pool)
    panels = make_panels(collection, runs[~aside], apart)
    if any(panel.runs["run"].duplicated().any() for panel in panels):
        raise UserError(
            "--pool would count one run several times, once for each way in which it was "
            "evaluated; choose one with --where"
        )
    # Labelled among all the runs, so that each names its rate.
    split = make_panels(collection, runs, apart) if aside.any() else []
    parts = (replace(panel, runs=panel.runs[aside[panel.runs.index]]) for panel in split)
    set_aside = [panel for panel in parts if len(panel.runs)]
    return Study(collection, selection, runs, panels, set_aside)


def make_panels(collection: Collection, runs: pd.DataFrame, apart: Sequence[str]) -> list[Panel]:
    """A panel for each data set and value of these settings. A loss's options join its name."""
    of_loss = [key for key in apart if key.startswith("loss.")]
    labelled = runs.copy()
    for name, group in runs.groupby("loss"):
        details = labels.differing(group, of_loss).str.replace("loss.", "")
        labelled.loc[group.index, "loss"] = [f"{name}({d})" if d else name for d in details]
    others = [key for key in apart if key not in of_loss]
    return [
        Panel(str(dataset), str(variant), members, collection)
        for dataset, group in labelled.groupby("dataset")
        for variant, members in group.groupby(labels.variants(group, others), sort=False)
    ]
