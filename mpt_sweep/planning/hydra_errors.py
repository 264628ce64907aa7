"""Hydra's and OmegaConf's errors, cut down to their cause."""

import re
from collections.abc import Sequence

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from mpt_sweep.errors import UserError, suggestion
from mpt_sweep.planning.components import KINDS
from mpt_sweep.planning.points import SETTINGS
from mpt_sweep.training.entry import PriorEntry

_KEYS = [*SETTINGS, "experiment", "model.width", "model.depth", "model.init"]
# What to use in place of Hydra's plugins, by kind, and the choices that there are.
_INSTEAD = {
    "sweeper": "A sweep is a grid: give lists or ranges, as in lr=0.003,0.01,0.03 validation=0.1, "
    "and choose with the best command.",
    "launcher": "Choose local or slurm; hydra/launcher=slurm submits through submitit.",
}
_SUPPORTED = {"sweeper": ("basic",), "launcher": ("local", "slurm", "basic")}


def unsupported(kind: str, choice: str) -> UserError:
    """The refusal of a sweeper or launcher, with what to use instead."""
    return UserError(f"hydra/{kind}={choice} is not supported. {_INSTEAD[kind]}")


def refuse_plugins(arguments: Sequence[str]) -> None:
    """Refuse another sweeper before Hydra can complain of its options, or ignore it."""
    for argument in arguments:
        found = re.fullmatch(r"\+*hydra([/.])(sweeper|launcher)(\._target_)?=(.*)", argument)
        if not found or found[4].startswith("{"):
            continue
        sign, kind, target, choice = found.groups()
        is_ours = choice in _SUPPORTED[kind]
        if sign == "." and is_ours:
            raise UserError(f"write hydra/{kind}={choice}, with a slash")
        # A launcher of another name may be the user's own file of SLURM settings.
        if not is_ours and (kind == "sweeper" or sign == "." or target or choice == "null"):
            raise unsupported(kind, choice)


def explain_hydra(error: HydraException | OmegaConfBaseException) -> UserError:
    """The error in a line or two, with what to write instead where that is known."""
    text = str(error).strip() or str(error.__cause__)
    first = text.partition("\n")[0]
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        if plugin := re.match(r"hydra/(sweeper|launcher)$", group):
            return unsupported(plugin[1], name)
        return UserError(
            f"there is no {group} named {name} (a file {name}.yaml); "
            f"choose from {', '.join(error.options)}"
            + f". For real outliers, choose set, with prior: {{images: {name}}}"
            * (group == "prior")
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
        group, _, option = key.partition(".")
        hint = "" if key in _KEYS else suggestion(key, [each for each in _KEYS if each != group])
        priors = PriorEntry.builtins() if group == PriorEntry.kind else {}
        if having := [name for name, entry in priors.items() if option in entry.model_fields]:
            return UserError(f"{key} needs prior={having[0]}, by that name and with no other prior")
        if group in KINDS and option:
            return UserError(
                f"{key} is not an option of every chosen {group}.{hint}\nSweep such a {group} in "
                "a command of its own, with the same out_dir. "
                f"For your own _target_, write +{key}=..."
            )
        if key == "method":
            hint = " A method is chosen as loss=custom loss._target_=..."
        elif "_parameters." in key:
            hint = f" To add an option, write +{key}=..."
        elif key.startswith("hydra.sweeper."):
            hint = f" {_INSTEAD['sweeper']}"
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
