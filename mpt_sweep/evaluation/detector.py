"""pytorch-ood's detectors, fed from passes that they share. Their sign is turned to ours."""

from collections.abc import Iterable
from typing import Any

import torch
from pytorch_ood import api, detector
from torch import Tensor, nn

from mpt_sweep.errors import UserError
from mpt_sweep.evaluation.entry import DetectorEntry
from mpt_sweep.evaluation.features import Outputs, SplitAtHead
from mpt_sweep.specs import targets
from mpt_sweep.specs.components import Component

# Whole feature maps are large, so a detector that fits on them sees a sample of this many values.
_MAX_FITTED_VALUES = 2**26

_NEED_FEATURES = {"encoder", "backbone", "head", "w", "b"}


class Detector:
    """Builds a detector by giving it whichever of the model's parts its constructor names."""

    def __init__(self, spec: Component, model: nn.Module, sample: Tensor, classes: int) -> None:
        kind = targets.resolve(spec.target) if spec.target else DetectorEntry.of(spec).constructor()
        offered = dict.fromkeys({*_NEED_FEATURES, "model", "num_classes"} - spec.options.keys())
        wanted = set(targets.wanted(kind, **offered))
        self.parts = SplitAtHead(model, sample) if wanted & _NEED_FEATURES else None
        self._name, self._append_logits = spec.name, False
        given = {"model": model, "num_classes": classes}
        options = dict(spec.options)
        if self.parts:
            given |= self._inner_parts(self.parts, wanted, kind is detector.ViM, sample)
        if kind is detector.ViM:
            options["d"] = self._principal_dimensions(options.get("d"), given["w"])
        self._inner = kind(**{name: given[name] for name in wanted & given.keys()} | options)
        if not isinstance(self._inner, api.Detector):
            raise UserError(f"{spec.target} is not a pytorch_ood.api.Detector")
        for part in (self._inner, *vars(self._inner).values()):
            if isinstance(part, api.Detector):  # .to() misses a detector inside another
                part.to(sample.device)
        self._gathered: list[tuple[Tensor, Tensor]] = []
        self._gathered_values = 0

    def _inner_parts(
        self, parts: SplitAtHead, wanted: set[str], is_vim: bool, sample: Tensor
    ) -> dict[str, Any]:
        given: dict[str, Any] = {"encoder": parts.features, "backbone": parts.maps}
        if "backbone" in wanted:
            return given | {"head": parts.head_on_maps}
        if isinstance(head := parts.head, nn.Linear):
            bias = head.weight.new_zeros(head.out_features) if head.bias is None else head.bias
            return given | {"head": head, "w": head.weight, "b": bias}
        if is_vim:
            # ViM recomputes the logits as wz + b. With the logits appended to z, w = [0 I] does.
            self._append_logits = True
            outputs = parts(sample)
            features, classes = outputs.features.shape[1], outputs.logits.shape[1]
            select = torch.eye(features + classes, device=sample.device)[features:]
            return given | {"w": select, "b": select.new_zeros(classes)}
        if wanted & {"head", "w", "b"}:
            raise UserError(f"detector {self._name} needs a model that ends in an nn.Linear")
        return given

    @staticmethod
    def _principal_dimensions(asked: int | None, weight: Any) -> int:
        features = weight.shape[1]
        if asked is not None and asked >= features:
            raise UserError(f"detector.d={asked} must be below the model's {features} features")
        return asked or features // 2

    def _view(self, outputs: Outputs) -> tuple[str, Tensor] | None:
        """Which of pytorch-ood's shortcuts applies, and what it takes."""
        if isinstance(self._inner, api.LogitsDetector):
            return "logits", outputs.logits
        if self.parts and isinstance(self._inner, api.FeaturesDetector):
            extra = [outputs.logits] if self._append_logits else []
            return "features", torch.cat([outputs.features, *extra], dim=1)
        if self.parts and isinstance(self._inner, api.FeatureMapsDetector):
            return "feature_maps", outputs.maps
        return None

    @property
    def needs_fit(self) -> bool:
        return self._inner.requires_fit

    def gather(self, outputs: Outputs, labels: Tensor) -> None:
        """Take in one batch of training images, which arrive in a shuffled order."""
        if view := self._view(outputs):
            self._shortcut, values = view
            if self._shortcut != "feature_maps" or self._gathered_values < _MAX_FITTED_VALUES:
                self._gathered.append((values.cpu(), labels.cpu()))
                self._gathered_values += values.numel()

    def fit(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """From what was gathered or, for a detector without a shortcut, from `batches`."""
        if self._gathered:
            values, labels = map(torch.cat, zip(*self._gathered, strict=True))
            self._gathered = []
            getattr(self._inner, f"fit_{self._shortcut}")(values, labels)
        else:
            self._inner.fit(batches)

    def __call__(self, outputs: Outputs) -> Tensor:
        view = self._view(outputs)
        if view is None:
            return -self._inner.predict(outputs.images).detach()
        return -getattr(self._inner, f"predict_{view[0]}")(view[1]).detach()
