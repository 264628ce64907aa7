"""Runs trials in worker processes, so that no run's failure or death reaches another."""

import signal
import time
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait

from mpt_sweep import host, processes
from mpt_sweep.launch.allocation import Allocation, Machine, allocate
from mpt_sweep.launch.faults import DeviceHealth, FailuresAlike
from mpt_sweep.launch.progress import Meter
from mpt_sweep.runner.messages import Ended, EpochEnded, Message, Pack, Progress, Verifying
from mpt_sweep.signals import StopFlag
from mpt_sweep.specs.evaluations import Trial
from mpt_sweep.specs.requests import Execution
from mpt_sweep.specs.run_labels import RunLabels
from mpt_sweep.store.claims import owner_of
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.terminal import note, plural

_SERVE = "mpt_sweep.runner.worker:serve"
_TICK_SECONDS = 0.2
_SECONDS_BETWEEN_LOOKS = 1.0
# A worker that is compiling cannot stop sooner, and has nothing to save.
_SECONDS_TO_STOP = 25
_SECONDS_TO_EXIT = 3
_ACCELERATIONS = {"compile": "compilation", "cuda_graph": "CUDA graphs"}


@dataclass
class Outcome:
    """What became of a pool's runs."""

    failures: dict[str, str] = field(default_factory=dict)
    # Left because the pool was told to stop.
    unfinished: int = 0
    # Never started, because the first runs all failed alike.
    abandoned: int = 0
    advanced: bool = False


class _Worker:
    def __init__(self, execution: Execution, device: str) -> None:
        self.process, self.connection = processes.start(_SERVE, execution, device)
        self.device, self.pack = device, Pack(())
        self.running: dict[str, Trial] = {}
        self.fraction = 0.0
        self.verifying = Verifying(None)
        # It will exit, so it gets no more work.
        self.spent = False
        self.failed = False


def run_trials(
    trials: Sequence[Trial],
    pending: Collection[str],
    execution: Execution,
    machine: Machine,
    stop: StopFlag,
    *,
    show_tracebacks: bool = False,
    labels: RunLabels | None = None,
) -> Outcome:
    """Do the `pending` ones of a sweep's trials here. Give `labels` if these are only a share."""
    allocation = allocate(trials, pending, execution, machine)
    to_do = [trial for trial in trials if trial.name in pending]
    with Meter(to_do, labels or RunLabels(trials)) as meter:
        return Pool(allocation, execution, meter, show_tracebacks).run(stop)


