"""`show`, `status` and the table that a sweep ends with."""

import json
import math
import re
import shlex
import shutil
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up_sweeps import NOT_RUN, store

from harness import ROOT
from mpt_sweep import atomic
from mpt_sweep.cli import summary
from mpt_sweep.cli.results_table import results_table
from mpt_sweep.launch.progress import Meter
from mpt_sweep.planning.compose import compose
from mpt_sweep.runner import live_curves
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.store.curves import curves_so_far
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.plans import save_plan
from mpt_sweep.store.states import Backlog, stored_run
from mpt_sweep.store.survey import survey
from mpt_sweep.terminal import plot
from mpt_sweep.training.trainer import Trainer
from samples import image_set, run_here, trial


@pytest.fixture
def run(project):
    project.environment["COLUMNS"] = "80"
    return project.call


def test_a_plot_puts_each_value_in_its_place():
    assert plot([0, 2, math.nan, 1], width=17, height=3).splitlines() == [
        "       2 |  *",
        "         |      *",
        "       0 |*",
        "          1     4",
    ]


@given(st.lists(st.floats(width=32), min_size=2, max_size=300), st.integers(40, 120))
def test_any_curve_is_plotted_in_ascii_within_the_width(values, width):
    drawn = plot(values, width)
    assert drawn.isascii() and max(map(len, drawn.splitlines())) <= width
    assert ("*" in drawn) == any(map(math.isfinite, values))


def test_a_running_run_is_shown_up_to_its_last_epoch(tmp_path, make_trial, run, monkeypatch):
    monkeypatch.setattr(live_curves, "_LEAST_SECONDS_APART", 0)
    monkeypatch.setattr(live_curves, "_MOST_SECONDS_APART", 0)
    out, trials = tmp_path / "results", [make_trial(epochs=4, lr=lr) for lr in (0.01, 0.02)]
    folder, steps, seen = RunFolder.of(out, trials[0].name), count(1), []
    save_plan(out, trials)

    def look():
        if next(steps) == 12:  # five steps make an epoch
            assert not folder.checkpoint.exists()
            seen.extend([run("show", "lr=0.01"), run("status", out), run("status", out, "--json")])
        return bool(seen)

    run_here(out, trials[:1], stopping=look)
    assert "to resume it" in run("show", folder.path)
    run_here(out, trials[:1])
    curves = folder.read_record().curves
    loss, accuracy = curves["loss"][1], curves["accuracy"][1]
    latest = f"epoch 2/4, loss {loss:.3f}, acc {accuracy:.3f}"
    assert f"RUNNING: {latest}" in seen[0]
    assert f"Training loss by epoch: {curves['loss'][0]:.4g} to {loss:.4g}" in seen[0]
    assert re.search(rf"lr=0.01 +\d+% +{latest}", seen[1])
    first = json.loads(seen[2])["runs"][0]
    assert (first["epoch"], first["settings"]) == (2, {"lr": "0.01"})
    assert first["latest"] == {"loss": loss, "accuracy": accuracy}
    assert "MISSING" in run("show", out, "lr=0.02")


def test_short_epochs_are_not_each_written_but_a_failure_keeps_them_all(
    tmp_path, make_trial, monkeypatch
):
    def advance(trainer, real=Trainer.advance):
        if trainer.epochs_done == 5:
            raise ArithmeticError
        real(trainer)

    written, write = [], atomic.write
    monkeypatch.setattr(live_curves, "_LEAST_SECONDS_APART", 600)
    monkeypatch.setattr(atomic, "write", lambda p, *a, **k: written.append(p) or write(p, *a, **k))
    monkeypatch.setattr(Trainer, "advance", advance)
    failing = make_trial(epochs=9)
    assert run_here(tmp_path / "out", [failing]) == {failing.name: "failed"}
    folder = RunFolder.of(tmp_path / "out", failing.name)
    assert (written, curves_so_far(folder).epochs) == ([folder.curves], 5)
    folder.curves.write_text("{")
    assert curves_so_far(folder).epochs == 0


@pytest.fixture
def sweep(tmp_path):
    """The folders of a finished, a diverged and a failed run that differ only in lr."""
    results = [({"lr": 0.1}, {"test": 0.875, "energy": 0.625}), ({"lr": 9}, None)]
    store(tmp_path / "results", [*results, ({"lr": 0.2}, NOT_RUN)], ood=("near", "[b]far"))
    folders = [RunFolder.of(tmp_path / "results", trial(lr=lr).name) for lr in (0.1, 9, 0.2)]
    folders[2].write_failure("OSError: no", "Traceback:\n  line 7\nOSError: no")
    return folders


def test_show_gives_the_results_or_the_cause(sweep, run):
    finished, diverged, failed = (run("show", folder.path) for folder in sweep)
    assert "FINISHED" in finished and " lr=0.1 " in finished and " model.width=8" in finished
    assert re.search(r"test_accuracy +0.875\n", finished)
    assert re.search(
        r"mean +near +\[b\]far\n(.*\n)+ +auroc_energy +0.625 +0.625 +0.625\n", finished
    )
    assert "fpr95_energy (lower is better)" in finished
    assert finished.isascii() and max(map(len, finished.splitlines()[1:])) <= 80
    assert "DIVERGED" in diverged and "Results" not in diverged
    assert "FAILED\nCause: OSError: no\n" in failed and "line 7" in failed
    sweep[0].record.write_text("{")
    assert "UNREADABLE" in run("show", sweep[0].path)


