"""Runs' states, as every command names them, and stored files that cannot be read."""

import csv
import errno
import json
import os
import shutil
import signal
import subprocess
import time
import zipfile
from collections import Counter
from pathlib import Path

import pytest

import mpt_sweep
from harness import TINY, Project, wait_for
from mpt_sweep.cli import main
from mpt_sweep.launch.slurm.submissions import Manifest, new_submission
from mpt_sweep.planning.components import parse_component
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.requests import Execution
from mpt_sweep.specs.runs import Run, Training
from mpt_sweep.store import plans, reading
from mpt_sweep.store.claims import Claim, Owner
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.plans import Plan, announce_sweep, save_plan
from mpt_sweep.store.records import Record
from samples import ENVIRONMENT, trial

SWEEP = ("alpha=2,4", "loss=custom", "loss._target_=troubles.loss", *TINY, "workers=1", "threads=1")


@pytest.fixture
def out(tmp_path, monkeypatch):
    """An out_dir for commands run in this process, which find no SLURM."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(reading, "RETRY_PAUSES", (0, 0))
    return tmp_path / "results"


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.setattr("sys.argv", ["mpt_sweep", *map(str, arguments)])
        ended, printed = main.main(), capsys.readouterr()
        assert ended == status, printed
        return printed.out + printed.err * bool(status)

    return run


@pytest.fixture
def states(command):
    """By seed, once `status` and `load_runs` are seen to agree."""

    def look(out):
        status = json.loads(command("status", out, "--json"))
        told = {run["run"]: run["state"] for run in status["runs"]}
        assert +Counter(status["counts"]) == Counter(told.values())
        runs = mpt_sweep.load_runs(out)
        assert dict(zip(runs["run"], runs["state"], strict=True)) == told
        return dict(zip(runs["seed"], runs["state"], strict=True))

    return look


def folder(out, seed):
    return RunFolder.of(out, trial(seed=seed).name)


def finish(out, seed, status="finished"):
    done, run = trial(seed=seed), folder(out, seed)
    fields = dict.fromkeys(("accuracy", "auroc", "fpr95", "aupr", "threshold"), 0.5)
    run.path.mkdir(parents=True, exist_ok=True)
    run.weights.write_bytes(b"weights")
    record = Record(
        status=status,
        run=done.run,
        diverged_at_step=None,
        train_seconds=1,
        environments=[ENVIRONMENT],
        class_names=[],
        curves={"loss": [2, 1], "accuracy": [0.1, 0.2]},
        evaluations=done.evaluations,
        measurements=dict.fromkeys(done.keys, fields) if status == "finished" else {},
    )
    run.publish(record)


def ask(out, *seeds, **changes):
    return save_plan(out, [trial(seed=seed, **changes) for seed in seeds])


@pytest.fixture
def every_state(out):
    """A run in each state, and the state of each seed."""
    ask(out, 0, 1, 2, 3, 4)
    finish(out, 0)
    finish(out, 1, "diverged")
    folder(out, 2).write_failure("it raised", "")
    finish(out, 3)
    folder(out, 3).record.write_text("{")
    announce_sweep(ask(out, 5)).release()
    died = ask(out, 6).with_suffix("")
    died.mkdir()
    (died / ".claim.1").write_text(Owner(machine="elsewhere").model_dump_json())
    os.utime(died / ".claim.1", (1e9, 1e9))
    with announce_sweep(ask(out, 7, 8)), Claim.take(folder(out, 8).path):
        words = "finished diverged failed unreadable missing stopped lost queued running"
        yield dict(enumerate(words.split()))


def test_every_command_has_the_same_word_for_a_run(out, every_state, states, command):
    assert states(out) == every_state
    printed = command("report", out)
    with (out / "report/runs.csv").open() as file:
        assert {int(row["seed"]): row["status"] for row in csv.DictReader(file)} == every_state
    assert "1 missing, 1 queued, 1 running, 1 failed, 1 lost, 1 stopped, 1 unreadable" in printed
    assert f"STOPPED {trial(seed=5).name}" in command("status", out)


def test_a_run_folder_under_another_name_is_the_same_run(out, states, command):
    ask(out, 0, 1)
    for seed, copy in enumerate((shutil.copytree, shutil.move)):
        finish(out, seed)
        copy(folder(out, seed).path, f"{folder(out, seed).path} copy")
    assert states(out) == {0: "finished", 1: "finished"}
    assert command("status", out).startswith("2 runs:")


def test_the_report_names_a_memory_cap_that_leaves_no_room(project):
    done = subprocess.run(
        ["/bin/sh", "-c", 'ulimit -v 120000; exec "$0" -m mpt_sweep report .', project.python],
        cwd=project.folder,
        env=project.environment,
        capture_output=True,
        text=True,
        timeout=60,
    )
    # OpenBLAS may be the first to run out, and then says so itself.
    assert done.returncode == 1
    assert "memory" in done.stderr.lower()
    assert len(done.stderr.splitlines()) == 1


def test_a_trained_run_keeps_its_figures_while_a_later_measurement_is_open(out, states, command):
    ask(out, 0)
    finish(out, 0)
    with announce_sweep(ask(out, 0, noise_levels=(0.5, 2))):
        assert states(out) == {0: "queued"}
    [row] = mpt_sweep.load_runs(out).to_dict("records")
    assert (row["status"], row["evaluated"], row["test_accuracy"]) == ("finished", False, 0.5)
    assert "later measurements of 1 finished run" in command("forget", out)
    assert states(out) == {0: "finished"}
    assert mpt_sweep.load_runs(out)["evaluated"].all()


def test_a_failure_waits_for_its_retry_and_a_second_sweep_outlives_the_first(out, states):
    ask(out, 0, 1)
    folder(out, 0).write_failure("earlier", "")
    plan = ask(out, 0, 1)
    first = announce_sweep(plan)
    with announce_sweep(plan):
        first.release()
        folder(out, 1).write_failure("now", "")
        assert states(out) == {0: "queued", 1: "failed"}


def test_forget_drops_only_idle_runs_without_a_result(out, every_state, states, command):
    folder(out, 5).path.mkdir()
    folder(out, 5).checkpoint.write_bytes(b"half way")
    files = {path: path.read_bytes() for path in out.glob("runs/*/[!.]*")}
    assert "Forgot 1 run (1 missing)" in command("forget", out, "--where", "seed=0,4")
    printed = command("forget", out)
    assert "Forgot 3 runs (1 failed, 1 stopped, 1 lost)" in printed
    assert "Spared 2 runs (1 queued, 1 running)" in printed
    assert states(out) == {seed: every_state[seed] for seed in (0, 1, 3, 7, 8)}
    assert {path: path.read_bytes() for path in out.glob("runs/*/[!.]*")} == files
    ask(out, 0, 1, 2, 3, 4)
    assert states(out).keys() == {0, 1, 2, 3, 4, 7, 8}


def test_forget_deletes_results_only_where_told(out, every_state, states, command, tmp_path):
    assert "needs --where" in command("forget", out, "--delete-results", status=2)
    assert "Did you mean seed?" in command("forget", out, "--where", "sed=1", status=2)
    folder(out, 1).path.rename(tmp_path / "another sweep's")
    folder(out, 1).path.symlink_to(tmp_path / "another sweep's")
    printed = command("forget", out, "--where", "seed!=0", "--delete-results")
    assert "Forgot 6 runs" in printed
    assert states(out) == {0: "finished", 7: "queued", 8: "running"}
    assert set((out / "runs").iterdir()) == {folder(out, 0).path, folder(out, 8).path}
    assert (tmp_path / "another sweep's/record.json").exists()


def test_forgetting_an_edit_does_not_bring_back_the_code_before_it(out, states, command):
    ask(out, 0)
    finish(out, 0)
    for code in ("1" * 16, "2" * 16):
        loss = parse_component("loss", {"_target_": "troubles.loss"}, lambda _, code=code: code)
        plain = trial(seed=1)
        settings = Training(**dict(plain.run.settings) | {"loss": loss})
        run = Run(settings=settings, train=plain.run.train)
        save_plan(out, [Trial(run=run, evaluations=plain.evaluations)])
    assert "Forgot 1 run " in command("forget", out)
    assert states(out) == {0: "finished"}


@pytest.mark.parametrize("error", [-3e7, 3e7])
def test_the_last_command_decides_what_is_shown_whatever_the_clock_says(out, monkeypatch, error):
    now = time.time()
    for clock, levels in ((now + error, (0.1,)), (now, (0.2,)), (now - error, (0.3,))):
        monkeypatch.setattr(plans.time, "time", lambda clock=clock: clock)
        ask(out, 0, noise_levels=levels)
        assert mpt_sweep.load_runs(out)["noise_levels"].tolist() == [str(levels[0])]


def test_claims_of_any_release_can_be_zipped(out, tmp_path):
    with announce_sweep(ask(out, 0)), Claim.take(folder(out, 0).path):
        pass
    for released_by_format_1 in (folder(out, 1).path, out / "slurm", out / "plans/0123456789ab"):
        released_by_format_1.mkdir()
        (claim := released_by_format_1 / ".claim.1").write_text('{"machine":"elsewhere","pid":1}')
        os.utime(claim, (0, 0))
    ask(out, 0)
    with zipfile.ZipFile(shutil.make_archive(tmp_path / "all", "zip", out)) as archive:
        assert sum(".claim." in name for name in archive.namelist()) == 5
    with Claim.take(folder(out, 1).path) as claim:
        claim.check()


def submitted(out, *seeds):
    submission = new_submission(out)
    submission.logs(0).mkdir(parents=True)
    plan, arrays = Plan.of([trial(seed=seed) for seed in seeds]), [[list(range(len(seeds)))]]
    submission.write_manifest(Manifest(execution=Execution(out_dir=out), plan=plan, arrays=arrays))
    submission.write_receipt(["1"])
    (submission.logs(0) / "1_0_log.out").write_text("srun: error: node: task 0: Killed\n")
    return submission


def test_errors_that_pass_change_no_state(out, every_state, states, monkeypatch):
    submitted(out, 4)
    failed = set()

    def once(real):
        def flaky(path, *arguments, **options):
            if Path(path).is_relative_to(out) and (key := (real, str(path))) not in failed:
                failed.add(key)
                raise OSError((errno.ESTALE, errno.EIO)[len(failed) % 2], "not now")
            return real(path, *arguments, **options)

        return flaky

    for holder, name in ((Path, "open"), (Path, "stat"), (os, "listdir")):
        monkeypatch.setattr(holder, name, once(getattr(holder, name)))
    assert states(out) == every_state | {4: "lost"}
    assert len(failed) > 30


def test_an_error_that_stays_is_not_called_damage(out, command, monkeypatch):
    ask(out, 0)
    finish(out, 0)
    real = Path.read_bytes

    def broken(path):
        if path.name == "record.json":
            raise OSError(errno.EIO, "Input/output error")
        return real(path)

    monkeypatch.setattr(Path, "read_bytes", broken)
    printed = command("status", out)
    assert "record.json is unreadable: Input/output error" in printed
    assert "delete that file" not in printed
    assert "Forgot 0 runs" in command("forget", out)
    with pytest.raises(OSError, match="Input/output"):
        folder(out, 0).read_record()


@pytest.mark.parametrize("kind", ["loop", "other type", "junk"])
def test_no_unreadable_file_or_folder_hides_the_other_runs(out, states, tmp_path, kind):
    ask(out, 0)
    finish(out, 0)
    announce_sweep(ask(out, 1, 2)).release()
    Claim.take(folder(out, 1).path).release()
    folder(out, 1).write_failure("it raised", "")
    finish(out, 3)
    submitted(out, 2)
    needed = (folder(out, 0).path, folder(out, 0).record, out / "runs")
    for path in [path for path in out.rglob("*") if path not in needed]:
        was_folder = path.is_dir()
        path.rename(tmp_path / "aside")
        if kind == "loop":
            path.symlink_to(path)
        elif kind == "other type" and not was_folder:
            path.mkdir()
        else:
            path.write_bytes(b"\xff\x00")
        assert states(out)[0] == "finished", path
        path.rmdir() if kind == "other type" and not was_folder else path.unlink()
        (tmp_path / "aside").rename(path)


def words(project, out="results"):
    return sorted(run["state"] for run in project.status(out)["runs"])


def test_a_local_sweep_is_stopped_lost_copied_and_moved_and_still_ends_the_same(project, tmp_path):
    undisturbed = Project(tmp_path / "undisturbed")
    undisturbed.folder.mkdir()
    for each in (project, undisturbed):
        each.add_troubles()
    reference, slow = undisturbed.start(*SWEEP), project.write("slow", "")

    def under_way():
        log = project.write("steps-2", "")
        process = project.start(*SWEEP, "checkpoint_seconds=0")
        wait_for(lambda: len(log.read_text().split()) > 2)
        return process

    os.killpg((process := under_way()).pid, signal.SIGKILL)
    project.finish(process, -signal.SIGKILL)
    wait_for(lambda: words(project) == ["lost", "lost"], 20)
    os.killpg((process := under_way()).pid, signal.SIGINT)
    assert "2 runs: 2 stopped" in project.finish(process, 130)
    assert words(project) == ["stopped", "stopped"]

    process = under_way()
    os.killpg(process.pid, signal.SIGSTOP)
    shutil.copytree(project / "results", project / "copy")
    assert words(project) == ["queued", "running"]
    assert words(project, "copy") == ["missing", "missing"]
    (project / "results").rename(project / "moved")
    os.killpg(process.pid, signal.SIGCONT)
    assert "was moved" in project.finish(process, 1)
    assert words(project, "moved") == ["stopped", "stopped"]
    slow.unlink()
    log = project.write("steps-2", "")
    project.run(*SWEEP, "out_dir=moved")
    undisturbed.finish(reference)
    assert project.numbers("moved") == undisturbed.numbers()
    assert len(log.read_text().split()) <= 2 * 23 - 6
    assert not (project / "results").exists()
