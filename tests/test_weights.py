"""Runs that start from given weights, or only measure them."""

import argparse
import shutil

import numpy as np
import pytest
import torch
from pytorch_ood.model import WideResNet
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision import models

import mpt_sweep
from harness import digit_images
from mpt_sweep.data.cache import Cache
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation.entry import DetectorEntry
from mpt_sweep.models.build import build_model
from mpt_sweep.runner.given_weights import import_weights
from mpt_sweep.specs.labels import listed_settings
from mpt_sweep.store.folders import RunFolder
from samples import component, planned, run_here

MEAN, STD = [0.3, 0.4, 0.5], [0.2, 0.25, 0.3]
SCALE = ["+model.input_mean=[0.3,0.4,0.5]", "+model.input_std=[0.2,0.25,0.3]"]
QUICK = ("noise_levels=[]", "model.width=8")


@pytest.fixture(autouse=True)
def _without_child_processes(monkeypatch):
    monkeypatch.setattr("mpt_sweep.processes.call", lambda _, *given: import_weights(*given))


def plain_network(num_classes=10):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(288, num_classes))


OWN = ["model=custom", f"model._target_={__name__}.plain_network", "noise_levels=[]"]


def as_published(pixels):
    """The usual ToTensor and Normalize, of N×H×W×3 bytes."""
    scaled = (torch.as_tensor(pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)
    return scaled.permute(0, 3, 1, 2).contiguous()


def finished(folder, *overrides):
    [trial] = planned(folder, *overrides)
    assert run_here(folder / "results", [trial]) == {trial.name: "finished"}
    return RunFolder.of(folder / "results", trial.name)


def test_outside_weights_get_the_accuracy_and_likelihood_of_plain_pytorch(tmp_path):
    pixels, labels = map(torch.tensor, digit_images())
    torch.manual_seed(0)
    network = plain_network()
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(8):
        logits = network(as_published(pixels[:200, ..., None].expand(-1, -1, -1, 3)))
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, labels[:200]).backward()
        optimizer.step()
    saved = {f"module.{name}": each for name, each in network.state_dict().items()}
    extras = {"optimizer": optimizer.state_dict(), "args": argparse.Namespace(lr=0.01), "epoch": 8}
    torch.save({"state_dict": saved} | extras, file := tmp_path / "best.pth.tar")

    folder = finished(tmp_path, *OWN, *SCALE, f"weights={file}", "epochs=0")
    record = folder.read_record()
    test = Cache(tmp_path / "cache").load(record.evaluations[0].test)
    logits, truth = network.eval()(as_published(test.pixels)), torch.tensor(test.labels)
    assert 0.5 < record.metrics["test_accuracy"] == (logits.argmax(1) == truth).double().mean() < 1
    # Not that of the default α, which would sharpen the probabilities.
    assert record.metrics["nll"] == pytest.approx(nn.functional.cross_entropy(logits, truth).item())
    assert listed_settings(record.run.settings)["loss"] == "unknown"
    assert record.curves == {"loss": [], "accuracy": []}

    file.unlink()
    shutil.rmtree(tmp_path / "cache")
    instance = plain_network()
    for _ in range(2):
        loaded = mpt_sweep.load_model(folder.path, model=instance)
        torch.testing.assert_close(
            loaded(loaded.preprocess(test.pixels)), logits, atol=1e-4, rtol=0
        )


def small_stem_resnet():
    network = models.resnet18(num_classes=10)
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return network


