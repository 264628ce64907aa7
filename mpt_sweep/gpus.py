"""Finds the GPUs that work, and says which torch to install for those that do not."""

import os
import shlex
import subprocess
import sys
import warnings
from dataclasses import dataclass

from mpt_sweep.errors import summary

# The least driver that a major version of CUDA runs on.
_LEAST_DRIVER = {12: 525, 13: 580}
_TURING, _BLACKWELL = 7.5, 10.0


@dataclass(frozen=True)
class Gpus:
    """What a machine's GPUs offer to this installation of torch."""

    free_memory: dict[str, int]  # of each device that works
    # Why there are cards that cannot be used, and what to do about it.
    problem: str = ""


@dataclass(frozen=True)
class Card:
    """A GPU as nvidia-smi lists it, with the driver's major version."""

    name: str
    driver: int
    capability: float | None


def find_gpus() -> Gpus:
    """The GPUs that can run a kernel. Call it in a child: after using CUDA, forking breaks."""
    import torch

    free, errors = {}, []
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            # Until CUDA is initialised the count is NVML's, which has every slice of a MIG card.
            torch.cuda.init()
            for index in range(torch.cuda.device_count()):
                try:
                    torch.ones(8, device=f"cuda:{index}").add(1).sum().item()
                    free[f"cuda:{index}"] = torch.cuda.mem_get_info(index)[0]
                except RuntimeError as error:
                    errors.append(f"cuda:{index}: {summary(error)}")
    if free and not errors:
        return Gpus(free)
    found = (advice(card, torch.__version__, torch.version.cuda) for card in _cards())
    return Gpus(free, next(filter(None, found), None) or next(iter(errors), ""))


def _cards() -> list[Card]:
    """As the driver sees them, whatever torch makes of them."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return []
    # Drivers before 510 do not know compute_cap.
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            listing = subprocess.run(
                command, capture_output=True, text=True, timeout=60, check=True
            )
            rows = [line.split(", ") for line in listing.stdout.splitlines()]
            return [
                Card(name, int(driver.partition(".")[0]), float(rest[0]) if rest else None)
                for name, driver, *rest in rows
            ]
        except (OSError, ValueError, subprocess.SubprocessError):
            continue
    return []


def advice(card: Card, torch_version: str, built_for: str | None) -> str | None:
    """Why this torch cannot use this card, with the command that mends it; None if it should."""
    cuda = int(built_for.partition(".")[0]) if built_for else None
    capability = card.capability or _TURING
    if cuda is None:
        reason = "was built without CUDA"
    elif card.driver < _LEAST_DRIVER.get(cuda, 0):
        reason = f"needs driver {_LEAST_DRIVER[cuda]} or later, and this one is {card.driver}"
    elif (cuda >= 13 and capability < _TURING) or (
        built_for == "12.6" and capability >= _BLACKWELL
    ):
        reason = f"has no kernels for compute capability {capability}"
    else:
        return None
    problem = f"torch {torch_version} cannot use the {card.name}: it {reason}."
    if card.driver < _LEAST_DRIVER[12]:
        return f"{problem} No supported torch runs on a driver before {_LEAST_DRIVER[12]}."
    if card.driver >= _LEAST_DRIVER[13] and capability >= _TURING:
        packages = "torch torchvision"
    else:
        wheel = "cu128" if capability >= _BLACKWELL else "cu126"
        packages = f"torch torchvision --index-url https://download.pytorch.org/whl/{wheel}"
    pip = f"{shlex.quote(sys.executable)} -m pip install --force-reinstall"
    return f"{problem} Install one that can:\n  {pip} {packages}"
