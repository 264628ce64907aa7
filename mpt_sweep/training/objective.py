"""Binds a built-in or user's loss to a run's settings."""

import inspect
import math
from functools import partial
from typing import Any

from torch import Tensor, nn

from mpt_sweep import losses
from mpt_sweep.errors import UserError
from mpt_sweep.specs import targets
from mpt_sweep.specs.runs import Training


class Objective:
    def __init__(self, settings: Training) -> None:
        loss, options = settings.loss, settings.loss.options
        function: Any = targets.resolve(loss.target) if loss.target else getattr(losses, loss.name)
        with_alpha = {"alpha": settings.alpha} | options
        if inspect.isclass(function):
            given = with_alpha if "alpha" in targets.parameters(function) else options
            function, options = function(**given), {}
            with_alpha = {"alpha": with_alpha["alpha"]}
        if isinstance(function, nn.Module) and any(p.requires_grad for p in function.parameters()):
            raise UserError(f"{loss.target} has trainable parameters; move them into the model")
        wanted = targets.parameters(function)
        if targets.accepts(function, "alpha"):
            options = with_alpha
        self.function: Any = function
        self._bound = partial(function, **options)
        self._prior_ratio = settings.prior_ratio if "prior_logits" in wanted else 0
        self._takes_prior = "prior_logits" in wanted

    def check_signature(self) -> None:
        """Raises TypeError if the loss could not be called with its options."""
        prior = {"prior_logits": None} if self._takes_prior else {}
        targets.signature(self.function).bind(None, None, **self._bound.keywords, **prior)

    def prior_count(self, real: int) -> int:
        # Rounded first, since 0.1 × 30 is a little over 3.
        return math.ceil(round(self._prior_ratio * real, 6))

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Rows of `logits` past the labels belong to prior images."""
        real = len(labels)
        if not self._takes_prior:
            return self._bound(logits, labels)
        prior = logits[real:] if len(logits) > real else None
        return self._bound(logits[:real], labels, prior_logits=prior)
