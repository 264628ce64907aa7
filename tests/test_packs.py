"""Several runs on one device. Each test runs on the CPU, and on a GPU where there is one."""

import itertools

import pytest
import torch

import mpt_sweep
from mpt_sweep.launch.allocation import Allocation
from mpt_sweep.launch.pool import Pool
from mpt_sweep.launch.progress import Meter
from mpt_sweep.planning.components import parse_component
from mpt_sweep.runner.messages import Pack
from mpt_sweep.runner.tensors import read_tensors
from mpt_sweep.signals import StopFlag
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.requests import Execution
from mpt_sweep.specs.runs import Run, Training
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.training.accelerate import Acceleration, capture_cuda_graph, on_stream
from mpt_sweep.training.trainer import Trainer
from samples import digits, finish, on_device, run_here, training

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def device(request):
    return request.param


def assert_same(first, second, each, device):
    weights = [
        read_tensors(RunFolder.of(folder, each.name).weights).tensors for folder in (first, second)
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0 if device == "cpu" else 2e-3)


def test_a_run_does_not_depend_on_its_packmates(tmp_path, device, make_trial):
    trials = [
        make_trial(),
        make_trial(lr=1e6),
        make_trial(seed=1, loss="joint_intersection", epochs=3),
    ]
    endings = run_here(tmp_path / "packed", trials, device)
    assert [endings[each.name] for each in trials] == ["finished", "diverged", "finished"]
    for each in trials[::2]:
        run_here(tmp_path / "alone", [each], device)
        assert_same(tmp_path / "packed", tmp_path / "alone", each, device)


@pytest.mark.parametrize("patience", [5, 14])
def test_a_pack_can_be_stopped_again_and_again(tmp_path, device, make_trial, patience):
    trials = [make_trial(seed=seed) for seed in range(2)]
    run_here(tmp_path / "whole", trials, device)
    for attempt in range(30):  # noqa: B007
        looks = itertools.count()
        endings = run_here(
            tmp_path / "broken", trials, device, lambda looks=looks: next(looks) > patience
        )
        if set(endings.values()) == {"finished"}:
            break
    assert 0 < attempt < 29
    for each in trials:
        assert_same(tmp_path / "whole", tmp_path / "broken", each, device)


def test_a_death_in_company_is_blamed_on_the_right_run(project, make_trial, monkeypatch):
    project.add_troubles()
    project.write("die-2", "")
    monkeypatch.chdir(project.folder)
    monkeypatch.syspath_prepend(project.folder)
    sound = make_trial()
    loss = parse_component("loss", {"_target_": "troubles.loss"})
    settings = Training(**dict(training(alpha=2)) | {"loss": loss})
    fatal = Trial(run=Run(settings=settings, train=sound.run.train), evaluations=sound.evaluations)
    execution = Execution(out_dir=project.folder)
    allocation = Allocation(["cpu"], 1, [Pack((sound, fatal))])
    outcome = Pool(allocation, execution, Meter([sound, fatal]), False).run(StopFlag())
    assert list(outcome.failures) == [fatal.name]
    assert list(project.records(".")) == [sound.name]


def test_a_broken_device_does_not_take_every_run(project, make_trial):
    trials = [make_trial(seed=seed, epochs=40) for seed in range(8)]
    allocation = Allocation(["cuda:99", "cpu"], 2, [Pack((each,)) for each in trials])
    outcome = Pool(allocation, Execution(out_dir=project.folder), Meter(trials), False).run(
        StopFlag()
    )
    assert not outcome.failures
    assert len(project.records(".")) == 8


@needs_gpu
@pytest.mark.parametrize("loss", ["conditional_ce", "joint_ce", "joint_intersection"])
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 0.02), (True, 0.1)])
def test_compiled_and_captured_steps_agree_with_eager_float32(loss, bfloat16, tolerance):
    def movement(speed):
        with on_stream(torch.device("cuda:0"), 0)():
            trainer = Trainer(
                training(loss, lr=1e-3), on_device(digits(slice(400)), "cuda:0"), speed
            )
            start = torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])
            end = torch.cat([w.detach().flatten() for w in finish(trainer).model.parameters()])
            return (end - start).cpu()

    exact, fast = (
        movement(Acceleration()),
        movement(Acceleration(bfloat16, compile=True, capture=capture_cuda_graph)),
    )
    assert (exact - fast).norm() / exact.norm() < tolerance


@needs_gpu
def test_a_step_never_waits_for_the_gpu():
    trainer = Trainer(
        training(),
        on_device(digits(slice(None)), "cuda:0"),
        Acceleration(True, capture=capture_cuda_graph),
    )
    for _ in range(5):
        trainer.advance()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(10):
            trainer.advance()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.step == 15


@needs_gpu
def test_the_demo_takes_the_gpu(project):
    del project.environment["CUDA_VISIBLE_DEVICES"]
    project.run("-m", "alpha=2,4,8")
    assert len(project.records()) == 3
    for record in project.records().values():
        assert record["environments"][0]["cuda_graph"]
        assert record["metrics"]["test_accuracy"] > 0.95


@needs_gpu
@pytest.mark.parametrize("model", ["small", "resnet18"])
def test_the_default_combination_on_a_gpu(project, model):
    """Compiled, in bfloat16, captured, with the sampled prior, and several runs at once."""
    del project.environment["CUDA_VISIBLE_DEVICES"]
    grid = ("-m", f"model={model}", "loss=conditional_ce,joint_ce", "seed=range(4)", "epochs=10")
    project.run(*grid, "device=cuda:0", "compile=true")
    plain = ("compile=false", "cuda_graph=false", "precision=fp32", "runs_per_gpu=1")
    project.run(*grid, *plain, "device=cuda:0", "out_dir=plain")
    for record in project.records().values():
        [used] = record["environments"]
        assert (used["compiled"], used["cuda_graph"], used["stepped_down"]) == (True, True, {})
        assert used["runs_on_device"] == 4
        assert (used["precision"] == "bf16") == torch.cuda.is_bf16_supported(False)
    fast, exact = (mpt_sweep.load_runs(project / out) for out in ("results", "plain"))
    # The joint losses are erratic on ResNet-18, in any arithmetic.
    steady = (fast["loss"] == "conditional_ce") | (model == "small")
    assert (fast["test_accuracy"] - exact["test_accuracy"])[steady].abs().mean() < 0.03