class Pool:
    """Hands packs to workers, replaces those that end, and records failures."""

    def __init__(
        self, allocation: Allocation, execution: Execution, meter: Meter, show_tracebacks: bool
    ) -> None:
        self._allocation, self._execution, self._meter = allocation, execution, meter
        self._show_tracebacks, self._named = show_tracebacks, meter.labels.full
        self._queue = deque(allocation.packs)
        # Runs that another process has; each is queued again when its owner is gone.
        self._elsewhere: list[Pack] = []
        self._looked = 0.0
        self._health, self._alike = DeviceHealth(allocation.devices), FailuresAlike()
        # By run, the device on which it failed alone.
        self._failed_on: dict[str, str] = {}
        # By device and model.
        self._stepped_down: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        self._workers: dict[int, _Worker] = {}
        self._outcome = Outcome(unfinished=sum(len(pack.trials) for pack in allocation.packs))

    def run(self, stop: StopFlag) -> Outcome:
        """Work until every run has ended, the first ones all fail alike, or `stop` is set."""
        self._stop = stop
        try:
            while self._outcome.unfinished and not stop():
                self._look_elsewhere()
                if not self._all_fail_alike():
                    self._dispatch()
                elif not self._busy():
                    self._abandon()
                self._listen()
            self._wind_down()
        finally:
            for worker in self._workers.values():
                worker.process.kill()
                worker.process.join()
        return self._outcome

    def _busy(self) -> list[_Worker]:
        return [worker for worker in self._workers.values() if worker.running]

    def _all_fail_alike(self) -> bool:
        waiting = (trial for pack in self._queue for trial in pack.trials)
        return self._alike.is_certain(waiting, [worker.fraction for worker in self._busy()])

    def _abandon(self) -> None:
        outcome = self._outcome
        outcome.abandoned, outcome.unfinished = outcome.unfinished, 0
        note(
            f"The first {len(self._alike.causes)} runs all failed alike, so the sweep stops with "
            f"{plural(outcome.abandoned, 'run')} not started: {self._alike.causes[0]}"
        )

    def _wind_down(self) -> None:
        if self._busy():
            note("Stopping: saving checkpoints.")
        for worker in self._busy():
            worker.process.terminate()
        deadline, received = time.monotonic() + _SECONDS_TO_STOP, self._stop.received
        while self._busy() and time.monotonic() < deadline and received.count(signal.SIGINT) < 2:
            self._listen()
        # A worker that ends by itself flushes what the user's code printed.
        for worker in self._workers.values():
            worker.connection.close()
        for worker in self._workers.values():
            worker.process.join(0 if worker.running else _SECONDS_TO_EXIT)

    def _folder(self, name: str) -> RunFolder:
        return RunFolder.of(self._execution.out_dir, name)

    def _look_elsewhere(self) -> None:
        if time.monotonic() - self._looked > _SECONDS_BETWEEN_LOOKS:
            self._looked = time.monotonic()
            waiting, self._elsewhere = self._elsewhere, []
            for pack in waiting:
                owned = owner_of(self._folder(pack.trials[0].name).path)
                (self._elsewhere if owned else self._queue).append(pack)

    def _next_pack(self, device: str) -> Pack | None:
        """The first in the queue that has not failed here, unless it has nowhere else to go."""
        if self._health.is_resting(device):
            return None
        elsewhere = self._health.has_sound_alternative(device)
        for pack in self._queue:
            if not elsewhere or self._failed_on.get(pack.trials[0].name) != device:
                return pack
        return None

    def _dispatch(self) -> None:
        for slot, device in enumerate(self._allocation.devices):
            worker = self._workers.get(slot)
            if (worker and (worker.running or worker.spent)) or not (
                pack := self._next_pack(device)
            ):
                continue
            if (
                pack.threads + sum(each.pack.threads for each in self._busy())
                > self._allocation.cores
            ):
                return
            worker = self._workers[slot] = worker or _Worker(self._execution, device)
            self._queue.remove(pack)
            worker.pack, worker.fraction = pack, 0
            worker.running = {trial.name: trial for trial in pack.trials}
            with suppress(ConnectionError):  # its death is noticed by _listen
                worker.connection.send(replace(pack, stepped_down=self._given_up(worker)))

    def _given_up(self, worker: _Worker) -> dict[str, str]:
        return self._stepped_down[worker.device, worker.pack.trials[0].run.settings.model.key]

    def _listen(self) -> None:
        ready = wait([worker.connection for worker in self._workers.values()], _TICK_SECONDS)
        for slot, worker in list(self._workers.items()):
            # The pipe alone would miss a death while the worker's own children hold it open.
            if worker.connection not in ready and worker.process.is_alive():
                continue
            message: Message | None = None
            with suppress(EOFError, ConnectionError):
                message = worker.connection.recv() if worker.connection.poll() else None
            match message:
                case Progress(fractions):
                    for name, fraction in fractions.items():
                        self._meter.advance(name, fraction)
                        worker.fraction = max(worker.fraction, fraction)
                case EpochEnded(name, latest):
                    self._meter.epoch_ended(name, latest)
                case Verifying():
                    worker.verifying = message
                case Ended():
                    self._settle(worker, message)
            if not message or worker.verifying.cause or (worker.spent and not worker.running):
                self._bury(self._workers.pop(slot))

    def _bury(self, worker: _Worker) -> None:
        # A thread that the user's code started could keep it alive for good.
        worker.process.join(_SECONDS_TO_EXIT)
        worker.process.kill()
        worker.process.join()
        worker.connection.close()
        cause = f"its worker {processes.cause_of_death(worker.process)}"
        # A stop signal also kills the compiler, which is no fault of compilation.
        if worker.verifying.acceleration and not self._stop():
            self._step_down(worker, worker.verifying.acceleration, worker.verifying.cause or cause)
            return
        for name in list(worker.running):
            self._settle(worker, Ended(name, "stopped" if self._stop() else "failed", cause=cause))

    def _step_down(self, worker: _Worker, acceleration: str, cause: str) -> None:
        given_up = self._given_up(worker)
        if acceleration not in given_up:
            given_up[acceleration] = cause
            model = worker.pack.trials[0].run.settings.model.name
            without = _ACCELERATIONS[acceleration]
            note(f"Continuing without {without} for {model} on {worker.device}: {cause}")
        self._queue.appendleft(replace(worker.pack, trials=tuple(worker.running.values())))

    def _settle(self, worker: _Worker, ended: Ended) -> None:
        trial = worker.running.pop(ended.name)
        alone = replace(worker.pack, trials=(trial,))
        self._outcome.advanced |= ended.advanced
        worker.spent |= ended.ends_worker
        if ended.how == "failed" and not worker.failed:
            worker.failed = True
            self._health.worker_failed(worker.device)
        elif ended.how != "failed" and ended.advanced:
            self._health.run_advanced(worker.device)
        if ended.how == "running":
            note(f"{self._named(ended.name)} is being run by another process; waiting for it.")
            self._elsewhere.append(alone)
        elif ended.how == "stopped" or (ended.how == "failed" and self._may_retry(worker, ended)):
            self._queue.append(alone)
        else:
            self._conclude(trial, ended)

    def _may_retry(self, worker: _Worker, ended: Ended) -> bool:
        """The fault may be a packmate's or the device's, so a run gets a try without each."""
        if (size := len(worker.pack.trials)) > 1:
            if ended.cause.startswith("OutOfMemoryError"):
                self._queue = deque(
                    half for pack in self._queue for half in _within(pack, size // 2)
                )
            return True
        if ended.name in self._failed_on or not self._health.has_sound_alternative(worker.device):
            return False
        self._failed_on[ended.name] = worker.device
        note(
            f"{self._named(ended.name)} failed on {worker.device}, and will try another device: "
            f"{ended.cause}"
        )
        return True

    def _conclude(self, trial: Trial, ended: Ended) -> None:
        if ended.how == "failed":
            if "memory" in ended.cause.lower() and "its worker" not in ended.cause:
                ended = replace(ended, cause=ended.cause + host.memory_cap_hint())
            self._record_failure(ended)
        self._outcome.unfinished -= 1
        self._meter.end(ended.name, ended.how, ended.cause)
        self._alike.observe(trial, ended)
        if self._alike.suspected and self._queue:
            # Of equals, the last is the least like those that came first.
            telling = max(reversed(self._queue), key=lambda p: self._alike.novelty(p.trials[0]))
            self._queue.remove(telling)
            self._queue.appendleft(telling)

    def _record_failure(self, ended: Ended) -> None:
        self._outcome.failures[ended.name] = ended.cause
        show = self._show_tracebacks
        try:
            self._folder(ended.name).write_failure(ended.cause, ended.traceback)
        except OSError:
            show = True
        if show:
            note(f"{self._named(ended.name)}: {ended.traceback or ended.cause}")


def _within(pack: Pack, size: int) -> list[Pack]:
    """The pack, cut into packs of at most this size."""
    starts = range(0, len(pack.trials), size)
    return [replace(pack, trials=pack.trials[at : at + size]) for at in starts]
