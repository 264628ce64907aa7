"""What the runs of one worker share: a device and the data on it."""

import platform
from functools import cache
from importlib.metadata import version

import torch

from mpt_sweep import cost, hardware
from mpt_sweep.data.cache import Cache
from mpt_sweep.device_images import DeviceImages
from mpt_sweep.runner.messages import Pack
from mpt_sweep.specs.requests import Execution
from mpt_sweep.specs.runs import ImageSet, Run
from mpt_sweep.store.records import Environment
from mpt_sweep.training import accelerate
from mpt_sweep.training.trainer import Speed, Trainer

# Below this a run is over before compiling it has paid for itself.
_COMPILE_FROM_FLOPS = {"cpu": 1e14, "cuda": 2e15}


@cache
def _versions() -> dict[str, str]:
    versions = {name: version(name) for name in ("mpt-sweep", "numpy", "pytorch-ood")}
    return versions | {"torch": str(torch.__version__), "python": platform.python_version()}


class Workbench:
    def __init__(self, execution: Execution, device: str) -> None:
        self.execution = execution
        self.device = torch.device(device)
        self.runs_on_device = 1
        self._loaded: dict[str, DeviceImages] = {}
        hardware.tune_process(self.device)
        self._hardware = hardware.describe(self.device)

    def start_pack(self, pack: Pack) -> None:
        torch.set_num_threads(pack.threads)
        self.runs_on_device = len(pack.trials)
        needed = {images.fingerprint for trial in pack.trials for images in trial.image_sets}
        self._loaded = {key: data for key, data in self._loaded.items() if key in needed}
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def load(self, images: ImageSet) -> DeviceImages:
        if images.fingerprint not in self._loaded:
            data = Cache(self.execution.cache).load(images)
            self._loaded[images.fingerprint] = DeviceImages.of(data, self.device)
        return self._loaded[images.fingerprint]

    def speed(self, run: Run) -> Speed:
        """Never depends on how much of the run is left, so a resumed run rounds the same way."""
        precision, fast = run.settings.precision, cost.takes_fast_path(run.settings)
        wanted = self.execution.compile
        if wanted is None:
            wanted = cost.training_flops(run) >= _COMPILE_FROM_FLOPS[self.device.type]
        native = hardware.has_bfloat16(self.device)
        return Speed(
            bfloat16=precision == "bf16" or (precision == "auto" and native),
            compile=fast and wanted,
            replayed=accelerate.Replayed() if fast and self.device.type == "cuda" else None,
        )

    def environment(self, trainer: Trainer, speed: Speed) -> Environment:
        return Environment(
            versions=_versions(),
            hardware=self._hardware,
            precision="bf16" if speed.bfloat16 else "fp32",
            threads=torch.get_num_threads(),
            compiled=trainer.compiled,
            cuda_graph=speed.replayed is not None,
            runs_on_device=self.runs_on_device,
        )
