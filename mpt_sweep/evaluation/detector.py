"""OOD scores that need more than logits. Higher means in-distribution.

The network runs in float32. What is fitted to its features is worked out in float64, since a
covariance squares their rounding errors.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from mpt_sweep.errors import UserError
from mpt_sweep.evaluation import scores
from mpt_sweep.evaluation.features import Outputs, SplitAtHead, outputs_of
from mpt_sweep.specs.components import Component
from mpt_sweep.specs.runs import ImageSet

# Whole feature maps are large, so a detector that fits on them sees a sample of this many values.
MOST_MAP_VALUES = 2**26
# Training images whose features are held in float64 at once.
_ROWS = 2**14
# Distances between test and training images that are held at once.
_MOST_DISTANCES = 2**25
# Candidates beyond the k nearest, in case float32 puts them in the wrong order.
_SPARE = 16

# The training set as (images, labels), in batches of the given size.
Batches = Callable[[int], Iterable[tuple[Tensor, Tensor]]]
# All that fitting has found.
Fit = dict[str, Tensor]


class Unstorable(UserError):
    """A detector has no fit that could be stored and used again. The message says why."""


class Fits:
    """Where measuring leaves what prediction needs. This one keeps nothing."""

    def fit(self, detector: Component) -> Fit:
        """The fit that was kept for this detector, or else a `UserError` that says why not."""
        raise Unstorable("it was not kept")

    def keep_fit(self, detector: Component, fit: Fit | Unstorable) -> None:
        """Keep a detector's fit, or the reason why it has none."""

    def keep_thresholds(self, tables: dict[str, Tensor]) -> None:
        """Keep these scores' `metrics.threshold_table`, each under its threshold's key."""

    def keep_scores(self, images: ImageSet, columns: dict[str, np.ndarray]) -> None:
        """Keep a value for each image under `label`, `predicted` and the keys of some scores."""


