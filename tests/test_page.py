"""The report's page in a browser, at the width of a laptop and of a phone."""

import shutil
from urllib.parse import unquote

import numpy as np
import pytest
from made_up_sweeps import HOSTILE, report, store, store_hostile, study

from harness import ROOT
from mpt_sweep.report.build import build_report
from mpt_sweep.specs.components import MPT_LOSSES
from mpt_sweep.store.scores import ScoreFiles

WIDTHS = {"laptop": 1280, "phone": 375}
A4_WIDTH = 688
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking"),
    *("--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
]
# Labels that overlap, leave their plot, or are too small to read.
BAD_LABELS = """() => [...document.querySelectorAll(".plots svg")].flatMap(svg => {
  const frame = svg.getBoundingClientRect(), texts = [...svg.querySelectorAll("text")];
  const boxes = texts.map(text => text.getBoundingClientRect());
  const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 1;
  const isBad = (box, at) => boxes.slice(0, at).some(other => meet(box, other))
    || box.left < frame.left - 4 || box.right > frame.right + 4
    || 12 * frame.width / svg.viewBox.baseVal.width < 8.5;
  return frame.width ? texts.filter((_, at) => isBad(boxes[at], at)).map(t => t.textContent) : [];
})"""
OVERFLOW = "node => node.scrollWidth - node.clientWidth"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture(scope="module")
def tab(browser):
    page, faults = browser.new_page(), []
    page.set_default_timeout(60_000)
    page.on("pageerror", faults.append)
    page.on("request", lambda asked: "index.html" in asked.url or faults.append(asked.url))
    return page, faults


@pytest.fixture
def visit(tab):
    """Opens a report. A page that raises an error or fetches anything fails the test."""
    page, faults = tab

    def opened(folder, width=WIDTHS["laptop"], address=""):
        page.goto("about:blank")
        page.emulate_media(media="screen", color_scheme="light")
        page.set_viewport_size({"width": width, "height": 800})
        page.goto((folder / "report/index.html").as_uri() + address)
        return page

    faults.clear()
    yield opened
    assert faults == []


@pytest.fixture(scope="module")
def digits(tmp_path_factory, browser):
    """A real sweep: 7 runs finished, 3 diverged, one failed and one is missing."""
    folder = shutil.copytree(ROOT / "tests/stored_sweep", tmp_path_factory.mktemp("p") / "demo")
    build_report([folder])
    return folder


@pytest.fixture(scope="module")
def cifar10(tmp_path_factory, browser):
    """Records in the shape of the paper's grid."""
    folder, random = tmp_path_factory.mktemp("p") / "grid", np.random.default_rng(0)
    results = [
        (
            {"dataset": "cifar10", "loss": loss, "alpha": alpha, "seed": seed},
            None if (alpha, seed) == (1, 0) else 0.5 + alpha / 40 + random.random() / 50,
        )
        for loss in MPT_LOSSES
        for alpha in (1, 2, 3, 4, 6, 8, 10, 14)
        for seed in range(3)
    ]
    sets = ("cifar100", "fashion_mnist", "kmnist", "mnist", "stl10", "svhn")
    store(folder, results, ood=sets)
    report(folder)
    return folder


@pytest.mark.parametrize("width", WIDTHS.values(), ids=WIDTHS)
@pytest.mark.parametrize("sweep", ["digits", "cifar10"])
def test_everything_fits_and_no_labels_overprint(request, visit, sweep, width):
    page = visit(request.getfixturevalue(sweep), width)
    if width == WIDTHS["laptop"]:
        box = page.locator(".answers").bounding_box()
        assert box["y"] + box["height"] < 800
    page.eval_on_selector_all("details", "all => all.forEach(each => { each.open = true; })")
    assert page.eval_on_selector("html", OVERFLOW) == 0
    assert page.locator(".plots svg").count() > 10
    assert page.evaluate(BAD_LABELS) == []
    page.locator("#run-table a", has_text="finished").first.click()
    page.wait_for_selector("dialog .plots")
    assert page.eval_on_selector("dialog", OVERFLOW) == 0
    assert page.evaluate(BAD_LABELS) == []


def test_it_opens_with_the_answer_and_shows_only_what_applies(visit, digits, cifar10):
    page = visit(digits)
    assert page.inner_text("h1") == "demo"
    assert "January 2027" in page.inner_text("#date")
    assert page.inner_text("#state").split() == (
        ["Incomplete", "7", "finished", "3", "diverged", "1", "failed", "1", "missing"]
    )
    assert page.locator("#best code").all_inner_texts() == ["loss=conditional_ce", "alpha=4"]
    assert page.locator("#conclusions li").count() == 3
    text = page.text_content("main") + page.text_content("footer")
    assert [text.count(words) for words in ("INCOMPLETE", "quick demo", "Bagci")] == [1, 1, 1]
    assert not any(words in text for words in ("Beside the paper", "MOOD", "joint_ce "))
    page = visit(cifar10)
    assert "Complete" in page.inner_text("#state")
    assert "MOOD" in page.inner_text("#table4")
    assert page.text_content("main").count("NOT a reproduction") == 1


