import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

from cluster import start_cluster
from harness import Project
from mpt_sweep.data.cache import Cache
from preparing import Prepare
from samples import digits, trial

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """SLURM's tests mostly wait, so two of the four processes start on them while two compute."""
    waiting = [item for item in items if "cluster" in item.fixturenames]
    others = [item for item in items if "cluster" not in item.fixturenames]
    middle = max(0, len(items) // 2 - len(waiting[::2]))
    items[:] = waiting[::2] + others[:middle] + waiting[1::2] + others[middle:]


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    yield made
    made.end_processes()


@pytest.fixture
def prepare(tmp_path):
    return Prepare(tmp_path)


@pytest.fixture
def make_trial(tmp_path):
    """Trials on digits that `run_here` can run in a folder under tmp_path."""
    splits = {"train": digits(slice(300)), "test": digits(slice(300, 400))}
    train, test = Cache(tmp_path / "cache").get("digits", "", lambda: splits)
    return lambda **settings: trial(train, test, **settings)


@pytest.fixture(scope="session")
def _running_cluster():
    if os.geteuid() != 0:
        pytest.skip("starting a SLURM cluster needs root")
    if not shutil.which("apt-get"):
        pytest.skip("the test cluster is made from Debian's packages")
    with start_cluster("MaxArraySize=11") as running:
        yield running


@pytest.fixture
def cluster(_running_cluster, project):
    """Points the project's commands at a SLURM that this process started."""
    project.environment |= _running_cluster.environment
    yield _running_cluster
    _running_cluster.clear()
