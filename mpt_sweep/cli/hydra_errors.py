"""Hydra's and OmegaConf's errors, cut down to their cause."""

import re

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from mpt_sweep.errors import UserError, suggestion
from mpt_sweep.specs.requests import DataRequest, Execution
from mpt_sweep.specs.runs import Training

_KEYS = [*Training.model_fields, *DataRequest.model_fields, *Execution.model_fields]
_KEYS += ["detector", "experiment", "model.width", "model.depth", "model.init"]


def explain_hydra(error: HydraException | OmegaConfBaseException) -> UserError:
    text = str(error).strip() or str(error.__cause__)
    first = text.partition("\n")[0]
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return UserError(
            f"there is no {group} named {name}; choose from {', '.join(error.options)}"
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
        hint = suggestion(key, set(_KEYS) - {key})
        if re.match(r"(model|loss|detector|hydra\.launcher\.\w+_parameters)\.", key):
            hint += f" To add a new option, write +{key}=..."
        elif key.startswith("hydra.launcher."):
            hint = " SLURM settings need hydra/launcher=slurm, and --cfg hydra lists them."
        return UserError(f"there is no setting named {key}.{hint}")
    if "Error merging override" in first and error.__context__:
        first += f": {str(error.__context__).partition(chr(10))[0]}"
    return UserError(first)
