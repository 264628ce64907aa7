"""Runs from given weights or with another prior are never taken for the paper's method."""

import pytest
from made_up_sweeps import PRETRAINED, overview, store, study

from mpt_sweep.cli.show import describe_run
from mpt_sweep.report import paper, tables
from mpt_sweep.report.swept import swept_settings
from mpt_sweep.report.systems import systems
from mpt_sweep.report.tuned import tuned_methods
from mpt_sweep.report.verdicts import verdicts
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.runs import StartingWeights
from samples import image_set, trial

FILE = StartingWeights(fingerprint="ab", name="net.pt")
LANGEVIN = Component(name="langevin")
VALIDATION = image_set(split="validation", fingerprint="ee")
PLAIN = {"loss": "cross_entropy", "alpha": 1}


def by_alpha(at_one, at_four, **settings):
    return [
        ({"alpha": alpha, "seed": seed} | settings, value + 0.001 * seed * alpha)
        for alpha, value in ((1, at_one), (4, at_four))
        for seed in range(3)
    ]


@pytest.mark.parametrize(
    ("settings", "evaluation", "words"),
    [
        ({"weights": FILE}, {}, "runs start from given weights"),
        ({"input_noise": 0.1}, {}, "input_noise is 0.1, not 0"),
        ({"prior": LANGEVIN}, {}, "prior is langevin, not uniform"),
        ({"model": Component(name="crelu", options={"input_std": [2]})}, {}, "input_std is set"),
        ({}, {"ood_split": "test"}, "ood_split is test, not all"),
    ],
)
def test_each_departure_from_the_protocol_is_named(tmp_path, settings, evaluation, words):
    store(tmp_path, [({"dataset": "cifar10"} | settings, 0.7)], **evaluation)
    assert words in paper.protocol_notes(study(tmp_path))[0]


@pytest.mark.parametrize("pool", [[], ["weights"]])
def test_given_weights_are_marked_and_never_pooled_or_ranked_with_scratch(tmp_path, pool):
    store(tmp_path, [({}, 0.4), ({"weights": FILE}, 0.9)], validation=VALIDATION)
    found = study(tmp_path, pool=pool)
    for data, value, label in (
        (tables.table1(found, True).data, "test_mean", "variant"),
        (tables.unbeaten(found).data, "test_accuracy", "dataset"),
        (tuned_methods(found)[0].data, "test_accuracy", "variant"),
        (systems(found)[0].data, "accuracy", "dataset"),
    ):
        is_marked = data[label].str.contains("weights")
        assert dict(zip(data[value], is_marked, strict=True)) == {0.4: False, 0.9: True}
    assert [each.title for each in overview(found).leaders] == ["digits", "digits [given weights]"]


def test_a_pretrained_system_is_ranked_apart(tmp_path):
    store(tmp_path, [({}, 0.4), ({"model": PRETRAINED}, 0.9)])
    assert systems(study(tmp_path))[0].markdown().count("**0.400**") == 7  # accuracy, and 3 × 2


@pytest.mark.parametrize(
    ("settings", "title"),
    [({"weights": FILE}, "given weights"), ({"prior": LANGEVIN}, "prior=langevin")],
)
def test_other_methods_are_named_and_have_no_say_in_the_papers_conclusions(
    tmp_path, settings, title
):
    store(tmp_path, by_alpha(0.5, 0.8, **settings))
    assert overview(study(tmp_path)).conclusions[2].sentence.startswith(f"On digits [{title}], ")
    store(tmp_path, by_alpha(0.8, 0.5))
    ood = overview(study(tmp_path)).conclusions[2]
    assert ood.verdict == "contradicted"
    assert ood.qualifiers.startswith("With another prior or start: supported.")


def test_a_file_that_is_only_measured_is_no_cross_entropy_training(tmp_path):
    run = StartingWeights(fingerprint="cd", name=trial().name, loss_is_known=True)
    measured = [(PLAIN | {"weights": FILE, "epochs": 0}, 0.9), ({"weights": run, "epochs": 0}, 0.7)]
    store(tmp_path, [(PLAIN, 0.4), *measured])
    found = study(tmp_path)
    data = tables.table1(found, True).data
    losses = dict(zip(data["loss"], data["test_mean"], strict=True))
    assert losses == {"cross_entropy": 0.4, "unknown": 0.9, "joint_ce": 0.7}
    assert "No control" not in verdicts(found).text()
    at = found.runs.index[found.runs["loss"] == "unknown"][0]
    shown = describe_run(found.collection.sources[at][0], 100)
    assert "not trained here" in shown and "loss=unknown" in shown and "lr=" not in shown


def test_priors_stand_side_by_side_only_where_all_else_is_the_same(tmp_path):
    store(tmp_path, [({}, 0.4), ({"lr": 0.1}, 0.5), ({"prior": LANGEVIN}, 0.6), (PLAIN, 0.7)])
    found = study(tmp_path)
    (data,) = (table.data for table in swept_settings(found) if table.name == "by_prior")
    assert dict(zip(data["prior"], data["test_accuracy"], strict=True)) == {
        "uniform": 0.4,
        "langevin": 0.6,
    }
    assert set(systems(found)[0].data.query("loss == 'cross_entropy'")["prior"]) == {""}


def test_the_head_says_whether_mpt_helps_at_each_methods_best(tmp_path):
    results = [
        (settings | {"lr": lr, "seed": seed}, value + slope * seed)
        for settings, slope, by_rate in (
            (PLAIN, 0, {0.01: 0.4, 0.1: 0.8}),
            ({}, 0.001, {0.01: 0.7, 0.1: 0.3}),
        )
        for lr, value in by_rate.items()
        for seed in range(3)
    ]
    store(tmp_path, results, validation=VALIDATION)
    tuned = overview(study(tmp_path)).conclusions[-1]
    assert tuned.verdict == "contradicted"
    assert "test accuracy of joint_ce (-0.099)" in tuned.sentence
