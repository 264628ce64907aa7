"""Any of timm's networks with its published weights, fine-tuned or frozen."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from mpt_sweep.errors import UserError
from mpt_sweep.models import recipes
from mpt_sweep.models.entry import PLAIN_HEADS, Head, Network
from mpt_sweep.specs.base import Line, Real
from mpt_sweep.specs.runs import OUTLIER_PRIOR, UNIFORM_PRIOR, ImageSet, Training

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mpt_sweep.models.layers import Classifier

# Where the backbone lies in the network, and so how the names of its weights begin.
ENCODER = "backbone.0"
# How many prior images a frozen backbone's features are kept of. Those of noise vary little.
PRIOR_IMAGES = 1024


class Pretrained(Network):
    """A timm backbone behind its own normalisation, under a new last layer."""

    name = "pretrained"
    always_hashed = ("backbone", "frozen", "head")
    usual_side = 224
    may_be_random = True
    measured = ("features", "flops", "values")

    # As typed, a name or a folder. Once its weights are fetched, timm's name for them.
    backbone: Line = "resnet18.a1_in1k"
    frozen: bool = False
    # The share of `lr` at which the backbone learns. None leaves it to the recipe.
    backbone_lr: Annotated[Real, Field(gt=0, le=1)] | None = None
    head: Head = "layer_norm"

    # The rest is filled in by fetching. Until then, the costs are a ResNet-50's.
    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]*$")] = ""
    arguments: dict[str, Any] = Field(default_factory=dict)
    features: int = 2048
    flops: float = 1.6e5  # for each pixel
    values: float = 700  # likewise

    def build(self, classes: int, size: tuple[int, int]) -> "Classifier":
        from mpt_sweep.models.encoder import Encoder

        # First, so that the last layer starts the same with and without the backbone.
        network = self.on_features(classes)
        network.set_submodule(ENCODER, Encoder(self.backbone, self.arguments, self.frozen))
        return network

    def on_features(self, classes: int) -> "Classifier":
        """The network without its backbone, for inputs that are that backbone's features."""
        from torch import nn

        from mpt_sweep.models.heads import with_head

        # Under every head, the place of the backbone is then `ENCODER`.
        stand_in = nn.Sequential(nn.Flatten()) if self.head in PLAIN_HEADS else nn.Flatten()
        return with_head(stand_in, nn.Linear(self.features, classes), self.head)

    def recipe(self, train: ImageSet, optimizer: str | None) -> recipes.Recipe:
        return (recipes.on_frozen if self.frozen else recipes.fine_tuning)(train, optimizer)

    def lr_shares(self, network: "nn.Module") -> dict["Tensor", float]:
        if self.backbone_lr is None:
            return {}
        return dict.fromkeys(network.get_submodule(ENCODER).parameters(), self.backbone_lr)

    def forward_flops(self, images: ImageSet) -> float:
        return self.flops * images.height * images.width

    def activations(self, images: ImageSet) -> float:
        return self.values * images.height * images.width

    def check_fits(self, images: ImageSet) -> None:
        if (fixed := tuple(self.arguments.get("img_size", images.size))) != images.size:
            raise UserError(
                f"{self.backbone} takes only the training size, {fixed[0]}×{fixed[1]}, but "
                f"{images.name} images are {images.height}×{images.width}; "
                "use ood_fit=resize or pad"
            )


def pretrained_entry(settings: Training) -> Pretrained | None:
    """The run's network, if it is pretrained."""
    is_pretrained = settings.model.target is None and settings.model.name == Pretrained.name
    return Pretrained.of(settings.model) if is_pretrained else None


def frozen_backbone(settings: Training) -> Pretrained | None:
    """The run's network, if its backbone has the published weights from start to end."""
    entry, start = pretrained_entry(settings), settings.weights
    is_kept = entry and entry.frozen and (start is None or start.backbone == entry.fingerprint)
    return entry if is_kept else None


def may_share_features(settings: Training) -> bool:
    """Whether the backbone is frozen, and sees the same images in every epoch and run."""
    varies = settings.crop or settings.flip or settings.input_noise
    stored_prior = settings.prior == UNIFORM_PRIOR or settings.prior.name == OUTLIER_PRIOR
    return bool(frozen_backbone(settings) and not varies and stored_prior)
