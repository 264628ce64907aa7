"""Site settings as submitit's parameters, and so as batch scripts and sbatch's environment."""

import math
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from submitit.slurm.slurm import _make_sbatch_string

from mpt_sweep.launch.slurm import queue
from mpt_sweep.launch.slurm.packing import Array
from mpt_sweep.launch.slurm.site import MANAGED, Site
from mpt_sweep.launch.slurm.submissions import SETUP_FAILED, STARTED, Submission

_REPORT_MINUTES = 20
_REPORT_MEMORY_GB = 4
# The report job needs no accelerator, and no node to itself.
_NOT_FOR_REPORT = ("gpu", "gres", "exclusive", "cpus-per", "mem")
# srun would inherit the job's --export=NONE, and so lose what the script has set up.
_SRUN_OPTIONS = ["--export=ALL"]
# sbatch's variables that are not named after their options.
_OPTIONS_OF_VARIABLES = {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_BURST_BUFFER": "bb",
    "SBATCH_CPU_FREQ_REQ": "cpu-freq",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_REQ_SWITCH": "switches",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_WAIT4SWITCH": "switches",
    "SLURM_HINT": "hint",
}
_PLAIN_SETTINGS = ("partition", "account", "qos", "constraint", "gres")
# Ways of asking for one thing, of which each would undo or clash with the others.
_RIVALS = (
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"},
    {"cpus-per-task", "cpus-per-gpu", "overcommit"},
    {"exclusive", "oversubscribe"},
    {"hint", "threads-per-core", "ntasks-per-core"},
)

# Not `set -e`, which would also stop at the harmless failures inside `module` or a sourced file.
_BEFORE_SETUP = f"""\
mpt_check() {{ [ "$1" = 0 ] || {{ echo "{SETUP_FAILED} (status $1): $mpt_line" >&2; exit 1; }}; }}
trap 'mpt_status=$?; [ ${{#BASH_SOURCE[@]}} -gt 1 ] || mpt_check $mpt_status' ERR"""
# srun cannot start without the controller. A task that is started twice does nothing twice.
_PATIENT_SRUN = """\
mpt_outage() { local ping=$(scontrol ping 2>&1); [[ $ping = *" DOWN"* && $ping != *" UP"* ]]; }
srun() {
    until command srun "$@"; do
        local status=$?
        mpt_outage || return $status
        while mpt_outage; do sleep 5; done
    done
}"""


def _setup(site: Site, submission: Submission) -> list[str]:
    """The script's lines before srun."""
    lines = [f'echo "{STARTED} $HOSTNAME"']
    if site.setup:
        lines.append(_BEFORE_SETUP)
        for command in site.setup:
            lines += [f"mpt_line={shlex.quote(' '.join(command.split()))}", command, "mpt_check $?"]
        lines.append("trap - ERR")
    frozen = shlex.quote(f"{submission.code}:{Path.cwd()}")
    # The submitter's path is spelt out, since a job may not inherit it.
    own = shlex.quote(f":{path}") if (path := os.environ.get("PYTHONPATH")) else ""
    return [
        *lines,
        # Without the first, a checkout in the working directory would hide the frozen copy.
        "export PYTHONSAFEPATH=1",
        f'export PYTHONPATH={frozen}"${{PYTHONPATH:+:$PYTHONPATH}}"{own}',
        _PATIENT_SRUN,
    ]


def _common(site: Site, submission: Submission, part: int | str) -> dict[str, Any]:
    return {
        "job_name": submission.job_name(part),
        "partition": site.partition,
        "account": site.account,
        "qos": site.qos,
        "ntasks_per_node": 1,
        "stderr_to_stdout": True,
        "wckey": None,
        "setup": _setup(site, submission),
        "srun_args": _SRUN_OPTIONS,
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
        "srun_args": [*_SRUN_OPTIONS, f"--cpus-per-task={cpus}"],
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


def sbatch_environment(site: Site, *, report: bool = False) -> dict[str, str]:
    """sbatch's variables beat a script, so it gets only those that the settings leave open."""
    options = site.additional_parameters | (site.report_parameters if report else {})
    options |= {name: getattr(site, name) or options.get(name) for name in _PLAIN_SETTINGS}
    decided = MANAGED | {"requeue", "input", "cpus-per-task"}
    decided |= {name for name, value in options.items() if value is not None}
    decided |= {"mem"} if site.mem_gb else set()
    decided |= {"gres"} if site.gpus_per_node is not None else set()
    decided = decided.union(*(rivals for rivals in _RIVALS if rivals & decided))
    asks_for_gpus = site.gres or any(map(_is_about_gpus, site.additional_parameters))
    no_gpus = report or (site.gpus_per_node == 0 and not asks_for_gpus)

    def serves(variable: str) -> bool:
        name = variable.removeprefix("SBATCH_").lower().replace("_", "-")
        name = _OPTIONS_OF_VARIABLES.get(variable, name)
        unfit = (no_gpus and _is_about_gpus(name)) or (report and name == "exclusive")
        return name not in decided and not unfit

    ours = (v for v in os.environ if v.startswith("SBATCH_") or v in _OPTIONS_OF_VARIABLES)
    return queue.plain_environment() | {v: os.environ[v] for v in ours if serves(v)}


def _is_about_gpus(option: str) -> bool:
    return "gpu" in option or "gres" in option


def script(folder: Path, parameters: dict[str, Any], tasks: int = 1) -> str:
    """What submitit would hand to sbatch. Its executor cannot be made where there is no SLURM."""
    command = (
        f"{shlex.quote(sys.executable)} -u -m submitit.core._submit {shlex.quote(str(folder))}"
    )
    return _make_sbatch_string(
        command, folder, map_count=tasks if tasks > 1 else None, **parameters
    )
