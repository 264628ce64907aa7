import json
import math
import re
import shutil
import subprocess
from statistics import mean, stdev

import pytest
from made_up_sweeps import HOSTILE, PRETRAINED, overview, report, rows, store, store_hostile, study
from PIL import Image

import mpt_sweep
from harness import ROOT, Project
from mpt_sweep.errors import UserError
from mpt_sweep.planning.components import parse_component
from mpt_sweep.report import paper, protocol, tables
from mpt_sweep.report.build import build_report
from mpt_sweep.report.verdicts import verdicts
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import ChosenMeasurement, Evaluation, is_reserved_column
from mpt_sweep.store.states import stored_run
from samples import image_set, trial

# Written by format 1. It stays as it is, to show that later releases still read it.
STORED = ROOT / "tests/stored_sweep"


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("report"))
    shutil.copytree(STORED, project / "results")
    project.write("torch.py", "raise ImportError('the report must not need torch')")
    return project / "results/report", project.run("report", "results")


def stored_values(loss, pick):
    """Straight from the JSON, with None for a diverged run."""
    records = [json.loads(path.read_text()) for path in STORED.glob("runs/*/record.json")]
    return [
        pick(record["measurements"]) if record["status"] == "finished" else None
        for record in records
        if record["run"]["settings"]["loss"]["name"] == loss
    ]


def mean_of(pattern, field):
    return lambda measured: mean(v[field] for k, v in measured.items() if re.search(pattern, k))


@pytest.mark.parametrize("view", ["", "_without_diverged"])
def test_tables_equal_values_worked_out_from_the_records(reported, view):
    def check(row, prefix, pick):
        found = stored_values(row["loss"], pick)
        counted = [value or 0 for value in found if value is not None or not view]
        assert (int(row["n"]), int(row["diverged"])) == (len(counted), found.count(None))
        figures = [float(row[prefix + name]) for name in ("max", "mean", "std")]
        assert figures == pytest.approx([max(counted), mean(counted), stdev(counted)])

    first, second, third = (rows(reported[0] / f"table{n}{view}.csv") for n in (1, 2, 3))
    assert (len(first), len(second), len(third)) == (2, 2, 6)
    assert sum(int(row["diverged"]) for row in first) > 0
    for row in first:
        check(row, "train_", mean_of("^train$", "accuracy"))
        check(row, "test_", mean_of(r"noise=0\.0$", "accuracy"))
    for row in second:
        check(row, "", mean_of(r"noise=(?!0\.0$)", "accuracy"))
    for row in third:
        check(row, "", mean_of(f"/{row['score']}/", "auroc"))


def test_an_unfinished_sweep_says_so_in_every_format(reported):
    folder, printed = reported
    texts = [
        path.read_text()
        for path in folder.iterdir()
        if path.suffix in (".csv", ".md", ".tex", ".html")
    ]
    assert sum("1 missing, 1 failed" not in text for text in [printed, *texts]) == 1  # runs.csv
    runs = rows(folder / "runs.csv")
    assert len(runs) == 12
    for run in runs:
        assert (run["test_accuracy"] != "") == (run["status"] == "finished")
        assert (run["run"] in printed) == (run["status"] in ("missing", "failed"))


def test_stored_runs_keep_their_names_and_weights(project):
    shutil.copytree(STORED, project / "results")
    assert "3 done, 9 to run" in project.run(  # seven lack only nll and ece
        *(STORED / "overrides").read_text().split(), "dry_run=true"
    )
    best = mpt_sweep.load_runs(STORED).sort_values("test_accuracy", ascending=False).iloc[0]
    model = mpt_sweep.load_model(best["folder"])
    assert model(model.preprocess(Image.new("L", (8, 8)))).shape == (1, 10)


def test_table_1_has_just_its_columns(tmp_path):
    store(tmp_path, [({"seed": 0}, 0.5), ({"seed": 1}, None)])
    assert tables.table1(study(tmp_path), True).csv().splitlines() == [
        "dataset,loss,n,diverged,train_max,train_mean,train_std,test_max,test_mean,test_std",
        f"digits,joint_ce,2,1,0.5,0.25,{math.sqrt(0.125)},0.5,0.25,{math.sqrt(0.125)}",
    ]


