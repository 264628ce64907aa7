"""A config's model, loss, prior, detector and measurement, as validated components."""

from collections.abc import Callable
from functools import cached_property

from pydantic import ValidationError

from mpt_sweep import processes
from mpt_sweep.errors import UserError, explain
from mpt_sweep.evaluation.entry import DetectorEntry
from mpt_sweep.evaluation.measurement_entry import MeasurementEntry
from mpt_sweep.models.entry import Network
from mpt_sweep.specs.components import LOGIT_SCORES, Component, Entry
from mpt_sweep.specs.evaluations import ChosenMeasurement, current_revision, is_reserved_column
from mpt_sweep.specs.requests import Execution
from mpt_sweep.specs.user_code import source_of
from mpt_sweep.store.reading import exists
from mpt_sweep.store.same_code import code_in_effect, declare_same
from mpt_sweep.store.survey import survey
from mpt_sweep.terminal import listed, note, plural
from mpt_sweep.training.entry import MethodEntry, PriorEntry

KINDS = ("model", "loss", "prior", "detector", "measurement")
_ENTRIES: dict[str, type[Entry]] = {
    each.kind: each for each in (Network, MethodEntry, PriorEntry, DetectorEntry, MeasurementEntry)
}
# Choices that add nothing to what every run gets.
NOTHING_MORE = {"detector": ("none", *LOGIT_SCORES), "measurement": ("none",), "prior": ("auto",)}
# They steer hydra.utils.instantiate, which is not used: targets get plain keyword arguments.
_HYDRA_SWITCHES = ("_partial_", "_convert_", "_recursive_")


def parse_component(
    kind: str, node: object, code_of: Callable[[str], str | None] | None = None
) -> Component:
    """Validate a config's node, filling in defaults. `code_of` gives the hash of a `_target_`."""
    found = _parse(kind, node, code_of)
    if kind == "detector":
        return Component(**found.model_dump() | {"revision": current_revision(found)})
    return _with_scale(found) if kind == "measurement" and found.target else found


def _with_scale(component: Component) -> ChosenMeasurement:
    if is_reserved_column(component.name):
        raise UserError(f"runs.csv has a column {component.name} already; set measurement.name")
    scale = processes.call("mpt_sweep.planning.preflight:measurement_scale", component)
    try:
        return ChosenMeasurement(
            **{k: getattr(component, k) for k in Component.model_fields} | scale
        )
    except ValidationError as error:
        raise UserError(explain(error, f"{component.target}.")) from None


def _parse(kind: str, node: object, code_of: Callable[[str], str | None] | None) -> Component:
    if not isinstance(node, dict):
        raise UserError(f"{kind}: {node} is not a group; choose it under defaults or as {kind}=...")
    options = {key: value for key, value in node.items() if key not in _HYDRA_SWITCHES}
    name, target = options.pop("name", None), options.pop("_target_", None)
    if kind == "model" and target and options.get("head", "") is None:
        del options["head"]
    entries, reserved = _ENTRIES[kind], NOTHING_MORE.get(kind, ())
    try:
        if target is None and name in reserved and not options:
            return Component(name=name)
        if target is None:
            if name in reserved or name is None:
                raise UserError(f"{kind} {name} needs a _target_: see conf/{kind}/custom.yaml")
            return entries.named(str(name))(**options).component()
        if "'_target_':" in repr(options):
            raise UserError(f"{kind}: a _target_ inside another is not supported; write a function")
        name = name or str(target).rpartition(".")[2]
        if name in reserved or name in entries.builtins():
            raise UserError(
                f"{target} cannot share the built-in name {name}: "
                f"use {kind}=custom {kind}._target_={target} {kind}.name=my_{name}"
            )
        code = code_of(str(target)) if code_of else source_of(str(target)).hash
        return Component(name=name, options=options, target=str(target), code=code)
    except ValidationError as error:
        raise UserError(explain(error, f"{kind}.")) from None


class CodeVersions:
    """Decides which stored version of the user's code, if any, its present state counts as."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._decided: dict[str, str | None] = {}

    @cached_property
    def _stored(self) -> dict[str, dict[str | None, int]]:
        """By target, how many runs have something to keep under each hash; newest first."""
        stored: dict[str, dict[str | None, int]] = {}
        try:
            runs = survey(self._execution.out_dir, with_abandoned=True).entries
        except UserError:  # there are none yet
            return stored
        for run in runs:
            if run.record or exists(run.folder.checkpoint) or exists(run.folder.draft):
                for part in {each.target: each for each in run.trial.components}.values():
                    counts = stored.setdefault(part.target or "", {})
                    counts[part.code] = counts.get(part.code, 0) + 1
        return stored

    def __call__(self, target: str) -> str | None:
        if target not in self._decided:
            code = self._decided[target] = self._decide(target)
            out_dir = self._execution.out_dir
            if not self._execution.dry_run and code != code_in_effect(out_dir, target, ()):
                declare_same(out_dir, target, code)
        return self._decided[target]

    def _decide(self, target: str) -> str | None:
        source_of(target)  # refuses a bad name before any file is read
        stored, same = self._stored.get(target, {}), self._execution.same_code
        code = code_in_effect(self._execution.out_dir, target, stored)
        if same is True:
            declared = [] if code in stored else list(stored)
        else:
            declared = [each for each in stored if each in (same or ())]
        if declared and declared[0] != code:
            note(f"{target} now counts as its version {declared[0]}.")
            return declared[0]
        if stored and code not in stored:
            latest, count = next(iter(stored.items()))
            note(
                f"{target}, or code that it imports, has been edited since {plural(count, 'run')} "
                "here, so it gets new results. If the edit changes nothing, stop and repeat the "
                f"command with same_code={latest or 'true'}"
            )
        return code

    def check_all_were_found(self) -> None:
        """Refuse a hash in `same_code` that no stored run of this sweep's code has."""
        same = self._execution.same_code
        known = [code for target in self._decided for code in self._stored.get(target, {}) if code]
        for code in () if isinstance(same, bool) else same:
            if code not in known:
                raise UserError(
                    f"same_code={code}: the stored versions are {listed(known) or 'none'}"
                )
