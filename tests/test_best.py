"""Choosing on validation: the `best` command and the report's table of tuned methods."""

import math
from statistics import mean, stdev

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up_sweeps import NOT_RUN, PRETRAINED, rows, store, study

from mpt_sweep import UserError, best_run
from mpt_sweep.report.choice import best, contest
from mpt_sweep.report.collect import collect
from mpt_sweep.report.tuned import tuned_methods
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import Scale
from samples import image_set

PLAIN = "plain cross entropy"
CROSS_ENTROPY = {"loss": Component(name="cross_entropy"), "alpha": 1}
VALIDATION = {"validation": image_set(split="validation", fingerprint="ee")}
OUTLIERS = VALIDATION | {"validation_ood": [image_set("held", "ood", fingerprint="ff")]}


def seeds(settings, *values, first=0):
    return [(settings | {"seed": seed}, value) for seed, value in enumerate(values, first)]


def misleading(*values):
    """Validation figures, with test figures that rank the other way round."""
    return [{"validation": v, "test": 1 - v} if isinstance(v, float) else v for v in values]


def test_settings_win_by_their_mean_with_diverged_runs_counted(tmp_path):
    results = seeds({"lr": 0.1}, *misleading(0.95, 0.9, None))
    results += seeds({"lr": 0.2}, *misleading(0.7, 0.8, 0.75))
    results += seeds({"lr": 0.3}, *misleading(0.9, 0.6, 0.6)) + seeds({"lr": 0.4}, NOT_RUN)
    store(tmp_path, results, **VALIDATION)
    store(tmp_path, seeds({"lr": 0.5}, 0.99))
    run, account = best(collect([tmp_path]), "validation_accuracy", [])
    assert (run["lr"], run["seed"]) == (0.2, 1)
    standings = [line.split() for line in account.splitlines() if line.startswith("0.")]
    assert standings == [
        ["0.7500", "0", "lr=0.2"],
        ["0.7000", "0", "lr=0.3"],
        ["0.6167", "1", "lr=0.1"],
    ]
    assert "INCOMPLETE: 1 run" in account
    assert "Left out: 1 run" in account
    assert best_run(tmp_path, where="lr!=0.2")[["lr", "seed"]].tolist() == [0.3, 0]


@pytest.mark.parametrize(
    ("by", "chosen"),
    [
        ("validation_auroc_energy", [0.2, 1]),
        ("validation_aupr_energy@held", [0.2, 1]),
        ("validation_fpr95_energy", [0.3, 0]),
    ],
)
def test_any_validation_figure_chooses_by_its_own_scale(tmp_path, by, chosen):
    values = {0.1: [0.0, None], 0.2: [0.8, 0.9], 0.3: [0.3, 0.4]}
    results = [
        each
        for lr, found in values.items()
        for each in seeds(
            {"lr": lr}, *(v if v is None else {"validation_energy": v} for v in found)
        )
    ]
    store(tmp_path, results, **OUTLIERS)
    assert best_run(tmp_path, by=by)[["lr", "seed"]].tolist() == chosen


@pytest.mark.parametrize(
    ("evaluation", "value", "by", "words"),
    [
        ({}, 0.5, "validation_accuracy", "validation=0.1"),
        (OUTLIERS, 0.5, "test_accuracy", "choose by a validation figure"),
        (OUTLIERS, 0.5, "validation_data", "choose by a validation figure"),
        (OUTLIERS, 0.5, "validation_auroc_enrgy", "Did you mean validation_auroc_energy"),
        (OUTLIERS, 0.5, "validation_auroc_energy@near", "choose by a validation figure"),
        (VALIDATION, 0.5, "validation_auroc_energy", r"validation_ood=\["),
        (VALIDATION, None, "validation_accuracy", "no run that did not diverge"),
        (VALIDATION, NOT_RUN, "validation_accuracy", "no run has its validation_accuracy yet"),
    ],
)
def test_there_is_no_falling_back(tmp_path, evaluation, value, by, words):
    store(tmp_path, seeds({}, value), **evaluation)
    with pytest.raises(UserError, match=words):
        best_run(tmp_path, by=by)