def test_unlike_runs_are_pooled_only_on_request(tmp_path):
    store(tmp_path, [({"epochs": 2}, 0.2), ({"epochs": 3}, 0.4), ({"epochs": 3, "alpha": 1}, 0.9)])

    def means(**selection):
        return tables.table1(study(tmp_path, **selection), True).data["test_mean"].tolist()

    assert sorted(means()) == pytest.approx([0.2, 0.65])
    assert means(pool=["epochs"]) == pytest.approx([0.5])
    assert means(where=["alpha>2", "epochs!=2"]) == pytest.approx([0.4])
    assert means(where=["epochs=3"], group_by=["alpha"]) == pytest.approx([0.9, 0.4])
    with pytest.raises(UserError, match="Did you mean alpha"):
        means(where=["alpah>2"])


def test_other_data_or_ood_sets_are_kept_apart_and_copies_count_once(tmp_path):
    a, b, c, copy = (tmp_path / name for name in "abcd")
    for folder in (a, copy):
        store(folder, [({}, 0.2)])
    store(b, [({}, 0.4)], train=image_set(fingerprint="dd"))
    store(c, [({"seed": 1}, 0.6)], ood=["far"])
    together = study(a, b, c, copy)
    assert [len(panel.runs) for panel in together.panels] == [1, 1, 1]
    assert "1 duplicate run counted once." in together.notices(ood=True)


def test_unreadable_runs_are_named_and_are_not_zeros(tmp_path):
    store(tmp_path, [({"seed": seed}, 0.5) for seed in range(3)])
    first, second, _ = sorted(tmp_path.glob("runs/*/record.json"))
    first.write_text("{")
    second.write_text(second.read_text().replace('"format": 2', '"format": 99'))
    table = tables.table1(study(tmp_path), True)
    assert table.data[["n", "test_mean"]].to_numpy().tolist() == [[1, 0.5]]
    assert "2 unreadable" in table.latex()
    assert "later mpt-sweep" in mpt_sweep.load_runs(tmp_path)["cause"][1]


def test_verdicts_rest_on_one_difference_for_each_seed(tmp_path):
    gains, lifts = [0.10, 0.12, 0.17], [0.05, -0.05, 0.01]
    store(
        tmp_path,
        [
            (
                {"loss": loss, "alpha": alpha, "seed": seed},
                0.5 + seed / 10 + sign * gains[seed] + (alpha > 1) * lifts[seed],
            )
            for loss, sign in (("conditional_ce", 0), ("joint_ce", 1), ("joint_intersection", -1))
            for alpha in (1, 2, 4)
            for seed in range(3)
        ],
    )
    found = verdicts(study(tmp_path)).data.set_index("measure")
    for measure, differences, verdict in (
        ("test accuracy of joint_ce", gains, "supported"),
        ("test accuracy of joint_intersection", [-gain for gain in gains], "contradicted"),
        ("AUROC max_energy", lifts, "undecided"),
    ):
        half = 4.302653 * stdev(differences) / math.sqrt(3)  # Student's t, two degrees of freedom
        expected = [mean(differences) - half, mean(differences) + half, verdict]
        assert found.loc[measure, ["low", "high", "verdict"]].tolist() == pytest.approx(expected)
    alone = verdicts(study(tmp_path, where=["seed=0"])).data
    assert alone["low"].isna().all()
    assert set(alone["verdict"]) == {"undecided"}


def test_the_unbeaten_settings(tmp_path):
    store(
        tmp_path,
        [({"alpha": 1}, None), ({"alpha": 2}, 0.7), ({"alpha": 3}, 0.7), ({"alpha": 4}, 0.6)],
    )
    assert tables.unbeaten(study(tmp_path)).data["alpha"].tolist() == [2, 3]


