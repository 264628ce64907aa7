"""Compares fast steps with plain eager ones, on the device that is to run them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from mpt_sweep.device_images import DeviceImages
from mpt_sweep.specs.runs import UNIFORM_PRIOR, Training
from mpt_sweep.training.accelerate import WARM_UP_STEPS, Acceleration
from mpt_sweep.training.sampled_prior import JointLoss
from mpt_sweep.training.trainer import Trainer

# Another order of summation can flip a ReLU or a maximum, even in float32.
_LEAST_TOLERANCE = 0.05
# AdamW's first update is the gradient's sign, so only a gross error in an update counts.
_LEAST_UPDATE_TOLERANCE = 0.5
_ROUNDINGS_ALLOWED = 3


class Disagreement(Exception):
    """A fast step did not compute what the plain one does."""


class Reference:
    """What plain eager steps do to a run's first weights, for fast ones to be held against."""

    def __init__(
        self, settings: Training, data: DeviceImages, *, bfloat16: bool, captured: bool
    ) -> None:
        # Two replays, since a graph that reads stale inputs gets the first one right.
        self._steps = WARM_UP_STEPS + 2 if captured else 1
        rows = min(settings.batch_size, len(data))
        chosen = torch.arange(self._steps * rows, device=data.labels.device) % len(data)
        self._data = replace(data, pixels=data.pixels[chosen], labels=data.labels[chosen])
        changes = {"epochs": 1, "batch_size": rows, "lr": 0.01, "momentum": 0.9, "warmup": 0}
        # The prior's images are made before the step, so any will do.
        self._settings = settings.but(**changes, prior=UNIFORM_PRIOR)
        self._plain = Acceleration(bfloat16)
        self._expected = self._effects(self._plain)

    @cached_property
    def _roundings(self) -> dict[str, float]:
        """How far the plain step moves when its weights are disturbed by one rounding."""
        # On a GPU, float32 convolutions keep ten bits.
        bits = 8 if self._plain.bfloat16 else 11 if self._data.pixels.is_cuda else 20
        disturbed = self._effects(self._plain, 2.0**-bits)
        return {name: _distance(found, self._expected[name]) for name, found in disturbed.items()}

    def check(self, acceleration: Acceleration) -> None:
        """Raises `Disagreement` unless its step is right: the shortcut, if it allows one."""
        for name, found in self._effects(acceleration).items():
            distance = _distance(found, self._expected[name])
            allowed = _LEAST_UPDATE_TOLERANCE if name == "update" else _LEAST_TOLERANCE
            if distance <= allowed:
                continue
            allowed += _ROUNDINGS_ALLOWED * self._roundings[name]
            # If the plain step overflows too, the run diverges whichever way it is taken.
            if not distance <= allowed and not math.isnan(allowed):
                raise Disagreement(
                    f"its {name} lay {distance:.0%} from the plain step's, "
                    f"where rounding allows {allowed:.0%}"
                )

    def _effects(self, acceleration: Acceleration, rounding: float = 0) -> dict[str, list[Tensor]]:
        """What the last step does. Each starts from the same weights, so rounding cannot grow."""
        trainer = Trainer(self._settings, self._data, acceleration)
        trainer.batches.draw_prior = _all_alike(trainer.batches.draw_prior)
        start = {name: tensor.clone() for name, tensor in trainer.state_dict().items()}
        weights = [f"model.{name}" for name, _ in trainer.model.named_parameters()]
        random = torch.Generator().manual_seed(0)
        for name in weights if rounding else ():
            noise = torch.randn(start[name].shape, generator=random).to(start[name].device)
            start[name] *= 1 + rounding * noise
        for step in range(self._steps) if acceleration.capture else [self._steps - 1]:
            trainer.load_state_dict(start | {"step": torch.tensor(step)})
            if isinstance(trainer.method, JointLoss):
                trainer.method.always_take_shortcut()
            trainer.advance()
        end = trainer.state_dict()

        def changes(names: Iterable[str]) -> list[Tensor]:
            return [(end[name] - start[name]).double().flatten() for name in names]

        velocities = [name for name in start if name.startswith("velocity.")]
        buffers = [f"model.{n}" for n, b in trainer.model.named_buffers() if b.is_floating_point()]
        return {
            "loss": [changes(["curves"])[0][:1]],
            "gradient": [torch.cat(changes(velocities))],
            # The first layers' share of the whole can be too small to notice.
            "layers' gradients": changes(name for name in velocities if start[name].dim() > 1),
            "update": [torch.cat(changes(weights))],
        } | ({"running statistics": [torch.cat(changes(buffers))]} if buffers else {})


def _all_alike(draw: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """With one prior image repeated, a shortcut that samples them has an exact gradient."""
    return lambda blank: draw(blank)[:1].clone().expand_as(blank)


def _distance(found: list[Tensor], expected: list[Tensor]) -> float:
    """The mean of the relative distances."""
    pairs = zip(found, expected, strict=True)
    return float(torch.stack([(one - other).norm() / other.norm() for one, other in pairs]).mean())