def test_every_part_links_to_files_that_exist(visit, digits):
    page = visit(digits)
    links = "node => [...node.querySelectorAll('a')].map(a => a.getAttribute('href'))"
    for part in page.locator(".topic > article, .topic > details").all():
        name, linked = part.get_attribute("id"), part.evaluate(links)
        assert f"{name}.csv" in linked
        assert {f"{name}.tex", f"{name}.pdf"} & {*linked}
    ids = page.eval_on_selector_all("[id]", "all => all.map(each => '#' + each.id)")
    linked = page.eval_on_selector("body", links)
    assert "runs.csv" in linked
    for link in (link for link in linked if not link.startswith("#run=")):
        assert link in ids or (digits / "report" / unquote(link)).is_file()


def column(page, heading):
    at = page.locator("#run-table th").all_inner_texts().index(heading) + 1
    return page.locator(f"#run-table td:nth-child({at})").all_inner_texts()


@pytest.mark.parametrize("width", WIDTHS.values(), ids=WIDTHS)
def test_runs_are_searched_filtered_and_sorted(visit, cifar10, width):
    page = visit(cifar10, width)
    assert len(column(page, "seed")) == 50
    page.click("#more")
    assert len(column(page, "seed")) == 72
    page.fill("#search", "JOINT_int alpha=1")
    assert column(page, "state") == ["diverged", "finished", "finished"]
    page.fill("#search", "test_accuracy>0.69 seed=2")
    page.select_option("[aria-label=loss]", "joint_ce")
    assert column(page, "alpha") == ["8", "10", "14"]
    for _ in range(2):
        page.click("#run-table th:has-text('alpha')")
    assert column(page, "alpha") == ["14", "10", "8"]
    page.click("#state [data-state=diverged]")
    assert column(page, "state") == ["diverged"] * 3
    page.click("[data-runs]")
    assert column(page, "alpha") == ["14"] * 3
    page.click("#clear")
    assert page.inner_text("#count").startswith("72 runs")


def test_a_run_opens_to_its_results_or_to_what_went_wrong(visit, digits):
    page = visit(digits, WIDTHS["phone"])
    for state, words in (
        ("failed", ["killed by SIGKILL"]),
        ("diverged", ["stopped being finite at step"]),
        ("finished", ["training loss", "photos", "model.width"]),
    ):
        page.select_option("[aria-label=state]", state)
        page.locator("#run-table a").first.click()
        shown = page.wait_for_selector("dialog[open]").inner_text()
        assert all(each in shown for each in words)
        page.keyboard.press("Escape")
        page.wait_for_url("**#runs")
    run = study(digits).runs.query("status == 'finished'").iloc[-1]
    page = visit(digits, address=f"#run={run['run']}")
    cells = page.locator("dialog table").first.locator("td").all_inner_texts()
    scores = ("softmax", "energy", "max_energy")
    assert cells == ["photos", *(f"{run[f'auroc_{each}@photos']:.3f}" for each in scores)]


def test_kept_scores_are_drawn_and_damaged_ones_named(visit, tmp_path):
    store(tmp_path, [({"seed": 0}, 0.5), ({"seed": 1}, 0.5)], ood=["svhn"], kept=("energy",))
    for entry, asked in study(tmp_path).collection.sources:
        for name, images in asked.scored_sets.items():
            classes = dict.fromkeys(("label", "predicted"), np.zeros(400))
            scores = np.linspace(0, 1, 400) + 3 * (name == "test")
            ScoreFiles(entry.folder, entry.record).add(images, classes | {"energy": scores})
    other, last = study(tmp_path).runs["run"]
    next(tmp_path.glob(f"runs/{other}/*/quantiles.*")).write_text("{")
    report(tmp_path)
    page = visit(tmp_path, address=f"#run={last}")
    found = page.evaluate("JSON.parse(detailLines.at(-1)).histograms.energy.sets")
    shares = {name: np.array(each) for name, each in found}
    # Even scores fill a quarter of the range: the top one for the test set, and else the bottom.
    assert shares["test"][-6:] == pytest.approx([100 / 6] * 6, abs=1)
    assert shares["svhn"][:6] == pytest.approx([100 / 6] * 6, abs=1)
    assert page.locator("dialog figure:has-text('% of the set') .series").count() == 2
    assert "is missing or damaged" in visit(tmp_path, address=f"#run={other}").inner_text("dialog")


def test_dark_is_dark_and_print_is_light_and_whole(visit, cifar10):
    page = visit(cifar10, A4_WIDTH)
    ink = "() => Math.max(...getComputedStyle(document.body).color.match(/\\d+/g))"
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(ink) > 200
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.evaluate(ink) < 60
    assert page.eval_on_selector("html", OVERFLOW) == 0
    assert page.locator("details:not([open])").count() == 0
    assert len(column(page, "seed")) == 72


def test_names_stay_text(visit, tmp_path):
    store_hostile(tmp_path)
    report(tmp_path)
    page = visit(tmp_path, WIDTHS["phone"])
    page.locator("#run-table a", has_text="finished").first.click()
    assert HOSTILE in page.wait_for_selector("dialog[open] td").inner_text()
    assert HOSTILE in page.inner_text("header")
    assert page.locator("#x").count() == 0
    assert page.eval_on_selector("html", OVERFLOW) == 0


def test_one_run_is_the_whole_page_and_gets_advice(visit, tmp_path):
    store(tmp_path, [({"seed": 0}, 0.1), ({"seed": 1}, 0.6)])
    (run,) = tmp_path.glob("runs/*-s0-*")
    report(run)
    page = visit(run)
    assert "ended at or near chance. That is usual" in page.inner_text("#only-run")
    assert page.locator("#runs, #conclusions").count() == 0
