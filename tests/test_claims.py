import os
import subprocess
import sys
import time

import pytest

from mpt_sweep.launch.slurm.submissions import new_submission
from mpt_sweep.store import claims
from mpt_sweep.store.claims import Claim, ClaimLost, Owner, owner_of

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