def test_a_subset_never_reads_as_a_reproduction(tmp_path):
    store(
        tmp_path, [({"dataset": "cifar10"}, 0.7)], train=image_set("cifar10", count=5000, side=32)
    )
    table = paper.comparison(study(tmp_path))
    row = table.data.set_index("figure").loc["test_max"]
    assert row[["ours", "paper", "difference"]].tolist() == pytest.approx([0.7, 0.797, -0.097])
    for words in (
        "NOT a reproduction",
        "5,000 of 50,000",
        "epochs is 2, not 150",
        "1 of the grid's 360",
    ):
        assert words in table.csv()
    assert "SUBSET" in tables.table1(study(tmp_path), True).csv()


@pytest.mark.parametrize("beside_scratch", [False, True])
@pytest.mark.parametrize("pool", [[], ["model"]])
def test_pretrained_runs_are_marked_and_never_pooled(tmp_path, beside_scratch, pool):
    results = [({"dataset": "cifar10", "model": PRETRAINED}, 0.9)]
    store(tmp_path, results + [({"dataset": "cifar10", "seed": 1}, 0.4)] * beside_scratch)
    found = study(tmp_path, pool=pool)
    expected = {0.9: True} | ({0.4: False} if beside_scratch else {})
    for data, value, label in (
        (tables.table1(found, True).data, "test_mean", "variant"),
        (paper.comparison(found).data.query("figure == 'test_max'"), "ours", "dataset"),
        (paper.table4(found).data.query("source == 'measured'"), "auroc", "model"),
        (tables.unbeaten(found).data, "test_accuracy", "dataset"),
    ):
        assert (
            dict(zip(data[value], data[label].str.contains("pretrained"), strict=True)) == expected
        )
    assert {"pretrained" in each.title for each in overview(found).leaders} == {*expected.values()}


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    store_hostile(folder)
    build_report([folder])
    return folder / "report"


