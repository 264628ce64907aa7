"""Times the report on the paper's grid and on ten times it, and then its page in a browser."""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

import inputs
from measure import header, row
from mpt_sweep.store.records import Record

ROOT = Path(__file__).parents[1]
FLAGS = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
# Run by an earlier release, it leaves out of a folder's files what that release does not know.
TO_EARLIER_FORMAT = """
import json, pathlib, sys
from pydantic import ValidationError
from mpt_sweep.store.plans import Plan
from mpt_sweep.store.records import Record

for kind, pattern in ((Plan, "plans/*.json"), (Record, "runs/*/record.json")):
    for path in pathlib.Path(sys.argv[1]).glob(pattern):
        data = json.loads(path.read_text()) | {"format": 1}
        try:
            kind.model_validate(data)
        except ValidationError as error:
            for problem in error.errors():
                *steps, last = problem["loc"]
                part = data
                for step in steps:
                    part = part[step]
                del part[last]
        path.write_text(json.dumps(data, indent=1))
"""


def run(source: Path, *arguments: object) -> tuple[float, float]:
    """The seconds on the clock and on the processor that Python takes, with this code."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(source)}
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, cwd=source, env=environment, check=True, stdout=subprocess.DEVNULL)
    seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, sum(after[:2]) - sum(before[:2])


def in_browser(page: Page, file: Path) -> Iterator[tuple[str, str]]:
    """Each action until its result is painted."""
    actions: dict[str, Callable[[], object]] = {
        "opening the page": lambda: page.goto(file.as_uri()),
        "a search": lambda: page.fill("#search", "joint alpha=4"),
        "a filter": lambda: page.select_option("[aria-label=state]", "finished"),
        "sorting": lambda: page.click("#run-table th:last-child"),
        "opening a run": lambda: (page.click("#run-table td"), page.wait_for_selector(".run")),
    }
    for name, action in actions.items():
        started = time.perf_counter()
        action()
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        yield name, f"{time.perf_counter() - started:.2f} s"


def timings(sweep: Path, earlier: Path | None, repeats: int) -> Iterator[tuple[str, str]]:
    sources = ({"`report` of the earlier release": earlier} if earlier else {}) | {"`report`": ROOT}
    if earlier:
        run(earlier, "-c", TO_EARLIER_FORMAT, sweep)
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in sources}
    for _ in range(repeats):
        for name, source in sources.items():
            found[name].append(run(source, "-m", "mpt_sweep", "report", sweep))
    for name, times in found.items():
        clock, processor = map(min, zip(*times, strict=True))
        yield name, f"{clock:.1f} s, {processor:.1f} s of CPU"
    file = sweep / "report/index.html"
    yield "the page's size", f"{file.stat().st_size / 1e6:.1f} MB"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        yield from in_browser(browser.new_page(), file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--earlier", type=Path, help="a checkout of 0.1.0, to time beside this one")
    parser.add_argument("--repeats", type=int, default=3, help="the quickest counts")
    parser.add_argument("--usual-only", action="store_true", help="leave out ten times the size")
    options = parser.parse_args()
    stored = sorted(ROOT.glob("tests/stored_sweep/runs/*-a4-*/record.json"))[0]
    template = Record.model_validate_json(stored.read_text())
    earlier, columns = options.earlier and options.earlier.resolve(), []
    for scale in (1,) if options.usual_only else (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            sweep = inputs.save_sweep(Path(folder), template, 5 * scale)
            columns.append(dict(timings(sweep, earlier, options.repeats if scale == 1 else 1)))
    header("", *("1,080 runs", "10,800 runs")[: len(columns)])
    for label in columns[0]:
        row(label, *(column[label] for column in columns))


if __name__ == "__main__":
    main()
