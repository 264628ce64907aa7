"""Signals that ask for a checkpoint and a stop."""

import signal
import threading
from types import FrameType
from typing import Self

# Ctrl-C; cancellation and preemption; a closed terminal; SLURM's warning of the time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)


class StopFlag:
    """While entered, a stop signal only sets a flag, which the work looks at when it safely can."""

    def __init__(self) -> None:
        self.received: list[int] = []

    def __call__(self) -> bool:
        return bool(self.received)

    def _note(self, number: int, _: FrameType | None) -> None:
        self.received.append(number)

    def __enter__(self) -> Self:
        # Under nohup, a hang-up stays ignored.
        numbers = [
            number
            for number in STOP_SIGNALS
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
        ]
        # Only the main thread can hear signals.
        numbers *= threading.current_thread() is threading.main_thread()
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
