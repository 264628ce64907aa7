"""What this machine's processor can do and how much memory may be used, found without torch."""

import os
import platform
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


@cache
def _field(name: str) -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")
    return ""


def processor() -> str:
    """The processor's model name."""
    return _field("model name") or platform.processor() or platform.machine()


def _ceiling() -> str:
    """The most that oneDNN and ATen may use, by their own switches; empty if they are not set."""
    onednn = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    if os.environ.get("ATEN_CPU_CAPABILITY") in ("default", "avx2"):
        return "AVX2"
    return "" if onednn.upper() in ("ALL", "DEFAULT") else onednn.upper()


def has_avx512() -> bool:
    """Whether the processor has AVX-512, and oneDNN and ATen are allowed to use it."""
    return "avx512f" in _field("flags").split() and not _ceiling().startswith(("SSE", "AVX2"))


def has_only_avx2() -> bool:
    """Whether it is an x86 processor whose vectors have 256 bits."""
    return "avx2" in _field("flags").split() and not has_avx512()


def has_bfloat16() -> bool:
    """Whether the processor has bfloat16 in hardware. Emulated, it is slower than float32."""
    allowed = _ceiling() not in ("AVX", "AVX512_CORE", "AVX512_CORE_VNNI")
    return (
        has_avx512() and allowed and bool({"avx512_bf16", "amx_bf16"} & {*_field("flags").split()})
    )


def memory(groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's bytes of memory, or less where a container or a SLURM job has a limit."""
    limits = [psutil.virtual_memory().total]
    # Some sites allot memory without enforcing it.
    limits += filter(None, [int(os.environ.get("SLURM_MEM_PER_NODE", 0)) * 2**20])
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, name = (root / "memory", "limit_in_bytes") if controllers else (root, "max")
        # Any enclosing group's limit binds too, and a container sees only the top one.
        for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int((top / folder / f"memory.{name}").read_text()))
    return min(limits)


def memory_cap_hint() -> str:
    """Words to add to a failure, if this process is under a limit that may have caused it."""
    for flag, kind in (("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            return f"; memory is capped at {limit / 2**30:.1f} GiB here (ulimit {flag})"
    return ""
