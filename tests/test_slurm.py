"""On a real SLURM whose MaxArraySize is 11."""

import csv
import json
import os
import re
import shutil
import signal
import socket
import subprocess

import numpy as np
import psutil
import pytest

from cluster import SCRIPT
from harness import ROOT, TINY, Project, digit_images, wait_for
from mpt_sweep.store.claims import Claim, owner_of
from watching import Board, stored_steps

SLURM = ("hydra/launcher=slurm", "hydra.launcher.cpus_per_task=1", "hydra.launcher.mem_gb=2")
TROUBLED = ("-m", "alpha=2,4", "loss=custom", "loss._target_=troubles.loss", *TINY, "epochs=20")
SUBMIT = (*TROUBLED, *SLURM, "checkpoint_seconds=0.5")
HOLD = "+hydra.launcher.additional_parameters.hold=true"
STEPS = 20 * 23
# Each of these, if it were heeded, would break the jobs or hide them.
LOGIN_SHELL = {
    "SBATCH_JOB_NAME": "x",
    "SBATCH_EXPORT": "NONE",
    "SBATCH_ARRAY_INX": "5-6",
    "SBATCH_OUTPUT": "/nowhere/log",
    "SBATCH_WAIT": "1",
    "SBATCH_MEM_PER_CPU": "1T",
    "SBATCH_GPUS": "9",
    "SBATCH_CLUSTERS": "absent",
    "SLURM_CLUSTERS": "absent",
    "SLURM_NTASKS": "3",
    "SLURM_WORKING_DIR": "/",
    "SLURM_TASK_PROLOG": "/bin/false",
    "SRUN_EXPORT_ENV": "NONE",
    "SQUEUE_PARTITION": "urgent",
    "SCANCEL_PARTITION": "urgent",
}


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("undisturbed"))
    project.add_troubles()
    project.call(*TROUBLED)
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


def words(project, out="results"):
    return [run["state"] for run in project.status(out)["runs"]]


def reported(project):
    with (project / "results/report/runs.csv").open() as file:
        return [row["status"] for row in csv.DictReader(file)]


def under_way(project, *more):
    job = job_id(project.run(*SUBMIT, *more))
    wait_for(lambda: len(steps(project)) > 8)
    return job


