"""What an edit to the user's code does to a run's identity, and whose `alpha` a loss gets."""

import errno
import json
import os
from functools import partial

import pytest
import torch
from torch import nn

from harness import TINY
from mpt_sweep.errors import UserError
from mpt_sweep.planning.components import CodeVersions
from mpt_sweep.specs import user_code
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.requests import Execution
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.format1 import format1_hash
from mpt_sweep.store.plans import save_plan
from mpt_sweep.training.build import alpha_parameter, build_method
from samples import training, trial


@pytest.fixture
def hash_of(project, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)

    def find(files, target="own.make"):
        for name, text in files.items():
            project.write(name, text)
        user_code.look_again()
        return user_code.source_of(target).hash

    return find


MAKE = "def make(): return 1\n"


@pytest.mark.parametrize(
    ("files", "edited", "old", "new"),
    [
        ({"own.py": "class A: n = 3\ndef make(): return globals()['A']"}, "own.py", "3", "4"),
        ({"own.py": f"class B(Base): n = 3\n{MAKE}"}, "own.py", "3", "4"),
        ({"own.py": "N = 1\nN = 2\ndef make(): N"}, "own.py", "N = 1\nN = 2", "N = 2\nN = 1"),
        ({"own.py": "def make(): return 1"}, "own.py", "1", "1.0"),
        ({"own.py": "def make(): return [None]"}, "own.py", "None", ""),
        ({"own.py": "def make():\n if a: b\n c"}, "own.py", " c", "  c"),
        ({"own.py": "def make():\n import parts", "parts.py": "n = 3"}, "parts.py", "3", "4"),
        (
            {"own/__init__.py": "from .a import *", "own/a.py": "from . import b", "own/b.py": "3"},
            "own/b.py",
            "3",
            "4",
        ),
        (
            {"own.py": "from nets import *", "nets/__init__.py": "", "nets/a.py": "3"},
            "nets/a.py",
            "3",
            "4",
        ),
        ({"own.py": "import nets.deep.a", "nets/deep/a.py": "3"}, "nets/deep/a.py", "3", "4"),
        ({"own.py": "def make(n): __import__(n)", "beside.py": "3"}, "beside.py", "3", "4"),
        (
            {"own.py": "importlib.import_module(f'nets.{n}')", "nets/a.py": "3"},
            "nets/a.py",
            "3",
            "4",
        ),
    ],
)
def test_every_edit_that_can_matter_changes_the_hash(hash_of, files, edited, old, new):
    assert hash_of(files) != hash_of({edited: files[edited].replace(old, new)})


def test_what_cannot_matter_changes_nothing(hash_of, project):
    before = hash_of({"own.py": f"import parts\n{MAKE}", "parts.py": "", "plots.py": "1"})
    tidied = '\ufeff"""Nets."""\r\nimport parts  # why\r\n\r\n'
    tidied += 'def make():\r\n    "One."\r\n    return (1)\r\n'
    tidied += 'if __name__ == "__main__":\r\n    import plots\r\n'
    assert hash_of({"own.py": tidied, "plots.py": "2"}) == before
    assert user_code.source_of("own.make").roots == {project / "own.py", project / "parts.py"}


def test_a_library_is_not_read_wherever_pip_put_it(hash_of):
    files = {"own.py": f"import big\n{MAKE}", "big/__init__.py": "1"}
    before = hash_of(files | {"big-1.0.dist-info/RECORD": "big/__init__.py,,"})
    assert hash_of({"big/__init__.py": "2"}) == before
    assert hash_of({}, "big.make") is hash_of({}, "torch.nn.Linear") is None
    origin = json.dumps({"url": "file:///src", "dir_info": {}})
    built_here = {"big-1.0.dist-info/direct_url.json": origin, "big-1.0.dist-info/INSTALLER": "pip"}
    assert hash_of(built_here, "big.make") != hash_of({"big/__init__.py": "3"}, "big.make")


def store_a_run(out_dir, code):
    loss = Component(name="make", target="own.make", code=code)
    stored = trial(loss=loss)
    save_plan(out_dir, [stored])
    folder = RunFolder.of(out_dir, stored.name)
    folder.path.mkdir(parents=True)
    folder.checkpoint.touch()


def code_now(out_dir, **settings):
    versions = CodeVersions(Execution(out_dir=out_dir, **settings))
    code = versions("own.make")
    versions.check_all_were_found()
    return code


