"""Turns composed configs into typed values. No Hydra object gets past this module."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from mpt_sweep.data.prepare import dataset_name
from mpt_sweep.errors import UserError, explain, suggestion
from mpt_sweep.specs import targets
from mpt_sweep.specs.components import BASELINE_LOSSES, LOGIT_SCORES, Component, parse_component
from mpt_sweep.specs.requests import DataRequest, Execution
from mpt_sweep.specs.runs import Training
from mpt_sweep.terminal import note

SETTINGS = {*Training.model_fields, *DataRequest.model_fields, *Execution.model_fields, "detector"}


@dataclass(frozen=True)
class Point:
    settings: Training
    data: DataRequest
    detectors: tuple[Component, ...]


def parse_points(configs: Iterable[dict[str, Any]]) -> tuple[list[Point], Execution]:
    parser = _Parser()
    try:
        points = [parser.point(config) for config in configs]
    except ValidationError as error:
        raise UserError(explain(error)) from None
    first, *others = parser.executions.values()
    for key in Execution.model_fields:
        if any(getattr(other, key) != getattr(first, key) for other in others):
            raise UserError(f"{key} must be the same for all the runs of a sweep")
    if names := sorted(
        {p.settings.loss.name for p in points if parser.ignores_alpha(p.settings.loss)}
    ):
        note(f"{', '.join(names)}: α has no effect, so these runs are listed under α = 1.")
    return points, first


class _Parser:
    """Most parts repeat across a grid, so each distinct one is validated once and shared."""

    def __init__(self) -> None:
        self.executions: dict[str, Execution] = {}
        self._requests: dict[str, DataRequest] = {}
        self._components: dict[str, Component] = {}
        self._takes_alpha: dict[str, bool] = {}

    def _component(self, kind: str, config: dict[str, Any]) -> Component:
        key = f"{kind} {config.get(kind)!r}"
        if key not in self._components:
            self._components[key] = parse_component(kind, config.get(kind))
        return self._components[key]

    def ignores_alpha(self, loss: Component) -> bool:
        if loss.target is None:
            return loss.name in BASELINE_LOSSES
        if loss.target not in self._takes_alpha:
            self._takes_alpha[loss.target] = targets.loss_takes_alpha(targets.resolve(loss.target))
        return "alpha" in loss.options or not self._takes_alpha[loss.target]

    def point(self, config: dict[str, Any]) -> Point:
        if "experiment" in config:
            raise UserError("an experiment file must start with the line: # @package _global_")
        for key in config.keys() - SETTINGS:
            if not key.startswith("_"):  # those are the user's own, for interpolation
                raise UserError(f"there is no setting named {key}.{suggestion(key, SETTINGS)}")

        def fields(kind: type[Execution | DataRequest | Training]) -> dict[str, Any]:
            return {key: config[key] for key in kind.model_fields if key in config}

        if (key := repr(fields(Execution))) not in self.executions:
            self.executions[key] = Execution(**fields(Execution))
        if (key := repr(fields(DataRequest))) not in self._requests:
            self._requests[key] = DataRequest(**fields(DataRequest))
        data = self._requests[key]
        model, loss, detector = (self._component(k, config) for k in ("model", "loss", "detector"))
        parts = {"dataset": dataset_name(data.dataset), "model": model, "loss": loss}
        settings = Training(**fields(Training) | parts)
        if self.ignores_alpha(loss):
            # Copies of one run under several α would pass for independent results.
            settings = Training(**dict(settings) | {"alpha": 1})
        detectors = () if detector.is_builtin("none", *LOGIT_SCORES) else (detector,)
        return Point(settings, data, detectors)
