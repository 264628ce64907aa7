"""Running a sweep and reading its results from Python."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from mpt_sweep.data.cache import Cache
from mpt_sweep.errors import UserError
from mpt_sweep.launch.states import observe, observed_survey
from mpt_sweep.report import choice
from mpt_sweep.report.collect import collect
from mpt_sweep.specs.evaluations import labels_of
from mpt_sweep.specs.requests import absolute
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.scores import CLASS_COLUMNS, ScoreFiles
from mpt_sweep.store.states import Backlog
from mpt_sweep.store.survey import Survey


def load_runs(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """One row for each run in the given `out_dir`s, as in the report's runs.csv.

    A run without a result has its row, with NaN for its metrics.
    """
    return collect([Path(folder) for folder in folders], observed_survey).runs


def best_run(
    *folders: str | os.PathLike[str],
    by: str = choice.DEFAULT_CRITERION,
    where: str | Sequence[str] = (),
) -> pd.Series:
    """The row of `load_runs` for the run that the `best` command chooses.

    Settings are chosen by their mean over seeds of the validation figure `by`, and then their best
    run. `where` is one or more conditions such as "loss=joint_ce". Without validation figures, or
    with runs on different data, it raises `UserError`.
    """
    conditions = [where] if isinstance(where, str) else where
    return choice.best(collect([Path(each) for each in folders], observed_survey), by, conditions)[
        0
    ]


def load_scores(
    run: str | os.PathLike[str], cache_dir: str | os.PathLike[str] | None = None
) -> pd.DataFrame:
    """One row for each image that was scored by the run in this folder, under `keep_scores=true`.

    The columns are the image's `set`, whether that is `ood`, its `index` there, its `file`, its
    `label`, the class `predicted`, and each score as `predict` gives it. Files are looked up in the
    sweep's cache, so give its `cache_dir` if it set one.
    """
    folder = RunFolder(Path(run))
    if (record := folder.read_record()) is None:
        raise UserError(f"{run} is not the folder of a finished run; see load_runs' column folder")
    if record.status == "diverged":
        raise UserError(f"{record.run.name} diverged, so it has no scores")
    for evaluation in reversed(record.evaluations):
        if sets := ScoreFiles(folder, record).read(evaluation, labels_of(evaluation.scores)):
            break
    else:
        raise UserError(f"{run} has no kept scores; repeat its sweep with keep_scores=true")
    cache = Cache(Path(cache_dir) if cache_dir else absolute(folder.path).parent.parent / "cache")
    frames = []
    for at, (name, columns) in enumerate(sets.items()):
        images = evaluation.scored_sets[name]
        is_ood = images not in evaluation.inside_sets.values()
        if is_ood:
            columns["label"] = np.full(images.count, -1)
        for each in CLASS_COLUMNS:
            columns[each] = pd.Categorical.from_codes(columns[each].clip(-1), record.class_names)
        places = {
            "set": pd.Categorical.from_codes(np.full(images.count, at), list(sets)),
            "ood": is_ood,
            "index": np.arange(images.count),
            "file": pd.Series(cache.image_files(images), range(images.count), object),
        }
        frames.append(pd.DataFrame(places | columns))
    return pd.concat(frames, ignore_index=True)


def sweep(*overrides: str, config_dir: str | os.PathLike[str] | None = None) -> pd.DataFrame:
    """Run the sweep that these command-line overrides describe, and return a row for each run.

    For example, `sweep("alpha=1,4", "seed=range(3)", "out_dir=r")`. The columns are those of
    `load_runs`. A run that failed has its `status` and `cause` there. Bad input raises
    `UserError`, and an interrupt saves checkpoints before it raises `KeyboardInterrupt`.
    """
    from mpt_sweep.cli.sweep import run_sweep  # here, so that load_runs does not import Hydra

    if not all(isinstance(each, str) for each in overrides):
        raise TypeError('give each override as a string of its own, as in sweep("alpha=1,4")')
    folder = [] if config_dir is None else ["--config-dir", os.fspath(config_dir)]
    # As under python -m, a _target_ may lie in the working directory.
    added = [here] if (here := str(Path.cwd())) not in sys.path else []
    sys.path += added
    try:
        swept = run_sweep([*folder, *overrides])
    finally:
        sys.path[:] = [each for each in sys.path if each not in added]
    if swept.stopped_by:
        raise KeyboardInterrupt
    out_dir = swept.execution.out_dir
    observe(out_dir, entries := Backlog(out_dir, swept.trials).entries)
    return collect([out_dir], lambda _: Survey(entries)).runs
