"""Whatever the user's code keeps between steps, a resumed run ends as an undisturbed one."""

import sys

import pytest
import torch

from harness import TINY
from mpt_sweep.runner.tensors import read_tensors, write_tensors
from mpt_sweep.specs import user_code
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.own_state import Unsavable
from mpt_sweep.training.trainer import Trainer
from samples import digits, finish, on_device, training

HEAD = """
import collections, copy, functools, itertools, logging, random
import numpy as np, torch
from torch import nn
from mpt_sweep import Method
ce = nn.functional.cross_entropy
"""
IN_A_CLASS = """
class part(nn.Module):
    def __init__(self):
        super().__init__()
        {}
    def forward(self, logits, labels):
        {}
        return ce(logits, labels) * (1 + float({}) % 1)
"""
ATTRIBUTES = {
    "number": ("self.n = 0", "self.n += 0.3", "self.n"),
    "new attribute": ("pass", "self.n = getattr(self, 'n', 0) + 0.3", "self.n"),
    "toggle": ("self.on = True", "self.on = not self.on", "self.on / 2"),
    "buffer": ("self.register_buffer('m', torch.zeros(()))", "self.m += 0.3", "self.m"),
    "lazy tensor": ("self.m = None", "self.m = 0.3 + (self.m or logits.detach().mean())", "self.m"),
    "rebound twin": (
        "self.a = self.b = torch.zeros(())",
        "self.b = self.b + 0.3",
        "self.a + self.b",
    ),
    "shared list": ("self.a = self.b = []", "self.a.append(0.3)", "sum(self.b)"),
    "array": ("self.a = np.zeros(3)", "self.a += 0.3; self.b = self.a[0]", "self.a.sum()"),
    "queue": (
        "self.q = collections.deque(maxlen=2)",
        "self.q.append(logits.detach())",
        "self.q[0].mean()",
    ),
    "counter": (
        "self.c = collections.Counter()",
        "self.c.update(labels.tolist())",
        "self.c[1] / 70",
    ),
    "defaultdict": (
        "self.d = collections.defaultdict(list)",
        "self.d[1, 'a'].append(0.3)",
        "sum(self.d[1, 'a'])",
    ),
    "set": ("self.s = set()", "self.s.add(int(labels.sum()))", "len(self.s) / 7"),
    "torch generator": ("self.g = torch.Generator()", "pass", "torch.rand((), generator=self.g)"),
    "numpy generator": ("self.g = np.random.default_rng(1)", "pass", "self.g.random()"),
    "python generator": ("self.g = random.Random(1)", "pass", "self.g.random()"),
    "global generators": (
        "self.r = np.random.rand()",
        "pass",
        "self.r + np.random.rand() + random.random()",
    ),
    "class attribute": (
        "self.log = logging.getLogger()",
        "part.n = getattr(part, 'n', 0) + 0.3",
        "part.n",
    ),
    "chain that takes gradients": (
        "self.x = torch.ones((), requires_grad=True)",
        "self.x = (self.x - 0.1 * torch.autograd.grad(self.x**2, self.x)[0]).detach()"
        ".requires_grad_()",
        "self.x.detach()",
    ),
    "odd strides": (
        "self.a, self.b, self.c = np.array([]), np.ones(2, '>f4'), torch.zeros(1)",
        "self.a = np.append(self.a, self.c); self.c = logits.detach()[:1, 0]; self.b += 0.3",
        "self.a.sum() + self.b[0]",
    ),
    "inner optimiser": (
        "self.w = torch.zeros((), requires_grad=True); self.o = torch.optim.Adam([self.w], 0.1)",
        "self.w.grad = logits.detach().mean(); self.o.step(); self.w.grad = None",
        "self.w.detach()",
    ),
}
LOSSES = {name: IN_A_CLASS.format(*parts) for name, parts in ATTRIBUTES.items()}
LOSSES["global"] = """
n = 0
def part(f, y):
    global n
    n += 1
    return ce(f, y) / n
"""
LOSSES["default"] = """
def part(f, y, seen=[]):
    seen.append(1)
    return ce(f, y) / len(seen)
"""
LOSSES["closure"] = """
def make(n):
    def loss(f, y):
        nonlocal n
        n += 1
        return ce(f, y) / n
    return loss
part = make(0)
"""
LOSSES["replaced object"] = """
class Meter:
    def __init__(self, n): self.n = n
meters = [Meter(0)]
def part(f, y):
    meters[0] = Meter(meters[0].n + 1)
    return ce(f, y) / meters[0].n
"""
LOSSES["parameter"] = """
class part(Method):
    def __init__(self, num_classes):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(num_classes))
    def forward(self, network, batch):
        f = network(batch.images)
        return ce(f + 30 * self.shift, batch.labels), f
"""
MODEL = """
class part(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(192, num_classes)
        self.n = 0
    def forward(self, x):
        self.n += 1
        return super().forward(x.flatten(1)) / self.n
"""
GROWING_MODEL = """
class part(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(192, num_classes)
        self.register_buffer("first", None)
        self.register_buffer("means", torch.zeros(0))
    def forward(self, x):
        self.first = x.mean() if self.first is None else self.first
        self.means = torch.cat([self.means, x.mean()[None]])
        return super().forward(x.flatten(1) - self.first - self.means.mean())
"""
PRIOR = """
class part:
    last = 0
    def __call__(self, blank, generator):
        self.last = blank.uniform_(generator=generator)[:1] / 2 + self.last / 2
        return self.last.expand_as(blank)
"""
PARTS = {name: ("loss", source) for name, source in LOSSES.items()}
PARTS |= {"model": ("model", MODEL), "buffers": ("model", GROWING_MODEL), "prior": ("prior", PRIOR)}