def test_names_stay_text_in_spreadsheets_and_markdown(hostile):
    assert {
        row["dataset"] for name in ("runs", "table1") for row in rows(hostile / f"{name}.csv")
    } == {f"'{HOSTILE}"}
    assert r"\<b id=x\>é 猫\|\*a\*" in (hostile / "table1.md").read_text()
    assert len(list(hostile.glob("*.png"))) == len(list(hostile.glob("*.pdf"))) == 8


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(hostile):
    command = [
        "pdflatex",
        "-halt-on-error",
        "-no-shell-escape",
        "-output-directory=..",
        "tables.tex",
    ]
    done = subprocess.run(command, cwd=hostile, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout[-2000:]
    assert r"\textbf{0.600}" in (hostile / "table1.tex").read_text()


def test_a_new_ood_set_replaces_the_old_view_only_once_all_runs_have_it(tmp_path):
    both = [({"seed": 0}, 0.2), ({"seed": 1}, 0.4)]
    store(tmp_path, both)
    store(tmp_path, both[1:], ood=["far"])
    assert sorted(len(panel.runs) for panel in study(tmp_path).panels) == [1, 2]
    with pytest.raises(UserError, match="several times"):
        study(tmp_path, pool=["ood"])
    store(tmp_path, both[:1], ood=["far"])
    assert mpt_sweep.load_runs(tmp_path)["ood"].tolist() == ["far", "far"]


def test_a_diverged_run_has_no_zero_for_what_was_not_asked(tmp_path):
    store(tmp_path, [({"alpha": 1}, None), ({"alpha": 4}, 0.9)], ood=[])
    assert tables.unbeaten(study(tmp_path)).data.empty


def test_losses_are_set_against_the_baselines(tmp_path):
    results = [({"loss": "logit_norm", "alpha": 1}, 0.5), ({"alpha": 2}, 0.6), ({"alpha": 4}, 0.8)]
    store(tmp_path, results)
    found = verdicts(study(tmp_path)).data.set_index("conclusion")
    assert found.loc["joint_ce at α > 1 beats logit_norm", "effect"].tolist() == pytest.approx(
        [0.2] * 2
    )
    (first,) = overview(study(tmp_path)).conclusions
    assert (first.claim, first.verdict) == ("joint_ce at α > 1 beats logit_norm", "undecided")


def measurement(name="error", higher_is_better=False, if_diverged=None, **options):
    scale = {"higher_is_better": higher_is_better, "if_diverged": if_diverged}
    return ChosenMeasurement(name=name, target="own.measure", options=options, **scale)


def test_a_users_measurement_counts_by_its_own_scale(tmp_path):
    values = {"joint_ce": [0.2, 0.4, None], "conditional_ce": [0.5, math.nan, 0.3]}
    values["joint_intersection"] = [0.1, math.inf]
    results = [
        ({"loss": loss, "seed": seed}, value)
        for loss, found in values.items()
        for seed, value in enumerate(found)
    ]
    chosen = [measurement(bins=5), measurement(if_diverged=0.9, bins=9)]
    chosen += [measurement("gain", True, -math.inf)]
    store(tmp_path, results, chosen=chosen)
    (table,) = tables.measurements(study(tmp_path), True)
    found = table.data.set_index(["measurement", "loss"])[["n", "diverged", "nan", "mean", "best"]]
    assert {key: pytest.approx(row.tolist()) for key, row in found.iterrows()} == {
        ("error(bins=5)", "conditional_ce"): [2, 0, 1, 0.4, 0.3],
        ("error(bins=5)", "joint_ce"): [2, 1, 0, 0.3, 0.2],
        ("error(bins=5)", "joint_intersection"): [2, 0, 0, math.inf, 0.1],
        ("error(bins=9)", "conditional_ce"): [2, 0, 1, 0.4, 0.3],
        ("error(bins=9)", "joint_ce"): [3, 1, 0, 0.5, 0.2],
        ("error(bins=9)", "joint_intersection"): [2, 0, 0, math.inf, 0.1],
        ("gain", "conditional_ce"): [2, 0, 1, 0.4, 0.5],
        ("gain", "joint_ce"): [3, 1, 0, -math.inf, 0.4],
        ("gain", "joint_intersection"): [2, 0, 0, math.inf, math.inf],
    }
    bold = re.findall(r"\*\*(.*?)\*\*", table.markdown())
    assert bold == ["0.3", "0.1", "0.4", "0.1", "inf", "inf"]
    assert [row[6] for row in table.rows[::3]] == ["left out", "0.9", "-inf"]


def test_a_users_measurement_is_in_every_file_and_cannot_take_a_columns_name(tmp_path):
    store(tmp_path, [({"seed": 0}, 0.25), ({"seed": 1}, None)], chosen=[measurement()])
    (path,) = (p for p in tmp_path.glob("runs/*-s0-*/record.json"))
    record = json.loads(path.read_text())
    (key,) = (key for key in record["measurements"] if "measurement=" in key)
    record["measurements"][key] = {"near": 2e-6, "far": 4e-6}
    path.write_text(json.dumps(record))
    assert "error@far" in report(tmp_path)
    run = rows(tmp_path / "report/runs.csv")[0]
    assert [float(run[f"error{part}"]) for part in ("", "@far")] == pytest.approx([3e-6, 4e-6])
    assert [name for name in run if not is_reserved_column(name)] == ["error"]
    assert '"error":[3e-06,null]' in (tmp_path / "report/index.html").read_text()
    assert len(rows(tmp_path / "report/measurements_without_diverged.csv")) == 3


def test_parts_that_are_infinite_either_way_have_no_mean():
    asked = Evaluation(**trial().evaluations[0].model_dump() | {"chosen": [measurement()]})
    stored = {asked.measurements()[-1].key: {"a": math.inf, "b": -math.inf}}
    assert math.isnan(asked.figures(stored)["error"])


def test_mixed_versions_are_named(tmp_path):
    store(tmp_path, [({"seed": 0}, 0.2)], version="0.2.0+aa")
    assert not any("versions" in line for line in study(tmp_path).notices(ood=True))
    store(tmp_path, [({"seed": 1}, 0.2)], version="0.2.0+bb")
    assert mpt_sweep.load_runs(tmp_path)["made_by"].tolist() == ["0.2.0+aa", "0.2.0+bb"]
    assert (
        "mix versions of mpt-sweep: 0.2.0+aa, 0.2.0+bb" in tables.unbeaten(study(tmp_path)).text()
    )
    assert len(study(tmp_path, group_by=["made_by"]).panels) == 2


def test_the_papers_grid_and_recipe(tmp_path):
    grid = protocol.paper_grid()
    assert math.prod(map(len, grid.values())) == 1080
    assert (grid["seed"], grid["batch_size"]) == ([0, 1, 2, 3, 4], [64, 128, 256])
    prior = Component(name="own", target="own.prior")
    changed = {"optimizer": "adamw", "warmup": 5, "clip": 1, "prior": prior}
    store(tmp_path, [({"dataset": "mnist", "alpha": 5} | changed, 0.7)])
    assert {
        "optimizer is adamw, not sgd",
        "warmup is 5, not 0",
        "clip is 1, not 0",
        "prior is own, not uniform",
        "1 runs outside the grid",
    } <= {*study(tmp_path).panels[0].differences}


def test_settings_are_unbeaten_only_among_all_on_the_same_data_and_evaluation(tmp_path):
    wide = {"name": "crelu", "depth": 3, "width": 9, "init": "he"}
    swept = [({"lr": 0.01}, 0.5), ({"lr": 0.1}, 0.6), ({"lr": 0.1, "model": wide}, 0.7)]
    store(tmp_path, swept)
    assert tables.unbeaten(study(tmp_path)).data["dataset"].tolist() == [
        "digits [lr=0.1, model.width=9]"
    ]
    store(tmp_path, [({"seed": 1}, 0.1)], ood=["far"])
    store(tmp_path, [({}, 0.2)], train=image_set(fingerprint="dd"))
    found = tables.unbeaten(study(tmp_path)).data["test_accuracy"]
    assert sorted(found) == [0.1, 0.2, 0.7]


@pytest.mark.parametrize("control", [None, 0.5])
def test_three_identical_seeds_support_nothing(tmp_path, control):
    store(
        tmp_path,
        [
            ({"alpha": alpha, "seed": seed, "batch_size": size}, value)
            for alpha, value in ((1, control), (4, 0.9))
            for seed in range(3)
            for size in (8, 16, 32)
        ],
    )
    table = verdicts(study(tmp_path))
    assert set(table.data["verdict"]) == {"undecided"}
    assert not (table.data["low"] == table.data["high"]).any()
    assert "none: all seeds alike" in table.text()


def test_doubtful_detector_values_are_shown_until_they_are_measured_again(tmp_path):
    released = [Component(name="mahalanobis"), Component(name="knn", options={"k": 50})]
    assert [each.key for each in released] == ["mahalanobis", "knn-e557978a"]
    store(tmp_path, [({"detectors": released}, 0.6)])
    table = tables.table3(study(tmp_path), True)
    assert table.data.set_index("score").loc["mahalanobis", "mean"] == 0.6
    assert "Values of mahalanobis come from an earlier version" in table.text()

    sets = study(tmp_path).panels[0].sources[0][1].ood
    now = {each.name: parse_component("detector", {"name": each.name}) for each in released}
    done = {n: stored_run(tmp_path, trial(ood=sets, detectors=[d])).done for n, d in now.items()}
    assert done == {"mahalanobis": False, "knn": True}
    store(tmp_path, [({"detectors": now.values()}, 0.9)])
    assert mpt_sweep.load_runs(tmp_path).filter(regex="auroc_mah[^@]*$").to_dict("list") == {
        "auroc_mahalanobis": [0.9]
    }
    assert "earlier version" not in tables.table3(study(tmp_path), True).text()


@pytest.mark.parametrize("status", ["diverged", "missing"])
def test_a_sweep_without_any_figure_can_be_reported(tmp_path, status):
    store(tmp_path, [({"alpha": alpha}, None) for alpha in (1, 4)], chosen=[measurement()])
    if status == "missing":
        shutil.rmtree(tmp_path / "runs")
    if status == "missing":
        build_report([tmp_path])  # which draws empty plots
    else:
        report(tmp_path)
    (row,) = rows(tmp_path / "report/measurements.csv")
    assert (row["n"], row["nan"], row["mean"]) == ("0", "0", "")
