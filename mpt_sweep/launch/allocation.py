"""Divides a machine's cores or GPUs among the trials of a sweep."""

import itertools
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mpt_sweep import cost, host, processes
from mpt_sweep.errors import UserError
from mpt_sweep.gpus import Gpus
from mpt_sweep.models.networks.pretrained import may_share_features
from mpt_sweep.runner.messages import Pack
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.requests import Execution
from mpt_sweep.terminal import note, plural

_RUNS_PER_GPU = 4
_GPU_SHARE = 0.6
_WORKER_BYTES = 5e8
# Longer runs would leave a GPU idle for days.
_MOST_CPU_SECONDS = 3600
# A smaller step gains nothing from a second thread.
_THREADED_STEP_FLOPS = 2e9


@dataclass(frozen=True)
class Machine:
    """What a sweep may use of a machine. Memory is in bytes."""

    cores: int
    memory: int
    gpus: dict[str, int]  # the free memory of each device


@dataclass(frozen=True)
class Allocation:
    """The workers to start, and the packs for them in the order of starting."""

    devices: list[str]  # one for each worker
    cores: int  # the threads of all running packs add up to no more
    packs: list[Pack]


def this_machine(device: str, trials: Sequence[Trial], *, expects_gpu: bool = False) -> Machine:
    """What these trials can use here. Refuses to leave a card idle while long ones take the CPU."""
    from joblib import cpu_count  # respects affinity and container quotas

    # Some sites allot cores without enforcing them.
    cores = cpu_count(only_physical_cores=True)
    cores = min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))
    found = Gpus({}) if device == "cpu" else processes.call("mpt_sweep.gpus:find_gpus")
    gpus, problem = found.free_memory, found.problem
    if ":" in device:
        gpus = {name: size for name, size in gpus.items() if name == device}
    if device.startswith("cuda") and not gpus:
        working = f"PyTorch finds {plural(len(found.free_memory), 'GPU')} here"
        raise UserError(f"device={device}, but {problem or working}")
    if expects_gpu and device == "auto" and not gpus:
        problem = problem or "this task has a GPU, but PyTorch finds none"
    if problem and not gpus and _longest_wait(trials) > _MOST_CPU_SECONDS:
        raise UserError(f"{problem}\nTo train on the CPU all the same, give device=cpu.")
    if problem:
        note(f"{'Leaving a GPU out' if gpus else 'Using the CPU'}: {problem}")
    # Not the memory that is free now: a repeated command must divide the machine the same way.
    return Machine(cores, host.memory() * 3 // 4, gpus)


def _longest_wait(trials: Sequence[Trial]) -> float:
    return max(map(cost.core_seconds_here, trials)) + cost.shared_seconds_here(trials)


def allocate(
    trials: Sequence[Trial], pending: Collection[str], execution: Execution, machine: Machine
) -> Allocation:
    """Share out the pending trials. Costly ones go first, so that a sweep ends with short ones."""
    ordered = sorted(trials, key=lambda trial: -cost.core_seconds(trial))
    if machine.gpus:
        return _on_gpus([trial for trial in ordered if trial.name in pending], execution, machine)
    largest = max(cost.step_bytes(trial.run) for trial in trials)
    affordable = max(1, int(machine.memory // (_WORKER_BYTES + largest)))
    workers = execution.workers or min(affordable, machine.cores // (execution.threads or 1)) or 1
    # The thread count changes rounding, so it follows from the whole sweep and not from what is
    # left of it. The last, incomplete round of trials shares out the cores that would lie idle.
    last_round = len(ordered) % workers
    packs = []
    for index, trial in enumerate(ordered):
        company = last_round if index >= len(ordered) - last_round else workers
        threads = max(1, machine.cores // company) if _gains_from_threads(trial) else 1
        if trial.name in pending:
            packs.append(Pack((trial,), execution.threads or threads))
    cores = max(machine.cores, workers * (execution.threads or 1))
    return Allocation(["cpu"] * min(workers, len(packs)), cores, packs)


def _gains_from_threads(trial: Trial) -> bool:
    # A run of no epochs is only measured, in batches that are no smaller than a step's.
    run = trial.run
    run = run if run.settings.epochs else run.but(settings=run.settings.but(epochs=1))
    step_flops = cost.training_flops(run) / cost.steps(run)
    return step_flops >= _THREADED_STEP_FLOPS or may_share_features(trial.run.settings)


def _on_gpus(trials: list[Trial], execution: Execution, machine: Machine) -> Allocation:
    devices = list(
        itertools.islice(itertools.cycle(machine.gpus), execution.workers or len(machine.gpus))
    )
    memory = _GPU_SHARE * min(machine.gpus.values()) / -(-len(devices) // len(machine.gpus))
    groups: dict[object, list[Trial]] = {}
    for trial in trials:
        fast = cost.takes_fast_path(trial.run.settings)
        groups.setdefault((cost.sharing_key(trial), fast), []).append(trial)
    packs = []
    for group in groups.values():
        # Twice a step: the graph's pool, and the warm-up and short batches outside it.
        fitting = (memory - cost.data_bytes(group[0])) // (2 * cost.step_bytes(group[0].run))
        # No GPU idles while another runs several.
        size = execution.runs_per_gpu or int(
            min(_RUNS_PER_GPU, fitting, len(trials) // len(devices))
        )
        size = max(1, size) if cost.takes_fast_path(group[0].run.settings) else 1
        packs += [Pack(tuple(group[at : at + size])) for at in range(0, len(group), size)]
    return Allocation(devices[: len(packs)], len(devices), packs)
