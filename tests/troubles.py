"""A user's loss that misbehaves as files in the working directory tell it to."""

import os
import signal
import time
from pathlib import Path

from mpt_sweep.losses import joint_ce


def loss(logits, labels, alpha, prior_logits=None):
    with Path(f"steps-{alpha:g}").open("a") as log:
        log.write(f"{os.getpid()}\n")
    if Path("slow").exists():
        time.sleep(0.25)
    if Path(f"raise-{alpha:g}").exists():
        raise ArithmeticError("told to raise")
    if Path(f"die-{alpha:g}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return joint_ce(logits, labels, alpha, prior_logits)
