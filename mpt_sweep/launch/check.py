"""Finds which ways of training work on this machine, and how long a grid would take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from mpt_sweep import cost, processes
from mpt_sweep.errors import UserError
from mpt_sweep.launch.allocation import allocate, this_machine
from mpt_sweep.models.networks.pretrained import pretrained_entry
from mpt_sweep.runner.messages import Pack
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.requests import Execution
from mpt_sweep.terminal import plural

_BATCH_SIZE = {"cpu": 32, "cuda": 128}
_RUNS_TO_FILL_A_CARD = 64


@dataclass(frozen=True)
class Workload:
    """A grid's arithmetic, and one of its joint runs to time."""

    sample: Trial
    runs: int
    conditional_flops: float
    joint_flops: float
    evaluation_flops: float

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> Self:
        joint = [each for each in trials if cost.images_per_example(each.run.settings) > 1]
        if not joint or not all(cost.takes_fast_path(each.run.settings) for each in trials):
            raise UserError("check times built-in parts, and needs a joint loss with prior images")
        if any(pretrained_entry(each.run.settings) for each in trials):
            raise UserError("check fetches no weights, so it cannot time model=pretrained")
        whole, with_prior = (sum(cost.training_flops(t.run) for t in c) for c in (trials, joint))
        evaluation = sum(map(cost.evaluation_flops, trials))
        return cls(joint[0], len(trials), whole - with_prior, with_prior, evaluation)

    def hours(self, rates: dict[str, Any], joint_rate: str) -> float:
        """On one device with these rates, and with the joint runs at the one of this name."""
        forward = cost.forward_flops(self.sample.run)
        example = 3 * forward * cost.images_per_example(self.sample.run.settings)
        seconds = self.conditional_flops / (example * rates["full"])
        seconds += self.joint_flops / (example * rates[joint_rate])
        return (seconds + self.evaluation_flops / (forward * rates["evaluation"])) / 3600


def check_here(workload: Workload, execution: Execution, expects_gpu: bool) -> Iterator[str]:
    """The lines of the answer, as they become known. Raises if no run could train here."""

    def sample(**changes: object) -> Trial:
        # So long that it may not fall to the CPU, and too slow for random labels to derail it.
        settings = workload.sample.run.settings.but(epochs=100_000, lr=1e-9, **changes)
        return workload.sample.but(run=workload.sample.run.but(settings=settings))

    machine = this_machine(execution.device, [sample()], expects_gpu=expects_gpu)
    device = next(iter(machine.gpus), "cpu")
    trials = [sample(batch_size=_BATCH_SIZE[device.partition(":")[0]])] * _RUNS_TO_FILL_A_CARD
    run = trials[0].run
    pack = Pack(tuple(trials[:1]), execution.threads or machine.cores)
    if machine.gpus:
        pack = allocate(trials, {run.name}, execution, machine).packs[0]

    def try_path(*, compile: bool, cuda_graph: bool) -> dict[str, Any]:
        switched = execution.but(compile=compile, cuda_graph=cuda_graph)
        return processes.call("mpt_sweep.runner.timing:time_path", switched, device, pack)

    rates = try_path(compile=False, cuda_graph=False)
    at_once = plural(len(pack.trials), "run") if machine.gpus else plural(pack.threads, "core")
    yield f"{device}: {rates['device']}"
    yield (
        f"Real images a second of {run.settings.loss.name} at batch {run.settings.batch_size} "
        f"({at_once}), with a backward pass for all prior images, and for a few:"
    )
    yield _line("eager", rates)
    chosen = {"compile": False, "cuda_graph": False}
    for name, switch in (("compiled", "compile"), ("graph", "cuda_graph")):
        if getattr(execution, switch) is False or (name == "graph" and not machine.gpus):
            continue
        try:
            rates = try_path(**chosen | {switch: True})
        except UserError as error:
            yield f"  {name:9} FAILS, so runs will do without it: {error}"
        else:
            chosen[switch] = True
            yield _line(name, rates)
    best, worst = (workload.hours(rates, kind) for kind in ("sampled", "full"))
    yield (
        f"The {plural(workload.runs, 'run')} of the grid would take {best:,.1f} to {worst:,.1f} "
        f"hours on {'one such card' if machine.gpus else 'these cores'}, with evaluation, if none "
        "diverges. The lower figure is for joint runs that learn early."
    )


def _line(name: str, rates: dict[str, Any]) -> str:
    return f"  {name:9} works  {rates['full']:10,.0f} {rates['sampled']:10,.0f}"
