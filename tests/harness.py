"""Runs the real command line in a scratch folder."""

import io
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
from PIL import Image
from sklearn.datasets import load_digits

from mpt_sweep.cli.main import main

ROOT = Path(__file__).parents[1]
TINY = ("epochs=2", "model.width=8", "noise_levels=[0.5]")


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def digit_images():
    digits = load_digits()
    return (digits.images * 255 / 16).round().astype(np.uint8), digits.target


def save_class_folders(folder, images, labels, names=None):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        path = folder / (names[label] if names else str(label)) / f"{index:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.python = sys.executable
        self._processes = []
        # No SLURM is on this path, so nothing can reach a cluster that the tests did not start.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH"))}
        self.environment = inherited | {"PATH": str(folder / "bin"), "CUDA_VISIBLE_DEVICES": ""}

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, content):
        path = self / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def add_troubles(self):
        shutil.copy(ROOT / "tests" / "troubles.py", self.folder)

    def start(self, *arguments):
        process = subprocess.Popen(
            [self.python, "-m", "mpt_sweep", *map(str, arguments)],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def finish(self, process, status=0):
        output = process.communicate(timeout=420)[0]
        assert process.returncode == status, output
        return output

    def run(self, *arguments, status=0):
        return self.finish(self.start(*arguments), status)

    def call(self, *arguments, status=0):
        """As `run`, but in this process, which saves seconds. What workers print is left out."""
        with (
            chdir(self.folder),
            patch.dict(os.environ, self.environment, clear=True),
            patch.object(sys, "argv", ["mpt_sweep", *map(str, arguments)]),
            patch.object(sys, "path", [str(self.folder), *sys.path]),
            redirect_stdout(output := io.StringIO()),
            redirect_stderr(output),
        ):
            assert main() == status, output.getvalue()
        return output.getvalue()

    def end_processes(self):
        for process in self._processes:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()
                process.communicate()

    def files(self, name, out="results"):
        return sorted((self / out).glob(f"runs/*/{name}"))

    def records(self, out="results"):
        return {p.parent.name: json.loads(p.read_text()) for p in self.files("record.json", out)}

    def numbers(self, out="results"):
        """All that must not depend on how a sweep was disturbed."""
        assert not self.files("checkpoint.*", out) + self.files("draft.*", out)
        weights = {path.parent.name: path.read_bytes() for path in self.files("weights.*", out)}
        return {
            name: (record["status"], record["curves"], record["measurements"], weights.get(name))
            for name, record in self.records(out).items()
        }

    def status(self, out="results"):
        return json.loads(self.run("status", out, "--json"))
