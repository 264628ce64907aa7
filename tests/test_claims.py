import os
import shutil
import subprocess
import sys
import time

import pytest

from mpt_sweep.launch.slurm.submissions import new_submission
from mpt_sweep.store import claims
from mpt_sweep.store.claims import Claim, ClaimLost, Owner, owner_of
from mpt_sweep.store.folders import RunFolder

CONTENDER = """
import os, sys
from pathlib import Path
from mpt_sweep.store.claims import Claim
folder, turns = Path(sys.argv[1]), 0
while turns < 40:
    if claim := Claim.take(folder):
        with claim:
            (folder / "inside").touch(exist_ok=False)
            count = folder / "count"
            count.write_text(str(int(count.read_text()) + 1))
            (folder / "inside").unlink()
            turns += 1
            if turns == 40:
                os._exit(0)  # dies as the owner
"""


def test_contenders_never_overlap_and_the_dead_block_nobody(tmp_path):
    (tmp_path / "count").write_text("0")
    contenders = [subprocess.Popen([sys.executable, "-c", CONTENDER, tmp_path]) for _ in range(4)]
    assert [process.wait(120) for process in contenders] == [0] * 4
    assert (tmp_path / "count").read_text() == "160"


def test_an_owner_on_another_machine_holds_until_its_claim_is_stale(tmp_path):
    path = tmp_path / ".claim.1"
    path.write_text(Owner(machine="elsewhere", pid=1).model_dump_json())
    assert Claim.take(tmp_path) is None
    os.utime(path, (0, time.time() - claims.STALE_SECONDS - 1))
    with Claim.take(tmp_path):
        assert owner_of(tmp_path).pid == os.getpid()
    assert owner_of(tmp_path) is None


def test_an_owner_that_was_taken_for_dead_may_not_write(tmp_path):
    with Claim.take(tmp_path) as first:
        os.utime(tmp_path / ".claim.1", (0, 0))
        with Claim.take(tmp_path) as second:
            second.check()
            with pytest.raises(ClaimLost):
                first.check()


def test_a_sweep_in_the_users_own_slurm_job_is_not_taken_for_a_task(tmp_path, monkeypatch):
    for name, is_task in (("mpt-test", False), (new_submission(tmp_path).job_name(0), True)):
        monkeypatch.setenv("SLURM_JOB_NAME", name)
        with Claim.take(tmp_path):
            assert owner_of(tmp_path).is_task == is_task


def test_a_claim_from_the_future_blocks_nobody(tmp_path):
    path = tmp_path / ".claim.1"
    path.write_text(Owner(machine="elsewhere", pid=1).model_dump_json())
    os.utime(path, (0, time.time() + 3600))
    with Claim.take(tmp_path):
        assert owner_of(tmp_path).pid == os.getpid()


@pytest.mark.parametrize("machine", ["this one", "another"])
@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
def test_a_copied_claim_blocks_nobody_and_a_link_is_no_copy(tmp_path, monkeypatch, machine, copy):
    original = tmp_path / "original"
    (tmp_path / "link").symlink_to(original)
    with Claim.take(original):
        shutil.copytree(original, tmp_path / "held", copy_function=copy)
        if machine == "another":
            monkeypatch.setattr(claims, "_machine", lambda: machine)
        assert owner_of(tmp_path / "held") is None
        assert Claim.take(tmp_path / "link") is None
    shutil.copytree(original, tmp_path / "released", copy_function=copy)
    assert owner_of(tmp_path / "released") is None


def test_an_owner_whose_folder_was_moved_lets_go_and_writes_in_no_new_one(tmp_path):
    run = RunFolder.of(tmp_path / "old", "run")
    (tmp_path / "old").mkdir()
    with Claim.take(run.path) as claim:
        (tmp_path / "old").rename(tmp_path / "new")
        for write in (lambda: Claim.take(run.path), lambda: run.write_failure("", "")):
            with pytest.raises(FileNotFoundError):
                write()
        (tmp_path / "old").mkdir()
        with Claim.take(run.path), pytest.raises(ClaimLost):
            claim.check()
    assert owner_of(tmp_path / "new/runs/run") is None
