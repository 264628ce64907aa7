"""Binds a run's method and prior, built in or the user's, to its settings."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Generator, Tensor, nn

from mpt_sweep import streams
from mpt_sweep.specs import targets
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.runs import Training
from mpt_sweep.specs.user_code import source_of
from mpt_sweep.training.entry import MethodEntry, PriorEntry
from mpt_sweep.training.method import Forward, LossOnLogits, Method


def build_method(settings: Training, model: nn.Module, classes: int) -> Method:
    """The run's method. A plain loss, as a function or a class, is wrapped in one."""
    spec = settings.loss
    if spec.target is None:
        return MethodEntry.of(spec).build(settings.alpha)
    function: Any = targets.resolve(spec.target)
    options = dict(spec.options)
    given = options.pop("takes_alpha", True) or "alpha" in options
    alpha = {"alpha": options.get("alpha", settings.alpha)} if given else {}
    if inspect.isclass(function):
        if "alpha" in targets.parameters(function):
            options |= alpha
        elif "alpha" in targets.parameters(_call_of(function)):
            options.pop("alpha", None)
        if issubclass(function, Method):
            options = targets.wanted(function, model=model, num_classes=classes) | options
        with streams.seeded(streams.torch_seed("method", settings.seed)):
            function, options = function(**options), {}
    if isinstance(function, Method):
        return function
    if targets.accepts(function, "alpha"):
        options |= alpha
    uses_prior = "prior_logits" in targets.parameters(function)
    prior = {"prior_logits": None} if uses_prior else {}
    targets.signature(function).bind(None, None, **options, **prior)  # fails before any training
    return LossOnLogits(partial(function, **options), uses_prior)


def _call_of(function: Any) -> Callable[..., Any]:
    """What is called at each step."""
    return (
        getattr(function, "forward", function.__call__) if inspect.isclass(function) else function
    )


def alpha_parameter(target: str) -> Literal["none", "mpt", "required", "unclear"]:
    """What a user's loss means by `alpha`, as far as its signatures show.

    One that has prior logits is an MPT loss. One that the user wrote to need an `alpha` is taken
    for one. With a default, in a library or through **kwargs, it may as well be a focal loss's.
    """
    function = targets.resolve(target)
    call = _call_of(function)
    found = (targets.signature(each).parameters.get("alpha") for each in (function, call))
    alphas = [parameter for parameter in found if parameter]
    if not alphas and not targets.accepts(call, "alpha"):
        return "none"
    if "prior_logits" in targets.parameters(call) or target.startswith("mpt_sweep."):
        return "mpt"
    required = any(parameter.default is parameter.empty for parameter in alphas)
    return "required" if required and source_of(target).modules else "unclear"


def may_use_prior(target: str) -> bool:
    """Whether a user's loss could ask for prior images."""
    function = targets.resolve(target)
    is_method = inspect.isclass(function) and issubclass(function, Method)
    return is_method or "prior_logits" in targets.parameters(_call_of(function))


@dataclass(frozen=True)
class PriorSetting:
    """What a prior may know of its run. `generator` is seeded anew at each step."""

    network: Forward
    generator: Generator
    seed: int
    alpha: float
    size: tuple[int, ...]


def build_prior(spec: Component, setting: PriorSetting) -> Callable[[Tensor], Tensor]:
    """A function from a blank batch to prior images of the same shape."""
    if spec.target is None:
        return PriorEntry.of(spec).build(setting)
    draw: Any = targets.resolve(spec.target)
    options = spec.options
    if inspect.isclass(draw):
        with streams.seeded(streams.torch_seed("prior object", setting.seed)):
            draw, options = draw(**options), {}
    if isinstance(draw, nn.Module):
        draw.to(setting.generator.device)
    offered = {"model": setting.network.model, "generator": setting.generator}
    options = {k: v for k, v in offered.items() if k in targets.parameters(draw)} | options
    targets.signature(draw).bind(None, **options)
    return partial(draw, **options)
