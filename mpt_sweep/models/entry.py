"""What a built-in network says of itself, for planning, and how it is built."""

from typing import TYPE_CHECKING, ClassVar, Literal, get_args

from mpt_sweep.models import recipes
from mpt_sweep.specs.components import Entry
from mpt_sweep.specs.runs import ImageSet

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mpt_sweep.models.layers import Classifier

# Generalized ODIN's, by the cosine, the inner product and the distance; and the cosine as it was
# published, without the layer norm.
GodinHead = Literal["godin", "godin_inner", "godin_euclidean", "godin_plain"]
Head = Literal["linear", "layer_norm", GodinHead]
GODIN_HEADS = get_args(GodinHead)
# Those that read the features as they are. The others follow a layer norm.
PLAIN_HEADS = ("linear", "godin_plain")
# Those that take the place of the last layer of a user's network.
ADDED_HEADS = ("layer_norm", *GODIN_HEADS)


class Network(Entry):
    """A built-in network."""

    kind = "model"
    package = "mpt_sweep.models.networks"
    # The side of its images where `dataset.size` leaves that open; None keeps the data's own.
    usual_side: ClassVar[int | None] = None
    # Whether it may draw from the global generators in training, as dropout does.
    may_be_random: ClassVar[bool] = False
    # Whether it builds a `WithExits`.
    has_exits: ClassVar[bool] = False

    def build(self, classes: int, size: tuple[int, int]) -> "nn.Module":
        """A new network, initialised from torch's global generator."""
        raise NotImplementedError

    def recipe(self, train: ImageSet, optimizer: str | None) -> recipes.Recipe:
        """The settings that `auto` stands for. `optimizer` is the user's choice, if any."""
        return recipes.from_scratch(train, optimizer)

    def lr_shares(self, network: "nn.Module") -> dict["Tensor", float]:
        """Those weights of a network that it built which learn at only a share of the rate."""
        return {}

    def own_name(self, name: str) -> str:
        """What it calls the tensor that has this name in the library that it comes from."""
        return name

    def forward_flops(self, images: ImageSet) -> float:
        """The arithmetic of a forward pass over one of these images."""
        raise NotImplementedError

    def activations(self, images: ImageSet) -> float:
        """About how many values a training step keeps for one of these images."""
        raise NotImplementedError

    def check_fits(self, images: ImageSet) -> None:
        """Refuse images that the network cannot take."""


class NetworkWithHead(Network):
    """A network that ends in a vector of features, and so can take any of the heads."""

    head: Head = "layer_norm"

    def parts(self, classes: int, size: tuple[int, int]) -> tuple["nn.Module", "nn.Linear"]:
        """The backbone, and a linear layer from its features to the logits."""
        raise NotImplementedError

    def build(self, classes: int, size: tuple[int, int]) -> "Classifier":
        from mpt_sweep.models.heads import with_head

        return with_head(*self.parts(classes, size), self.head)
