"""The control for α: the experiments that run it, and what the report makes of it."""

import math
import re
from statistics import mean, stdev

import pytest
from made_up_sweeps import NOT_RUN, report, rows, store, study

from mpt_sweep.planning.compose import compose
from mpt_sweep.planning.trials import make_trials
from mpt_sweep.report import paper, tables
from mpt_sweep.report.verdicts import verdicts

CONTROL = "control: α = 1 at lr/α"


def planned(folder, *overrides):
    composed = compose([*overrides, f"data_dir={folder}", f"out_dir={folder}", "dry_run=true"])
    return [each.run.settings for each in make_trials(composed.points, composed.execution)[0]]


@pytest.mark.parametrize(
    ("override", "cells"),
    [
        ("seed=0", {(1, 0.01), (4, 0.01), (1, 0.0025)}),
        ("alpha=4", {(4, 0.01)}),
        ("alpha=1.5,8", {(1.5, 0.01), (8, 0.01)}),
        ("lr=0.02", {(1, 0.02), (4, 0.02)}),
        ("lr=0.02,0.005", {(1, 0.02), (4, 0.02), (1, 0.005), (4, 0.005)}),
    ],
)
def test_mini_has_one_more_cell(tmp_path, override, cells):
    runs = planned(tmp_path, "experiment=mini", "dataset=mnist", "seed=0", override)
    assert sorted((each.alpha, each.lr) for each in runs) == sorted([*cells] * 3)


def test_mini_keeps_the_names_of_its_released_runs(tmp_path):
    names = {each.name for each in planned(tmp_path, "experiment=mini")}
    assert len(names) == 54
    assert {
        "cifar10-conditional_ce-a1-b64-s0-4778e616d59e",
        "mnist-joint_intersection-a4-b64-s2-8e3c514299e0",
    } < names


def test_the_controls_serve_every_run_of_the_papers_grid(tmp_path):
    narrow = ("dataset=mnist", "batch_size=64", "seed=0")
    grid, controls = (planned(tmp_path, f"experiment={n}", *narrow) for n in ("paper", "controls"))
    fields = [{k: getattr(each, k) for k in type(each).model_fields} for each in grid + controls]
    store(tmp_path, [(each, 0.5) for each in fields])
    found = study(tmp_path)
    assert [len(panel.runs) for panel in found.panels] == [24]
    assert len(found.control_of) == found.control_of.nunique() == len(controls) == 21


def grid(values):
    return [
        ({"alpha": alpha, "lr": lr, "seed": seed}, value)
        for (alpha, lr), found in values.items()
        for seed, value in enumerate(found)
    ]


MAIN = {(1, 0.01): [0.30, 0.32, 0.31], (2, 0.01): [0.6, 0.5, 0.7], (4, 0.01): [0.8, 0.7, 0.9]}
CONTROLS = {(1, 0.005): [0.61, 0.48, 0.7], (1, 0.0025): [0.83, 0.68, 0.89]}


@pytest.mark.parametrize(
    ("settings", "shrinks"),
    [
        ({}, True),
        ({"model": {"name": "pretrained"}}, True),
        ({"optimizer": "adamw"}, False),
        ({"model": {"name": "pretrained", "frozen": True}}, False),
    ],
)
def test_a_smaller_rate_is_advised_only_where_alpha_shrinks_the_steps(tmp_path, settings, shrinks):
    store(tmp_path, [(each | settings, value) for each, value in grid(MAIN)])
    notices = " ".join(verdicts(study(tmp_path)).notices)
    assert ("alpha=1 lr=0.005,0.0025" in notices) == shrinks
    assert ("no fair control" in notices) != shrinks


def test_controls_change_nothing_in_the_tables_of_the_grid(tmp_path):
    store(tmp_path / "alone", grid(MAIN))
    # With one that serves no α here, one that diverged and one that is yet to run.
    store(tmp_path / "mixed", grid(MAIN | CONTROLS | {(1, 0.001): [0.1, None, NOT_RUN]}))
    alone, mixed = study(tmp_path / "alone"), study(tmp_path / "mixed")
    for make in (tables.table1, tables.table2, tables.table3):
        assert make(mixed, True).csv() == make(alone, True).csv()
        assert "Left out: 9 control runs" in make(mixed, True).text()
    for make in (paper.table4, paper.comparison, tables.unbeaten):
        assert make(mixed).csv() == make(alone).csv()
    assert "1 missing" in verdicts(mixed).csv()
    assert len(study(tmp_path / "mixed", group_by=["lr"]).panels) == 4
    assert [len(each.runs) for each in study(tmp_path / "mixed", pool=["lr"]).panels] == [18]


def test_each_alpha_is_tested_against_its_own_control(tmp_path):
    store(tmp_path, grid(MAIN | CONTROLS))
    table = verdicts(study(tmp_path))
    found = table.data.query("measure == 'test accuracy'").set_index("against")
    assert found.loc["α = 1, same lr", "verdict"] == "supported"
    by_seed = [(-0.01 - 0.03) / 2, (0.02 + 0.02) / 2, (0 + 0.01) / 2]
    half = 4.302653 * stdev(by_seed) / math.sqrt(3)
    assert found.loc[CONTROL, ["pairs", "low", "high", "verdict"]].tolist() == pytest.approx(
        [6, mean(by_seed) - half, mean(by_seed) + half, "undecided"]
    )
    assert "No control" not in table.text()


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ([], "No control has been run, so .* alpha=1 lr=0.005,0.0025"),
        (grid({(1, 0.0025): [NOT_RUN] * 3}), "No control has been run, so"),
        ([({"alpha": 1, "lr": 0.0025, "epochs": 3}, 0.5)], "No control has been run, so"),
        (grid({(1, 0.005): [0.5] * 3}), "for 3 of 6 runs, .* alpha=1 lr=0.0025"),
    ],
)
def test_verdicts_say_where_there_is_no_control(tmp_path, extra, words):
    store(tmp_path, grid(MAIN) + extra)
    table = verdicts(study(tmp_path))
    assert re.search(words, table.text())
    against = set(table.data["against"])
    assert (CONTROL in against) == ("3 of 6" in words) == ("α = 1, same lr" in against)


def test_a_grid_over_rates_keeps_its_panels_and_lends_its_controls(tmp_path):
    values = {(1, 0.01): [0.1], (4, 0.01): [0.8], (1, 0.0025): [0.7], (4, 0.0025): [0.4]}
    store(tmp_path, grid(values))
    found = study(tmp_path)
    assert [len(panel.runs) for panel in found.panels] == [2, 2]
    tested = verdicts(found).data.query("measure == 'test accuracy' and against == @CONTROL")
    assert tested["dataset"].tolist() == ["digits [lr=0.01]"]
    assert tested["effect"].tolist() == pytest.approx([0.1])


def test_the_report_shows_each_alpha_above_its_control(tmp_path):
    store(tmp_path, grid(MAIN | CONTROLS | {(1, 0.0025): [0.9, 0.6, None]}), ood=[])
    report(tmp_path)
    shown = rows(tmp_path / "report/controls.csv")
    figures = [float(row[key]) for row in shown for key in ("alpha", "lr", "test_accuracy")]
    assert figures == pytest.approx(
        [2, 0.01, 0.6, 1, 0.005, 1.79 / 3, 4, 0.01, 0.8, 1, 0.0025, 0.5]
    )
    assert len(rows(tmp_path / "report/runs.csv")) == 15
    assert (tmp_path / "report/index.html").read_text().count('"control"') == 6
