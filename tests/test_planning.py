"""From overrides to specs, tasks and workers."""

from collections import Counter
from random import Random

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from mpt_sweep import cost
from mpt_sweep.errors import UserError
from mpt_sweep.installation import CONF_DIR
from mpt_sweep.launch.allocation import Machine, allocate
from mpt_sweep.launch.slurm import packing
from mpt_sweep.launch.slurm.site import load_site
from mpt_sweep.planning import grid
from mpt_sweep.planning.compose import compose as compose_sweep
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.requests import Execution
from samples import image_set, training, trial

OVERRIDES = [
    "dataset=digits,cifar10",
    "dataset=mnist",
    "loss=joint_ce,logit_norm",
    "model=crelu,small",
    "model.width=8,16",
    "model={width:5}",
    "model={width:3},{depth:4}",
    "alpha=1,2.5",
    "alpha=range(1,2,0.5)",
    "seed=range(2)",
    "++lr=1e-3,0.1",
    "+_note=a,'b c'",
    "flip=true,false",
    "epochs=${seed}",
    "momentum=0.5,${lr}",
    "noise_levels=[0.1],[0.2,0.3]",
    "ood=null,svhn",
    "detector=glob(*n)",
    "~crop",
]


@settings(max_examples=30)
@given(st.lists(st.sampled_from(OVERRIDES), max_size=4))
def test_planned_configs_equal_hydras_own_composition(lines):
    random = Random(str(lines))
    with initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        master = loader.load_configuration("config", [], RunMode.MULTIRUN)
        parsed = OverridesParser.create(config_loader=loader).parse_overrides(lines)
        [points] = BasicSweeper.split_arguments(parsed, None)
        # Composing is slow, so only some of the points are.
        some = random.sample(points, min(3, len(points)))
        theirs = [OmegaConf.to_container(compose("config", point), resolve=True) for point in some]
        ours = list(grid.expand(master, loader, lines))
    assert len(ours) == len(points)
    assert Counter(map(yaml.dump, theirs)) <= Counter(map(yaml.dump, ours))


def test_every_training_setting_is_part_of_the_name():
    changes = {"dataset": "d" * 40, "alpha": 4.0000001, "batch_size": 2, "seed": 1, "epochs": 3}
    changes |= {
        "lr": 1,
        "momentum": 0,
        "weight_decay": 1,
        "schedule": "cosine",
        "crop": 1,
        "flip": True,
    }
    changes |= {
        "prior_ratio": 0,
        "precision": "bf16",
        "loss": "logit_norm",
        "model": {"name": "crelu"},
    }
    changes |= {"optimizer": "adamw", "warmup": 5, "clip": 1, "prior": Component(name="other")}
    changes |= {"input_noise": 0.1, "weights": {"name": "best.pt", "fingerprint": "ab"}}
    assert changes.keys() == type(training()).model_fields.keys()
    names = {training(**{key: value}).name for key, value in changes.items()}
    assert len(names | {training().name}) == len(changes) + 1
    assert training(alpha=2).name == training(alpha=2.0).name
    assert trial().name != trial(train=image_set(fingerprint="ab")).name
    assert "/" not in training(dataset="../../x").name


def test_text_stays_as_typed_in_choices_and_nested_values():
    composed = compose_sweep(
        [
            "dataset.name=choice(2024_01,1.10)",
            "hydra/launcher=slurm",
            "++hydra.launcher={qos:'a,b', setup:[1_0, x:1], account:1_0, max_tasks:1_0}",
        ]
    )
    assert [point.settings.dataset for point in composed.points] == ["2024_01", "1.10"]
    launcher = [composed.launcher[key] for key in ("qos", "setup", "account", "max_tasks")]
    assert launcher == ["a,b", ["1_0", "x:1"], "1_0", 10]


TYPED = ["2027_01_02", "1.10", "007", "1e3", "inf", "true", "~/a b", "run (1)", "a=b", "é", "it's"]


