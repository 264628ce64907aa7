"""What a report says first, its tables of swept settings and systems, and its figures' data."""

import shutil
from statistics import mean, stdev

import numpy as np
import pytest
from made_up_sweeps import overview, report, rows, store, study

from mpt_sweep.report import paper, tables
from mpt_sweep.report.figures import make_figures
from mpt_sweep.report.further import further_tables
from mpt_sweep.report.swept import swept_settings
from mpt_sweep.report.systems import systems
from mpt_sweep.report.verdicts import verdicts
from mpt_sweep.specs.components import Component, Quantity
from mpt_sweep.specs.judged_sets import ShiftedSet
from samples import image_set

BY_ALPHA = {1: [0.50, 0.52, 0.51], 4: [0.80, 0.84, 0.79]}


def grid(values=BY_ALPHA, **settings):
    return [
        ({"alpha": alpha, "seed": seed} | settings, value)
        for alpha, found in values.items()
        for seed, value in enumerate(found)
    ]


def test_a_swept_setting_has_a_table_whose_spread_is_between_seeds(tmp_path):
    larger = {alpha: [value + 0.1 for value in found] for alpha, found in BY_ALPHA.items()}
    store(tmp_path, grid(batch_size=64) + grid(larger, batch_size=128))
    found = study(tmp_path)
    by_alpha, by_size = swept_settings(found)
    assert by_alpha.data[["test_accuracy", "test_accuracy_std"]].to_numpy() == pytest.approx(
        np.array([[mean(each) + 0.05, stdev(each)] for each in BY_ALPHA.values()])
    )
    assert "2 batch sizes (64, 128)" in by_alpha.caption
    assert by_size.data["batch_size"].tolist() == ["64", "128"]
    assert "2 values of α (1, 4), 2 batch sizes" in tables.table1(found, True).caption
    (series,) = make_figures(found)[0].plots[0].series
    assert series.column("mean") == pytest.approx(by_alpha.data["test_accuracy"])


def test_a_rate_does_not_hide_what_else_differs(tmp_path):
    def by_rate():
        return next(each.data for each in swept_settings(study(tmp_path)) if each.name == "by_lr")

    store(tmp_path, [({"lr": 0.1}, 0.5), ({"lr": 0.3, "epochs": 90}, 0.9)])
    assert overview(study(tmp_path)).leaders[0].settings == {"epochs": "90", "lr": "0.3"}
    assert by_rate()["lr"].tolist() == ["0.1(epochs=2)", "0.3(epochs=90)"]
    store(tmp_path, [({"lr": 0.2}, 0.6)])
    assert by_rate()["test_accuracy"].tolist() == [0.5, 0.6]


def test_tables_that_no_longer_apply_are_removed_and_a_users_files_stay(tmp_path):
    store(tmp_path, [({"lr": 0.1}, 0.5), ({"lr": 0.2}, 0.7)])
    report(tmp_path)
    by_rate, own = tmp_path / "report/by_lr.csv", tmp_path / "report/by_hand.csv"
    assert {row["lr"]: row["test_accuracy"] for row in rows(by_rate)} == {
        "0.1": "0.5",
        "0.2": "0.7",
    }
    own.touch()
    report(tmp_path, where=["lr=0.1"])
    assert (by_rate.exists(), own.exists()) == (False, True)


def test_the_best_settings_are_chosen_on_validation_if_there_is_any(tmp_path):
    values = {2: {"validation": 0.9, "test": 0.6}, 4: {"validation": 0.7, "test": 0.8}}
    results = [({"alpha": alpha}, figures) for alpha, figures in values.items()]
    store(tmp_path / "a", results, validation=image_set(split="validation", fingerprint="ee"))
    store(tmp_path / "b", [(settings, figures["test"]) for settings, figures in results])
    validated, plain = (overview(study(tmp_path / name)) for name in "ab")
    assert [
        (each.leaders[0].settings, each.leaders[0].figures["test accuracy"], bool(each.warning))
        for each in (validated, plain)
    ] == [({"alpha": "2"}, "0.600", False), ({"alpha": "4"}, "0.800", True)]


def test_each_conclusion_is_a_sentence_and_only_what_was_run_is_judged(tmp_path):
    store(tmp_path, grid())
    joint, stable, _ = overview(study(tmp_path)).conclusions
    assert (joint.verdict, stable.verdict) == ("not tested", "partly supported")
    assert "test accuracy (+0.300) is higher" in stable.sentence
    assert "Not tested against a smaller learning rate" in stable.qualifiers
    assert "joint beats" not in verdicts(study(tmp_path)).text()
    assert overview(study(tmp_path, where=["alpha=4"])).conclusions == []

    store(tmp_path, grid({1: BY_ALPHA[4], 4: BY_ALPHA[1]}, dataset="other"))
    ood = overview(study(tmp_path)).conclusions[2]
    assert (ood.verdict, ood.sentence) == ("mixed", "Supported on digits; contradicted on other.")


