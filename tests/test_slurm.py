"""On a real SLURM whose MaxArraySize is 11."""

import csv
import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest

from cluster import SCRIPT
from harness import ROOT, TINY, Project, wait_for
from mpt_sweep.store.claims import Claim

SLURM = ("hydra/launcher=slurm", "hydra.launcher.cpus_per_task=1", "hydra.launcher.mem_gb=2")
TROUBLED = ("-m", "alpha=2,4", "loss=custom", "loss._target_=troubles.loss", *TINY, "epochs=20")
SUBMIT = (*TROUBLED, *SLURM, "checkpoint_seconds=0.5")
STEPS = 20 * 23


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("undisturbed"))
    project.add_troubles()
    project.run(*TROUBLED)
    return project.numbers()


@pytest.fixture
def slowed(project):
    project.add_troubles()
    return project.write("slow", "")


def job_id(output):
    return re.search(r"in job (\d+)", output)[1]


def steps(project, alpha=2):
    log = project / f"steps-{alpha}"
    return log.read_text().split() if log.exists() else []


def under_way(project, *more):
    job = job_id(project.run(*SUBMIT, *more))
    wait_for(lambda: len(steps(project)) > 8)
    return job


def test_1080_runs_go_from_one_command_to_a_report(project, cluster):
    output = project.run(
        "-m",
        "experiment=paper",
        "dataset=digits",
        "seed=range(15)",
        *TINY,
        "epochs=1",
        "model.depth=2",
        *SLURM,
        "hydra.launcher.runs_per_task=90",
    )
    assert re.search(r"12 tasks in job \d+, \d+;", output), output
    assert project.status()["counts"]["queued"] > 500
    cluster.drain()
    with (project / "results/report/runs.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(project.records()) == 1080
    assert {row["status"] for row in rows} <= {"finished", "diverged"}


def test_a_run_carries_on_through_several_time_limits(project, cluster, slowed, undisturbed):
    job = under_way(project, "hydra.launcher.timeout_min=1")
    wait_for(lambda: len(set(steps(project))) >= 3, 300)
    slowed.unlink()
    cluster.drain()
    assert project.numbers() == undisturbed
    assert len(steps(project)) == STEPS
    assert cluster.states(job)[:2] == ["REQUEUED"] * 2
    assert (project / "results/report/runs.csv").read_text().count(",finished,") == 2


@pytest.mark.parametrize("fault", ["preemption", "requeue", "node"])
def test_a_task_comes_back_by_itself(project, cluster, slowed, undisturbed, fault):
    job = under_way(project)
    if fault == "preemption":
        cluster("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")
    elif fault == "requeue":
        cluster("scontrol", "requeue", job)
    else:
        cluster(SCRIPT, "crash-node")
    wait_for(lambda: len(set(steps(project))) == 2)
    slowed.unlink()
    cluster.drain()
    assert project.numbers() == undisturbed
    assert len(steps(project)) <= STEPS + (4 if fault == "node" else 0)
    assert (project / "results/report/runs.csv").read_text().count(",finished,") == 2


def test_a_killed_task_is_lost_until_the_command_is_repeated(project, cluster, slowed, undisturbed):
    under_way(project)
    worker = psutil.Process(int(steps(project)[-1]))
    worker.parent().parent().send_signal(signal.SIGKILL)
    cluster.drain()
    slowed.unlink()
    status = project.status()
    assert status["counts"]["lost"] == 2
    assert "Killed" in status["runs"][0]["cause"]
    assert "INCOMPLETE" in (project / "results/report/table1.csv").read_text()
    assert "2 submitted" in project.run(*SUBMIT)
    cluster.drain()
    assert project.numbers() == undisturbed
    assert len(steps(project)) <= STEPS + 4


def test_cancel_spares_other_jobs_and_a_repeat_carries_on(project, cluster, slowed, undisturbed):
    other = cluster("sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 300").strip()
    under_way(project)
    counts = project.status()["counts"]
    assert (counts["running"], counts["queued"]) == (1, 1)
    project.run("cancel", "results")
    assert cluster.jobs() == [other]
    assert project.files("checkpoint.safetensors")
    slowed.unlink()
    assert "2 finished" in project.run(*SUBMIT, "hydra.launcher.wait=true")
    assert project.numbers() == undisturbed
    assert len(steps(project)) == STEPS


def test_two_submitters_and_a_local_sweep_train_each_run_once(
    project, cluster, slowed, undisturbed
):
    outputs = [project.finish(process) for process in [project.start(*SUBMIT) for _ in range(2)]]
    assert sorted(re.search(r"(\d+) submitted", text)[1] for text in outputs) == ["0", "2"]
    wait_for(lambda: steps(project))
    local = project.start(*TROUBLED)
    wait_for(lambda: steps(project, 4))
    slowed.unlink()
    assert "2 finished" in project.finish(local)
    cluster.drain()
    assert project.numbers() == undisturbed
    assert len(steps(project, 2)) == len(steps(project, 4)) == STEPS


def test_a_full_disk_loses_nothing(project, cluster, slowed, undisturbed):
    disk = project / "results"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk]).returncode:
        pytest.skip("cannot mount a small disk here")
    try:
        job = under_way(project)
        with pytest.raises(OSError, match="No space"), (disk / "filler").open("wb", 0) as filler:
            while True:
                filler.write(bytes(4096))
        wait_for(lambda: job not in cluster.jobs())
        cluster.clear()
        assert not project.records()
        (disk / "filler").unlink()
        slowed.unlink()
        project.run(*SUBMIT, "hydra.launcher.wait=true")
        assert project.numbers() == undisturbed
        assert len(steps(project)) <= STEPS + 8
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_failures_spare_packmates_and_fail_the_task(project, cluster):
    project.add_troubles()
    faults = [project.write("raise-2", ""), project.write("die-3", "")]
    command = (*SUBMIT, "alpha=2,3,4", "epochs=1")
    job = job_id(project.run(*command))
    cluster.drain()
    status = project.status()
    assert [run["state"] for run in status["runs"]] == ["failed", "failed", "finished"]
    assert "SIGKILL" in status["runs"][1]["cause"]
    assert (
        'raise ArithmeticError("told to raise")' in (project / status["runs"][0]["log"]).read_text()
    )
    wait_for(lambda: cluster.states(job) == ["FAILED"], 30)
    for fault in faults:
        fault.unlink()
    assert "1 done already, 0 queued or running, 2 submitted" in project.run(*command)


