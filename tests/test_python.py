"""docs/python.md and docs/methods.md, run as they stand."""

import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
from sklearn.metrics import brier_score_loss

import mpt_sweep
from harness import ROOT, wait_for
from mpt_sweep.data.cache import Cache
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.trainer import Trainer
from samples import digits, on_device, training


def write_files_of(project, page):
    """Returns the page's commands, by step, as arguments."""
    text = (ROOT / "docs" / page).read_text()
    for name, content in re.findall(r"```\w+ file=(\S+)\n(.*?)```", text, re.DOTALL):
        assert len(content.splitlines()) < 30
        project.write(name, content)
    steps = re.findall(r"```sh step=(\w+)\npython -m mpt_sweep (.*?)```", text, re.DOTALL)
    return {name: shlex.split(command.replace("\\\n", " ")) for name, command in steps}


def python(project, script):
    done = subprocess.run(
        [project.python, script],
        cwd=project.folder,
        env=project.environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_method_and_a_measurement_through_a_kill_and_a_resume(project):
    command = write_files_of(project, "methods.md")["sweep"]
    project.run(*command, "out_dir=undisturbed")
    process = project.start(*command, "checkpoint_seconds=0", "workers=1")
    wait_for(lambda: project.files("checkpoint.safetensors"))
    os.killpg(process.pid, signal.SIGKILL)
    project.finish(process, -signal.SIGKILL)
    assert not project.records()
    assert "starts again" not in project.run(*command)
    assert project.numbers() == project.numbers("undisturbed")

    for _, run in mpt_sweep.load_runs(project / "results").iterrows():
        model = mpt_sweep.load_model(run["folder"])
        test = Cache(project / "results/cache").load(model.record.evaluations[0].test)
        probabilities = model(model.preprocess(test.pixels)).softmax(dim=1).detach().numpy()
        expected = brier_score_loss(test.labels, probabilities, scale_by_half=False)
        assert run["brier"] == pytest.approx(expected, rel=1e-4)
        assert run["test_accuracy"] > 0.9


def test_a_users_prior_is_what_the_loss_sees(project, monkeypatch):
    command = write_files_of(project, "methods.md")["prior"]
    listing = project.run(
        *command, "loss=joint_ce,conditional_ce", "+prior.spread=0.1,0.3", "dry_run=true"
    )
    assert "Dry run: 3 runs" in listing
    monkeypatch.syspath_prepend(project.folder)
    settings = training(prior={"_target_": "my_prior.gaussian", "spread": 0.3})
    drawn = Trainer(settings, on_device(digits()), Acceleration()).batches.at(0).prior_images
    assert (drawn.mean().item(), drawn.std().item()) == pytest.approx((0, 0.3), abs=0.01)


MORE = """
import os, pathlib, sys, hydra, pytest
assert len(runs) == 4 and runs["test_accuracy"].min() > 0.5

with pytest.raises(mpt_sweep.UserError, match="Did you mean alpha"):
    mpt_sweep.sweep("aplha=2")
with pytest.raises(mpt_sweep.UserError, match="file of its own"):
    mpt_sweep.sweep("loss=custom", "loss._target_=__main__.loss")
sys.path.insert(0, os.getcwd())
search_path = [*sys.path]
planned = mpt_sweep.sweep("alpha=2,3", "out_dir=nowhere", "dry_run=true")
assert planned["status"].tolist() == ["missing"] * 2 and not pathlib.Path("nowhere").exists()
assert sys.path == search_path
del sys.path[0], os.environ["SET_AT_FIRST"]
assert mpt_sweep.processes.call("os:getenv", "SET_AT_FIRST") is None

own = ("epochs=1", "out_dir=r", "loss=custom", "loss._target_=edited.loss")
pathlib.Path("edited.py").write_text("def loss(logits, labels): 1 / 0")
assert mpt_sweep.sweep(*own)["cause"].tolist() == ["ZeroDivisionError: division by zero"]
pathlib.Path("edited.py").write_text("from torch.nn.functional import cross_entropy as loss")

@hydra.main(version_base="1.3")
def application(config):
    before = hydra.core.hydra_config.HydraConfig.get()
    assert mpt_sweep.sweep(*own)["status"].tolist() == ["finished"]
    assert hydra.core.hydra_config.HydraConfig.get() == before
application()
print("all done")
"""


def test_a_script_without_a_main_guard(project):
    write_files_of(project, "python.md")
    project.environment["SET_AT_FIRST"] = "1"
    script = project.write("scripts/mine.py", (project / "script.py").read_text() + MORE)
    output = python(project, script)
    assert output.count("4 runs: 0 done already") == output.count("all done") == 1


def test_a_type_checker_sees_the_signatures(tmp_path):
    calls = ["sweep(alpha=1)", "load_runs(3)", "load_model('a').predict('b')[0].lable"]
    lines = ["import mpt_sweep", *(f"mpt_sweep.{call}" for call in calls)]
    (tmp_path / "user.py").write_text("\n".join(lines))
    found = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "user.py"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert re.findall(r"user\.py:(\d): error", found.stdout) == ["2", "3", "4"]