class Detector:
    """A score of a forward pass's outputs, which may first be fitted to the training set's."""

    # Set by a detector that needs features.
    parts: SplitAtHead | None = None
    needs_fit = False
    # Whether the logits that it is given must have a gradient with respect to the images.
    needs_gradient = False
    # Whether it reads the logits of every exit.
    needs_exits = False
    # What it does that an exported file cannot, as the rest of a sentence that it begins.
    why_no_export = ""
    # How many training images are enough.
    most_images: float = math.inf
    _fit: Fit

    def view(self, outputs: Outputs) -> Tensor | None:
        """What `fit` needs of a batch of training images; None to get the images themselves."""
        return outputs.features

    def fit(self, values: Tensor, labels: Tensor, device: torch.device) -> None:
        """Fit to the views of the training images, which are on the host, for use on `device`."""

    def fit_images(self, batches: Batches, size: int, device: torch.device) -> None:
        """Fit to the training images, in batches of at most `size`, if there is no view."""

    def state_dict(self) -> Fit:
        """What fitting has found, or else `Unstorable`."""
        return self._fit

    def load_state_dict(self, fit: Fit, device: torch.device) -> None:
        """Take this in place of fitting, for use on `device`; or raise `Unstorable`."""
        # Laid out as in a file, so that a stored fit repeats a new one's arithmetic.
        self._fit = {name: each.to(device).contiguous() for name, each in fit.items()}

    def __call__(self, outputs: Outputs) -> Tensor:
        """A score for each image."""
        raise NotImplementedError

    def with_quantities(self, outputs: Outputs, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The scores, and by name a value for each image of each of the entry's `quantities`.

        Measuring calls this, and prediction calls `__call__`. OOD images all have the label 0.
        """
        return self(outputs), {}

    def alone(self, model: nn.Module, images: Tensor) -> tuple[Outputs, Tensor]:
        """The outputs to classify by and the scores, where no other score shares the pass."""
        outputs = outputs_for([self], model, images)
        return outputs, self(outputs)


def outputs_for(detectors: Collection[Detector], model: nn.Module, images: Tensor) -> Outputs:
    """One forward pass that gives all that these detectors need."""
    head = next((each.parts.head for each in detectors if each.parts), None)
    exits = any(each.needs_exits for each in detectors)
    if not any(each.needs_gradient for each in detectors):
        return outputs_of(model, images, head, exits=exits)
    with torch.enable_grad():
        return outputs_of(model, images.clone().detach().requires_grad_(), head, exits=exits)


def ascent(score: Callable[[Outputs], Tensor], outputs: Outputs) -> Tensor:
    """The sign of each image's gradient of this score, from outputs that have gradients."""
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(score(outputs).sum(), outputs.images, retain_graph=True)
    return gradient.sign().nan_to_num()


class Odin(Detector):
    """The top class's odds at a temperature, after a step that raises them (Liang, 2018)."""

    def __init__(self, model: nn.Module, temperature: float, eps: float) -> None:
        self._model, self._temperature, self._eps = model, temperature, eps
        self.needs_gradient = eps > 0

    def _odds(self, logits: Tensor) -> Tensor:
        return scores.log_odds(logits.double() / self._temperature)

    def __call__(self, outputs: Outputs) -> Tensor:
        if not self._eps:
            return self._odds(outputs.logits)
        # The odds have the probability's direction of ascent, which they keep near 1.
        direction = ascent(lambda each: self._temperature * self._odds(each.logits), outputs)
        return self._odds(self._model(outputs.images + self._eps * direction))


class _OnFeatures(Detector):
    parts: SplitAtHead
    needs_fit = True

    def __init__(self, model: nn.Module, sample: Tensor) -> None:
        self.parts = SplitAtHead(model, sample)


def _in_float64(values: Tensor) -> Iterator[Tensor]:
    return (block.double() for block in values.split(_ROWS))


def _principal_axes(blocks: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """The eigenvalues, ascending, and the eigenvectors of the rows' summed outer products."""
    values, vectors = torch.linalg.eigh(sum(block.T @ block for block in blocks))
    return values.clamp(min=0), vectors


class Mahalanobis(_OnFeatures):
    """Minus half the squared distance to the nearest class mean, under one scatter (Lee, 2018).

    With `eps`, the image first takes a step of that size which lessens the distance.
    """

    def __init__(self, model: nn.Module, sample: Tensor, eps: float = 0) -> None:
        super().__init__(model, sample)
        self._eps, self.needs_gradient = eps, eps > 0

    def fit(self, values: Tensor, labels: Tensor, device: torch.device) -> None:
        _, groups, counts = labels.unique(return_inverse=True, return_counts=True)
        blocks = groups.split(_ROWS)
        means = torch.zeros(len(counts), values.shape[1], dtype=torch.float64)
        for block, group in zip(_in_float64(values), blocks, strict=True):
            means.index_add_(0, group, block)
        means /= counts[:, None]
        spreads, axes = _principal_axes(
            block - means[group] for block, group in zip(_in_float64(values), blocks, strict=True)
        )
        # pytorch-ood's ridge, unless the features' scale would drown it or be drowned by it.
        largest = spreads[-1].item()
        ridge = min(max(1e-6, 1e-13 * largest), 1e-6 * largest) or 1e-6
        whitening, centre = axes / (spreads + ridge).sqrt(), means.mean(dim=0)
        fit = {"whitening": whitening, "centre": centre, "means": (means - centre) @ whitening}
        self.load_state_dict(fit, device)

    def __call__(self, outputs: Outputs) -> Tensor:
        if not self._eps:
            return self._closeness(outputs.features)
        # Not `features`, which may have been worked out without gradients.
        direction = ascent(lambda each: self._closeness(each.maps.mean(dim=(2, 3))), outputs)
        return self._closeness(self.parts.features(outputs.images + self._eps * direction))

    def _closeness(self, features: Tensor) -> Tensor:
        white = (features.double() - self._fit["centre"]) @ self._fit["whitening"]
        means = self._fit["means"]
        nearest = (means.square().sum(dim=1) - 2 * white @ means.T).argmin(dim=1)
        return -(white - means[nearest]).square().sum(dim=1) / 2


class NearestNeighbours(_OnFeatures):
    """Minus the distance of unit-length features to the k-th nearest training image (Sun, 2022)."""

    def __init__(self, model: nn.Module, sample: Tensor, k: int) -> None:
        super().__init__(model, sample)
        self._k = k

    @staticmethod
    def _unit(features: Tensor) -> Tensor:
        return nn.functional.normalize(features.double(), eps=1e-300)

    def fit(self, values: Tensor, labels: Tensor, device: torch.device) -> None:
        # Centred, so that float32 is spent on what tells images apart.
        centre = sum(self._unit(block).sum(dim=0) for block in values.split(_ROWS)) / len(values)
        bank = torch.cat([self._row(self._unit(block) - centre) for block in values.split(_ROWS)])
        self.load_state_dict({"centre": torch.as_tensor(centre), "bank": bank}, device)

    def load_state_dict(self, fit: Fit, device: torch.device) -> None:
        super().load_state_dict(fit, device)
        self._bank, self._k = self._fit["bank"], min(self._k, len(fit["bank"]))

    @staticmethod
    def _row(points: Tensor) -> Tensor:
        """Each point b as (b, |b|²), whose product with (−2q, 1) is |q − b|² − |q|²."""
        return torch.cat([points, points.square().sum(dim=1, keepdim=True)], dim=1).float()

    def _squared_distance(self, queries: Tensor) -> Tensor:
        """A float32 product finds the candidates, and float64 measures them."""
        columns = nn.functional.pad(-2 * queries, (0, 1), value=1).float().T.contiguous()
        rough, rows = _smallest(self._bank @ columns, self._k + _SPARE)
        exact = (self._bank[rows, :-1] - queries).square().sum(dim=2)
        kth = exact.topk(self._k, dim=0, largest=False).values[-1]
        # In a very tight cluster, rounding may have hidden a nearer image than the k-th found.
        own = queries.square().sum(dim=1)
        hidden = rough.amax(dim=0) + own - 2e-6 * (own + kth)
        (doubtful,) = (hidden < (1 - 1e-4) * kth).nonzero(as_tuple=True)
        if len(doubtful) and len(rows) < len(self._bank):
            blocks = _in_float64(self._bank[:, :-1])
            distances = torch.cat([torch.cdist(block, queries[doubtful]) for block in blocks])
            kth[doubtful] = _smallest(distances, self._k)[0].amax(dim=0).square()
        return kth

    def __call__(self, outputs: Outputs) -> Tensor:
        queries = self._unit(outputs.features) - self._fit["centre"]
        if torch.compiler.is_exporting():  # a graph cannot branch on what float32 finds
            bank = self._bank[:, :-1].double()
            rough = bank.square().sum(dim=1) - 2 * queries @ bank.T
            kth = rough.topk(self._k, dim=1, largest=False).indices[:, -1]
            return -(bank[kth] - queries).square().sum(dim=1).sqrt()
        each = max(len(self._bank), (self._k + _SPARE) * self._bank.shape[1])
        pieces = queries.split(max(1, _MOST_DISTANCES // each))
        return -torch.cat([self._squared_distance(piece) for piece in pieces]).sqrt()


def _smallest(values: Tensor, k: int, group: int = 16) -> tuple[Tensor, Tensor]:
    """Each column's k smallest values and their rows, in any order."""
    groups = len(values) // group
    if groups <= 2 * k:
        return values.topk(min(k, len(values)), dim=0, largest=False, sorted=False)
    # They lie in the k groups with the smallest minima, which are far quicker to find.
    minima = values[: group * groups].unflatten(0, (group, groups)).amin(dim=0)
    best = minima.topk(k, dim=0, largest=False, sorted=False).indices
    members = best + groups * torch.arange(group, device=values.device)[:, None, None]
    rest = torch.arange(group * groups, len(values), device=values.device)
    rows = torch.cat([members.flatten(0, 1), rest[:, None].expand(-1, values.shape[1])])
    found, places = values.gather(0, rows).topk(k, dim=0, largest=False, sorted=False)
    return found, rows.gather(0, places)


def principal_dimensions(asked: int | None, features: int) -> int:
    """ViM's `d`, which is half the features unless it was given."""
    if asked is not None and asked >= features:
        raise UserError(f"detector.d={asked} must be below the model's {features} features")
    return asked or features // 2


class VirtualLogit(_OnFeatures):
    """Energy, less the features' scaled length outside `d` principal dimensions (Wang, 2022)."""

    def __init__(self, model: nn.Module, sample: Tensor, d: int | None) -> None:
        super().__init__(model, sample)
        self._linear = self.parts.weight_and_bias()
        self._d = principal_dimensions(d, self._features(self.parts.sample).shape[1])

    def _features(self, outputs: Outputs) -> Tensor:
        """With the logits appended to them, any head is a linear one."""
        if self._linear:
            return outputs.features
        return torch.cat([outputs.features, outputs.logits.nan_to_num(neginf=0)], dim=1)

    def view(self, outputs: Outputs) -> Tensor:
        return torch.cat([self._features(outputs), outputs.logits.amax(dim=1, keepdim=True)], dim=1)

    def fit(self, values: Tensor, labels: Tensor, device: torch.device) -> None:
        features, top_logits = values[:, :-1], values[:, -1]
        origin = torch.zeros(features.shape[1], dtype=torch.float64)
        if self._linear:
            weight, bias = (each.cpu().double() for each in self._linear)
            origin = -torch.linalg.pinv(weight[bias.isfinite()]) @ bias[bias.isfinite()]
        spreads, axes = _principal_axes(block - origin for block in _in_float64(features))
        # If the principal dimensions held all the training images, only rounding would be left.
        rank = int((spreads > 1e-14 * spreads.sum()).sum())
        residual = axes[:, : len(spreads) - (self._d if self._d < rank else rank // 2)]
        lengths = [((block - origin) @ residual).norm(dim=1) for block in _in_float64(features)]
        scale = top_logits.double().mean() / (torch.cat(lengths).mean().item() or 1)
        self.load_state_dict({"origin": origin, "residual": residual, "scale": scale}, device)

    def __call__(self, outputs: Outputs) -> Tensor:
        centred = self._features(outputs).double() - self._fit["origin"]
        length = (centred @ self._fit["residual"]).square().sum(dim=1).sqrt()
        return scores.energy(outputs.logits) - self._fit["scale"] * length


class Rectified(_OnFeatures):
    """Energy, with the feature maps clipped at a percentile of the training set's (Sun, 2021)."""

    def __init__(self, model: nn.Module, sample: Tensor, percentile: float) -> None:
        super().__init__(model, sample)
        self._percentile = percentile
        self.most_images = math.ceil(MOST_MAP_VALUES / self.parts.sample.maps[0].numel())

    def view(self, outputs: Outputs) -> Tensor:
        return outputs.maps.detach()

    def fit(self, values: Tensor, labels: Tensor, device: torch.device) -> None:
        flat = values.numpy().ravel("K")
        limit = np.quantile(flat, np.float64(self._percentile), overwrite_input=True)
        self.load_state_dict({"limit": torch.tensor(float(limit), dtype=values.dtype)}, device)

    def __call__(self, outputs: Outputs) -> Tensor:
        return scores.energy(self.parts.head_on_maps(outputs.maps.minimum(self._fit["limit"])))
