"""The conditions of `--where`."""

import operator
import re
from collections.abc import Sequence

import pandas as pd

from mpt_sweep.errors import UserError, suggestion
from mpt_sweep.specs.runs import as_text
from mpt_sweep.terminal import listed

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


def matching(runs: pd.DataFrame, conditions: Sequence[str]) -> pd.DataFrame:
    """The rows that meet every condition. A condition that leaves none is refused."""
    for condition in conditions:
        runs = _filtered(runs, condition)
    return runs


def _filtered(runs: pd.DataFrame, condition: str) -> pd.DataFrame:
    parsed = re.fullmatch(r"\s*([^<>=!]+?)\s*(>=|<=|!=|==|=|>|<)\s*(.*?)\s*", condition)
    if not parsed:
        raise UserError(f"--where {condition}: write it like 'alpha>2' or dataset=cifar10,mnist")
    key, sign, text = parsed.groups()
    if key not in runs:
        raise UserError(f"--where {condition}: no column is named {key}.{suggestion(key, runs)}")
    try:
        kept = runs[_matches(runs[key], sign, text)]
    except ValueError:
        raise UserError(f"--where {condition}: {key} and {text} are not both numbers") from None
    if kept.empty:
        present = listed([as_text(value) for value in runs[key].unique()])
        raise UserError(f"no run is left after --where {condition}; {key} is {present}")
    return kept


def _matches(column: pd.Series, sign: str, text: str) -> pd.Series:
    if sign in _COMPARISONS:
        return _COMPARISONS[sign](column.map(as_text).astype(float), float(text))
    words = [word.strip() for word in text.split(",")]
    if column.name == "detectors":
        equal = column.map(lambda names: not set(words).isdisjoint(names))
    elif pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        equal = column.isin([float(word) for word in words])
    else:
        words += [word.title() for word in words if word in ("true", "false")]
        equal = column.map(as_text).isin([text, *words])
    return ~equal if sign == "!=" else equal