@pytest.mark.parametrize(
    ("node", "make"),
    [
        ({"name": "wrn40", "width": 1}, lambda: WideResNet(10, widen_factor=1)),
        ({"name": "resnet18"}, small_stem_resnet),
    ],
)
def test_built_in_networks_take_the_weights_of_their_libraries(tmp_path, node, make):
    theirs, cache = make(), Cache(tmp_path)
    pixels = torch.randint(256, (3, 32, 32, 3))
    theirs(as_published(pixels))  # so that its statistics are its own
    save_file(theirs.state_dict(), file := tmp_path / "published.safetensors")
    (tmp_path / "backbones").mkdir()
    spec = component("model", node | {"head": "linear", "input_mean": MEAN, "input_std": STD})
    fingerprint, _ = import_weights(file, cache, spec, 10, (32, 32), False)
    ours = build_model(spec, 10, 0, (32, 32)).eval()
    ours.load_state_dict(load_file(cache.backbone(fingerprint)))
    found = ours((pixels / 127.5 - 1).permute(0, 3, 1, 2))
    torch.testing.assert_close(found, theirs.eval()(as_published(pixels)), atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match=r"add model\.head=linear"):
        import_weights(
            file, cache, component("model", node | {"head": "layer_norm"}), 10, (32, 32), False
        )


def test_a_finished_run_is_measured_as_it_was_or_trained_further(tmp_path):
    first = finished(tmp_path, *QUICK, "epochs=3", "alpha=2", "seed=3")
    before, start = first.read_record(), f"weights={first.path}"
    ignored = ("seed=0,1", "alpha=1,8", "loss=jem,joint_intersection")
    again = finished(tmp_path, *QUICK, f"weights={first.weights}", "epochs=0", *ignored)
    assert again.read_record().metrics == before.metrics
    assert listed_settings(again.read_record().run.settings)["loss"] == "joint_ce"
    further = finished(tmp_path, *QUICK, start, "epochs=1", "alpha=2").read_record()
    assert further.curves["loss"][0] < before.curves["loss"][-1] < before.curves["loss"][0]

    for overrides, cause in [
        (["validation=0.1"], r"trained on (\d+) of the \1 validation images"),
        (["+dataset.split_seed=1", "dataset.size=9", "+dataset.holdout=0.3"], "these test images"),
        (["+dataset.split_seed=1"], r"trained on \d+ of the 359 test images"),
        (["model.width=9"], "that run has model.width=8$"),
        (["model.head=godin"], "that run has model.head=null$"),
        (["model=compact"], "that run has model=crelu model.depth=3 model.width=8$"),
    ]:
        with pytest.raises(UserError, match=cause):
            planned(tmp_path, *QUICK, start, *overrides)
    assert len(planned(tmp_path, *QUICK, start, "epochs=0", "model.init=he,default")) == 1
    first.weights.unlink()
    with pytest.raises(UserError, match="lost its file of weights"):
        planned(tmp_path, *QUICK, start)


def own_set(path, rows):
    pixels, labels = (each[rows] for each in digit_images())
    np.savez(path, x_train=pixels[40:], y_train=labels[40:], x_test=pixels[:40], y_test=labels[:40])
    return "dataset=custom", f"dataset.path={path}", "ood=[]", "epochs=1"


def test_what_any_earlier_run_trained_on_is_not_judged_under_another_name(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(300, 8, 8, 3), dtype=np.uint8)
    sets = {"scraped": noise[:50], "half": noise[25:75], "nearly_new": noise[49:]}
    for name, pixels in (sets | {"old_digits": digit_images()[0][40:90]}).items():
        np.save(tmp_path / name, pixels)
    old, new = own_set(tmp_path / "a.npz", slice(120)), own_set(tmp_path / "b.npz", slice(120, 240))
    first = finished(tmp_path, *OWN, *old, f"prior={tmp_path}/scraped.npy")
    second = finished(tmp_path, *OWN, *new, f"weights={first.path}")
    # With a cache of its own, as a new out_dir has.
    shutil.move(tmp_path / "cache", tmp_path / "results")
    start = (*OWN, f"weights={second.path}")
    for overrides, cause in [
        ([*new, f"ood={tmp_path}/half.npy"], "25 of the 50 OOD images of half, as a part of scr"),
        ([*new, f"ood={tmp_path}/old_digits.npy"], "50 of the 50 OOD images of old_digits"),
        ([*old, "dataset.name=c", "validation=0.2"], "validation images of c, as a part of a"),
    ]:
        with pytest.raises(UserError, match=cause):
            planned(tmp_path, *start, *overrides)
    allowed = [f"ood={tmp_path}/nearly_new.npy", f"shifted={tmp_path}/a.npz"]
    assert planned(tmp_path, *start, *new, *allowed)


