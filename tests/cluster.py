"""A real SLURM on loopback, from the slurm-local script beside this file."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import wait_for

SCRIPT = Path(__file__).with_name("slurm-local")


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": os.environ["PATH"]}
        self._own = self.environment | {"SLURM_LOCAL_DIR": folder}

    def __call__(self, *command, **variables):
        done = subprocess.run(
            list(map(str, command)), env=self._own | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def jobs(self, *options):
        return self("squeue", "--noheader", "--array", "--format=%i", *options).split()

    def drain(self, seconds=400):
        wait_for(lambda: not self.jobs(), seconds)

    def clear(self):
        self("scancel", "--user=root")
        self.drain()

    def states(self, job_id):
        """Of every allocation that the job had."""
        options = ("--noheader", "--allocations", "--duplicates", "--parsable2", "--format=State")
        return self("sacct", *options, f"--jobs={job_id}").split()


@contextmanager
def start_cluster(extra=""):
    # Not pytest's folder: socket paths must be short, and munge wants every parent open.
    folder = tempfile.mkdtemp(prefix="slurm-", dir="/tmp")
    Path(folder).chmod(0o755)
    cluster, port = Cluster(folder), 17000 + os.getpid() % 3000 * 4
    try:
        cluster(SCRIPT, "up", SLURM_LOCAL_PORT=str(port), SLURM_LOCAL_EXTRA=extra)
        yield cluster
    finally:
        cluster(SCRIPT, "down")
        shutil.rmtree(folder, ignore_errors=True)
