"""Draws alpha.png: python docs/images/alpha.py"""

from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import torch

from mpt_sweep import losses

# A world of 60 possible images and one class, in which a model is a table of 60 logits.
PLACES = torch.arange(60)
COUNTS = (
    60 * (-(((PLACES - 18) / 6) ** 2)).exp() + 30 * (-(((PLACES - 40) / 7) ** 2)).exp()
).long() + 1
DATA = PLACES.repeat_interleave(COUNTS)


def fitted(loss: Callable[..., torch.Tensor], alpha: float) -> torch.Tensor:
    """The distribution exp f that minimises the loss, with Z over every possible image."""
    table = torch.zeros(len(PLACES), 1, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.Adam([table], 0.05)
    for _ in range(3000):
        optimiser.zero_grad()
        # Z takes in the batch too, so it is swapped for the sum over the table alone.
        batch, labels = table[DATA], torch.zeros_like(DATA)
        swap = ((alpha * table).logsumexp((0, 1)) - (alpha * batch).logsumexp((0, 1))) / alpha
        (loss(batch, labels, alpha) + swap).backward()
        optimiser.step()
    return table.detach()[:, 0].softmax(0)


figure, panels = plt.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")
for panel, loss in zip(panels, (losses.joint_ce, losses.joint_intersection), strict=True):
    panel.bar(PLACES, COUNTS / COUNTS.sum(), width=1, color="0.85", label="training images")
    for alpha, colour in ((1, "#d55e00"), (2, "#0072b2"), (8, "#009e73")):
        panel.plot(fitted(loss, alpha), color=colour, linewidth=2, label=f"α = {alpha}")
    panel.axhline(1 / len(PLACES), color="0.3", linestyle=":", label="the uniform prior")
    panel.set(title=loss.__name__, xlabel="all possible images", ylim=(0, 0.085))
    panel.set(xticks=[], yticks=[], xlim=(-0.5, 59.5))
    panel.spines[["top", "right"]].set_visible(False)
panels[0].set_ylabel("the model's probability")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)
