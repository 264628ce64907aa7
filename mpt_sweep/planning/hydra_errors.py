"""Hydra's and OmegaConf's errors, cut down to their cause."""

import re

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from mpt_sweep.errors import UserError, suggestion
from mpt_sweep.planning.components import KINDS
from mpt_sweep.planning.points import SETTINGS

_KEYS = [*SETTINGS, "experiment", "model.width", "model.depth", "model.init"]


def explain_hydra(error: HydraException | OmegaConfBaseException) -> UserError:
    """The error in a line or two, with what to write instead where that is known."""
    text = str(error).strip() or str(error.__cause__)
    first = text.partition("\n")[0]
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return UserError(
            f"there is no {group} named {name} (a file {name}.yaml); "
            f"choose from {', '.join(error.options)}"
        )
    if isinstance(error, OverrideParseException):
        return UserError(
            f"cannot parse {error.override}: {first}\n"
            "Write key=value, and quote a value with special characters twice: \"key='a (b)'\""
        )
    if isinstance(error, MissingMandatoryValue):
        return UserError(f"{error.full_key} must be given")
    if unknown := re.match(r"Could not override '([^']+)'\.$", first):
        key = unknown[1]
        hint = "" if key in _KEYS else suggestion(key, _KEYS)
        if (group := key.partition(".")[0]) in KINDS and "." in key:
            return UserError(
                f"{key} is not an option of every chosen {group}.{hint}\nSweep such a {group} in "
                "a command of its own, with the same out_dir. "
                f"For your own _target_, write +{key}=..."
            )
        if key == "method":
            hint = " A method is chosen as loss=custom loss._target_=..."
        elif "_parameters." in key:
            hint = f" To add an option, write +{key}=..."
        elif key.startswith("hydra.launcher."):
            hint = " SLURM settings need hydra/launcher=slurm, and --cfg hydra lists them."
        return UserError(f"there is no setting named {key}.{hint}")
    if again := re.match(r"Multiple values for (\S+)\.", first):
        return UserError(
            f"{again[1]} is chosen twice: write it without +, or under defaults as an override"
        )
    if "Error merging override" in first and error.__context__:
        first += f": {str(error.__context__).partition(chr(10))[0]}"
    return UserError(first)
