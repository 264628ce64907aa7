"""Models, losses and detectors: built in and chosen by name, or the user's by `_target_`."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from mpt_sweep.errors import UserError, explain, suggestion
from mpt_sweep.specs import user_code
from mpt_sweep.specs.base import Integer, Line, Real, Spec, digest


class Component(Spec):
    always_hashed = ("options", "target", "code")

    name: Line
    options: dict[str, Any] = Field(default_factory=dict)
    target: str | None = None
    # A hash of the user's source, so that edited code is never taken for what was run.
    code: str | None = None

    @cached_property
    def key(self) -> str:
        if self.target is None and not self.options:
            return self.name
        return f"{self.name}-{digest(self.model_dump(), 8)}"

    def details(self) -> dict[str, Any]:
        """All but the name that tells this from another."""
        return self.options | ({"_target_": self.target, "code": self.code} if self.target else {})

    def is_revision_of(self, other: "Component") -> bool:
        same = (self.name, self.target, self.options) == (other.name, other.target, other.options)
        return same and self.code != other.code

    def is_builtin(self, *names: str) -> bool:
        return self.target is None and self.name in names


class _CReLU(Spec):
    depth: Annotated[Integer, Field(ge=2, le=200)] = 12
    width: Annotated[Integer, Field(ge=1, le=2048)] = 64
    init: Literal["default", "he"] = "default"


class _WideResNet(Spec):
    width: Annotated[Integer, Field(ge=1, le=32)] = 2


class _LabelSmoothing(Spec):
    smoothing: Annotated[Real, Field(ge=0, lt=1)] = 0.1


class _LogitNorm(Spec):
    temperature: Annotated[Real, Field(gt=0)] = 0.04


class _Odin(Spec):
    temperature: Annotated[Real, Field(gt=0)] = 1000
    eps: Annotated[Real, Field(ge=0)] = 0.0028


class _Knn(Spec):
    k: Annotated[Integer, Field(ge=1)] = 50


class _Vim(Spec):
    d: Annotated[Integer, Field(ge=1)] | None = None


class _React(Spec):
    percentile: Annotated[Real, Field(gt=0, le=1)] = 0.9


JOINT_LOSSES = ("joint_ce", "joint_intersection")
MPT_LOSSES = ("conditional_ce", *JOINT_LOSSES)
BASELINE_LOSSES = ("label_smoothing", "logit_norm")
LOGIT_SCORES = ("softmax", "energy", "max_energy")

_OPTIONS: dict[str, dict[str, type[Spec]]] = {
    "model": {"crelu": _CReLU, "resnet18": Spec, "wrn40": _WideResNet},
    "loss": dict.fromkeys(MPT_LOSSES, Spec)
    | {"label_smoothing": _LabelSmoothing, "logit_norm": _LogitNorm},
    "detector": dict.fromkeys(("none", "mahalanobis", *LOGIT_SCORES), Spec)
    | {"odin": _Odin, "knn": _Knn, "vim": _Vim, "react": _React},
}


# They steer hydra.utils.instantiate, which is not used: targets get plain keyword arguments.
_HYDRA_SWITCHES = ("_partial_", "_convert_", "_recursive_")


def parse_component(kind: str, node: object) -> Component:
    """Validate the `model`, `loss` or `detector` node of a config, filling in defaults."""
    if not isinstance(node, dict):
        raise UserError(f"{kind}: {node} is not a group; choose it under defaults or as {kind}=...")
    options = {key: value for key, value in node.items() if key not in _HYDRA_SWITCHES}
    name, target = options.pop("name", None), options.pop("_target_", None)
    builtin = _OPTIONS[kind]
    try:
        if target is None:
            if name not in builtin:
                raise UserError(f"there is no {kind} named {name}.{suggestion(str(name), builtin)}")
            return Component(name=name, options=builtin[name](**options).model_dump())
        if "'_target_':" in repr(options):
            raise UserError(f"{kind}: a _target_ inside another is not supported; write a function")
        name = name or str(target).rpartition(".")[2]
        if name in builtin:
            raise UserError(
                f"{target} cannot share the built-in name {name}: "
                f"use {kind}=custom {kind}._target_={target} {kind}.name=my_{name}"
            )
        code = user_code.source_digest(str(target))
        return Component(name=name, options=options, target=str(target), code=code)
    except ValidationError as error:
        raise UserError(explain(error, f"{kind}.")) from None
