"""Ends a sweep or a task whose folder is no longer where it was."""

import os
from pathlib import Path
from typing import Self

from mpt_sweep.signals import StopFlag
from mpt_sweep.store.reading import ABSENT, patiently


class StopWhenMoved(StopFlag):
    """A stop flag that is also set once a folder has been moved, deleted or replaced."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self.moved = folder, False

    def __enter__(self) -> Self:
        # While it is open, no new folder can be given its inode.
        self._handle = patiently(lambda: os.open(self._folder, os.O_RDONLY))
        self._identity = os.fstat(self._handle)
        return super().__enter__()

    def __exit__(self, *details: object) -> None:
        self()
        super().__exit__(*details)
        os.close(self._handle)

    def __call__(self) -> bool:
        try:
            self.moved |= not os.path.samestat(self._folder.stat(), self._identity)
        except OSError as error:
            self.moved |= isinstance(error, ABSENT)
        return self.moved or super().__call__()
