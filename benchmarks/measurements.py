"""Times adding each measurement to a finished run, beside a plain PyTorch script. Linux only.

Both are whole commands on one thread. The run has learnt noisy digits, since an attack's time
depends on how many images withstand it. Each cell ends with the figure that was measured.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import inputs
import mpt_sweep
from measure import OURS, header, measure, row

SWEEP = (
    *("dataset=custom", "dataset.path=own_train.npz", "model=small", "loss=cross_entropy"),
    *("epochs=10", "noise_levels=[]", "precision=fp32", "threads=1", "device=cpu"),
)
STOCK = (sys.executable, Path(__file__).with_name("stock_measurements.py").resolve())


def save_inputs(folder: Path, scale: int) -> None:
    digits, random = load_digits(), np.random.default_rng(0)

    def noisy(rows: np.ndarray, spread: int) -> np.ndarray:
        pixels = 16 * digits.images[rows, :, :, None] + random.normal(
            0, spread, (len(rows), 8, 8, 3)
        )
        return pixels.clip(0, 255).astype(np.uint8)

    train, test = np.arange(1400), random.integers(1400, 1797, 2000 * scale)
    for split, rows in (("train", train), ("test", test)):
        np.savez(folder / f"own_{split}.npz", images=noisy(rows, 8), labels=digits.target[rows])
    np.savez(folder / "other.npz", images=inputs.patches(20_000 * scale, 8))
    (folder / "corrupted").mkdir()
    np.save(folder / "corrupted/labels.npy", np.tile(digits.target[test], 5))
    for number in range(1, 4):
        levels = [noisy(test, 10 * number * severity) for severity in range(1, 6)]
        np.save(folder / f"corrupted/noise{number}.npy", np.concatenate(levels))


def rows(folder: Path, scale: int) -> Iterator[tuple[str, tuple[str, str]]]:
    save_inputs(folder, scale)
    measure(*OURS, *SWEEP, cwd=folder)
    (run,) = folder.glob("results/runs/*")

    def both(job: str, figure: str, *overrides: str) -> tuple[str, str]:
        ours = measure(*OURS, *SWEEP, *overrides, cwd=folder)
        if figure:
            value = mpt_sweep.load_runs(folder / "results")[figure].iloc[0]
        else:
            value = mpt_sweep.load_scores(run).query("not ood")["energy"].mean()
        plain = measure(*STOCK, job, run / "weights.safetensors", cwd=folder)
        return f"{ours}; {value:.4f}", f"{plain}; {float(plain.output):.4f}"

    record = json.loads((run / "record.json").read_text())
    stored = record["measurements"]
    record["measurements"] = {key: stored[key] for key in stored if "calibration" not in key}
    (run / "record.json").write_text(json.dumps(record))
    yield "`nll` and `ece`, 2,000 test images", both("calibration", "ece")
    keeping = ("ood={far:[other.npz]}", "keep_scores=true")
    yield "a group with a new OOD set of 20,000, and kept scores", both("scores", "", *keeping)
    started = time.perf_counter()
    mpt_sweep.load_scores(run)
    yield "`load_scores` of those", (f"{time.perf_counter() - started:.3f} s", "")
    shifted = both("shifted", "shifted_accuracy", "shifted=[corrupted]")
    yield "3 corruptions at 5 severities, 30,000 images", shifted
    attack = ("measurement=pgd", "measurement.eps=32/255")
    yield "PGD of 20 steps on the test images", both("pgd", "pgd", *attack)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--usual-only", action="store_true", help="leave out ten times the size")
    for scale in (1,) if parser.parse_args().usual_only else (1, 10):
        header("usual size" if scale == 1 else "ten times", "mpt-sweep", "plain PyTorch")
        with tempfile.TemporaryDirectory() as folder:
            for label, cells in rows(Path(folder), scale):
                row(label, *cells)


if __name__ == "__main__":
    main()
