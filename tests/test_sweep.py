"""Local sweeps, through the command line."""

import json
import os
import signal

import numpy as np
import psutil
import pytest

from harness import TINY, Project, digit_images, wait_for

TROUBLED = ("loss=custom", "loss._target_=troubles.loss", *TINY)
# Everything that a checkpoint must carry, or derive again from the step.
BUSY = (*TROUBLED, "epochs=4", "schedule=cosine", "crop=1", "flip=true", "weight_decay=1e-3")


def test_the_demo_learns_and_a_repeat_trains_nothing(project):
    output = project.run("-m", "alpha=1,2,4,8")
    assert "quick demo" in output
    assert "\x1b" not in output
    records = project.records()
    assert len(records) == 4
    for record in records.values():
        if record["run"]["settings"]["alpha"] > 1:
            assert record["metrics"]["test_accuracy"] > 0.95
            assert record["metrics"]["auroc_max_energy"] > 0.9
            assert len(record["curves"]["loss"]) == 30
    written = [path.stat().st_mtime_ns for path in project.files("*")]
    project.write("torch.py", "raise ImportError('a repeat must not need torch')")
    assert "4 done already, 0 to run" in project.run("-m", "alpha=1.0,2.0,2,4,8e0")
    assert [path.stat().st_mtime_ns for path in project.files("*")] == written
    assert "4 done, 4 to run" in project.run("-m", "alpha=1,2,4,8", "lr=0.01,0.02", "dry_run=true")
    assert "Table 3" in project.run("report", "results")


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("undisturbed"))
    project.add_troubles()
    project.call(*BUSY)
    return project.numbers()


@pytest.mark.parametrize("how", ["kill all", "kill parent", "ctrl-c"])
def test_an_interrupted_run_ends_bit_for_bit_the_same(project, undisturbed, how):
    project.add_troubles()
    slow, log = project.write("slow", ""), project.write("steps-4", "")
    process = project.start(*BUSY, f"checkpoint_seconds={600 if how == 'ctrl-c' else 0}")
    wait_for(lambda: len(log.read_text().split()) > 5)
    children = psutil.Process(process.pid).children(recursive=True)
    number = signal.SIGINT if how == "ctrl-c" else signal.SIGKILL
    (os.kill if how == "kill parent" else os.killpg)(process.pid, number)
    output = project.finish(process, 130 if how == "ctrl-c" else -signal.SIGKILL)
    assert "Traceback" not in output
    wait_for(lambda: all(not c.is_running() or c.status() == "zombie" for c in children), 20)
    assert project.files("checkpoint.safetensors")
    assert not project.records()
    slow.unlink()
    project.call(*BUSY)
    assert project.numbers() == undisturbed
    assert len(log.read_text().split()) <= 4 * 23 + (0 if how == "ctrl-c" else 2)


def test_failures_are_named_and_retried_and_the_rest_finish(project):
    project.add_troubles()
    faults = [project.write("raise-2", ""), project.write("die-3", "")]
    output = project.call("-m", "alpha=2,3,4,5", *TROUBLED, status=1)
    assert "FAILED digits-loss-a2-" in output
    assert "SIGKILL" in output
    assert len(project.records()) == 2
    assert "told to raise" in json.loads(project.files("failure.json")[0].read_text())["traceback"]
    assert project.status()["by_axis"]["alpha"]["2"]["failed"] == 1
    for fault in faults:
        fault.unlink()
    assert "2 done already, 2 to run" in project.call("-m", "alpha=2,3,4,5", *TROUBLED)
    assert not project.files("failure.json")


def test_mending_a_loss_clears_its_failures_and_a_stray_thread_blocks_nothing(project):
    broken = (
        "from threading import Timer\ndef loss(logits, labels): Timer(999, print).start(); 1 / 0"
    )
    command = (
        "-m",
        "seed=0,1",
        "alpha=2,4",
        "workers=1",
        "loss=custom",
        "loss._target_=own.loss",
        *TINY,
    )
    project.write("own.py", broken)
    assert "2 runs: 2 failed" in project.call(*command, status=1)
    project.write("own.py", "from torch.nn.functional import cross_entropy as loss")
    project.call(*command)
    assert [run["state"] for run in project.status()["runs"]] == ["finished"] * 2


def test_divergence_is_a_result_and_chance_is_flagged(project):
    output = project.call("-m", "lr=1e4,1e-12", *TINY)
    assert "1 diverged, 1 finished" in output
    assert "at chance" in output
    assert len(project.files("weights.safetensors")) == 1
    assert "2 done already" in project.call("-m", "lr=1e4,1e-12", *TINY)