@pytest.mark.parametrize("text", TYPED)
def test_text_settings_stay_as_typed(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    keys = ("out_dir", "dataset.name", "hydra.launcher.account")
    typed = [f"{key}={text}" for key in keys] + [f"ood=[a, {text}]"]
    (tmp_path / "mine/experiment").mkdir(parents=True)
    lines = ["# @package _global_", f"out_dir: {text}", f"ood: [a, {text}]", "hydra:"]
    lines += [
        f"  launcher: {{account: {text}}}",
        f"  sweeper: {{params: {{dataset.name: {text}}}}}",
    ]
    (tmp_path / "mine/experiment/own.yaml").write_text("\n".join(lines))
    for arguments in (typed, ["--config-dir", "mine", "experiment=own"]):
        composed = compose_sweep([*arguments, "hydra/launcher=slurm", "seed=1_0"])
        [point] = composed.points
        assert composed.execution.out_dir == tmp_path / text.removeprefix("~/")
        assert (point.settings.dataset, composed.launcher["account"]) == (text, text)
        assert (point.data.ood, point.settings.seed) == (("a", text), 10)


def test_text_settings_can_still_be_swept_quoted_interpolated_and_null():
    lines = ["dataset.name=01,'1,5',s${seed}", "cache_dir=null", "hydra/launcher=slurm"]
    lines += ["+hydra.launcher.additional_parameters={comment: 1_0, hold: true}"]
    composed = compose_sweep(lines)
    assert [point.settings.dataset for point in composed.points] == ["01", "1,5", "s0"]
    assert composed.execution.cache_dir is None
    assert composed.launcher["additional_parameters"] == {"comment": "1_0", "hold": True}


def test_a_setting_added_later_renames_no_run():
    class Later(type(training())):
        dropout: float = 0.0

    assert (
        Later(**dict(training())).name
        == training().name
        == "digits-joint_ce-a4-b64-s0-7cd71481e66a"
    )
    assert Later(**dict(training()), dropout=0.1).name != training().name


def site(path=None, **typed):
    defaults = yaml.safe_load((CONF_DIR / "hydra/launcher/slurm.yaml").read_text())
    del defaults["name"]
    return load_site(defaults | typed, path, list(typed))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_site_files_as_people_save_them(tmp_path, encoding, line_end):
    lines = [
        "account: 0123",
        "mem_gb: 3e1",
        "qos: low",
        "gres:",
        "setup: |",
        "  cd /données",
        "  true",
    ]
    lines += ["additional_parameters:", "  begin: 12:00:00", "  exclusive: true"]
    (tmp_path / "site.yaml").write_bytes(line_end.join(lines).encode(encoding))
    assert site(tmp_path / "site.yaml", qos="high") == site(
        account="0123",
        mem_gb=30,
        qos="high",
        setup=["cd /données", "true"],
        additional_parameters={"begin": "12:00:00", "exclusive": True},
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("partiton: gpu", "Did you mean partition"),
        ("timeout_min: 12:00:00", "timeout_min=12:00:00"),
        ("additional_parameters: {time: 5}", "use timeout_min"),
        ('partition: "gpu\\nrm x"', "one line"),
        ("setup: [", "not valid"),
        ("setup: [a]\nqos: low\nsetup: [b]", "setup is set twice, in lines 1 and 3"),
        ("report_parameters: {qos: a, qos: b}", "qos is set twice"),
        (
            "additional_parameters:\n  mail-type: END\n  --mail_type: FAIL",
            "twice, in lines 2 and 3",
        ),
        ("additional_parameters: {job: x}", "set by mpt-sweep"),
        ("setup: ['#SBATCH --job-name=x']", "belong in additional_parameters"),
    ],
)
def test_bad_site_files_name_the_cause(tmp_path, text, cause):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        site(tmp_path / "site.yaml")


@given(st.lists(st.integers(1, 200), min_size=1, max_size=60), st.integers(1, 20))
def test_packing_places_every_run_once_and_evenly(epochs, most):
    trials = [trial(epochs=count, seed=seed) for seed, count in enumerate(epochs)]
    tasks = packing.pack(trials, site(max_tasks=most, runs_per_task=1))
    assert sorted(at for task in tasks for at in task) == list(range(len(trials)))
    assert len(tasks) == min(most, len(trials))
    costs = [cost.core_seconds(each) for each in trials]
    assert max(sum(costs[at] for at in task) for task in tasks) <= sum(costs) / len(
        tasks
    ) + 2 * max(costs)


@given(st.integers(1, 300), st.integers(1, 40), st.none() | st.integers(1, 50))
def test_arrays_respect_the_size_and_the_cap(tasks, size, cap):
    arrays = packing.split(tasks, size, cap)
    assert [task for array in arrays for task in array.tasks] == list(range(tasks))
    assert all(0 < len(array.tasks) <= size and array.at_once > 0 for array in arrays)
    assert sum(array.at_once for array in arrays if array.after is None) <= (cap or tasks)
    waiting = [array for array in arrays if array.after is not None]
    assert len({array.after for array in waiting}) == len(waiting)
    assert all(array.at_once == arrays[array.after].at_once for array in waiting)


def large(count, **changes):
    cifar = image_set(count=50_000, side=32)
    return [
        trial(train=cifar, model={"name": "crelu"}, seed=seed, **changes) for seed in range(count)
    ]


def allocated(trials, machine, pending=None):
    names = {each.name for each in (trials if pending is None else pending)}
    return allocate(trials, names, Execution(out_dir="out"), machine)


def test_threads_follow_from_the_whole_sweep_and_not_from_what_is_left():
    trials, machine = large(6), Machine(4, 2**36, {})
    assert [pack.threads for pack in allocated(trials, machine).packs] == [1, 1, 1, 1, 2, 2]
    assert [pack.threads for pack in allocated(trials, machine, trials[:1]).packs] == [1]
    assert [pack.threads for pack in allocated([trial()], machine).packs] == [1]
    assert [pack.threads for pack in allocated(large(1, epochs=0), machine).packs] == [4]
    assert len(allocated(trials, Machine(4, 2 * 2**30, {})).devices) == 2


def test_gpu_packs_fit_the_card_and_hold_like_runs():
    def sizes(trials, gigabytes, cards=1):
        gpus = {f"cuda:{card}": gigabytes * 2**30 for card in range(cards)}
        packs = allocated(trials, Machine(2, 2**36, gpus)).packs
        assert all(len({cost.sharing_key(each) for each in pack.trials}) == 1 for pack in packs)
        return sorted(len(pack.trials) for pack in packs)

    assert sizes(large(5) + large(2, batch_size=256), 80) == [1, 2, 4]
    assert sizes(large(4, batch_size=256), 16) == [2, 2]
    assert sizes(large(2, batch_size=256), 4) == [1, 1]
    assert sizes(large(4), 80, cards=2) == [2, 2]
    assert sizes([trial(model={"name": "resnet18"}, seed=seed) for seed in range(2)], 80) == [2]
    own = {"_target_": "torchvision.models.alexnet"}
    assert sizes([trial(model=own, seed=seed) for seed in range(2)], 80) == [1, 1]