def test_a_gain_that_a_smaller_rate_also_gives_is_qualified(tmp_path):
    store(tmp_path, grid() + grid({1: [0.81, 0.82, 0.80]}, lr=0.0025))
    ood = overview(study(tmp_path)).conclusions[2]
    assert ood.verdict == "supported"
    assert ood.qualifiers == "Against α = 1 at the smaller rate lr/α: undecided."


def test_plots_share_a_scale_and_a_cell_that_diverged_has_no_bar(tmp_path):
    store(tmp_path, grid() + grid({1: [None] * 3, 4: [0.2, 0.3, 0.25]}, dataset="other"))
    first, second = make_figures(study(tmp_path))[0].plots
    assert first.y_limits == second.y_limits
    assert first.y_limits[0] < 0 < 0.81 < first.y_limits[1]
    (series,) = second.series
    assert series.lost.tolist() == np.isnan(series.column("low")).tolist() == [True, False]


def test_systems_have_a_row_for_each_score_apart_from_the_quoted_ones(tmp_path):
    mood = Component(name="mood", quantities=(Quantity(name="saved"),))
    msdnet = {"model": Component(name="msdnet"), "lr": 0.1, "epochs": 9, "dataset": "cifar10"}
    store(tmp_path, grid({4: [0.6, 0.8]}, **msdnet), detectors=[mood])
    jem = {"loss": Component(name="jem"), "prior": Component(name="langevin")}
    store(tmp_path, grid({1: [0.4, None]}, dataset="cifar10", **jem))
    found = study(tmp_path)
    assert {panel.variant for panel in found.panels} == {
        "model=msdnet",
        "model=crelu, prior=langevin",
    }
    (table,) = systems(found)
    assert table.data["source"].tolist() == ["measured"] * 7 + ["quoted"] * 7
    data = table.data[:7].set_index(["model", "loss", "prior", "score"])
    columns = ["accuracy", "auroc", "fpr95", "seeds", "diverged", "ood_sets"]
    with_mood = data.loc[("msdnet", "joint_ce", "uniform", "mood"), [*columns, "saved"]]
    assert with_mood.tolist() == pytest.approx([0.7, 0.7, 0.7, 2, 0, 2, 0.7])
    diverging = data.loc[("crelu-3-8", "jem", "langevin", "energy"), columns]
    assert diverging.tolist() == pytest.approx([0.2, 0.2, 0.7, 2, 1, 2])
    assert "70%" in table.text()


def test_nothing_is_quoted_for_other_data_sets(tmp_path):
    store(tmp_path, [({}, 0.5), ({"model": Component(name="msdnet")}, 0.6)])
    found = study(tmp_path)
    for table in (paper.table4(found), *systems(found)):
        assert set(table.data["source"]) == {"measured"}


def test_further_measurements_have_tables_only_where_they_were_asked(tmp_path):
    results = [({"seed": 0}, 0.4), ({"seed": 1}, None)]
    store(tmp_path / "plain", results)
    assert list(further_tables(study(tmp_path / "plain"), True)) == []
    fog = ShiftedSet(name="fog", parts=(image_set("fog", "test", fingerprint="f0"),))
    asked = {"calibration": True, "shifted": (fog,), "ood_groups": (("close", ("near",)),)}
    store(tmp_path / "more", results, **asked)
    found = study(tmp_path / "more")
    means = {
        table.name: dict(zip(table.data["figure"], table.data["mean"], strict=True))
        for table in further_tables(found, True)
    }
    assert means["calibration"] == {"nll": np.inf, "ece": 0.7}
    assert means["shifted"] == {"shifted_accuracy@fog": 0.2}
    assert [means["ood_groups"][f"{m}_energy@close"] for m in ("auroc", "fpr95")] == [0.2, 0.7]
    assert tables.fpr95(found, True)[0].data["mean"].tolist() == [0.7] * 3


def test_a_runs_folder_gives_a_report_of_that_run_wherever_it_lies(tmp_path):
    store(tmp_path / "sweep", [({"seed": 0}, 0.1), ({"seed": 1}, 0.6)])
    (run,) = tmp_path.glob("sweep/runs/*-s0-*")
    for folder in (shutil.copytree(run, tmp_path / "copy"), run):
        assert "1 run ended at or near chance. That is usual" in report(folder)
        assert [row["test_accuracy"] for row in rows(folder / "report/runs.csv")] == ["0.1"]
