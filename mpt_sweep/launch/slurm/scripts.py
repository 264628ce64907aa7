"""Site settings as submitit's parameters, and so as batch scripts."""

import math
import shlex
import sys
from pathlib import Path
from typing import Any

from submitit.slurm.slurm import _make_sbatch_string

from mpt_sweep.launch.slurm.packing import Array
from mpt_sweep.launch.slurm.site import Site
from mpt_sweep.launch.slurm.submissions import Submission

_REPORT_MINUTES = 20
_REPORT_MEMORY_GB = 4
# The report job needs no accelerator, and no node to itself.
_NOT_FOR_REPORT = ("gpu", "gres", "exclusive", "cpus-per", "mem")


def _common(site: Site, submission: Submission, part: int | str) -> dict[str, Any]:
    search_path = shlex.quote(f"{submission.code}:{Path.cwd()}")
    return {
        "job_name": submission.job_name(part),
        "partition": site.partition,
        "account": site.account,
        "qos": site.qos,
        "ntasks_per_node": 1,
        "stderr_to_stdout": True,
        "wckey": None,
        "setup": [
            *site.setup,
            # Without the first, a checkout in the working directory would hide the frozen copy.
            "export PYTHONSAFEPATH=1",
            f'export PYTHONPATH={search_path}"${{PYTHONPATH:+:$PYTHONPATH}}"',
        ],
    }


def _options(options: dict[str, Any], after: list[str]) -> dict[str, Any]:
    waits = [options.get("dependency"), f"afterany:{':'.join(after)}" if after else None]
    merged = {"requeue": True} | options | {"dependency": ",".join(filter(None, waits)) or None}
    # Spelt as submitit spells its own, so that these replace those.
    return {k.replace("-", "_"): v for k, v in merged.items() if v is not None and v is not False}


def _memory(gigabytes: float | None) -> str | None:
    return f"{math.ceil(gigabytes * 1024)}M" if gigabytes else None


def array_parameters(
    site: Site, submission: Submission, number: int, array: Array, after: list[str]
) -> dict[str, Any]:
    options = site.additional_parameters
    own_gpus = site.gres or any(name.startswith("gpus") or name == "gres" for name in options)
    own_memory = any(name.startswith("mem-per") for name in options)
    cpus = options.get("cpus-per-task") or site.cpus_per_task
    return _common(site, submission, number) | {
        "constraint": site.constraint,
        "gres": site.gres,
        "gpus_per_node": None if own_gpus else site.gpus_per_node or None,
        "cpus_per_task": cpus,
        "mem": None if own_memory else _memory(site.mem_gb),
        "time": site.timeout_min,
        # SLURM may warn up to a minute early, so a short limit needs a short delay.
        "signal_delay_s": min(site.signal_delay_s, 10 * site.timeout_min),
        "array_parallelism": array.at_once,
        # In SLURM 22.05, srun does not inherit this from sbatch.
        "srun_args": [f"--cpus-per-task={cpus}"],
        "additional_parameters": _options(options, after),
    }


def report_parameters(site: Site, submission: Submission, after: list[str]) -> dict[str, Any]:
    inherited = site.additional_parameters.items()
    options = {name: value for name, value in inherited if not name.startswith(_NOT_FOR_REPORT)}
    return _common(site, submission, "report") | {
        "mem": _memory(site.mem_gb and min(site.mem_gb, _REPORT_MEMORY_GB)),
        "time": min(site.timeout_min, _REPORT_MINUTES),
        "signal_delay_s": 0,
        "additional_parameters": _options(options | site.report_parameters, after),
    }


def script(folder: Path, parameters: dict[str, Any], tasks: int = 1) -> str:
    """What submitit would hand to sbatch. Its executor cannot be made where there is no SLURM."""
    command = (
        f"{shlex.quote(sys.executable)} -u -m submitit.core._submit {shlex.quote(str(folder))}"
    )
    return _make_sbatch_string(
        command, folder, map_count=tasks if tasks > 1 else None, **parameters
    )