def test_a_run_is_found_by_folder_name_or_settings(sweep, run, tmp_path):
    path = sweep[0].path
    part, expected = path.name.split("-")[-2][:7], run("show", path)
    for arguments in (
        [sweep[0].record],
        [path.name],
        [part],
        [path.parent / part],
        ["results", part],
        ["results", "seed=0,", "lr=0.1"],
        ["results", "seed=0, lr=1e-1"],
        ["results", "test_accuracy>0.8"],
    ):
        assert run("show", *arguments) == expected
    alone = shutil.copytree(path, tmp_path / "kept")
    assert run("show", alone).splitlines()[1:] == expected.splitlines()[1:]
    assert re.search(r"fits 3 runs.*lr=0.1\n.*lr=9\n", run("show", "results", status=2), re.DOTALL)
    assert "has zzz in its name" in run("show", "results", "zzz", status=2)
    assert "lr is 0.1" in run("show", "results", "lr=5", status=2)
    assert "neither" in run("show", "no/such", status=2)


def test_show_needs_neither_torch_nor_pandas(sweep, project):
    for module in ("torch", "pandas"):
        project.write(f"{module}.py", "raise ImportError")
    project.environment |= {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    assert "\\" not in project.run("show", "results", "lr=0.1")


def test_every_listing_names_what_the_folder_hides(sweep, run, tmp_path, capsys):
    out, failed = tmp_path / "results", f"{sweep[2].path.name} (lr=0.2)"
    entries = survey(out).entries
    trials = [entry.trial for entry in entries]
    assert f"FAILED {failed}: OSError" in run("status", out)
    assert f"FAILED {failed}: OSError" in summary.results(entries)
    assert re.search(r" 0.2 +failed +to train", summary.dry_run(Backlog(out, trials), out)[0])
    Meter(trials).end(trials[2].name, "failed")
    assert failed in capsys.readouterr().err


def test_the_closing_table_gives_up_its_least_figures_to_fit(tmp_path):
    store(
        tmp_path,
        [({"lr": 0.1}, {"test": 0.75, "knn": 0.875}), ({"lr": 0.2}, {"test": 0.875})],
        detectors=(Component(name="knn"), Component(name="mahalanobis")),
        validation=image_set(split="validation", fingerprint="dd"),
        validation_ood=(image_set("tune", "ood", fingerprint="ee"),),
    )
    entries = survey(tmp_path).entries
    for width in (80, 100, 200):
        table = results_table(entries, width)
        assert max(map(len, table.splitlines())) <= width
        assert ("No room" in table) == (width < 200)
        _, _, header, _, first, second, *_ = map(str.split, table.splitlines())
        test, knn = header.index("test"), header.index("knn")
        assert [first[test], first[knn], second[test]] == ["0.750", "0.875*", "0.875*"]


def test_a_long_table_has_means_over_seeds(tmp_path):
    results = [({"lr": 0.1, "seed": seed}, 0.5 + seed / 100) for seed in range(13)]
    results += [({"lr": 0.2, "seed": seed}, 0.75 if seed else None) for seed in range(13)]
    store(tmp_path, results)
    table = results_table(survey(tmp_path).entries, 100)
    assert re.search(r"0.1 +13 finished +0.560 .*\n0.2 +1 diverged, 12 finished +0.750\*", table)


def test_swept_ood_lists_go_by_their_names(tmp_path):
    sets = [image_set(name, "ood", fingerprint=name) for name in ("a", "b")]
    asked = tuple(trial(ood=ood).evaluations[0] for ood in (sets[:1], sets))
    table = results_table([stored_run(tmp_path, Trial(run=trial().run, evaluations=asked))], 80)
    assert [line.split()[0] for line in table.splitlines()[1:]] == ["ood", "---", "a", "a+b"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("hydra/sweeper=optuna", "hydra/sweeper=optuna is not supported. A sweep is a grid"),
        ("-m hydra/sweeper=optuna hydra/sweeper/sampler=tpe lr=interval(0,1)", "is a grid"),
        ("hydra.sweeper=optuna", "is a grid"),
        ("hydra.sweeper._target_=my.Sweeper", "is a grid"),
        ("hydra.sweeper.n_trials=9", "is a grid"),
        ("--config-dir mine experiment=own", "hydra/sweeper=ax is not supported"),
        ("-m hydra/launcher=submitit_slurm", "not supported. Choose local or slurm"),
        ("hydra.launcher=slurm", "with a slash"),
    ],
)
def test_hydras_plugins_are_refused_with_what_to_use(project, run, arguments, advice):
    own = "# @package _global_\ndefaults:\n  - override /hydra/sweeper: ax"
    project.write("mine/experiment/own.yaml", own)
    assert advice in run(*arguments.split(), status=2)


def test_the_manual_sweeps_settings_in_pairs(project):
    section = (ROOT / "docs/sweeps.md").read_text().partition("### Settings in pairs")[2]
    line, file = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    project.write("mine/experiment/pairs.yaml", file)
    typed = shlex.split(line.replace("\\\n", ""))[3:]
    for arguments in (typed, ["--config-dir", str(project / "mine"), "experiment=pairs"]):
        found = [point.settings for point in compose(arguments).points]
        assert sorted((each.lr, each.batch_size, each.seed) for each in found) == [
            (lr, size, seed) for lr, size in ((0.01, 64), (0.04, 256)) for seed in (0, 1)
        ]