def test_mood_suits_the_loss_that_trained_the_weights(tmp_path):
    small = ("model=msdnet", "model.blocks=2", "detector=mood")
    spec = component("model", {"name": "msdnet", "blocks": 2})
    torch.save(build_model(spec, 10, 0, (8, 8)).state_dict(), file := tmp_path / "msdnet.pt")
    trials = planned(tmp_path, *small, "loss=joint_ce", f"weights={file}", "epochs=0,1")
    found = [DetectorEntry.of(*each.evaluations[0].detectors).score for each in trials]
    assert found == ["energy", "max_energy"]


def test_weights_are_known_by_their_values_and_not_by_their_file(tmp_path):
    weights = plain_network().state_dict()
    torch.save(weights, tmp_path / "2027_01")
    save_file({f"net.{name}": each for name, each in weights.items()}, tmp_path / "b.safetensors")
    compiled = {f"net._orig_mod.{name}": each for name, each in weights.items()}
    torch.save({"criterion": {"weight": torch.ones(10)}, "model": compiled}, tmp_path / "c.ckpt")
    assert planned(tmp_path, *OWN, f"weights={tmp_path}/c.ckpt")[0].name == (
        planned(tmp_path, *OWN, f"weights={tmp_path}/2027_01")[0].name
    )
    both = f"weights={tmp_path / '2027_01'},{tmp_path / 'b.safetensors'}"
    [trial] = planned(tmp_path, *OWN, both)
    weights["4.bias"] += 1e-3
    torch.save(weights, tmp_path / "2027_01")
    changed, same = planned(tmp_path, *OWN, both)
    assert changed.name != same.name == trial.name


def test_with_other_classes_only_the_last_layer_starts_afresh(tmp_path):
    torch.save(weights := plain_network(7).state_dict(), file := tmp_path / "seven.pt")
    folder = finished(tmp_path, *OWN, f"weights={file}", "epochs=1", "lr=1e-9", "ood=[]")
    torch.testing.assert_close(load_file(folder.weights)["0.weight"], weights["0.weight"])
    with pytest.raises(UserError, match=r"4.weight has the shape \(7, 288\), not \(10, 288\)"):
        planned(tmp_path, *OWN, f"weights={file}", "epochs=0")


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_files_that_are_not_plain_weights_are_refused_and_run_nothing(tmp_path):
    weights, file = plain_network().state_dict(), tmp_path / "weights.pt"
    model = component("model", {"_target_": f"{__name__}.plain_network"})
    for content, cause in [
        ({"model": weights, "hook": LeavesAMark(tmp_path / "mark")}, "could run code"),
        (plain_network(), "could run code"),
        ({"model": weights, "ema": weights}, "several sets of weights: model, ema"),
        ({"epoch": 3}, "no state_dict"),
        ({k: v for k, v in weights.items() if k != "1.running_var"}, r"lacks 1\.running_var"),
        (weights | {"5.weight": torch.ones(1)}, r"also has 5\.weight"),
        (weights | {"4.bias": torch.full((10,), torch.nan)}, "not numbers"),
    ]:
        torch.save(content, file)
        with pytest.raises(UserError, match=cause):
            import_weights(file, Cache(tmp_path), model, 10, (8, 8), True)
    assert not (tmp_path / "mark").exists()
    file.write_bytes(file.read_bytes()[:500])
    for overrides, cause in [
        (f"weights={file}", "no .safetensors or PyTorch file"),
        (f"weights={tmp_path}", "holds no finished run"),
        ("weights=nowhere.pt", "no such file"),
        ("epochs=0", "name them"),
    ]:
        with pytest.raises(UserError, match=cause):
            planned(tmp_path, *OWN, overrides)
