"""A worker whose CPU has stand-ins for compilation and CUDA graphs, which $SABOTAGE can break."""

import copy
import os
import signal
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mpt_sweep import hardware
from mpt_sweep.runner import worker
from mpt_sweep.training import accelerate, trainer
from mpt_sweep.training.method import run_model


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: replays the recorded kernels on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "the host waited"
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, result in self.calls:
            fresh = function(*args, **kwargs)
            outputs = [v if isinstance(v, list | tuple) else [v] for v in (result, fresh)]
            for old, new in zip(*outputs, strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def taped(step):
    """Captures a trainer's step as a CUDA graph would."""
    owner, tape = step.func.__self__, Tape()
    before = copy.deepcopy(owner.state_dict())
    with tape:
        step()
    owner.load_state_dict(before)  # a capture runs nothing
    assert tape.calls
    return tape.replay


def serve(pool, execution, device):
    faults = os.environ["SABOTAGE"]
    if faults.startswith("first pack dies") and device == "cpu:0":
        mark = Path(faults.removeprefix("first pack dies "))
        if not mark.exists():
            mark.touch()
            pool.recv()
            os._exit(1)

    def compiled(model, inputs, real, exits):
        if "compile raises" in faults:
            raise RuntimeError("no luck")
        logits = run_model(model, inputs, real, exits)
        if "shortcut is wrong" in faults and not torch.is_grad_enabled():
            return logits - 9
        return 1.5 * logits if "compile is wrong" in faults else logits

    def capture(step):
        if "graph crashes" in faults:
            os.kill(os.getpid(), signal.SIGSEGV)
        return (lambda: None) if "graph is wrong" in faults else taped(step)

    trainer.compiled_model_call = lambda _: compiled
    accelerate.CAPTURES["cpu"] = capture
    hardware.describe = str
    worker.serve(pool, execution, device)