def test_an_edit_can_be_declared_to_change_nothing_once(hash_of, project, capsys):
    out = project / "results"
    store_a_run(out, first := hash_of({"own.py": MAKE}))
    second = hash_of({"own.py": f"{MAKE}def other(): pass"})
    assert code_now(out) == second
    assert f"same_code={first}" in capsys.readouterr().err
    assert code_now(out, same_code=True, dry_run=True) == first
    assert code_now(out) == second
    with pytest.raises(UserError, match=f"the stored versions are {first}"):
        code_now(out, same_code="abc")
    store_a_run(out, second)
    assert code_now(out, same_code=True) == second
    assert code_now(out, same_code=first) == code_now(out) == first
    assert hash_of({"own.py": "def make(): return 2"}) == code_now(out) != first


def test_runs_of_format_1_are_recognised_until_the_next_edit(hash_of, project):
    source = "class A: n = 3\ndef make(): return globals()['A']"
    hash_of({"own.py": source})
    # What c276a35 stores for that file, and also after the edit below.
    store_a_run(project / "results", "e941c7b6397d")
    assert code_now(project / "results") == "e941c7b6397d"
    edited = hash_of({"own.py": source.replace("3", "4")})
    assert format1_hash("own.make") == "e941c7b6397d"
    assert code_now(project / "results") == edited


def test_a_passing_error_does_not_revive_a_hash_of_format_1(hash_of, project, monkeypatch):
    hash_of({"own.py": (source := "class A: n = 3\ndef make(): return globals()['A']")})
    store_a_run(project / "results", old := format1_hash("own.make"))
    assert code_now(project / "results") == old
    edited, errors = hash_of({"own.py": source.replace("3", "4")}), [errno.ESTALE]

    def flaky(look, path):
        if str(path).endswith("same_code") and errors:
            raise OSError(errors.pop(), "the file server is away")
        return look(path)

    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, partial(flaky, getattr(os, name)))
    assert (code_now(project / "results"), errors) == (edited, [])


def test_an_import_through_sys_path_is_refused(project):
    project.write("lib/hidden.py", "from torch.nn.functional import cross_entropy as loss")
    project.write("own.py", "import sys\nsys.path.append('lib')\nfrom hidden import loss")
    output = project.run("loss=custom", "loss._target_=own.loss", *TINY, status=2)
    assert "put its folder on PYTHONPATH" in output


def focal(logits, labels, alpha=0.25):
    return alpha * logits.sum()


def required(logits, labels, alpha):
    return alpha * logits.sum()


def joint(logits, labels, alpha=1, prior_logits=None):
    return alpha * logits.sum()


def loosely(logits, labels, **others):
    return others.get("alpha", 0.25) * logits.sum()


class Focal(nn.Module):
    def __init__(self, alpha=0.25):
        super().__init__()
        self.alpha = alpha

    def forward(self, logits, labels):
        return self.alpha * logits.sum()


class AtEachCall:
    def __call__(self, logits, labels, alpha=0.25):
        return alpha * logits.sum()


def test_only_a_plain_signature_is_taken_to_want_mpts_alpha():
    found = {
        n: alpha_parameter(f"{__name__}.{n}") for n in ("focal", "loosely", "Focal", "AtEachCall")
    }
    assert set(found.values()) == {"unclear"}
    assert alpha_parameter(f"{__name__}.required") == "required"
    assert alpha_parameter(f"{__name__}.joint") == "mpt"
    assert alpha_parameter("mpt_sweep.losses.conditional_ce") == "mpt"
    assert alpha_parameter("torch.nn.CrossEntropyLoss") == "none"
    assert alpha_parameter("torch.nn.functional.elu") == "unclear"


@pytest.mark.parametrize("name", ["focal", "loosely", "Focal", "AtEachCall"])
@pytest.mark.parametrize(
    ("options", "alpha"), [({}, 4), ({"takes_alpha": False}, 0.25), ({"alpha": 0.5}, 0.5)]
)
def test_a_loss_gets_the_alpha_that_was_meant(name, options, alpha):
    settings = training({"_target_": f"{__name__}.{name}", **options})
    assert build_method(settings, nn.Identity(), 2).loss(torch.ones(1, 1), None) == alpha


def test_a_focal_loss_is_refused_until_its_alpha_is_explained(project):
    project.write("own.py", "def focal(logits, labels, alpha=0.25): pass")
    command = ("-m", "alpha=2,4", "loss=custom", "loss._target_=own.focal", "dry_run=true")
    assert "+loss.takes_alpha=true" in project.run(*command, status=2)
    assert "Dry run: 1 run" in project.run(*command, "+loss.takes_alpha=false")
    assert "Dry run: 2 runs" in project.run(*command, "+loss.takes_alpha=true")
