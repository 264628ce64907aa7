"""Damaged files, broken devices, memory caps, and sweeps that cannot succeed."""

import errno
import itertools
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import mpt_sweep
from harness import ROOT, TINY
from mpt_sweep import host
from mpt_sweep.errors import UserError
from mpt_sweep.launch import faults
from mpt_sweep.runner.messages import Ended
from mpt_sweep.runner.tensors import read_tensors, write_tensors
from mpt_sweep.store import reading
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.store.reading import Unreadable
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.trainer import Trainer
from samples import component, digits, on_device, run_here, training, trial


def zeros_from_the_middle(content):
    return content[: len(content) // 2].ljust(len(content), b"\0")


def a_lost_block(content):
    middle = len(content) // 3
    return content[:middle] + bytes(8192) + content[middle + 8192 :]


def a_flipped_bit(content):
    return content[:-99] + bytes([content[-99] ^ 1]) + content[-98:]


def cut_short(content):
    return content[:-1]


@pytest.mark.parametrize("damage", [zeros_from_the_middle, a_lost_block, a_flipped_bit, cut_short])
@pytest.mark.parametrize("kind", ["weights", "checkpoint"])
def test_damage_to_tensors_is_noticed(tmp_path, damage, kind):
    trainer = Trainer(
        training(model={"name": "crelu", "depth": 3}), on_device(digits()), Acceleration()
    )
    trainer.advance()
    state = (trainer.model if kind == "weights" else trainer).state_dict()
    write_tensors(new := tmp_path / "new", state)
    plain = {n: each.contiguous() for n, each in state.items() if not n.startswith("own")}
    save_file(plain, old := tmp_path / "format 1", {"note": ""})
    # Nothing can show one bit in a file without a checksum.
    for path in [new] if damage is a_flipped_bit else [new, old]:
        torch.testing.assert_close({n: read_tensors(path).tensors[n] for n in plain}, plain)
        path.write_bytes(damage(path.read_bytes()))
        with pytest.raises(Unreadable, match="damaged"):
            read_tensors(path)


def test_zeros_that_begin_just_before_the_last_layer_are_damage(tmp_path):
    layers = {
        "a.weight": torch.ones(40, 40),
        "b.bias": torch.ones(9),
        "b.weight": torch.ones(9, 99),
    }
    save_file(layers, path := tmp_path / "format 1", {"note": ""})
    content, last_layer = path.read_bytes(), 4 * 9 * 99
    for lost in (last_layer - 100, last_layer + 20, last_layer + 100):
        path.write_bytes(content[:-lost] + bytes(lost))
        with pytest.raises(Unreadable, match="damaged"):
            read_tensors(path)


def test_layers_that_are_meant_to_be_zero_are_no_damage(tmp_path):
    layers = {"a.weight": torch.randn(40, 40), "b.weight": torch.zeros(40, 40)}
    save_file(layers | {"z.bias": torch.zeros(999)}, tmp_path / "format 1", {"note": ""})
    assert len(read_tensors(tmp_path / "format 1").tensors) == 3
    for path in ROOT.glob("tests/stored_sweep/runs/*/weights.safetensors"):
        assert read_tensors(path).checksum is None


def stop_after(steps):
    looks = itertools.count(1)
    return lambda: next(looks) >= steps


@pytest.mark.parametrize("lasting", [False, True])
def test_a_read_error_never_costs_a_checkpoint(tmp_path, make_trial, monkeypatch, lasting):
    each, out = make_trial(epochs=20), tmp_path / "results"
    checkpoint = RunFolder.of(out, each.name).checkpoint
    run_here(out, [each], stopping=stop_after(81))
    errors, read_bytes = [errno.ESTALE, errno.EIO] * (9 if lasting else 1), Path.read_bytes

    def flaky(path):
        if path == checkpoint and errors:
            raise OSError(errors.pop(), "the file server is away")
        return read_bytes(path)

    with monkeypatch.context() as patched:
        patched.setattr(reading, "RETRY_PAUSES", (0, 0, 0))
        patched.setattr(Path, "read_bytes", flaky)
        endings = run_here(out, [each], stopping=stop_after(3))
    assert endings == {each.name: "failed" if lasting else "stopped"}
    assert read_tensors(checkpoint).tensors["step"] == (81 if lasting else 84)


@pytest.mark.parametrize("fault", ["zeros", "deleted", "another run's", "checkpoint"])
def test_lost_weights_are_trained_again_and_never_measured(tmp_path, make_trial, fault):
    more, out = make_trial(noise_levels=(0.5, 0.7)), tmp_path / "results"
    folder, whole = (RunFolder.of(each, more.name) for each in (out, tmp_path / "whole"))
    run_here(tmp_path / "whole", [more, other := make_trial(seed=1)])
    if fault == "checkpoint":
        run_here(out, [more], stopping=stop_after(7))
        folder.checkpoint.write_bytes(zeros_from_the_middle(folder.checkpoint.read_bytes()))
    else:
        run_here(out, [make_trial()])
        folder.weights.write_bytes(zeros_from_the_middle(folder.weights.read_bytes()))
        if fault != "zeros":
            folder.weights.unlink()
        if fault == "another run's":
            shutil.copy(RunFolder.of(tmp_path / "whole", other.name).weights, folder.weights)
        with pytest.raises(UserError, match="To train the run again"):
            mpt_sweep.load_model(folder.path)
    assert run_here(out, [more]) == {more.name: "finished"}
    assert folder.read_record().measurements == whole.read_record().measurements
    assert folder.weights.read_bytes() == whole.weights.read_bytes()


def test_a_measurement_that_fails_does_not_cost_the_training(tmp_path, make_trial):
    each = make_trial(detectors=[component("detector", {"_target_": "pytorch_ood.detector.SHE"})])
    assert run_here(tmp_path / "results", [each]) == {each.name: "failed"}
    assert RunFolder.of(tmp_path / "results", each.name).read_draft().status == "finished"


def test_a_sweep_whose_first_runs_fail_alike_stops_and_says_why_at_once(project):
    project.write("own.py", "def loss(logits, labels): raise KeyError(len(labels))")
    command = ("-m", "seed=range(20)", "batch_size=8,16", "loss=custom", "loss._target_=own.loss")
    output = project.run(*command, *TINY, "workers=1", status=1)
    assert (
        "The first 3 runs all failed alike, so the sweep stops with 37 runs not started" in output
    )
    assert output.index("failed: KeyError") < output.index("The first 3")
    assert len(project.files("failure.json")) == 3


def test_failures_that_share_a_setting_do_not_stop_the_sound_runs(project):
    project.add_troubles()
    project.write("raise-1", "")
    command = ("-m", "alpha=1,4", "seed=range(4)", "loss=custom", "loss._target_=troubles.loss")
    project.run(*command, *TINY, "epochs=1", "workers=1", status=1)
    assert len(project.records()) == len(project.files("failure.json")) == 4


def test_a_part_that_has_not_been_tried_keeps_a_sweep_going():
    alike = faults.FailuresAlike()
    for seed in range(5):
        alike.observe(trial(seed=seed), Ended("", "failed", cause="broken", fraction=0.1))
    assert alike.is_certain([trial(seed=9)], [0.05])
    assert not alike.is_certain([trial(loss="logit_norm")], [])
    assert not alike.is_certain([trial(seed=9)], [0.5])


def test_a_device_rests_after_three_failed_workers_and_then_gets_another_chance(monkeypatch):
    clock = [0]
    monkeypatch.setattr(faults.time, "monotonic", lambda: clock[0])
    health, resting = faults.DeviceHealth(["a", "b"]), []
    for _ in range(3):
        health.worker_failed("a")
        resting.append(health.is_resting("a"))
    clock[0] = 31
    assert [*resting, health.is_resting("a")] == [False, False, True, False]


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/pod/job", "pod/memory.max"),
        ("0::/hidden/from/the/container", "memory.max"),
        ("3:cpu:/job\n4:memory:/job", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_a_containers_memory_limit_counts(project, groups, file):
    project.write("pod/job/memory.max", "max\n")
    project.write(file, f"{2**30}\n")
    assert host.memory(project.write("cgroup", groups), project.folder) == 2**30


@pytest.mark.parametrize("gigabytes", [1, 3])
def test_a_memory_cap_is_named(project, gigabytes):
    done = subprocess.run(
        [project.python, "-m", "mpt_sweep", *TINY, "model.width=2048", "batch_size=1000"],
        cwd=project.folder,
        env=project.environment,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (gigabytes * 2**30,) * 2),
        capture_output=True,
        text=True,
    )
    assert done.returncode in (1, 2)
    assert f"memory is capped at {gigabytes}.0 GiB here (ulimit -v)" in done.stderr
    assert "Traceback" not in done.stderr


def test_an_edit_to_mpt_sweep_itself_is_named(project):
    for part in ("mpt_sweep", "conf"):
        shutil.copytree(ROOT / part, project / part)
    project.run(*TINY)
    assert "Other code" not in project.run(*TINY)
    losses = project / "mpt_sweep/losses.py"
    losses.write_text(losses.read_text().replace("- targets.mean()", "- 2 * targets.mean()"))
    [record] = project.records().values()
    assert f"made 1 of these runs: {record['measured_by'][0]}" in project.run(*TINY)
