"""What the runs of one worker share: a device, the data on it, and the steps proven on it."""

import gc
import platform
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.metadata import version

import torch

from mpt_sweep import cost, hardware
from mpt_sweep.data.cache import Cache
from mpt_sweep.device_images import DeviceImages
from mpt_sweep.errors import summary
from mpt_sweep.installation import code_version
from mpt_sweep.runner.messages import Message, Pack, Verifying
from mpt_sweep.specs.requests import Execution
from mpt_sweep.specs.runs import ImageSet, Run
from mpt_sweep.store.records import Environment
from mpt_sweep.training import accelerate
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.trainer import Trainer
from mpt_sweep.training.verify import Reference

# Below this a run is over before compiling it has paid for itself.
_COMPILE_FROM_FLOPS = {"cpu": 1e14, "cuda": 2e15}


class AccelerationFailed(BaseException):
    """It may have damaged the process, which must end. The pool has been told why."""


@cache
def _versions() -> dict[str, str]:
    versions = {name: version(name) for name in ("numpy", "pytorch-ood")}
    versions |= {"torch": str(torch.__version__), "python": platform.python_version()}
    return {"mpt-sweep": code_version()} | versions


class WorkerDevice:
    """One worker's hold on a CPU or a GPU."""

    def __init__(self, execution: Execution, name: str, send: Callable[[Message], None]) -> None:
        self.execution, self.send = execution, send
        self.device = torch.device(name)
        self.pack = Pack(())
        self._loaded: dict[tuple[str, str], DeviceImages] = {}
        self._verified: set[object] = set()
        hardware.tune_process(self.device)
        self._hardware = hardware.describe(self.device)

    def start_pack(self, pack: Pack) -> None:
        """Take the pack's threads, and free what it does not need."""
        torch.set_num_threads(pack.threads)
        self.pack = pack
        needed = {images.fingerprint for trial in pack.trials for images in trial.image_sets}
        self._loaded = {key: data for key, data in self._loaded.items() if key[0] in needed}
        self.release_memory()

    def release_memory(self) -> None:
        """Give back what finished trainers and their graphs held on a GPU."""
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def load(self, images: ImageSet, *, on_host: bool = False) -> DeviceImages:
        """A set on the device, or in the host's memory. It stays there while packs need it."""
        cache, place = Cache(self.execution.cache), torch.device("cpu") if on_host else self.device
        return self.keep(images, str(place), lambda: DeviceImages.of(cache.load(images), place))

    def training_data(self, run: Run) -> DeviceImages:
        """The run's training set, with its outliers if it has any."""
        outliers = self.load(run.outliers).pixels if run.outliers else None
        return replace(self.load(run.train), prior_pixels=outliers)

    def keep(self, images: ImageSet, form: str, make: Callable[[], DeviceImages]) -> DeviceImages:
        """What `make` gives, which is called again only after a pack that did not need the set."""
        if (key := (images.fingerprint, form)) not in self._loaded:
            self._loaded[key] = make()
        return self._loaded[key]

    def uses_bfloat16(self, run: Run) -> bool:
        """Whether the run trains in that precision here."""
        precision = run.settings.precision
        return precision == "bf16" or (precision == "auto" and hardware.has_bfloat16(self.device))

    def acceleration(self, run: Run, data: DeviceImages) -> Acceleration:
        """The fastest way to train this run that has agreed with plain steps on this device.

        It never depends on how much of the run is left, so a resumed run rounds the same way.
        """
        precision, kind = run.settings.precision, self.device.type
        built_in, given_up = cost.takes_fast_path(run.settings), self.pack.stepped_down
        compiles = self.execution.compile
        if compiles is None:
            compiles = cost.training_flops(run) >= _COMPILE_FROM_FLOPS[kind]
        captures = self.execution.cuda_graph and "cuda_graph" not in given_up
        chosen = Acceleration(
            bfloat16=self.uses_bfloat16(run),
            shortcuts=built_in and precision != "fp32",
            compile=built_in and compiles and run.settings.epochs > 0 and "compile" not in given_up,
            capture=accelerate.CAPTURES.get(kind) if built_in and captures else None,
        )
        self.verify(run, data, replace(chosen, shortcuts=False))
        return chosen

    def verify(self, run: Run, data: DeviceImages, chosen: Acceleration) -> None:
        """Hold a fast step against the plain one, once. Raises `AccelerationFailed`.

        Compilation is tried first and then the graph, so that it is known which of them failed.
        """
        settings = run.settings
        # What decides the operations of a step and their shapes.
        key: object = (settings.model.key, settings.loss.key, settings.optimizer, chosen)
        key = (key, settings.batch_size, settings.prior_ratio, bool(settings.clip))
        key = (key, run.train, data.are_features)
        if key in self._verified or not (chosen.compile or chosen.capture):
            return
        captured = chosen.capture is not None
        reference = Reference(settings, data, bfloat16=chosen.bfloat16, captured=captured)
        stages = [(Verifying("compile"), replace(chosen, capture=None))] * chosen.compile
        for message, acceleration in stages + [(Verifying("cuda_graph"), chosen)] * captured:
            self.send(message)
            try:
                reference.check(acceleration)
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError) and len(self.pack.trials) > 1:
                    # Its packmates hold the memory, so the remedy is a smaller pack.
                    self.send(Verifying(None))
                    raise
                self.send(replace(message, cause=summary(error)))
                raise AccelerationFailed from error
        self.send(Verifying(None))
        self._verified.add(key)
        del reference
        self.release_memory()

    def environment(self, trainer: Trainer, acceleration: Acceleration) -> Environment:
        """What a run's record says of how it was trained here."""
        return Environment(
            versions=_versions(),
            hardware=self._hardware,
            precision="bf16" if acceleration.bfloat16 else "fp32",
            threads=torch.get_num_threads(),
            compiled=acceleration.compile,
            cuda_graph=acceleration.capture is not None,
            runs_on_device=len(self.pack.trials),
            sampled_prior=trainer.has_shortcut,
            stepped_down=self.pack.stepped_down,
        )
