"""The training loop, one step at a time, so that a caller can checkpoint and interleave runs."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from mpt_sweep import hardware, streams
from mpt_sweep.device_images import DeviceImages
from mpt_sweep.errors import UserError
from mpt_sweep.models.build import build_model
from mpt_sweep.models.entry import Network
from mpt_sweep.specs.runs import Training
from mpt_sweep.training.accelerate import Acceleration, Replayed, compiled_model_call
from mpt_sweep.training.batches import Batches
from mpt_sweep.training.build import build_method
from mpt_sweep.training.method import Batch, Forward, MethodWithShortcut
from mpt_sweep.training.optimizer import Optimizer, learning_rate
from mpt_sweep.training.own_state import OwnState, Unsavable
from mpt_sweep.training.rewind import RewindableState
from mpt_sweep.training.validation import accuracy, evaluating

# Divergence is looked for only this often; the step at which it happened is still exact.
_STEPS_BETWEEN_CHECKS = 32
VALIDATION_CURVE = "validation_accuracy"


class Trainer:
    """Trains one run. Each `advance` is a step, and `state_dict` is all that resuming needs."""

    def __init__(
        self,
        settings: Training,
        data: DeviceImages,
        acceleration: Acceleration,
        validation: DeviceImages | None = None,
    ) -> None:
        self.settings, self._count, self._validation = settings, len(data), validation
        self._device = device = data.pixels.device
        self._runs_own_code = any(each.target for each in settings.components)
        entry = None if settings.model.target else Network.of(settings.model)
        is_random = entry is not None and entry.may_be_random and not data.are_features
        self._may_draw = self._runs_own_code or is_random
        self._global_seed = streams.torch_seed("global", settings.seed)

        classes = len(data.class_names)
        layout = hardware.training_layout(settings.model, device, acceleration.bfloat16)
        self.model = build_model(
            settings.model,
            classes,
            settings.seed,
            data.pixels.shape[1:3],
            on_features=data.are_features,
        )
        hardware.place(self.model, settings.model, device, layout)
        self.method = build_method(settings, self.model, classes).to(device)
        weights = dict.fromkeys([*self.model.parameters(), *self.method.parameters()])
        if not any(weight.requires_grad for weight in weights):
            raise UserError(f"model {settings.model.name} has no trainable parameters")
        shares = entry.lr_shares(self.model) if entry else {}
        self._optimizer = Optimizer(settings, [w for w in weights if w.requires_grad], shares)

        normalises = any(isinstance(module, _BatchNorm) for module in self.model.modules())
        normalises |= settings.model.target is not None
        layouts = layout, hardware.inference_layout(settings.model)
        self._eager = self._fast = Forward(self.model, acceleration.bfloat16, normalises, *layouts)
        if acceleration.compile:
            self._fast = replace(self._eager, run=compiled_model_call(layout))
        self.batches = Batches(data, settings, self._eager, with_prior=self.method.uses_prior)
        self._replayed = {shortcut: Replayed(acceleration.capture) for shortcut in (False, True)}
        self._with_shortcut = (
            self.method
            if acceleration.shortcuts
            and isinstance(self.method, MethodWithShortcut)
            and self.method.shortcut_pays(self.batches.full)
            else None
        )
        self._shortcut_pending = False
        # Called once, and only if the run gets as far as a shortcut.
        self.before_first_shortcut: Callable[[], None] | None = None
        self._buffers = list(self.model.buffers()) if self._with_shortcut else []
        self._buffers_before = [buffer.clone() for buffer in self._buffers]

        # The epoch's summed loss and right answers, and how many steps had a finite loss so far.
        self._totals = torch.zeros(2, dtype=torch.float64, device=device)
        self._finite_steps = torch.zeros((), dtype=torch.int64, device=device)
        self._curves = torch.zeros(settings.epochs, 2, dtype=torch.float64, device=device)
        self._validation_curve = torch.full_like(self._curves[:, 0], torch.nan)
        self.step = 0
        self.steps = settings.epochs * self.batches.per_epoch
        self.diverged_at_step: int | None = None
        roots = {"model": self.model, "loss": self.method, "prior": self.batches.prior}
        self._own_state = RewindableState(
            roots, settings.components, self.model, [self.batches.generator]
        )

    @property
    def has_shortcut(self) -> bool:
        return self._with_shortcut is not None

    @property
    def epochs_done(self) -> int:
        return self.step // self.batches.per_epoch

    @property
    def done(self) -> bool:
        return self.step == self.steps or self.diverged_at_step is not None

    def advance(self) -> None:
        """Take the next step."""
        self._settle_shortcut()
        if self.settings.warmup or self.settings.schedule != "constant":
            self._optimizer.lr.fill_(learning_rate(self.settings, self.step, self.steps))
        if self._may_draw:
            streams.seed_global(self._global_seed + self.step, self._device)
        batch = self.batches.at(self.step)
        if batch is self.batches.full:
            safe = self._with_shortcut is not None and not self._with_shortcut.shortcut_unsafe
            if safe and self.before_first_shortcut:
                self.before_first_shortcut()
                self.before_first_shortcut = None
            self._update_on_full_batch(shortcut=safe)
        else:
            # One short batch an epoch does not repay a compilation or a graph of its own.
            self._update(self._eager, batch, shortcut=False)
        self.step += 1

        epochs, position = divmod(self.step, self.batches.per_epoch)
        if self.step % _STEPS_BETWEEN_CHECKS == 0 or position == 0:
            self._settle_shortcut()
            self._check_finite()
        if position == 0:
            self._curves[epochs - 1] = self._totals / self._count
            self._totals.zero_()
            if self._validation is not None and self.diverged_at_step is None:
                self._validation_curve[epochs - 1] = self._validate(self._validation)

    def _validate(self, data: DeviceImages) -> Tensor:
        """The global generators need no saving, since each step of a user's code seeds them."""
        unchanged = self._own_state.rewinding() if self._runs_own_code else nullcontext()
        with unchanged, evaluating(self.model):
            return accuracy(self._eager, data, self.settings.batch_size)

    def _update_on_full_batch(self, *, shortcut: bool) -> None:
        step = partial(self._update, self._fast, self.batches.full, shortcut=shortcut)
        self._replayed[shortcut](step)
        self._shortcut_pending = shortcut

    def _settle_shortcut(self) -> None:
        """Do the last step again in full if its shortcut failed, in which case it updated nothing.

        Asked as late as can be, so that on a GPU the other runs' steps fill the wait.
        """
        if self._shortcut_pending and self._with_shortcut and self._with_shortcut.shortcut_unsafe:
            if self._buffers:
                torch._foreach_copy_(self._buffers, self._buffers_before)
            self._update_on_full_batch(shortcut=False)
        self._shortcut_pending = False

    def _update(self, network: Forward, batch: Batch, *, shortcut: bool) -> None:
        if shortcut and self._with_shortcut:
            if self._buffers:
                torch._foreach_copy_(self._buffers_before, self._buffers)
            loss, logits = self._with_shortcut.shortcut(network, batch, self.batches.draw)
            skip = self._with_shortcut.shortcut_unsafe
        else:
            (loss, logits), skip = self._checked(self.method(network, batch)), None
        gradients = torch.autograd.grad(loss, self._optimizer.weights, materialize_grads=True)
        self._optimizer.update(gradients, skip)
        with torch.no_grad():
            right = (logits.argmax(dim=1) == batch.labels).sum()
            sums = torch.stack([loss.reshape(()).double() * len(batch.labels), right.double()])
            self._totals.add_(sums if skip is None else sums.where(skip == 0, 0))
            finite = self._totals[0].isfinite()
            self._finite_steps.add_(finite if skip is None else finite & (skip == 0))

    def _checked(self, outcome: object) -> tuple[Tensor, Tensor]:
        match outcome:
            case (Tensor() as loss, Tensor() as logits) if loss.numel() == 1 and logits.dim() == 2:
                return loss, logits
        raise UserError(
            f"loss {self.settings.loss.name} must return a tensor of one number; "
            "a Method returns that and the batch's logits"
        )

    def _check_finite(self) -> None:
        finite_steps = int(self._finite_steps)
        weights = torch.cat([weight.detach().flatten() for weight in self._optimizer.weights])
        if finite_steps < self.step or not weights.isfinite().all():
            self.diverged_at_step = finite_steps

    def curves(self) -> dict[str, list[float]]:
        """Means over each whole epoch's batches, and the validation accuracy at its end.

        That is NaN for an epoch that was trained without these validation images.
        """
        last = self.step if self.diverged_at_step is None else self.diverged_at_step
        epochs = last // self.batches.per_epoch
        curves = dict(zip(("loss", "accuracy"), self._curves[:epochs].T.tolist(), strict=True))
        if self._validation is not None:
            curves[VALIDATION_CURVE] = self._validation_curve[:epochs].tolist()
        return curves

    def _fixed_tensors(self) -> dict[str, Tensor]:
        counters = {"totals": self._totals, "finite_steps": self._finite_steps}
        return self._optimizer.state_dict() | counters | {"curves": self._curves}

    def state_dict(self) -> dict[str, Tensor]:
        """A checkpoint. Raises `Unsavable` if the user's code keeps what it cannot hold."""
        self._settle_shortcut()
        weights = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        rest = {"step": torch.tensor(self.step)}
        if self._validation is not None:
            rest[VALIDATION_CURVE] = self._validation_curve
        return weights | self._fixed_tensors() | self._own_state.state_dict(self._device) | rest

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Carry on from a checkpoint. After `Unsavable`, `step` is where training stands."""
        if OwnState.is_in(state):
            self._own_state.load_state_dict(state, self._device)
        elif self._runs_own_code:
            # Format 1 saved none of the user's state, so one step must show that there is none.
            self.advance()
            if self._own_state.changed():
                raise Unsavable("the state of your code, which mpt-sweep 0.1 did not save")
        self.model.load_state_dict({key: state[f"model.{key}"] for key in self.model.state_dict()})
        for name, tensor in self._fixed_tensors().items():
            tensor.copy_(state[name])
        if VALIDATION_CURVE in state:
            self._validation_curve.copy_(state[VALIDATION_CURVE])
        self.step, self.diverged_at_step = int(state["step"]), None
