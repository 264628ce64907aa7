"""Groups runs into tasks, and tasks into arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mpt_sweep import cost
from mpt_sweep.launch.slurm.site import Site
from mpt_sweep.specs.evaluations import Trial

# Less work than this is not worth a place in the queue and a start of Python.
_LEAST_TASK_SECONDS = 30


def pack(trials: Sequence[Trial], site: Site) -> list[list[int]]:
    """Places in `trials`. Like runs are lined up, and the line is cut into equal costs."""
    costs = [cost.core_seconds(trial) for trial in trials]
    order = sorted(range(len(trials)), key=lambda at: (cost.sharing_key(trials[at]), costs[at]))
    left = sum(costs)
    wanted = len(trials) / site.runs_per_task if site.runs_per_task else left / _LEAST_TASK_SECONDS
    count = min(math.ceil(wanted), site.max_tasks, len(trials))
    tasks: list[list[int]] = []
    room = 0.0
    for position, at in enumerate(order):
        unopened = count - len(tasks)
        if unopened and (costs[at] / 2 > room or len(order) - position == unopened):
            tasks.append([])
            room = left / unopened
        tasks[-1].append(at)
        room, left = room - costs[at], left - costs[at]
    return tasks


@dataclass(frozen=True)
class Array:
    tasks: range
    at_once: int
    after: int | None  # the array that must end first


def split(tasks: int, array_size: int, cap: int | None) -> list[Array]:
    """SLURM caps each array apart, so the cap is shared out, and arrays beyond it wait in turn."""
    count = math.ceil(tasks / array_size)
    spans = [range(tasks * n // count, tasks * (n + 1) // count) for n in range(count)]
    if cap is None or cap >= tasks:
        return [Array(span, len(span), None) for span in spans]
    lanes = min(cap, count)
    return [
        Array(span, cap // lanes + (n % lanes < cap % lanes), n - lanes if n >= lanes else None)
        for n, span in enumerate(spans)
    ]
