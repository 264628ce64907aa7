"""Compiled and captured steps, the check that guards them, and the cards that torch cannot use."""

import os
import re

import pytest
import torch

from mpt_sweep import cost, gpus, hardware, host
from mpt_sweep.launch import pool
from mpt_sweep.launch.allocation import Allocation
from mpt_sweep.launch.progress import Meter
from mpt_sweep.runner.device import AccelerationFailed, WorkerDevice
from mpt_sweep.runner.messages import Pack
from mpt_sweep.signals import StopFlag
from mpt_sweep.specs.requests import Execution
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.trainer import Trainer
from mpt_sweep.training.verify import Disagreement, Reference
from sabotage import taped
from samples import digits, image_set, on_device, run_here, training, trial


def normalised(num_classes):
    layers = [torch.nn.Conv2d(3, 4, 3, bias=False), torch.nn.BatchNorm2d(4), torch.nn.ReLU()]
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(144, num_classes))


@pytest.mark.parametrize(
    ("model", "losses_tried"),
    [
        ({"name": "crelu", "depth": 2, "width": 8}, ["conditional_ce", "joint_intersection"]),
        ({"_target_": f"{__name__}.normalised"}, ["joint_ce"]),
    ],
)
def test_compiled_training_agrees_with_eager(model, losses_tried):
    def trained(loss, compile):
        # The conditional batch has the joint one's shape, which saves a compilation.
        settings = training(loss, model, batch_size=64 if loss == "conditional_ce" else 32)
        shortcuts = "name" in model
        trainer = Trainer(settings, on_device(digits()), Acceleration(False, shortcuts, compile))
        with torch.profiler.profile() as profile:
            trainer.advance()
        assert compile == any("CompiledFunctionBackward" in e.name for e in profile.events())
        if trainer.has_shortcut:
            trainer.method.always_take_shortcut()
        trainer.advance()
        return trainer.state_dict()

    for loss in losses_tried:
        torch.testing.assert_close(trained(loss, True), trained(loss, False), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("model", [{"name": "crelu", "depth": 3}, {"name": "resnet18"}])
def test_a_sound_capture_passes_the_check(model):
    settings = training(model=model, batch_size=32 if model["name"] == "crelu" else 4)
    reference = Reference(settings, on_device(digits()), bfloat16=False, captured=True)
    reference.check(Acceleration(capture=taped))
    if model["name"] == "crelu":
        reference.check(Acceleration(shortcuts=True, capture=taped))


def replays_nothing(step):
    return lambda: None


def updates_twice(step):
    return lambda: (step(), step())


@pytest.mark.parametrize("capture", [replays_nothing, updates_twice])
def test_a_wrong_capture_fails_the_check(capture):
    reference = Reference(training(), on_device(digits()), bfloat16=False, captured=True)
    with pytest.raises(Disagreement):
        reference.check(Acceleration(capture=capture))


def test_an_error_in_the_first_layer_alone_fails_the_check(monkeypatch):
    def slightly_wrong(model, inputs, real, exits):
        first = next(model.parameters())
        first._backward_hooks or first.register_hook(lambda gradient: 2 * gradient)
        return model(inputs)

    monkeypatch.setattr("mpt_sweep.training.trainer.compiled_model_call", lambda _: slightly_wrong)
    settings = training(model={"name": "crelu", "depth": 3})
    reference = Reference(settings, on_device(digits()), bfloat16=False, captured=False)
    with pytest.raises(Disagreement):
        reference.check(Acceleration(compile=True))


@pytest.mark.parametrize(
    ("faults", "given_up"),
    [
        ("", {}),
        ("graph crashes", {"cuda_graph": "SIGSEGV"}),
        ("graph is wrong, compile raises", {"compile": "no luck", "cuda_graph": "plain step's"}),
        ("compile is wrong", {"compile": "plain step's"}),
    ],
)
def test_a_worker_steps_down_in_a_fresh_process(
    project, make_trial, monkeypatch, capfd, faults, given_up
):
    monkeypatch.setenv("SABOTAGE", faults)
    monkeypatch.setattr(pool, "_SERVE", "sabotage:serve")
    trials = [make_trial(seed=seed) for seed in range(3)]
    allocation = Allocation(["cpu"], 1, [Pack(tuple(trials[:2])), Pack(tuple(trials[2:]))])
    execution = Execution(out_dir=project.folder, compile=True)
    assert not pool.Pool(allocation, execution, Meter(trials), False).run(StopFlag()).failures
    assert capfd.readouterr().err.count("Continuing without") == len(given_up)
    run_here(project / "plain", trials)
    for name, record in project.records(".").items():
        [environment] = record["environments"]
        assert environment["stepped_down"].keys() == given_up.keys()
        assert all(words in environment["stepped_down"][key] for key, words in given_up.items())
        assert environment["compiled"] == ("compile" not in given_up)
        assert environment["cuda_graph"] == ("cuda_graph" not in given_up)
        assert record["curves"]["loss"] == pytest.approx(
            project.records("plain")[name]["curves"]["loss"]
        )


def test_a_wrong_shortcut_is_found_before_its_first_use(project, make_trial, monkeypatch):
    monkeypatch.setenv("SABOTAGE", "shortcut is wrong")
    monkeypatch.setattr(pool, "_SERVE", "sabotage:serve")
    trials = [make_trial(epochs=40, precision="auto")]
    execution = Execution(out_dir=project.folder, compile=True, cuda_graph=False)
    allocation = Allocation(["cpu"], 1, [Pack(tuple(trials))])
    pool.Pool(allocation, execution, Meter(trials), False).run(StopFlag())
    run_here(project / "plain", trials)
    [record], [plain] = (project.records(out).values() for out in (".", "plain"))
    assert list(record["environments"][-1]["stepped_down"]) == ["compile"]
    assert record["curves"] == plain["curves"]


@pytest.mark.parametrize("runs", [1, 2])
def test_a_check_that_lacks_memory_in_a_pack_blames_no_acceleration(
    tmp_path, make_trial, monkeypatch, runs
):
    def check(self, acceleration):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Reference, "check", check)
    said, each = [], make_trial()
    device = WorkerDevice(Execution(out_dir=tmp_path, compile=True), "cpu", said.append)
    device.start_pack(Pack((each,) * runs))
    with pytest.raises(AccelerationFailed if runs == 1 else torch.OutOfMemoryError):
        device.acceleration(each.run, device.load(each.run.train))
    assert said[-1].acceleration == ("compile" if runs == 1 else None)


