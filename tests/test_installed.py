"""docs/own-work.md, run from a wheel in a folder outside the checkout; and launch.sh."""

import csv
import json
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from PIL import Image

import mpt_sweep
from harness import ROOT, TINY, digit_images, save_class_folders
from mpt_sweep.data import named
from mpt_sweep.errors import UserError

PAGE = "".join((ROOT / "docs" / page).read_text() for page in ("own-work.md", "shipping.md"))
NAMES = ["cat", "dög", "guinea pig", "=fish"]


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """An environment with the wheel, which borrows its dependencies from this one."""
    folder = tmp_path_factory.mktemp("wheel")
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", ROOT]
    subprocess.run(pip, check=True, capture_output=True)
    [packages] = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = [python, "-c", "import mpt_sweep; print(mpt_sweep.__file__)"]
    assert subprocess.check_output(where, cwd=folder, text=True).startswith(str(packages))
    return python


@pytest.fixture
def example(project, installed):
    project.python = installed
    for name, content in re.findall(r"```\w+ file=(\S+)\n(.*?)```", PAGE, re.DOTALL):
        project.write(name, content)
    images, labels = digit_images()
    images, labels = images[labels < 4], labels[labels < 4]
    save_class_folders(project / "pets/train", images[:500], labels[:500], NAMES)
    save_class_folders(project / "pets/test", images[500:], labels[500:], NAMES)
    (project / "strangers").mkdir()
    for index, patch in enumerate(named.photos(None).pixels[::10]):
        Image.fromarray(patch).save(project / f"strangers/{index}.png")
    return project


def shell(project, script):
    path = f"{Path(project.python).parent}:{project.environment['PATH']}"
    done = subprocess.run(
        ["/bin/bash", "-ec", script],
        cwd=project.folder,
        env=project.environment | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def step(name):
    return re.search(rf"```sh step={name}\n(.*?)\n```", PAGE, re.DOTALL)[1]


def check_report(project):
    with (project / "results/report/runs.csv").open() as file:
        runs = list(csv.DictReader(file))
    assert [run["loss"] for run in runs] == ["conditional_ce"] * 2 + ["damped"] * 2 + ["logit_norm"]
    best = max(runs, key=lambda run: float(run["test_accuracy"] or 0))
    assert float(best["test_accuracy"]) > 0.9
    assert float(best["auroc_knn"]) > 0.8
    assert "mahalanobis, " in (project / "results/report/table4.md").read_text()


def test_the_example_locally(example):
    shell(example, step("sweep"))
    assert "strangers/0.png" in shell(example, step("use"))
    check_report(example)
    assert "Prediction(label=" in shell(example, "python use_it.py")

    [run] = example.folder.glob("results/runs/pets-damped-a4-*")
    assert "never imports code" in example.run("predict", run, "pets/test", status=2)
    output = example.run("predict", run, "pets/test", "--json", "--model", "my_code.Net")
    rows = json.loads(output[output.index("[") :])
    right = sum(Path(row["image"]).parent.name == row["class"] for row in rows)
    assert right / len(rows) == example.records()[run.name]["metrics"]["test_accuracy"]
    assert 0.945 <= sum(row["verdict"] == "in-distribution" for row in rows) / len(rows) < 0.96


def test_the_example_on_slurm(example, cluster):
    shell(example, step("sweep") + " hydra/launcher=slurm hydra.launcher.wait=true")
    check_report(example)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("model=custom model._target_=torch.nn.Flatten", "gives logits of shape (2, 192)"),
        ("model=custom model._target_=torch.nn.Nothing", "cannot be imported"),
        (
            "loss=custom loss._target_=troubles.loss +loss.typo=1",
            "unexpected keyword argument 'typo'",
        ),
    ],
)
def test_parts_that_do_not_fit_stop_the_sweep_at_its_start(project, overrides, cause):
    project.add_troubles()
    assert cause in project.run(*overrides.split(), status=2)
    assert not (project / "results/runs").exists()


def test_a_record_cannot_make_the_reader_call_anything(project):
    project.run(*TINY)
    [path] = project.files("record.json")
    assert mpt_sweep.load_model(path.parent).preprocess(Image.new("L", (5, 9))).shape == (
        1,
        3,
        8,
        8,
    )
    images, labels = digit_images()
    guesses = [int(each.label) for each in mpt_sweep.load_model(path.parent).predict(images)]
    assert (guesses == labels).mean() > 0.3
    record = json.loads(path.read_text())
    made = project / "made"
    record["run"]["settings"]["model"] |= {"target": "os.mkdir", "options": {"path": str(made)}}
    path.write_text(json.dumps(record))
    with pytest.raises(UserError, match="never imports code"):
        mpt_sweep.load_model(path.parent)
    assert not made.exists()


def launch(project, *arguments, **variables):
    script = project.write("checkout/launch.sh", (ROOT / "launch.sh").read_text())
    project.write("checkout/pyproject.toml", "")
    environment = {"PATH": "/usr/bin:/bin"} | variables
    return subprocess.run(
        ["bash", script, *arguments],
        cwd=project.folder,
        env=environment,
        capture_output=True,
        text=True,
    )


def test_launch_uses_an_active_environment(project, installed):
    done = launch(project, "--cfg", "job", "alpha=3", VIRTUAL_ENV=str(installed.parents[1]))
    assert "alpha: 3" in done.stdout
    assert not (project / "checkout/.venv").exists()


def test_launch_refuses_an_unsupported_python(project):
    old = project.write("python", '#!/bin/sh\n[ "$1" = -V ] && echo Python 3.9.1\nexit 1\n')
    old.chmod(0o755)
    done = launch(project, PYTHON=str(old))
    assert done.returncode == 2
    assert "needs Python 3.11" in done.stderr
    assert "3.9.1" in done.stderr
