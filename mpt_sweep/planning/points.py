"""Turns composed configs into typed values. No Hydra object gets past this module."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mpt_sweep import processes
from mpt_sweep.data.prepare import dataset_name
from mpt_sweep.errors import UserError, explain, suggestion
from mpt_sweep.models.entry import Network
from mpt_sweep.models.recipes import PAPER
from mpt_sweep.planning.components import KINDS, NOTHING_MORE, CodeVersions, parse_component
from mpt_sweep.specs import user_code
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.evaluations import ChosenMeasurement
from mpt_sweep.specs.requests import DataRequest, Execution, absolute
from mpt_sweep.specs.runs import UNIFORM_PRIOR, Training
from mpt_sweep.terminal import note
from mpt_sweep.training.entry import MethodEntry

SETTINGS = {
    *Training.model_fields,
    *DataRequest.model_fields,
    *Execution.model_fields,
    *KINDS,
    "grids",
}


@dataclass(frozen=True)
class Point:
    """One point of a grid, before its data has been looked at."""

    settings: Training
    data: DataRequest
    detectors: tuple[Component, ...]
    measurements: tuple[ChosenMeasurement, ...]
    # The settings that were `auto`. They hold the paper's values until the data is known.
    automatic: tuple[str, ...] = ()
    # The run or file that `weights=` names.
    weights: Path | None = None


@dataclass(frozen=True)
class _Loss:
    component: Component
    takes_alpha: bool
    may_use_prior: bool
    needs_prior: bool = False
    usual_prior: Component = UNIFORM_PRIOR


def parse_points(configs: Iterable[dict[str, Any]]) -> tuple[list[Point], Execution]:
    """Each config as a point, and the execution settings that they must share."""
    user_code.look_again()
    parser = _Parser()
    try:
        points = [parser.point(config) for config in configs]
    except ValidationError as error:
        raise UserError(explain(error)) from None
    parser.code_versions.check_all_were_found()
    without = {each.component.name for each in parser.losses.values() if not each.takes_alpha}
    if without:
        note(
            f"{', '.join(sorted(without))}: α has no effect, so these runs are listed under α = 1."
        )
    return points, next(iter(parser.executions.values()))


def _weights_path(value: object) -> Path | None:
    if value is None:
        return None
    if not (isinstance(value, str) and value):
        raise UserError(f"weights={value}: must be a path; to sweep it, leave out the brackets")
    if not (path := absolute(Path(value))).exists():
        raise UserError(f"weights={value}: there is no such file or folder")
    return path


class _Parser:
    """Most parts repeat across a grid, so each distinct one is validated once and shared."""

    code_versions: CodeVersions

    def __init__(self) -> None:
        self.executions: dict[str, Execution] = {}
        self.losses: dict[str, _Loss] = {}
        self._requests: dict[str, DataRequest] = {}
        self._components: dict[str, Any] = {}
        self._own_losses: dict[str, tuple[str, bool]] = {}

    def point(self, config: dict[str, Any]) -> Point:
        if "experiment" in config:
            raise UserError("an experiment file must start with the line: # @package _global_")
        for key in config.keys() - SETTINGS:
            if not key.startswith("_"):  # those are the user's own, for interpolation
                raise UserError(f"there is no setting named {key}.{suggestion(key, SETTINGS)}")

        def fields(kind: type[Execution | DataRequest | Training]) -> dict[str, Any]:
            return {key: config[key] for key in kind.model_fields if key in config}

        if (key := repr(fields(Execution))) not in self.executions:
            self._add_execution(key, Execution(**fields(Execution)))
        model, prior, detector, measurement = (
            self._component(kind, config.get(kind)) for kind in KINDS if kind != "loss"
        )
        data, loss = self._request(fields(DataRequest), model), self._loss(config.get("loss"))
        parts = {"dataset": dataset_name(data.dataset), "model": model, "loss": loss.component}
        # Copies of one run under settings that it ignores would pass for independent results.
        uses_prior = loss.may_use_prior and config.get("prior_ratio") != 0
        is_chosen = uses_prior and prior.name not in NOTHING_MORE["prior"]
        parts["prior"] = prior if is_chosen else loss.usual_prior
        automatic = {key: value for key, value in PAPER.items() if config.get(key) == "auto"}
        settings = Training(**fields(Training) | automatic | parts | {"weights": None})
        if not loss.takes_alpha:
            settings = settings.but(alpha=1)
        if loss.needs_prior and not settings.prior_ratio:
            raise UserError(f"loss={loss.component.name} needs prior images, but prior_ratio is 0")
        weights = _weights_path(config.get("weights"))
        if not settings.epochs and weights is None:
            raise UserError("epochs=0 measures given weights; name them, as in weights=model.pt")
        detectors = () if detector.name in NOTHING_MORE["detector"] else (detector,)
        measurements = () if measurement.name in NOTHING_MORE["measurement"] else (measurement,)
        return Point(settings, data, detectors, measurements, tuple(automatic), weights)

    def _request(self, fields: dict[str, Any], model: Component) -> DataRequest:
        side = None if model.target else Network.named(model.name).usual_side
        if (key := f"{fields!r} {side}") not in self._requests:
            request = DataRequest(**fields)
            if side and request.dataset.size is None:
                request = request.but(dataset=request.dataset.but(size=side))
            self._requests[key] = request
        return self._requests[key]

    def _add_execution(self, key: str, execution: Execution) -> None:
        if not self.executions:
            self.code_versions = CodeVersions(execution)
        first = next(iter(self.executions.values()), execution)
        for name in Execution.model_fields:
            if getattr(execution, name) != getattr(first, name):
                raise UserError(f"{name} must be the same for all the runs of a sweep")
        self.executions[key] = execution

    def _component(self, kind: str, node: object) -> Any:
        if (key := f"{kind} {node!r}") not in self._components:
            self._components[key] = parse_component(kind, node, self.code_versions)
        return self._components[key]

    def _loss(self, node: Any) -> _Loss:
        if (key := repr(node)) not in self.losses:
            own = isinstance(node, dict) and "_target_" in node
            self.losses[key] = self._own_loss(node) if own else self._builtin_loss(node)
        return self.losses[key]

    def _builtin_loss(self, node: object) -> _Loss:
        entry = MethodEntry.of(loss := self._component("loss", node))
        usual_prior = self._component("prior", {"name": entry.usual_prior})
        return _Loss(loss, entry.takes_alpha, entry.uses_prior, entry.needs_prior, usual_prior)

    def _own_loss(self, node: dict[str, Any]) -> _Loss:
        said = node.get("takes_alpha")
        if not isinstance(said, bool | None):
            raise UserError(f"loss.takes_alpha={said}: must be true or false")
        # Only `false` changes what is trained, so only that is part of a run's name.
        node = {k: v for k, v in node.items() if k != "takes_alpha" or v is False}
        loss = self._component("loss", node)
        if loss.target not in self._own_losses:
            inspect = "mpt_sweep.planning.preflight:loss_traits"
            self._own_losses[loss.target] = processes.call(inspect, loss.target)
        alpha, may_use_prior = self._own_losses[loss.target]
        if alpha == "none" or "alpha" in loss.options or said is False:
            return _Loss(loss, False, may_use_prior)
        if alpha == "unclear" and not said:
            raise UserError(
                f"{loss.target} can take an alpha, which may be its own, as a focal loss's is. "
                "If it is MPT's α, add +loss.takes_alpha=true. If not, add "
                "+loss.takes_alpha=false, or give its value as +loss.alpha=0.25"
            )
        if alpha == "required" and not said:
            note(f"{loss.name} gets MPT's α as its alpha. If that is its own, set +loss.alpha=...")
        return _Loss(loss, True, may_use_prior)