def test_one_failed_pack_does_not_retire_a_device(project, make_trial, monkeypatch):
    monkeypatch.setenv("SABOTAGE", f"first pack dies {project / 'died'}")
    monkeypatch.setattr(pool, "_SERVE", "sabotage:serve")
    trials = [make_trial(seed=seed, epochs=1) for seed in range(16)]
    packs = [Pack(tuple(trials[at : at + 4])) for at in range(0, 16, 4)]
    execution = Execution(out_dir=project.folder, cuda_graph=False)
    running = pool.Pool(Allocation(["cpu:0", "cpu"], 2, packs), execution, Meter(trials), False)
    assert not running.run(StopFlag()).failures
    assert (project / "died").exists()
    used = [record["environments"][0] for record in project.records(".").values()]
    assert len(used) == 16
    assert sum(environment["hardware"] == "cpu:0" for environment in used) > 2
    assert not any(environment["cuda_graph"] for environment in used)


@pytest.mark.parametrize(
    ("card", "built_for", "cause", "wheel"),
    [
        (("V100", 580, 7.0), "13.0", "compute capability 7.0", "whl/cu126"),
        (("A100", 550, 8.0), "13.2", "needs driver 580", "whl/cu126"),
        (("B200", 570, 10.0), "13.0", "needs driver 580", "whl/cu128"),
        (("H100", 580, 9.0), None, "without CUDA", "torch torchvision"),
        (("K80", 470, None), "13.0", "needs driver 580", "before 525."),
    ],
)
def test_the_torch_that_a_card_needs_is_named(card, built_for, cause, wheel):
    advice = gpus.advice(gpus.Card(*card), "2.14.1", built_for)
    assert cause in advice
    assert advice.endswith(wheel)
    assert gpus.advice(gpus.Card("V100", 535, 7.0), "2.14.1", "12.6") is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="pretends that there is a card")
def test_long_runs_do_not_fall_to_the_cpu_beside_a_card(project):
    project.write("bin/nvidia-smi", "#!/bin/sh\necho 'Tesla V100, 535.1, 7.0'").chmod(0o755)
    del project.environment["CUDA_VISIBLE_DEVICES"]
    output = project.run("epochs=100000", "batch_size=1", status=2)
    assert "cannot use the Tesla V100" in output
    assert "whl/cu126" in output
    assert not project.files("*")


@pytest.mark.parametrize(
    ("flags", "switches", "bfloat16", "layout"),
    [
        ("avx2", {}, False, torch.contiguous_format),
        ("avx2 avx512f", {}, False, torch.channels_last),
        ("avx2 avx512f avx512_bf16", {}, True, torch.channels_last),
        ("avx2 avx512f amx_bf16", {"ONEDNN_MAX_CPU_ISA": "AVX2"}, False, torch.contiguous_format),
    ],
)
def test_precision_layout_and_estimate_follow_the_processor(
    monkeypatch, flags, switches, bfloat16, layout
):
    monkeypatch.setattr(host, "_field", lambda _: flags)
    monkeypatch.setattr(os, "environ", switches)
    cpu, run = (
        torch.device("cpu"),
        trial(image_set(count=50_000, side=32), model="crelu", precision="auto"),
    )
    assert hardware.has_bfloat16(cpu) == bfloat16
    assert hardware.training_layout(run.run.settings.model, cpu, bfloat16) == layout
    assert (cost.core_seconds_here(run) > 3 * cost.core_seconds(run)) == (not bfloat16)


SMALL_GRID = ("model.width=4", "model.depth=2", "threads=1")


def hours_in(output):
    return [
        float(n.replace(",", ""))
        for n in re.search(r"1080 runs .* (\S+) to (\S+) hours", output).groups()
    ]


def test_check_names_what_fails_and_times_the_rest(project):
    output = project.run("check", *SMALL_GRID)
    assert re.search(r"compiled +FAILS.*compiler", output)
    rate = float(re.search(r"eager +works +([\d,]+)", output)[1].replace(",", ""))
    # By hand: 150 epochs of 120 conditional runs at twice that rate and 240 joint ones, where an
    # image of CIFAR-100 or MNIST has 8.678 or 0.737 times the arithmetic of CIFAR-10's.
    training_hours = 150 * 300 * (50_000 * 9.678 + 60_000 * 0.737) / rate / 3600
    assert 0.995 * training_hours < hours_in(output)[1] < 1.2 * training_hours
    assert not list(project.folder.iterdir())


def test_check_as_a_slurm_job(project, cluster):
    project.write("site.yaml", "gpus_per_node: 0\ncpus_per_task: 1\nmem_gb: 2\n")
    command = ("check", "site=site.yaml", "compile=false", *SMALL_GRID)
    assert min(hours_in(project.run(*command))) > 0
    assert "PyTorch finds none" in project.run(*command, "hydra.launcher.gpus_per_node=1", status=2)
    assert not cluster.jobs()
