"""Any pytorch-ood detector, fed from the passes that all scores share, with its sign turned."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_ood import api, detector
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mpt_sweep import streams
from mpt_sweep.errors import UserError, summary
from mpt_sweep.evaluation.batching import halving, is_out_of_memory
from mpt_sweep.evaluation.detector import (
    MOST_MAP_VALUES,
    Batches,
    Detector,
    Fit,
    Unstorable,
    outputs_for,
    principal_dimensions,
)
from mpt_sweep.evaluation.features import Outputs, SplitAtHead
from mpt_sweep.evaluation.plain_state import NotPlain, PlainState
from mpt_sweep.specs import targets
from mpt_sweep.specs.components import Component

_NEED_FEATURES = {"encoder", "backbone", "head", "w", "b"}
# They use labels only to group the images, and need them to have no gaps.
_GAUSSIANS = (detector.Mahalanobis, detector.MahalanobisODIN)
_ON_VECTORS = (api.LogitsDetector, api.FeaturesDetector, detector.MahalanobisODIN)


class _FloatIsDouble(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (Tensor.double if func is Tensor.float else func)(*args, **kwargs or {})


class LibraryDetector(Detector):
    """Builds a detector by giving it whichever of the model's parts its constructor names.

    The library's own detectors on logits or features are run in float64. A user's class is not,
    since it may hold float32 tensors.
    """

    def __init__(self, spec: Component, model: nn.Module, sample: Tensor, classes: int) -> None:
        kind: Any = targets.resolve(str(spec.target))
        offered = dict.fromkeys({*_NEED_FEATURES, "model", "num_classes"} - spec.options.keys())
        wanted = set(targets.wanted(kind, **offered))
        self.parts = SplitAtHead(model, sample) if wanted & _NEED_FEATURES else None
        self._name, self._classes, self._append_logits = spec.name, classes, False
        from_library = isinstance(kind, type) and kind.__module__.startswith("pytorch_ood.")
        self._precise = from_library and issubclass(kind, _ON_VECTORS)
        given: dict[str, Any] = {"model": model, "num_classes": classes}
        options = dict(spec.options)
        if kind is detector.ODIN:
            given["model"] = lambda images: model(images).double()
        if self.parts:
            given |= self._inner_parts(self.parts, wanted, kind is detector.ViM)
        if kind is detector.ViM:
            options["d"] = principal_dimensions(options.get("d"), given["w"].shape[1])
        with self._precision():
            self._inner = kind(**{name: given[name] for name in wanted & given.keys()} | options)
        if not isinstance(self._inner, api.Detector):
            raise UserError(f"{spec.target} is not a pytorch_ood.api.Detector")
        self._move(sample.device)
        self._model, self._sample, self._from_library = model, sample, from_library
        self._state = PlainState(self._inner, model) if self._inner.requires_fit else None
        self.needs_fit, self._shortcut = self._inner.requires_fit, self._find_shortcut()
        if self.parts and self._shortcut == "feature_maps":
            self.most_images = math.ceil(MOST_MAP_VALUES / self.parts.sample.maps[0].numel())

    def _inner_parts(self, parts: SplitAtHead, wanted: set[str], is_vim: bool) -> dict[str, Any]:
        given: dict[str, Any] = {"backbone": parts.maps}
        given["encoder"] = lambda images: self._cast(parts.features(images))
        if "backbone" in wanted:
            return given | {"head": parts.head_on_maps}
        if linear := parts.weight_and_bias():
            head = copy.deepcopy(parts.head).double() if self._precise else parts.head
            return given | {"head": head, "w": self._cast(linear[0]), "b": self._cast(linear[1])}
        if is_vim:
            # ViM recomputes the logits as wz + b. With the logits appended to z, w = [0 I] does.
            self._append_logits, features = True, parts.sample.features
            size = features.shape[1] + self._classes
            select = torch.eye(size, device=features.device)[features.shape[1] :]
            return given | {"w": select, "b": select.new_zeros(self._classes)}
        if wanted & {"head", "w", "b"}:
            raise UserError(f"detector {self._name} needs a model that ends in an nn.Linear")
        return given

    def _find_shortcut(self) -> str | None:
        """What the detector can be given in place of images, in its methods' words."""
        if isinstance(self._inner, api.LogitsDetector):
            return "logits"
        if self.parts and isinstance(self._inner, api.FeatureMapsDetector):
            return "feature_maps"
        on_features = isinstance(self._inner, api.FeaturesDetector) or self._precise
        return "features" if self.parts and on_features else None

    def _cast(self, values: Tensor) -> Tensor:
        return values.double() if self._precise else values

    @contextmanager
    def _precision(self) -> Iterator[None]:
        """The library makes tensors of the default type, and calls .float() on what it is given."""
        if not self._precise:
            yield
            return
        before = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with _FloatIsDouble():
                yield
        finally:
            torch.set_default_dtype(before)

    def _move(self, device: torch.device) -> None:
        for part in (self._inner, *vars(self._inner).values()):
            if isinstance(part, api.Detector):  # .to() misses a detector inside another
                part.to(device)

    def view(self, outputs: Outputs) -> Tensor | None:
        if self._append_logits:
            return torch.cat([outputs.features, outputs.logits.nan_to_num(neginf=0)], dim=1)
        names = {"logits": "logits", "features": "features", "feature_maps": "maps"}
        return getattr(outputs, names[self._shortcut]).detach() if self._shortcut else None

    def fit(self, values: Tensor, labels: Tensor, device: torch.device) -> None:
        present, groups = labels.unique(return_inverse=True)
        if isinstance(self._inner, _GAUSSIANS):
            labels = groups
        elif isinstance(self._inner, detector.SHE) and len(present) < self._classes:
            raise UserError(f"detector {self._name} needs a training image of every class")
        for place in (device, torch.device("cpu")):
            try:
                self._move(place)
                with self._precision():
                    getattr(self._inner, f"fit_{self._shortcut}")(self._cast(values), labels)
                break
            except Exception as error:
                if not is_out_of_memory(error) or place.type == "cpu":
                    raise
        # Some leave what they fitted on the host.
        self._move(device)

    def fit_images(self, batches: Batches, size: int, device: torch.device) -> None:
        halving(lambda smaller: self._inner.fit(batches(smaller)), size)
        self._move(device)

    def state_dict(self) -> Fit:
        assert self._state
        try:
            return self._state.state_dict() | self._trial_scores()
        except NotPlain as error:
            raise Unstorable(str(error)) from None
        except Exception as error:  # a user's class that cannot be stored is still measured
            raise Unstorable(f"its state cannot be taken: {summary(error)}") from None

    def load_state_dict(self, fit: Fit, device: torch.device) -> None:
        assert self._state
        try:
            self._state.load_state_dict(fit)
            self._move(device)
            found = self._trial_scores()
        except Exception as error:  # a user's class can fail in any way without its state
            raise Unstorable(f"its attributes do not restore it: {summary(error)}") from None
        for name in found.keys() & fit.keys():
            # Loosely, since it may have been fitted on another device.
            slack = 0.02 * fit[name].nan_to_num(0, 0, 0).abs().max().item()
            if not torch.allclose(found[name], fit[name], atol=slack, equal_nan=True):
                raise Unstorable("with its attributes restored, it gives other scores")

    @torch.no_grad()
    def _trial_scores(self) -> Fit:
        """Of a user's class on noise. They show if it keeps a part of its fit somewhere else."""
        if self._from_library:
            return {}
        shape, device = (4, *self._sample.shape[1:]), self._sample.device
        with streams.seeded(streams.torch_seed("detector")):
            images = (2 * torch.rand(shape) - 1).to(device, self._sample.dtype)
            found = self(outputs_for([self], self._model, images))
        self._model.eval()
        return {f"scores of noise {shape}": found.double().cpu()}

    def __call__(self, outputs: Outputs) -> Tensor:
        predict = getattr(self._inner, f"predict_{self._shortcut}", None)
        if predict is None or (values := self.view(outputs)) is None:
            with torch.enable_grad():
                return -self._inner.predict(outputs.images.detach().clone()).detach()
        # scikit-learn refuses a whole batch for one NaN. These images' scores are not used.
        values = values.where(outputs.sound.view(-1, *[1] * (values.dim() - 1)), 0)
        with self._precision(), torch.enable_grad():
            return -predict(self._cast(values).detach()).detach()
