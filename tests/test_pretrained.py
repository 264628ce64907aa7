"""timm's networks, from a folder and from a hub: fine-tuned, and frozen with shared features."""

import json
import os
import shutil
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pkgutil import resolve_name

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from second_device import DEVICE, second_device

from harness import Project, wait_for
from mpt_sweep import hardware, load_model
from mpt_sweep.data.cache import Cache
from mpt_sweep.errors import UserError
from mpt_sweep.evaluation.evaluator import Evaluator
from mpt_sweep.gpus import Gpus
from mpt_sweep.launch.allocation import this_machine
from mpt_sweep.launch.check import Workload
from mpt_sweep.models.networks.pretrained import Pretrained
from mpt_sweep.planning import backbones
from mpt_sweep.planning.compose import compose
from mpt_sweep.planning.trials import make_trials
from mpt_sweep.runner.device import WorkerDevice
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.training.method import Method
from samples import run_here

MEAN, STD = (0.1, 0.4, 0.7), (0.2, 0.3, 0.5)
SMALL_VIT = {"embed_dim": 16, "depth": 1, "num_heads": 2, "patch_size": 4, "img_size": 32}


def publish(folder, architecture="test_resnet", seed=0, **arguments):
    """A folder as timm saves one, with random weights and statistics."""
    torch.manual_seed(seed)
    network = timm.create_model(architecture, num_classes=7, **arguments)
    network(torch.randn(8, 3, 32, 32))
    config = network.pretrained_cfg | {"mean": MEAN, "std": STD, "tag": "ours"}
    described = {"architecture": architecture, "num_classes": 7, "pretrained_cfg": config}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(described | {"model_args": arguments}))
    save_file(network.state_dict(), folder / "model.safetensors")
    return network.eval()


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Trials on a backbone in tmp_path/net, fetched in this process."""
    monkeypatch.setattr("mpt_sweep.processes.call", lambda name, *given: resolve_name(name)(*given))

    def trials(*overrides):
        usual = ["model=pretrained", f"model.backbone={tmp_path / 'net'}", "dataset.size=16"]
        usual += [f"cache_dir={tmp_path / 'cache'}", "epochs=1", "batch_size=128", "precision=fp32"]
        composed = compose([*usual, "noise_levels=[0.5]", *overrides])
        return make_trials(composed.points, composed.execution)[0]

    return trials


def finished(tmp_path, trials, out="out"):
    assert set(run_here(tmp_path / out, trials).values()) == {"finished"}
    return [RunFolder.of(tmp_path / out, trial.name) for trial in trials]


@pytest.mark.parametrize("arguments", [{}, SMALL_VIT], ids=["resnet", "vit at another size"])
def test_a_frozen_run_is_timms_network_and_needs_only_its_own_folder(tmp_path, plan, arguments):
    publish(tmp_path / "net", "test_vit" if arguments else "test_resnet", **arguments)
    size = {"img_size": 16} if arguments else {}
    theirs = timm.create_model(f"local-dir:{tmp_path}/net", pretrained=True, num_classes=0, **size)
    [folder] = finished(tmp_path, plan("model.frozen=true", "model.head=linear"))
    shutil.copytree(folder.path, tmp_path / "alone")
    for gone in ("net", "cache", "out"):
        shutil.rmtree(tmp_path / gone)
    model = load_model(tmp_path / "alone")
    pixels = np.random.default_rng(0).integers(256, size=(5, 16, 16, 3), dtype=np.uint8)
    inputs = torch.tensor((pixels / 255 - MEAN) / STD).float().permute(0, 3, 1, 2)
    head = load_file(tmp_path / "alone/weights.safetensors")
    assert head.keys() == {"head.weight", "head.bias"}
    expected = theirs.eval()(inputs) @ head["head.weight"].T + head["head.bias"]
    for with_gradients in (True, False):
        with torch.set_grad_enabled(with_gradients):
            found = model(model.preprocess(pixels))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_figures_from_shared_features_are_those_of_the_whole_network(tmp_path, plan):
    publish(tmp_path / "net")
    # The test set spans two pieces, which must get the noise of one stream.
    more = ("keep_scores=true", "measurement=pgd", "measurement.images=30", "measurement.steps=2")
    [trial] = plan(
        "model.frozen=true", "detector=knn,odin", "+dataset.holdout=0.4", "lr=0.1", *more
    )
    [folder] = finished(tmp_path, [trial])
    device, expected = (
        WorkerDevice(compose([f"cache_dir={tmp_path}/cache"]).execution, "cpu", id),
        {},
    )
    network, [evaluation] = load_model(folder.path).network, trial.evaluations
    list(Evaluator(network, trial.run, evaluation, expected, device.load).measure())
    found = folder.read_record().measurements
    assert found.keys() == expected.keys() and evaluation.test.count > 512
    for key, values in expected.items():
        assert found[key] == pytest.approx(values, abs=2e-3), key
    assert expected[evaluation.accuracy_key()] != expected[evaluation.accuracy_key(0.5)]


@pytest.mark.filterwarnings("ignore:.*to a meta parameter")
def test_a_frozen_run_on_a_card_that_holds_a_piece_but_no_whole_set(tmp_path, plan, monkeypatch):
    monkeypatch.setattr("mpt_sweep.runner.shared_features.inference_batch", lambda *_: 64)
    publish(tmp_path / "net", "test_vit", **SMALL_VIT | {"patch_size": 16})
    trials = plan("model.frozen=true", "dataset.size=64", "validation=0.1", "loss=cross_entropy")
    with second_device() as card:
        card.capacity = 1100 * 64 * 64 * 3
        ended = run_here(tmp_path / "there", trials, str(DEVICE), compile=False)
    assert [*ended.values()] == ["finished"] and trials[0].run.train.count > 1100
    shutil.rmtree(tmp_path / "cache/features")
    [here], there = finished(tmp_path, trials), RunFolder.of(tmp_path / "there", trials[0].name)
    assert there.read_record().metrics == pytest.approx(here.read_record().metrics, abs=5e-3)


class SeesImages(Method):
    def forward(self, network, batch):
        assert batch.images.shape[1:] == (3, 16, 16)
        logits = network(batch.images)
        return torch.nn.functional.cross_entropy(logits, batch.labels), logits


def test_training_on_features_is_training_through_the_frozen_backbone(tmp_path, plan):
    original = publish(tmp_path / "net").state_dict()
    own = ["loss=custom", f"loss._target_={__name__}.SeesImages"]
    trials = [*plan("model.frozen=true", "loss=cross_entropy"), *plan("model.frozen=true", *own)]
    shared, through = (load_file(each.weights) for each in finished(tmp_path, trials))
    torch.testing.assert_close(shared, {key: through[key] for key in shared}, atol=1e-4, rtol=1e-3)
    for name, tensor in original.items():
        if not name.startswith("fc."):
            assert through[f"backbone.0.network.{name}"].equal(tensor), name


def test_further_runs_never_build_the_backbone(tmp_path, plan, monkeypatch):
    publish(tmp_path / "net")
    first, *others = plan("model.frozen=true", "seed=0,1", "alpha=4,2", "detector=mahalanobis")
    [folder] = finished(tmp_path, [first])
    monkeypatch.setattr("mpt_sweep.models.encoder.Encoder", None)
    for other in finished(tmp_path, others):
        assert other.backbone.samefile(folder.backbone)


def test_a_frozen_run_is_carried_on_from_its_features_unless_the_backbone_changed(tmp_path, plan):
    publish(tmp_path / "net")
    frozen, tuned = finished(tmp_path, plan("model.frozen=true,false", "lr=0.01"))
    both = (f"weights={frozen.path},{tuned.path}", "model.frozen=true", "lr=1e-12")
    again = finished(tmp_path, plan(*both))
    assert [each.backbone.exists() for each in again] == [True, False]
    for pair in zip((frozen, tuned), again, strict=True):
        before, after = (load_model(each.path).state_dict() for each in pair)
        torch.testing.assert_close(after, before)


def test_networks_that_share_only_their_weights_share_no_features(tmp_path, plan):
    publish(tmp_path / "net", act_layer="relu")
    publish(tmp_path / "other", act_layer="tanh")
    shutil.copy(tmp_path / "net/model.safetensors", tmp_path / "other")
    trials = plan("model.frozen=true", f"model.backbone={tmp_path}/net,{tmp_path}/other")
    assert len({each.run.settings.model.options["fingerprint"] for each in trials}) == 1
    one, other = finished(tmp_path, trials)
    assert one.weights.read_bytes() != other.weights.read_bytes()


def test_a_damaged_piece_of_features_is_computed_again(tmp_path, plan):
    publish(tmp_path / "net")
    trials = plan("model.frozen=true")
    [sound] = finished(tmp_path, trials)
    for piece in (tmp_path / "cache").glob("features/*/*/0/features.safetensors"):
        piece.write_bytes(piece.read_bytes()[:-64] + b"\1" * 64)
    [again] = finished(tmp_path, trials, "again")
    assert again.weights.read_bytes() == sound.weights.read_bytes()


def test_a_damaged_backbone_reaches_no_run_and_is_fetched_again(tmp_path, plan):
    publish(tmp_path / "net")
    first, second = plan("model.frozen=true", "seed=0,1")
    [folder] = finished(tmp_path, [first])
    sound = folder.backbone.read_bytes()
    folder.backbone.write_bytes(sound[:-64] + b"\1" * 64)  # and so the cache's file
    assert run_here(tmp_path / "out", [second]) == {second.name: "failed"}
    [mended] = finished(tmp_path, plan("model.frozen=true", "seed=1"))
    assert mended.backbone.read_bytes() == sound


def test_a_network_with_3d_convolutions_can_be_laid_out():
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.Conv3d(1, 2, 2))
    hardware.place(network, Pretrained().component(), None, torch.channels_last)
    assert network[0].weight.stride() == (12, 1, 6, 3) and network[1].weight.is_contiguous()


def test_long_shared_work_does_not_fall_to_the_cpu_and_check_does_not_guess(plan, monkeypatch):
    frozen = ["model.frozen=true", "model.backbone=resnet50", "dataset=cifar10", "dataset.size=448"]
    trials = plan(*frozen, "dry_run=true", "data_dir=/nonexistent")
    with pytest.raises(UserError, match="cannot time model=pretrained"):
        Workload.of(trials)
    monkeypatch.setattr("mpt_sweep.processes.call", lambda _: Gpus({}, "the driver is too old"))
    with pytest.raises(UserError, match="give device=cpu"):
        this_machine("auto", trials, expects_gpu=False)


def test_fine_tuning_starts_from_the_weights_and_moves_them_at_their_share(tmp_path, plan):
    start = publish(tmp_path / "net").conv1[0].weight
    one_step = ["batch_size=2000", "lr=0.01", "warmup=0", "weight_decay=0"]
    folders = finished(tmp_path, plan("model.backbone_lr=0.1,1", *one_step))
    for folder, share in zip(folders, (0.1, 1), strict=True):
        moved = load_file(folder.weights)["backbone.0.network.conv1.0.weight"] - start
        # AdamW's first step is the rate times the gradient's sign.
        assert moved.abs().median().item() == pytest.approx(0.01 * share, rel=0.01)


def test_the_weights_and_not_their_place_name_a_run(tmp_path, plan):
    publish(tmp_path / "net")
    publish(tmp_path / "2027_01")
    publish(tmp_path / "other", seed=1)
    [here], [there], [other] = (
        plan(f"model.backbone={tmp_path / name}") for name in ("net", "2027_01", "other")
    )
    assert here.name == there.name != other.name
    shutil.copy(tmp_path / "other/model.safetensors", tmp_path / "net")
    assert plan()[0].name == other.name
    assert len(plan("model.frozen=true", "model.backbone_lr=0.1,1")) == 1
    publish(tmp_path / "vit", "test_vit", **SMALL_VIT)
    both = plan(f"model.backbone={tmp_path / 'net'},{tmp_path / 'vit'}")
    assert [each.run.settings.flat()["model.backbone_lr"] for each in both] == [0.3, 0.003]


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_what_cannot_be_used_is_refused(tmp_path, plan):
    weights = publish(tmp_path / "net", "test_vit", **SMALL_VIT).state_dict()
    for overrides, cause in (
        (["model.backbone=resnet18.a1_in1"], "Did you mean resnet18.a1_in1k"),
        ([f"model.backbone={tmp_path}"], "neither a timm name.*nor a folder"),
        (["dataset.size=2"], "cannot take images of 2×2.*dataset.size=32"),
        (["dataset.size=40", "ood_fit=keep"], "takes only the training size"),
    ):
        with pytest.raises(UserError, match=cause):
            plan(*overrides)
    del weights["norm.weight"]
    save_file(weights, tmp_path / "net/model.safetensors")
    with pytest.raises(UserError, match="timm cannot read"):
        plan()
    (tmp_path / "net/model.safetensors").unlink()
    torch.save(RunsCode(tmp_path / "ran"), tmp_path / "net/model.pth")
    with pytest.raises(UserError, match="timm cannot read"):
        plan()
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def hub(tmp_path):
    """A model hub on loopback that has one network."""
    publish(tmp_path / "served")

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = tmp_path / "served" / self.path.rpartition("/")[2]
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if content else 404)
            headers = {"ETag": f'"{len(content)}"', "X-Repo-Commit": "a" * 40}
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_after_prepare_workers_share_the_features_offline_and_through_a_kill(tmp_path, hub):
    project = Project(tmp_path)
    project.environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "*"}
    project.environment |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_CACHE": str(tmp_path / "hub")}
    sweep = ["model=pretrained", "model.backbone=hf-hub:someone/net", "model.frozen=true"]
    sweep += ["dataset.size=64", "epochs=2", "seed=0,1", "workers=2", "threads=1"]
    sweep += ["noise_levels=[0.5]"]
    try:
        assert "not fetched yet" in project.run(*sweep, "dry_run=true")
        project.run("prepare", *sweep)
        shutil.rmtree(tmp_path / "served")
        shutil.rmtree(tmp_path / "hub")
        process = project.start(*sweep)
        wait_for(lambda: len([*tmp_path.glob("results/cache/features/*/*/*/feat*")]) > 1)
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        project.run(*sweep)
    finally:
        project.end_processes()
    shutil.copytree(tmp_path / "results/cache", tmp_path / "cache", ignore=lambda *_: ["features"])
    composed = compose([*sweep, f"cache_dir={tmp_path / 'cache'}"])
    finished(tmp_path, make_trials(composed.points, composed.execution)[0], "undisturbed")
    assert project.numbers() == project.numbers("undisturbed")


def test_published_weights_give_timms_own_features(tmp_path):
    try:
        theirs = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    except Exception as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    cache = Cache(tmp_path)
    (tmp_path / "backbones").mkdir()
    entry = Pretrained(**backbones.fetch("resnet18.a1_in1k", (224, 224), cache))
    assert entry.flops * 224**2 == pytest.approx(2 * 1.814e9, rel=0.01)  # He et al.'s count
    network = entry.build(10, (224, 224)).eval()
    network.load_state_dict(load_file(cache.backbone(entry.fingerprint)), strict=False)
    images = torch.rand(2, 3, 64, 64)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    torch.testing.assert_close(
        network.backbone[0](2 * images - 1), theirs((images - mean) / std), atol=1e-4, rtol=1e-4
    )
