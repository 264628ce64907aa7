"""Finds the controls for α: like runs at α = 1 and a smaller learning rate.

Nothing stored marks a control, so runs that were asked for in any way can serve as one.
"""

from collections.abc import Sequence

import pandas as pd

from mpt_sweep.report.labels import group_numbers
from mpt_sweep.specs.components import MPT_LOSSES
from mpt_sweep.specs.runs import AXES

# A rate such as 0.01 / 3 is typed with a few digits.
_TOLERANCE = 0.01


def control_of(runs: pd.DataFrame, settings: Sequence[str]) -> pd.Series:
    """For each run at α > 1 that has one, the index of its twin at α = 1 and the rate lr / α."""
    runs = runs[runs["loss"].isin(MPT_LOSSES)]
    twins = group_numbers(runs, [key for key in settings if key not in ("alpha", "lr")])
    frame = runs[["alpha", "lr"]].assign(twins=twins).reset_index(names="at")
    pairs = frame[frame["alpha"] > 1].merge(
        frame[frame["alpha"] == 1], on="twins", suffixes=("", "_control")
    )
    pairs["error"] = (pairs["lr_control"] * pairs["alpha"] / pairs["lr"] - 1).abs()
    pairs = pairs[(pairs["error"] < _TOLERANCE) & (pairs["lr_control"] < pairs["lr"])]
    return pairs.sort_values("error").drop_duplicates("at").set_index("at")["at_control"]


def only_controls(runs: pd.DataFrame, training: Sequence[str]) -> pd.Series:
    """Whether each run is a control and no part of a grid of its own.

    That is so if its recipe was run at a larger rate with α > 1, and at its own rate only with the
    paper's losses at α = 1.
    """
    shared = [key for key in training if key not in (*AXES, "lr") and not key.startswith("loss.")]
    recipe = group_numbers(runs, ["dataset", *shared])
    is_mpt, lr = runs["loss"].isin(MPT_LOSSES), runs["lr"]
    plain = (is_mpt & (runs["alpha"] == 1)).groupby([recipe, lr]).transform("all")
    largest = lr.where(is_mpt & (runs["alpha"] > 1)).groupby(recipe).transform("max")
    return plain & (lr < largest)