@pytest.fixture
def fresh_trainer(project, monkeypatch):
    """As in a new process: the user's module is imported again."""
    monkeypatch.syspath_prepend(project.folder)

    def make(kind, source):
        project.write("stateful.py", HEAD + source)
        sys.modules.pop("stateful", None)
        user_code.look_again()
        settings = training(**{kind: {"_target_": "stateful.part"}})
        return Trainer(settings, on_device(digits()), Acceleration())

    yield make
    sys.modules.pop("stateful", None)


def advanced(trainer, steps):
    for _ in range(steps):
        trainer.advance()
    return trainer


@pytest.mark.parametrize("name", PARTS)
def test_state_survives_two_resumes(fresh_trainer, tmp_path, name):
    expected = finish(fresh_trainer(*PARTS[name])).model.state_dict()
    trainer = fresh_trainer(*PARTS[name])
    for steps in (1, 3):
        write_tensors(tmp_path / "checkpoint", advanced(trainer, steps).state_dict())
        trainer = fresh_trainer(*PARTS[name])
        trainer.load_state_dict(read_tensors(tmp_path / "checkpoint").tensors)
    torch.testing.assert_close(finish(trainer).model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "parts",
    [
        ("self.it = itertools.count()", "pass", "next(self.it) / 7"),
        ("self.it = (n for n in range(99))", "pass", "next(self.it) / 7"),
        ("self.it = None", "self.it = self.it or nn.Linear(1, 1)", "0"),
        ("self.it = torch.sin", "self.it = torch.cos", "0"),
    ],
)
def test_state_that_cannot_be_restored_is_named_and_not_saved(fresh_trainer, parts):
    trainer = advanced(fresh_trainer("loss", IN_A_CLASS.format(*parts)), 1)
    with pytest.raises(Unsavable, match=r"\.it \("):
        trainer.state_dict()


def test_a_checkpoint_of_format_1_resumes_only_code_without_state(fresh_trainer):
    def in_format_1(source):
        state = advanced(fresh_trainer("loss", source), 2).state_dict()
        return {name: each.clone() for name, each in state.items() if not name.startswith("own")}

    plain = "def part(f, y, prior_logits): return ce(f, y) + prior_logits.square().mean()"
    state, trainer = in_format_1(plain), fresh_trainer("loss", plain)
    trainer.load_state_dict(state)
    expected = finish(fresh_trainer("loss", plain)).model.state_dict()
    torch.testing.assert_close(finish(trainer).model.state_dict(), expected, rtol=0, atol=0)
    state = in_format_1(LOSSES["number"])
    with pytest.raises(Unsavable):
        fresh_trainer("loss", LOSSES["number"]).load_state_dict(state)


def test_a_checkpoint_from_another_kind_of_device_resumes_or_is_declined(fresh_trainer):
    def resumed(source):
        state = advanced(fresh_trainer("loss", source), 2).state_dict()
        state["own.device/cuda"] = state.pop("own.device/cpu")
        (trainer := fresh_trainer("loss", source)).load_state_dict(state)
        return trainer

    # The prior's generator, whose state has another size on a GPU, is not in the checkpoint.
    assert resumed("from mpt_sweep.losses import joint_ce as part").step == 2
    assert resumed(LOSSES["buffer"]).step == 2
    with pytest.raises(Unsavable, match="another device"):
        resumed(LOSSES["torch generator"])


def test_a_run_inherits_nothing_from_the_one_before_it_in_its_worker(project):
    project.write("stateful.py", HEAD + LOSSES["global"])
    command = ("-m", "loss=custom", "loss._target_=stateful.part", "workers=1", *TINY)
    project.run(*command, "seed=0,1")
    project.run(*command, "seed=1", "out_dir=alone")
    [(name, alone)] = project.numbers("alone").items()
    assert project.numbers()[name] == alone
