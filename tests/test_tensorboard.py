"""`tensorboard=true`, read back with TensorBoard's own reader."""

import shutil
import sys
from itertools import count
from pathlib import Path

import pytest
from made_up_sweeps import NOT_RUN, store

from mpt_sweep.cli.tensorboard import prepare_tensorboard
from mpt_sweep.runner import live_curves
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.survey import survey
from samples import run_here
from watching import Board, stored_steps

STEPS_AN_EPOCH = 5


@pytest.fixture(autouse=True)
def _every_epoch_is_written(monkeypatch):
    monkeypatch.setattr(live_curves, "_LEAST_SECONDS_APART", 0)
    monkeypatch.setattr(live_curves, "_MOST_SECONDS_APART", 0)


def after_epochs(epochs):
    steps = count(1)
    return lambda: next(steps) > epochs * STEPS_AN_EPOCH


def test_no_point_is_doubled_or_lost_whatever_becomes_of_a_run(tmp_path, make_trial):
    out, trial = tmp_path / "out", make_trial(epochs=6)
    folder = RunFolder.of(out, trial.name)
    stays_open = Board(folder.events)

    def work(asked=trial, **how):
        run_here(out, [asked], tensorboard=True, **how)
        shown = stays_open.scalars()["."]
        assert shown == Board(folder.events).scalars()["."]
        steps = [step for step, _ in shown["curves/loss"]]
        assert steps == stored_steps(folder.path) == list(range(1, len(steps) + 1))
        return shown

    assert len(work(stopping=after_epochs(2))["curves/loss"]) == 2
    early = folder.checkpoint.read_bytes()
    assert len(work(stopping=after_epochs(3))["curves/loss"]) == 5
    # As after a kill: the checkpoint is older than the last points, one of which is cut short.
    folder.checkpoint.write_bytes(early)
    with max(folder.events.glob("*tfevents*")).open("ab") as file:
        file.write(b"\x40\0\0")
    assert len(work(stopping=after_epochs(1))["curves/loss"]) == 3
    folder.checkpoint.write_bytes(early[:100])
    assert len(work(stopping=after_epochs(1))["curves/loss"]) == 1
    shown, record = work(), folder.read_record()
    for name, values in record.curves.items():
        assert [value for _, value in shown[f"curves/{name}"]] == pytest.approx(values)
    assert shown["results/test_accuracy"] == [(6, pytest.approx(record.metrics["test_accuracy"]))]
    assert not folder.curves.exists()

    for level, retrained in ((0.25, False), (0.75, True)):
        if retrained:
            folder.weights.unlink()
        more = Trial(run=trial.run, evaluations=(trial.evaluations[0].but(noise_levels=(level,)),))
        later = work(more)
        assert later["curves/loss"] == shown["curves/loss"]
        assert len(later[f"results_by_part/noise_accuracy@{level}"]) == 1
        assert stored_steps(folder.path, "results/test_accuracy") == [6]
    assert len(list(folder.events.glob("*tfevents*"))) == 2


def test_a_run_does_not_fail_with_its_curves(tmp_path, make_trial, capsys):
    out, trial = tmp_path / "out", make_trial()
    folder = RunFolder.of(out, trial.name)
    folder.path.mkdir(parents=True)
    folder.events.touch()
    assert run_here(out, [trial], tensorboard=True) == {trial.name: "finished"}
    assert capsys.readouterr().err.count("could not be written") == 1


def test_finished_runs_are_written_once_under_names_that_follow_the_sweep(tmp_path, project):
    def prepared():
        assert prepare_tensorboard(out, survey(out).entries).endswith(f"{out}/tensorboard")
        return Board(out / "tensorboard").scalars()

    out = tmp_path / "out"
    store(out, [({"lr": 0.1}, 0.25), ({"lr": 0.2}, 0.75), ({"lr": 0.3}, NOT_RUN)])
    shown = prepared()
    assert shown.keys() == {"lr=0.1", "lr=0.2"}
    assert shown["lr=0.1"]["curves/loss"] == [(1, 2), (2, 1)]
    assert shown["lr=0.2"]["results_by_part/auroc_energy@near"] == [(2, 0.75)]
    files = {path: path.stat().st_mtime_ns for path in out.glob("runs/*/tensorboard/*")}

    (out / "tensorboard/mine").symlink_to(tmp_path / "elsewhere")
    store(out, [({"lr": 0.1, "seed": 1}, None)])
    assert prepared().keys() == {"seed=0,lr=0.1", "seed=0,lr=0.2", "seed=1,lr=0.1"}
    assert files == {path: path.stat().st_mtime_ns for path in files}
    project.call("forget", out, "--where", "seed=0", "--delete-results")
    assert {path.name for path in (out / "tensorboard").iterdir()} == {"seed=1,lr=0.1", "mine"}
    assert "seed=1" in project.call("show", out / "tensorboard/seed=1,lr=0.1")


def test_names_stay_text_and_distinct(tmp_path):
    names = ["../a b", "../a/b", "../A b", "x" * 300, "x" * 301]
    store(tmp_path, [({"dataset": name}, 0.5) for name in names])
    prepare_tensorboard(tmp_path, survey(tmp_path).entries)
    assert len(list((tmp_path / "tensorboard").iterdir())) == len(names)
    assert len(Board(tmp_path / "tensorboard").scalars()) == len(names)


def test_the_released_format_is_written_too(tmp_path):
    out = shutil.copytree(Path(__file__).with_name("stored_sweep"), tmp_path / "old")
    entries = survey(out).entries
    prepare_tensorboard(out, entries)
    for entry in (entry for entry in entries if entry.record):
        assert len(stored_steps(entry.folder.path)) == len(entry.record.curves["loss"])


def test_without_tensorboard_nothing_is_done(tmp_path, project, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.summary.writer.record_writer", None)
    assert "pip install tensorboard" in project.call("tensorboard=true", status=2)
    assert not list(tmp_path.iterdir())