def test_a_task_without_progress_stops_requeueing(project, cluster):
    # A live owner that never finishes: every allocation can only wait.
    job = job_id(project.run(*TINY, *SLURM, "+hydra.launcher.additional_parameters.hold=true"))
    run = project / "results/runs" / project.status()["runs"][0]["run"]
    with Claim.take(run):
        cluster("scontrol", "release", job)
        log = project / "results" / "slurm"
        for attempt in (1, 2):
            wait_for(
                lambda attempt=attempt: any(
                    path.read_text().count("waiting for it") == attempt
                    for path in log.glob("*/logs/0/*.out")
                )
            )
            cluster("scancel", "--signal=USR2", job)
        wait_for(lambda: job not in cluster.jobs())
    wait_for(lambda: cluster.states(job) == ["REQUEUED", "FAILED"], 30)
    assert "no progress" in project.status()["runs"][0]["cause"]


def test_long_runs_do_not_sit_on_a_gpu_that_torch_cannot_see(project, cluster):
    output = project.run(
        "epochs=100000", "batch_size=1", *SLURM, "hydra.launcher.wait=true", status=1
    )
    assert "PyTorch finds none" in output


def test_queued_runs_are_frozen(project, cluster, undisturbed):
    project.add_troubles()
    for part in ("mpt_sweep", "conf"):
        shutil.copytree(ROOT / part, project / part)
    project.run(*SUBMIT, "+hydra.launcher.additional_parameters.hold=true")
    for edited in ("troubles.py", "mpt_sweep/losses.py", "conf/config.yaml"):
        project.write(edited, "broken(")
    cluster("scontrol", "release", ",".join(cluster.jobs()))
    cluster.drain()
    assert project.numbers() == undisturbed


@pytest.mark.parametrize("setting", ["partition", "report_parameters.partition"])
def test_a_refusal_leaves_nothing_queued(project, cluster, setting):
    output = project.run(*TINY, *SLURM, f"++hydra.launcher.{setting}=nowhere", status=2)
    assert "sbatch refused" in output
    assert "nowhere" in output
    cluster.drain(30)
    assert not project.records()
    assert "1 submitted" in project.run(*TINY, *SLURM)


def test_a_submitter_killed_half_way_is_cleaned_up(project, cluster):
    sbatch = project.write(
        "bin/sbatch", f'#!/bin/sh\n{shutil.which("sbatch")} "$@"\nkill -9 $PPID\n'
    )
    sbatch.chmod(0o755)
    project.environment["PATH"] = f"{sbatch.parent}:{os.environ['PATH']}"
    command = (*TINY, *SLURM, "+hydra.launcher.additional_parameters.hold=true")
    project.run(*command, status=-signal.SIGKILL)
    [orphan] = cluster.jobs()
    sbatch.unlink()
    assert "1 submitted" in project.run(*command)
    assert orphan not in cluster.jobs()
    assert len(cluster.jobs()) == 2


def test_the_dry_run_prints_what_is_submitted_and_names_stay_text(project, cluster):
    out = "ré sultats $(touch pwned);x"
    # As inside an interactive job, whose settings must not leak into the new ones.
    project.environment |= {"SLURM_JOB_ID": "999999", "SLURM_MEM_PER_CPU": "1"}
    project.write("site.yaml", "partition: gpu\ngres: gpu:1\nsetup:\n  - echo set-up ran\n")
    command = ("-m", "seed=0,1", *TINY, *SLURM, "site=site.yaml", f"out_dir='{out}'")
    command += ("hydra.launcher.runs_per_task=1", "hydra.launcher.array_parallelism=1")
    printed = project.run(*command, "dry_run=true")
    assert not (project / out).exists()
    project.run(*command, "hydra.launcher.wait=true")
    [script] = (project / out).glob("slurm/*/logs/0/[0-9]*_submission.sh")

    def anonymous(text):
        return re.sub(r"\d{8}-\d{6}-[0-9a-f]{8}", "", text)

    assert anonymous(script.read_text()) in anonymous(printed)
    assert "--array=0-1%1" in printed
    assert "set-up ran" in next(script.parent.glob("*.out")).read_text()
    assert len(project.records(out)) == 2
    assert not (project / "pwned").exists()