@pytest.mark.parametrize(
    ("settings", "other", "key"),
    [
        ({"dataset": "pets"}, {}, "dataset"),
        ({}, {"train": image_set(fingerprint="dd")}, "train_data"),
        ({}, {"validation": image_set(split="validation", fingerprint="e2")}, "validation_data"),
        ({}, {"validation_ood": [image_set("x", "ood", fingerprint="f2")]}, "validation_ood_data"),
    ],
)
def test_runs_on_other_data_are_no_rivals(tmp_path, settings, other, key):
    store(tmp_path, seeds({"lr": 0.1}, 0.4), **OUTLIERS)
    store(tmp_path, seeds({"lr": 0.2} | settings, 0.6), **OUTLIERS | other)
    by = "validation_auroc_energy"
    with pytest.raises(UserError, match=f"differ in {key} ") as refusal:
        best_run(tmp_path, by=by)
    advice = [each.strip(", ") for each in str(refusal.value).split("--where")[1:]]
    assert sorted(best_run(tmp_path, by=by, where=each)["lr"] for each in advice) == [0.1, 0.2]
    assert tuned(tmp_path, by=by)["settings_tried"].tolist() == [1, 1]


NO = math.nan


@pytest.mark.parametrize(
    ("values", "winner"),
    [
        ([[0.7, NO, NO], [0.8, 0.5, 0.5]], 1),  # unlucky seeds that only the choice has
        ([[0.8, NO, NO], [0.7, 0.9, 0.9]], 0),  # lucky ones
        ([[0.8, NO, NO], [0.8, 0.5, 0.5]], 1),  # a tie
        ([[0.75, NO, NO], [0.8, 0.5, 0.5], [0.78, 0.6, 0.6]], 2),  # two got further seeds
        ([[NO, 0.1, NO], [0.5, 0.8, 0.5], [0.7, 0.7, 0.7]], 2),  # two runs failed
        ([[0.6, NO], [NO, 0.7]], 1),  # nothing is shared
    ],
)
def test_settings_meet_on_the_seeds_that_they_share(values, winner):
    assert contest(pd.DataFrame(values), Scale())[-1].means.index[0] == winner


@given(seed=st.integers(0, 9999), higher=st.booleans())
def test_the_luck_of_a_seed_never_decides(seed, higher):
    random = np.random.default_rng(seed)
    merit, luck = random.permutation(5), random.normal(0, 100, 4)
    has = random.random((5, 4)) < 0.6
    has[:, random.integers(4)] = True
    rounds = contest(pd.DataFrame(merit[:, None] + luck).where(has), Scale(higher))
    assert rounds[-1].means.index[0] == (merit.argmax() if higher else merit.argmin())


def tuned(folder, **selection):
    (table,) = tuned_methods(study(folder, **selection))
    return table.data.set_index("method")


def test_tuning_on_one_seed_and_adding_seeds_to_the_choice(tmp_path):
    plain, joint = [0.70, 0.60, 0.65], [0.80, 0.71, 0.74, 0.95]
    # The first stage skips the OOD sets.
    first = [({"lr": lr} | CROSS_ENTROPY, {"validation": v}) for lr, v in ((1, 0.8), (2, 0.9))]
    first += [({"lr": lr}, {"validation": v, "test": 0.99}) for lr, v in ((1, 0.7), (2, 0.6))]
    store(tmp_path, [*first, ({"lr": 3}, 0.75)], ood=[], **VALIDATION)

    def later(settings, tests, luck):
        values = zip(tests, [luck, 0.1, 0.1, 0.1], strict=False)
        return seeds(settings, *({"test": t, "validation": v, "noise": 1 - t} for t, v in values))

    second = later({"lr": 2} | CROSS_ENTROPY, plain, 0.9) + later({"lr": 3}, joint, 0.75)
    store(tmp_path, second, **VALIDATION)
    found = tuned(tmp_path)
    assert found[["settings", "settings_tried", "seeds"]].to_numpy().tolist() == [
        ["lr=2", 2, 3],
        ["alpha=4, lr=3", 3, 4],
    ]
    half = 3.182446 * stdev(joint) / 2  # Student's t, three degrees of freedom
    row = found.loc["joint_ce"]
    assert row[["test_accuracy", "test_accuracy_low"]].tolist() == pytest.approx([0.8, 0.8 - half])
    gains = [0.10, 0.11, 0.09]
    half = 4.302653 * stdev(gains) / math.sqrt(3)
    assert row[[f"test_accuracy_gain{end}" for end in ("", "_low", "_high")]].tolist() == (
        pytest.approx([mean(gains), mean(gains) - half, mean(gains) + half])
    )
    assert row.filter(like="_answer").tolist() == ["better", "worse", "undecided"]
    assert math.isnan(row["auroc_low"])  # all its seeds are alike
    assert row[["score", "score_chosen_on_validation"]].tolist() == ["max_energy", False]