def test_a_new_measurement_reuses_the_weights_and_old_measurements(project):
    project.add_troubles()
    project.call(*TROUBLED)
    [path] = project.files("record.json")
    record = json.loads(path.read_text())
    # A value that no evaluation would give shows that it was not computed again.
    record["measurements"]["train"]["accuracy"] = 0.123
    path.write_text(json.dumps(record))
    project.write("raise-4", "")
    np.savez(project / "more.npz", images=255 - digit_images()[0][:100])
    output = project.call(
        "-m", *TROUBLED, "noise_levels=[0.5,2]", "extra_ood=[more.npz]", "detector=knn,react"
    )
    assert "1 to run, of which 1 only to be measured" in output
    after = json.loads(path.read_text())
    assert record["measurements"].items() < after["measurements"].items()
    assert {"auroc_knn", "auroc_react"} < after["metrics"].keys()
    assert after["train_seconds"] == record["train_seconds"]


def test_a_damaged_record_is_named_and_never_overwritten(project):
    project.call(*TINY)
    [path] = project.files("record.json")
    path.write_text("{")
    assert f"{path} is unreadable" in project.call(*TINY, status=1)
    assert path.read_text() == "{"


def test_compilation_is_dropped_without_a_compiler(project):
    assert "without compilation" in project.run(*TINY, "compile=true")
    [record] = project.records().values()
    assert not record["environments"][0]["compiled"]


def test_the_paper_grid_is_listed_without_data(project):
    output = project.call("-m", "experiment=paper", "dry_run=true", "hydra/launcher=slurm")
    assert "1080 runs, 0 done" in output
    assert "22,196 PFLOP" in output
    assert "#SBATCH --array=0-63%64" in output
    assert "72 runs" in project.call(
        "-m", "experiment=paper", "dataset=mnist", "seed=0", "dry_run=true"
    )
    assert not list(project.folder.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("aplha=2", "Did you mean alpha?"),
        ("+aplha=2", "Did you mean alpha?"),
        ("dataset=cifar11", "no dataset named cifar11"),
        ("-m loss=joint_ce,joint", "no loss named joint"),
        ("-m alpha=1,0", "alpha=0"),
        ("alpha=nan", "finite"),
        ("alpha=true", "must be a number"),
        ("batch_size=0", "batch_size=0"),
        ("model.init=xavier", "model.init=xavier"),
        ("model=crelu", "too small"),
        ("dataset=mnist model.depth=14", "too small"),
        ("ood=[svnh]", "Did you mean svhn?"),
        ("dataset=custom", "dataset.path must be given"),
        ("-m seed=range(1000000000000)", "limit is 100,000"),
        ("-m seed=range(0)", "no runs"),
        ("-m out_dir=a,b", "out_dir must be the same"),
        ("alpha=(", "cannot parse"),
        ("hydra/launcher=slurm", "no SLURM here"),
        ("site=site.yaml", "add hydra/launcher=slurm"),
        ("model=custom model._target_=absent.Net", "no module named absent"),
        ("loss=[joint_ce,conditional_ce]", "leave out the brackets"),
        ("loss=joint_ce,logit_norm loss.temperature=1", "not an option of every chosen loss"),
        ("+experiment=mini", "without +"),
        ("reprot", "Did you mean report?"),
        ("status .", "holds no runs"),
    ],
)
def test_bad_input_is_refused_before_any_work(project, arguments, cause):
    output = project.call(*arguments.split(), status=2)
    assert cause in output
    assert len(output.splitlines()) <= 2
    assert not list(project.folder.iterdir())


def test_hydras_own_flags_work(project):
    listing = project.run("--cfg", "job", "dataset=cifar10", "prior=svhn")
    assert "width: 64" in listing
    assert "images: svhn" in listing
    assert "experiment: controls, mini, modern, paper, table4, table4_mini" in project.run("--help")


@pytest.mark.parametrize(
    ("start", "line_end"), [("", "\n"), ("", "\r\n"), ("\ufeff", "\r\n"), ("\ufeff---\n", "\n")]
)
def test_experiment_files_as_people_save_them(project, start, line_end):
    lines = ["# @package _global_", "lr: 1e-3", "out_dir: données", "hydra:", "  sweeper:"]
    lines += ["    params:", "      seed: 0,1,2"]
    project.write("mine/experiment/own.yaml", start + line_end.join(lines))
    output = project.call("prepare", "--config-dir", "mine", "experiment=own")
    assert f"3 runs is ready in {project / 'données'}" in output
    listing = project.run("--config-dir", "mine", "experiment=own", "--cfg", "job")
    assert "lr: 0.001" in listing


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# @package _global_\nlr: 1".encode("utf-16"), "not UTF-8"),
        ("# @package _global_\nmodel:\n\twidth: 3", "not valid YAML"),
        ("lr: 1", "# @package _global_"),
    ],
)
def test_unusable_experiment_files_name_the_cause(project, content, cause):
    project.write("mine/experiment/own.yaml", content)
    assert cause in project.call("--config-dir", "mine", "experiment=own", status=2)