def test_1080_runs_go_from_one_command_to_a_report(project, cluster):
    images, labels = digit_images()
    np.savez(project / "few.npz", images=images[:50], labels=labels[:50])
    np.savez(project / "inverted.npz", images=255 - images[:10])
    output = project.run(
        "-m",
        "experiment=paper",
        "dataset=custom",
        "dataset.path=few.npz",
        "ood=[inverted.npz]",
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
    job = under_way(project, "hydra.launcher.timeout_min=1", "tensorboard=true")
    wait_for(lambda: len(set(steps(project))) >= 3, 300)
    slowed.unlink()
    cluster.drain()
    assert project.numbers() == undisturbed
    assert len(steps(project)) == STEPS
    assert cluster.states(job)[:2] == ["REQUEUED"] * 2
    assert Board(project / "results/tensorboard").scalars().keys() == {"alpha=2", "alpha=4"}
    for run in (project / "results/runs").iterdir():
        assert stored_steps(run) == list(range(1, 21))
    assert reported(project) == ["finished"] * 2


@pytest.mark.parametrize("fault", ["preemption", "requeue"])
def test_a_task_comes_back_by_itself(project, cluster, slowed, undisturbed, fault):
    job = under_way(project)
    if fault == "preemption":
        cluster("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")
    else:
        cluster("scontrol", "requeue", job)
    wait_for(lambda: len(set(steps(project))) == 2)
    slowed.unlink()
    cluster.drain()
    assert project.numbers() == undisturbed
    assert len(steps(project)) <= STEPS
    assert reported(project) == ["finished"] * 2


def test_a_run_moves_to_another_node_when_its_own_dies(project, cluster, slowed, undisturbed):
    if "idle" not in cluster("sinfo", "--noheader", "--nodes=second-node", "--format=%t"):
        pytest.skip("a second node needs namespaces")
    under_way(project, "hydra.launcher.partition=both")
    [run] = (project / "results/runs").iterdir()
    assert owner_of(run).machine.startswith("second-node ")
    cluster(SCRIPT, "crash-node")
    assert words(project) in (["queued", "queued"], ["running", "queued"])
    wait_for(lambda: len(set(steps(project))) == 2)
    assert owner_of(run).machine.startswith(f"{socket.gethostname()} ")
    slowed.unlink()
    cluster.drain()
    assert project.numbers() == undisturbed
    assert len(steps(project)) <= STEPS + 4
    [log] = (project / "results").glob("slurm/*/logs/0/*.out")
    assert "waiting for it" not in log.read_text()
    assert reported(project) == ["finished"] * 2


def test_a_killed_task_is_lost_until_the_command_is_repeated(project, cluster, slowed, undisturbed):
    under_way(project)
    worker = psutil.Process(int(steps(project)[-1]))
    worker.parent().parent().send_signal(signal.SIGKILL)
    cluster.drain()
    slowed.unlink()
    status = project.status()
    assert status["counts"]["lost"] == 2
    assert "Killed" in status["runs"][0]["cause"]
    assert reported(project) == ["lost"] * 2
    assert "INCOMPLETE" in (project / "results/report/table1.csv").read_text()
    assert "2 submitted" in project.run(*SUBMIT)
    cluster.drain()
    assert project.numbers() == undisturbed
    assert len(steps(project)) <= STEPS + 4


def test_cancel_spares_other_jobs_and_a_repeat_carries_on(project, cluster, slowed, undisturbed):
    other = cluster("sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 300").strip()
    project.environment |= LOGIN_SHELL
    under_way(project)
    assert words(project) == ["running", "queued"]
    assert "2 queued or running, 0 submitted" in project.run(*SUBMIT)
    project.run("cancel", "results")
    assert cluster.jobs() == [other]
    assert words(project) == ["stopped", "stopped"]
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
    job = job_id(project.run(*TINY, *SLURM, HOLD))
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
    project.run(*SUBMIT, HOLD)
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
    command = (*TINY, *SLURM, HOLD)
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


def test_a_sites_variables_serve_only_where_nothing_is_set(project, cluster):
    project.environment |= {"SBATCH_PARTITION": "urgent", "SBATCH_TIMELIMIT": "5"}
    project.environment |= {"SBATCH_GRES": "gpu:2", "SBATCH_NO_REQUEUE": "1"}
    for settings, partition, gpus in (
        (("partition=gpu", "gpus_per_node=0"), "gpu", "N/A"),
        (("gpus_per_node=null",), "urgent", "gres:gpu:2"),
    ):
        launcher = [f"hydra.launcher.{setting}" for setting in settings]
        job = job_id(project.run(*TINY, *SLURM, HOLD, *launcher))
        listing = cluster("squeue", "--noheader", "--sort=i", "--format=%P %l %b").splitlines()
        assert listing == [f"{partition} 4:00:00 {gpus}", f"{partition} 20:00 N/A"]
        assert "Requeue=1" in cluster("scontrol", "show", "job", job)
        cluster.clear()
        assert words(project) == ["stopped"]


def test_a_failing_setup_line_is_the_cause_of_lost_runs(project, cluster):
    project.write("site.yaml", "setup:\n  - modul load cuda\n  - echo fine\nwait: true\n")
    output = project.run(*TINY, *SLURM, "site=site.yaml", status=1)
    assert re.search(r"LOST .* setup line failed \(status 127\): modul load cuda", output)
    assert not project.records()


def test_a_copy_leaves_the_jobs_alone_and_a_move_stops_them(project, cluster, slowed, undisturbed):
    one_at_a_time = ("hydra.launcher.runs_per_task=1", "hydra.launcher.array_parallelism=1")
    job = under_way(project, *one_at_a_time)
    jobs = sorted(cluster.jobs())
    # Temporary files come and go while it copies.
    subprocess.run(["cp", "-r", project / "results", project / "copy"], capture_output=True)
    assert "Cancelled 0 " in project.run("cancel", "copy")
    assert words(project, "copy") == ["missing", "missing"]
    assert "Spared 2 runs" in project.run("forget", "results")
    assert sorted(cluster.jobs()) == jobs
    assert "2 submitted" in project.run(*SUBMIT, "out_dir=copy", HOLD)
    assert "Cancelled 2 " in project.run("cancel", "copy")
    assert sorted(cluster.jobs()) == jobs

    (project / "results").rename(project / "moved")
    wait_for(lambda: f"{job}_0" not in cluster.jobs(), 60)
    assert words(project, "moved") == ["stopped", "stopped"]
    slowed.unlink()
    assert "2 finished" in project.run(*SUBMIT, "out_dir=moved", "hydra.launcher.wait=true")
    assert project.numbers("moved") == undisturbed
    assert len(steps(project)) <= STEPS + 4
    assert not (project / "results").exists()


def test_every_command_outlasts_an_outage_of_the_controller(project, cluster):
    quick = (*TINY, *SLURM, "hydra.launcher.wait=true")
    waiting = project.start(*quick, "out_dir=waited", HOLD)
    # A finished sweep whose jobs are still in the queue.
    project.run(*TINY, *SLURM, "out_dir=done", HOLD)
    project.run(*TINY, "out_dir=done")
    held = wait_for(lambda: len(jobs := cluster.jobs()) == 4 and jobs)
    # The controller goes down between a submission's two calls of sbatch.
    real = shutil.which("sbatch")
    stop = f"SLURM_LOCAL_DIR={cluster.folder} {SCRIPT} stop-controller"
    sbatch = project.write("bin/sbatch", f'#!/bin/sh\n{real} "$@"\n{stop}\nrm "$0"\n')
    sbatch.chmod(0o755)
    project.environment["PATH"] = f"{sbatch.parent}:{os.environ['PATH']}"
    try:
        submitting = project.start(*TINY, *SLURM, HOLD)
        wait_for(lambda: not sbatch.exists())
        cancelling = project.start("cancel", "done")
        asking = project.start("status", "waited", "--json")
        assert "1 finished" in project.run("status", "done")
        status = json.loads(project.finish(asking))
        assert (status["counts"]["queued"], status["slurm_jobs"]) == (1, None)
        assert "does not answer" in status["warnings"][0]
        for process in (submitting, waiting, cancelling):
            assert any("does not answer" in line for line in process.stdout)
    finally:
        cluster(SCRIPT, "start-controller")
    project.finish(submitting)
    project.finish(cancelling)
    assert len(list((project / "results").glob("slurm/*/manifest.json"))) == 1
    assert [project.status(out)["slurm_jobs"] for out in ("results", "done")] == [2, 0]
    assert len(cluster.jobs()) == 4
    cluster("scontrol", "release", ",".join({*held} & {*cluster.jobs()}))
    project.finish(waiting)
    assert len(project.records("waited")) == 1


def test_a_submission_that_an_outage_cuts_short_is_named(project, cluster):
    down = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"
    # SLURM takes the job, but its answer never arrives.
    project.write("bin/sbatch", f'#!/bin/sh\n{shutil.which("sbatch")} "$@"\n{down}\n').chmod(0o755)
    impatient = "from mpt_sweep.launch.slurm import queue\nqueue.OUTAGE_SECONDS = 0\n"
    project.write("site/sitecustomize.py", impatient)
    project.environment |= {"PATH": f"{project / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": "site"}
    assert "was cut short" in project.run(*TINY, *SLURM, HOLD, status=2)
    assert "was cut short" in project.run("status", "results")
    assert "Cancelled 1 SLURM job." in project.run("cancel", "results")


@pytest.mark.parametrize("holder", [("user", "root"), ("qos", "normal")])
def test_a_submission_fits_a_limit_on_queued_jobs(project, cluster, holder):
    command = ("-m", "seed=range(30)", *TINY, *SLURM, HOLD, "hydra.launcher.runs_per_task=1")
    cluster("sbatch", "--hold", "--array=1-3", "--output=/dev/null", "--wrap=true")
    cluster("sacctmgr", "--immediate", "modify", *holder, "set", "MaxSubmitJobs=10")
    try:
        wait_for(lambda: "=10(" in cluster("scontrol", "show", "assoc_mgr"), 30)
        assert "6 tasks in job" in project.run(*command)
        assert (len(cluster.jobs()), project.status()["counts"]["queued"]) == (10, 30)
        assert "max_tasks" in project.run(*command, "epochs=3", status=2)
        assert (len(cluster.jobs()), project.status()["total"]) == (10, 30)
    finally:
        cluster("sacctmgr", "--immediate", "modify", *holder, "set", "MaxSubmitJobs=-1")
        wait_for(lambda: "=10(" not in cluster("scontrol", "show", "assoc_mgr"), 30)