def test_conditional_ce_at_alpha_1_stands_in_for_cross_entropy(tmp_path):
    results = [
        ({"loss": "conditional_ce", "alpha": a}, v) for a, v in ((1, 0.9), (2, 0.6), (4, 0.7))
    ]
    store(tmp_path, results, **VALIDATION)

    def shown():
        return tuned(tmp_path)[["settings_tried", "test_accuracy"]].T.to_dict("list")

    assert shown() == {PLAIN: [1, 0.9], "conditional_ce": [2, 0.7]}
    store(tmp_path, [(CROSS_ENTROPY, 0.8)], **VALIDATION)
    assert shown() == {PLAIN: [1, 0.8], "conditional_ce": [3, 0.9]}


def test_each_method_gets_the_score_that_validation_prefers(tmp_path):
    plain = {"validation_softmax": 0.9, "softmax": 0.6, "energy": 0.99}
    joint = {"validation_energy": 0.9, "energy": 0.75, "max_energy": 0.99}
    store(tmp_path, seeds(CROSS_ENTROPY, plain, plain) + seeds({}, joint, None), **OUTLIERS)
    found = tuned(tmp_path)
    assert found["score"].tolist() == ["softmax", "energy"]
    assert found["auroc"].tolist() == [0.6, 0.375]
    assert found.loc["joint_ce", ["diverged", "auroc_gain"]].tolist() == pytest.approx([1, -0.225])


def test_networks_are_tuned_apart_and_controls_take_part(tmp_path):
    wide = {"name": "crelu", "depth": 3, "width": 9, "init": "he"}
    results = [({}, 0.5), ({"alpha": 1, "lr": 0.0025}, 0.6), ({"model": wide}, 0.7)]
    store(tmp_path, [*results, ({"model": PRETRAINED}, 0.9)], **VALIDATION)

    def shown(**selection):
        return tuned(tmp_path, **selection).set_index("network")["test_accuracy"].to_dict()

    assert shown() == {"crelu-3-8": 0.6, "crelu-3-9": 0.7, "pretrained vit, frozen": 0.9}
    assert shown(pool=["model"]) == {"crelu-3-9": 0.7, "pretrained vit, frozen": 0.9}


def test_an_option_that_wins_with_its_default_is_named(tmp_path):
    slower = PRETRAINED.but(options=PRETRAINED.options | {"backbone_lr": 0.001})
    store(tmp_path, [({"model": PRETRAINED}, 0.9), ({"model": slower}, 0.8)], **VALIDATION)
    assert tuned(tmp_path)["settings"].tolist() == ["alpha=4, model.backbone_lr=default"]
    assert "Chosen: the defaults." in best(collect([tmp_path]), "validation_accuracy", [])[1]


def test_the_table_needs_validation_figures(tmp_path):
    store(tmp_path, seeds({}, 0.5))
    assert tuned_methods(study(tmp_path)) == []
    with pytest.raises(UserError, match=r"validation=0\.1"):
        tuned(tmp_path, by="validation_accuracy")
    store(tmp_path, seeds({"lr": 1}, NOT_RUN), **VALIDATION)
    (table,) = tuned_methods(study(tmp_path))
    assert (table.rows, "1 missing" in table.csv()) == ([], True)


def test_a_real_sweep_through_the_command_line(project):
    tiny = ("epochs=3", "model.width=8", "noise_levels=[]", "ood=[]", "workers=1")
    project.run(*tiny, "validation=0.2", "loss=conditional_ce", "alpha=1", "lr=1e-9,0.02")
    folder = project.run("best", "results").splitlines()[-1]
    (record,) = (r for name, r in project.records().items() if folder.endswith(name))
    assert record["run"]["settings"]["lr"] == 0.02
    assert folder == best_run(project / "results")["folder"]
    assert "validation figure" in project.run("best", "results", "--by=test_accuracy", status=2)
    assert "lr=0.02" in project.run("report", "results").split("at its best settings")[1]
    (row,) = rows(project / "results/report/tuned.csv")
    assert float(row["test_accuracy"]) == record["metrics"]["test_accuracy"]
