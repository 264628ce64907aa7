"""The training loop, one step at a time, so that a caller can checkpoint and interleave runs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mpt_sweep import streams
from mpt_sweep.device_images import DeviceImages
from mpt_sweep.models.networks import build_model, layout
from mpt_sweep.specs.runs import Training
from mpt_sweep.training import accelerate
from mpt_sweep.training.batches import Batches
from mpt_sweep.training.batchnorm import batch_norms, statistics_from_first
from mpt_sweep.training.objective import Objective

# The host looks at the device only this often; the step at which a run diverged is still exact.
_STEPS_BETWEEN_CHECKS = 32


@dataclass(frozen=True)
class Speed:
    bfloat16: bool = False
    compile: bool = False
    replayed: accelerate.Replayed | None = None


class Trainer:
    """SGD with momentum, as torch.optim.SGD computes it, on tensors that never move."""

    def __init__(self, settings: Training, data: DeviceImages, speed: Speed) -> None:
        self.settings, self._speed, self._count = settings, speed, len(data)
        self._device = device = data.pixels.device
        self._batches = Batches(data, settings)
        self._objective = Objective(settings)
        if isinstance(self._objective.function, nn.Module):
            self._objective.function.to(device)
        self._global_seed = streams.torch_seed("global", settings.seed)

        self.model = build_model(
            settings.model, len(data.class_names), settings.seed, data.pixels.shape[1:3]
        )
        self.model.to(device).train()
        self._norms = batch_norms(self.model)
        self._weights: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        self._velocities = [torch.zeros_like(weight) for weight in self._weights]

        real = self._batches.size(0)
        shape = (real + self._objective.prior_count(real), 3, *data.pixels.shape[1:3])
        self._inputs = torch.empty(shape, device=device, memory_format=layout(settings.model))
        self._labels = torch.empty(real, dtype=torch.int64, device=device)
        self._lr = torch.tensor(settings.lr, device=device)
        # The epoch's summed loss and right answers, and how many steps had a finite loss so far.
        self._totals = torch.zeros(2, dtype=torch.float64, device=device)
        self._finite_steps = torch.zeros((), dtype=torch.int64, device=device)
        self._curves = torch.zeros(settings.epochs, 2, dtype=torch.float64, device=device)

        self.step = 0
        self.steps = settings.epochs * self._batches.per_epoch
        self.diverged_at_step: int | None = None
        self._forward: accelerate.Forward = accelerate.eager
        if speed.compile:
            self._batches.fill(0, self._inputs, self._labels)
            self._forward = accelerate.compiled_if_possible(
                lambda forward: self._gradients(forward, self._inputs, self._labels)
            )

    @property
    def compiled(self) -> bool:
        return self._forward is not accelerate.eager

    @property
    def epochs_done(self) -> int:
        return self.step // self._batches.per_epoch

    @property
    def done(self) -> bool:
        return self.step == self.steps or self.diverged_at_step is not None

    def advance(self) -> None:
        if self.settings.schedule == "cosine":
            self._lr.fill_(self.settings.lr * (1 + math.cos(math.pi * self.step / self.steps)) / 2)
        if self.settings.model.target or self.settings.loss.target:
            streams.seed_global(self._global_seed + self.step, self._device)
        real = self._batches.size(self.step)
        inputs = self._inputs[: real + self._objective.prior_count(real)]
        labels = self._labels[:real]
        self._batches.fill(self.step, inputs, labels)
        if real < len(self._labels):
            # One short batch an epoch does not repay a compilation or a graph of its own.
            self._update(accelerate.eager, inputs, labels)
        elif self._speed.replayed:
            self._speed.replayed(self._update_full_batch)
        else:
            self._update_full_batch()
        self.step += 1

        epochs, position = divmod(self.step, self._batches.per_epoch)
        if self.step % _STEPS_BETWEEN_CHECKS == 0 or position == 0:
            self._check_finite()
        if position == 0:
            self._curves[epochs - 1] = self._totals / self._count
            self._totals.zero_()

    def _update_full_batch(self) -> None:
        self._update(self._forward, self._inputs, self._labels)

    def _gradients(
        self, forward: accelerate.Forward, inputs: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        # Cached casts would go stale inside a CUDA graph.
        precision = torch.autocast(
            self._device.type, torch.bfloat16, enabled=self._speed.bfloat16, cache_enabled=False
        )
        with precision, statistics_from_first(self._norms, len(labels), len(inputs)):
            logits = forward(self.model, inputs)
        loss = self._objective(logits.float(), labels)
        gradients = torch.autograd.grad(loss, self._weights, materialize_grads=True)
        return loss.detach(), logits.detach(), list(gradients)

    def _update(self, forward: accelerate.Forward, inputs: Tensor, labels: Tensor) -> None:
        loss, logits, gradients = self._gradients(forward, inputs, labels)
        with torch.no_grad():
            # torch.optim reads a tensor learning rate on the host, and takes a second to import.
            torch._foreach_mul_(self._velocities, self.settings.momentum)
            torch._foreach_add_(self._velocities, gradients)
            if self.settings.weight_decay:
                torch._foreach_add_(
                    self._velocities, self._weights, alpha=self.settings.weight_decay
                )
            torch._foreach_sub_(self._weights, torch._foreach_mul(self._velocities, self._lr))
            self._totals[0].add_(loss.reshape(()).double(), alpha=len(labels))
            self._totals[1].add_((logits[: len(labels)].argmax(dim=1) == labels).sum())
            self._finite_steps.add_(self._totals[0].isfinite())

    def _check_finite(self) -> None:
        finite_steps = int(self._finite_steps)
        weights = torch.cat([weight.detach().flatten() for weight in self._weights])
        if finite_steps < self.step or not weights.isfinite().all():
            self.diverged_at_step = finite_steps

    def curves(self) -> dict[str, list[float]]:
        """Means over each whole epoch's batches, as the weights stood at each."""
        last = self.step if self.diverged_at_step is None else self.diverged_at_step
        loss, accuracy = self._curves[: last // self._batches.per_epoch].T.tolist()
        return {"loss": loss, "accuracy": accuracy}

    def _own_state(self) -> dict[str, Tensor]:
        velocities = {f"velocity.{index}": v for index, v in enumerate(self._velocities)}
        counters = {"totals": self._totals, "finite_steps": self._finite_steps}
        return velocities | counters | {"curves": self._curves}

    def state(self) -> dict[str, Tensor]:
        weights = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        return weights | self._own_state() | {"step": torch.tensor(self.step)}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.model.load_state_dict({key: state[f"model.{key}"] for key in self.model.state_dict()})
        for name, tensor in self._own_state().items():
            tensor.copy_(state[name])
        self.step = int(state["step"])
