"""Runs trials in worker processes, so that no run's failure or death reaches another."""

import signal
import time
from collections import Counter, deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait

from mpt_sweep.launch import processes
from mpt_sweep.launch.allocation import Allocation, Machine, allocate
from mpt_sweep.launch.progress import Meter
from mpt_sweep.runner.messages import Ended, Pack, Progress
from mpt_sweep.runner.signals import StopFlag
from mpt_sweep.specs.requests import Execution
from mpt_sweep.specs.runs import Trial
from mpt_sweep.store.claims import owner_of
from mpt_sweep.store.folders import RunFolder
from mpt_sweep.terminal import note

_TICK_SECONDS = 0.2
_SECONDS_BETWEEN_LOOKS = 1.0
# A worker that is compiling cannot stop sooner, and has nothing to save.
_SECONDS_TO_STOP = 25
_SECONDS_TO_EXIT = 3
# Failures in a row, after which a device gets no more runs while another is sound.
_STRIKES = 3


@dataclass
class Outcome:
    failures: dict[str, str] = field(default_factory=dict)
    unfinished: int = 0
    advanced: bool = False


class _Worker:
    def __init__(self, execution: Execution, device: str) -> None:
        self.process, self.connection = processes.start_worker(execution, device)
        self.device, self.pack = device, Pack(())
        self.running: dict[str, Trial] = {}
        # It will exit, so it gets no more work.
        self.spent = False


def run_trials(
    trials: Sequence[Trial],
    pending: Collection[str],
    execution: Execution,
    machine: Machine,
    stop: StopFlag,
    *,
    show_tracebacks: bool = False,
) -> Outcome:
    allocation = allocate(trials, pending, execution, machine)
    with Meter([trial for trial in trials if trial.name in pending]) as meter:
        return Pool(allocation, execution, meter, show_tracebacks).run(stop)


class Pool:
    def __init__(
        self, allocation: Allocation, execution: Execution, meter: Meter, show_tracebacks: bool
    ) -> None:
        self._allocation, self._execution, self._meter = allocation, execution, meter
        self._show_tracebacks = show_tracebacks
        self._queue = deque(allocation.packs)
        # Runs that another process has; each is queued again when its owner is gone.
        self._elsewhere: list[Pack] = []
        self._looked = 0.0
        self._strikes: Counter[str] = Counter()
        self._workers: dict[int, _Worker] = {}
        self._outcome = Outcome(unfinished=sum(len(pack.trials) for pack in allocation.packs))

    def run(self, stop: StopFlag) -> Outcome:
        try:
            while self._outcome.unfinished and not stop():
                self._look_elsewhere()
                self._dispatch()
                self._listen()
            self._wind_down(stop)
        finally:
            for worker in self._workers.values():
                worker.process.kill()
                worker.process.join()
        return self._outcome

    def _busy(self) -> list[_Worker]:
        return [worker for worker in self._workers.values() if worker.running]

    def _wind_down(self, stop: StopFlag) -> None:
        if self._busy():
            note("Stopping: saving checkpoints.")
        for worker in self._busy():
            worker.process.terminate()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while (
            self._busy() and time.monotonic() < deadline and stop.received.count(signal.SIGINT) < 2
        ):
            self._listen(stopping=True)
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

    def _is_resting(self, slot: int) -> bool:
        """A broken or full GPU fails so quickly that it would otherwise take every run."""
        devices = self._allocation.devices
        return self._strikes[devices[slot]] >= _STRIKES and any(
            self._strikes[device] < _STRIKES for device in devices
        )

    def _dispatch(self) -> None:
        for slot, device in enumerate(self._allocation.devices):
            in_use = sum(worker.pack.threads for worker in self._busy())
            if not self._queue or in_use + self._queue[0].threads > self._allocation.cores:
                return
            if self._is_resting(slot):
                continue
            if slot not in self._workers:
                self._workers[slot] = _Worker(self._execution, device)
            worker = self._workers[slot]
            if worker.running or worker.spent:
                continue
            worker.pack = self._queue.popleft()
            worker.running = {trial.name: trial for trial in worker.pack.trials}
            with suppress(ConnectionError):  # its death is noticed by _listen
                worker.connection.send(worker.pack)

    def _listen(self, *, stopping: bool = False) -> None:
        ready = wait([worker.connection for worker in self._workers.values()], _TICK_SECONDS)
        for slot, worker in list(self._workers.items()):
            # The pipe alone would miss a death while the worker's own children hold it open.
            if worker.connection not in ready and worker.process.is_alive():
                continue
            try:
                message = worker.connection.recv() if worker.connection.poll() else None
            except (EOFError, ConnectionError):
                message = None
            if isinstance(message, Progress):
                for name, fraction in message.fractions.items():
                    self._meter.advance(name, fraction)
                continue
            if message:
                self._settle(worker, message)
            if not message or (worker.spent and not worker.running):
                self._bury(self._workers.pop(slot), stopping)

    def _bury(self, worker: _Worker, stopping: bool) -> None:
        # A thread that the user's code started could keep it alive for good.
        worker.process.join(_SECONDS_TO_EXIT)
        worker.process.kill()
        worker.process.join()
        worker.connection.close()
        code = worker.process.exitcode or 0
        cause = f"its worker exited with status {code}"
        if code < 0:
            hint = ", which is how a lack of memory shows" if code == -signal.SIGKILL else ""
            cause = f"its worker was killed by {signal.Signals(-code).name}{hint}"
        for name in list(worker.running):
            self._settle(worker, Ended(name, "stopped" if stopping else "failed", cause=cause))

    def _settle(self, worker: _Worker, ended: Ended) -> None:
        alone = Pack((worker.running.pop(ended.name),), worker.pack.threads)
        self._outcome.advanced |= ended.advanced
        worker.spent |= ended.ends_worker
        if ended.how == "failed":
            self._strikes[worker.device] += 1
        elif ended.advanced:
            self._strikes[worker.device] = 0
        if ended.how == "busy":
            note(f"{ended.name} is being run by another process; waiting for it.")
            self._elsewhere.append(alone)
        elif ended.how == "stopped" or (ended.how == "failed" and len(worker.pack.trials) > 1):
            # The fault may be a packmate's, so only a run that fails alone has failed.
            self._queue.append(alone)
        else:
            self._outcome.unfinished -= 1
            self._meter.end(ended.name, ended.how)
            if ended.how == "failed":
                self._record_failure(ended)

    def _record_failure(self, ended: Ended) -> None:
        self._outcome.failures[ended.name] = ended.cause
        show = self._show_tracebacks
        try:
            self._folder(ended.name).write_failure(ended.cause, ended.traceback)
        except OSError:
            show = True
        if show:
            note(f"{ended.name}: {ended.traceback or ended.cause}")
