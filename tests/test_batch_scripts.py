"""Batch scripts, run by bash with an srun that only says how it was called."""

import subprocess

import pytest
import yaml

from harness import ROOT
from mpt_sweep.errors import UserError
from mpt_sweep.launch.slurm import scripts
from mpt_sweep.launch.slurm.packing import Array
from mpt_sweep.launch.slurm.site import load_site
from mpt_sweep.launch.slurm.submissions import new_submission

# As `module` and `conda` do, it fails harmlessly on the way to its own status.
MODULE = 'module() { false; grep -q x /dev/null; export LOADED=$2; [ "$2" = cuda ]; }'


@pytest.fixture
def run_script(project):
    project.write("profile.sh", f"false\n{MODULE}\n")
    project.write("bin/srun", '#!/bin/sh\necho "srun with $LOADED"\n').chmod(0o755)

    def run(*setup):
        defaults = yaml.safe_load((ROOT / "conf/hydra/launcher/slurm.yaml").read_text())
        del defaults["name"]
        site = load_site(defaults | {"setup": [". ./profile.sh", *setup]}, None, [])
        submission = new_submission(project.folder)
        parameters = scripts.array_parameters(site, submission, 0, Array(range(1), 1, None), [])
        script = project.write("job.sh", scripts.script(submission.logs(0), parameters))
        environment = {"PATH": f"{project / 'bin'}:/usr/bin:/bin"}
        return subprocess.run(
            ["/bin/bash", script],
            cwd=project.folder,
            env=environment,
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize(
    "lines",
    [
        ["module load cuda"],
        ["# a comment's quote", "", "false || true", "module load \\", "  cuda"],
        ["if false; then", "  exit 3", "else", "  module load cuda", "fi"],
        ["cat >/dev/null <<END\nfalse\nEND", "true &&", "module load cuda"],
    ],
)
def test_sound_setup_lines_reach_the_task(run_script, lines):
    done = run_script(*lines)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "srun with cuda")


@pytest.mark.parametrize(
    "line",
    [
        "module load cdua",
        "module load cdua; module load cuda",
        "cd /nowhere && module load cuda",
        "source absent.sh",
        "conad activate '$(touch text)'",
        "for name in cdua cuda; do module load $name; done",
    ],
)
def test_a_failing_setup_line_ends_the_job_and_is_named(run_script, project, line):
    done = run_script(line, "true")
    assert done.returncode == 1
    assert "srun" not in done.stdout
    assert "setup line failed" in done.stderr
    assert done.stderr.endswith(f": {line}\n")
    assert not (project / "text").exists()


def test_setup_that_bash_cannot_read_is_refused_before_submission(run_script):
    with pytest.raises(UserError, match=r"no complete command in the line .echo 'open"):
        run_script("echo 'open", "true")


def test_a_task_that_starts_in_an_outage_waits_for_the_controller(run_script, project):
    # Down for srun's first try and one look, and then up.
    ping = "[ -e looked ] && echo 'Slurmctld at x is UP' || echo 'Slurmctld at x is DOWN'"
    project.write("bin/scontrol", f"#!/bin/sh\n{ping}\ntouch looked\n").chmod(0o755)
    project.write("bin/srun", "#!/bin/sh\n[ -e looked ] || exit 1\necho ran\nexit 7\n")
    done = run_script()
    assert (done.returncode, done.stdout.split().count("ran")) == (7, 1)
