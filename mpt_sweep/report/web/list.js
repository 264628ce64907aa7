// The list of runs: its search, filters and order, and the opening of a run.

const PAGE_SIZE = 50;
const COMPARISONS = { ">": (a, b) => a > b, "<": (a, b) => a < b, ">=": (a, b) => a >= b, "<=": (a, b) => a <= b };
const everyRun = [...RUNS.names.keys()];
const element = id => document.getElementById(id);
const isNumber = text => text !== "" && text !== null && !Number.isNaN(Number(text));
const compare = (a, b) => isNumber(a) && isNumber(b) ? a - b || 0 : String(a).localeCompare(b);

function valueOf(key, at) {
  if (key === "state") return RUNS.states[at];
  if (Object.hasOwn(RUNS.listed, key)) return RUNS.listed[key][at];
  return Object.hasOwn(RUNS.settings, key) ? settingOf(key, at) ?? null : undefined;
}

let searchTexts;

// A word of the search as a test of a run: `key=value`, `key>number`, or any part of its text.
function matcher(word) {
  const [, key, sign, wanted] = word.match(/^([^<>=]+)([<>]=?|=)(.+)$/) ?? [];
  if (key && valueOf(key, 0) !== undefined) {
    const holds = sign === "="
      ? value => isNumber(value) && isNumber(wanted) ? +value === +wanted : String(value || "none").toLowerCase() === wanted.toLowerCase()
      : value => isNumber(value) && COMPARISONS[sign](+value, +wanted);
    return at => holds(valueOf(key, at));
  }
  searchTexts ??= everyRun.map(at =>
    [RUNS.names[at], stateOf(at), RUNS.causes[at], ...RUNS.swept.map(key => settingOf(key, at))].join(" ").toLowerCase());
  return at => searchTexts[at].includes(word.toLowerCase());
}

// A run that was tested in several ways has a row for each, which the address tells apart.
const addressOf = at => `#run=${encodeURIComponent(RUNS.names[at])}` + (RUNS.names.indexOf(RUNS.names[at]) < at ? `&row=${at}` : "");

function setUpDialog() {
  const dialog = element("run");
  const follow = () => {
    const asked = new URLSearchParams(location.hash.slice(1));
    const at = RUNS.names.indexOf(asked.get("run"), Number(asked.get("row")));
    if (at < 0) return dialog.close();
    dialog.lastElementChild.replaceChildren(drawRun(at));
    if (!dialog.open) dialog.showModal();
    dialog.scrollTop = 0;
  };
  addEventListener("hashchange", follow);
  element("close").addEventListener("click", () => dialog.close());
  dialog.addEventListener("click", ({ clientX: x, clientY: y, target }) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    if (target === dialog && (x < left || x > right || y < top || y > bottom)) dialog.close();
  });
  dialog.addEventListener("close", () => {
    if (!dialog.open && location.hash.startsWith("#run=")) history.replaceState(null, "", "#runs");
  });
  follow();
}

function setUpList() {
  const table = element("run-table"), form = element("filters"), search = element("search");
  const keys = ["state", ...RUNS.swept, ...Object.keys(RUNS.listed)];
  const headingOf = key => Object.hasOwn(RUNS.listed, key) ? RUNS.headings[key] : key;
  let order = everyRun, picked = null, limit = PAGE_SIZE;

  const selects = new Map(["state", ...RUNS.swept].map(key => {
    const values = [...new Set(key === "state" ? RUNS.states : RUNS.settings[key].values)].sort(compare);
    const options = values.map(value => html("option", { value }, `${key}: ${value || "none"}`));
    return [key, html("select", { "aria-label": key }, html("option", {}, `${key}: all`), options)];
  }));
  form.append(...selects.values());

  const row = at => html("tr", {},
    html("td", {}, html("a", { href: addressOf(at), title: RUNS.names[at] }, html("i", { class: `dot ${RUNS.states[at]}` }), stateOf(at))),
    RUNS.swept.map(key => settingOf(key, at)).map(text =>
      html("td", text?.length > 20 ? { class: "prose", title: text } : {}, text === "" ? "none" : text)),
    Object.values(RUNS.listed).map(values => html("td", { class: "number" }, formatted(values[at]))));

  function show(most = PAGE_SIZE) {
    const tests = search.value.split(/\s+/).filter(Boolean).map(matcher);
    for (const [key, select] of selects) {
      if (select.selectedIndex > 0) tests.push(at => valueOf(key, at) === select.value);
    }
    if (picked) tests.push(at => picked.has(RUNS.ids[at]));
    const found = order.filter(at => tests.every(test => test(at)));
    table.tBodies[0].replaceChildren(...found.slice(0, limit = most).map(row));
    const [matching, all] = [found, order].map(each => each.length.toLocaleString("en"));
    element("count").textContent = (tests.length ? `${matching} of ${all} runs match` : `${all} runs`)
      + (found.length > limit ? `; the first ${limit} are shown.` : ".");
    element("clear").hidden = !tests.length;
    element("more").hidden = found.length <= limit;
  }

  function sortBy(key, heading) {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const values = everyRun.map(at => valueOf(key, at));
    // Runs without a value go last in either direction.
    order = [...order].sort((a, b) => (values[a] === null) - (values[b] === null) || sign * compare(values[a], values[b]));
    show();
  }

  function only(ids, state) {
    search.value = "";
    for (const select of selects.values()) select.selectedIndex = 0;
    if (state) selects.get("state").value = state;
    picked = ids ? new Set(ids.split(",").map(Number)) : null;
    show();
  }

  table.style.setProperty("--columns", keys.length);
  table.tHead.append(html("tr", {}, keys.map(key => {
    const heading = html("th", { scope: "col" }, html("button", { title: `Sort by ${key}` }, headingOf(key)));
    heading.addEventListener("click", () => sortBy(key, heading));
    return heading;
  })));
  table.tBodies[0].addEventListener("click", ({ target }) => {
    if (!target.closest("a")) target.closest("tr")?.querySelector("a").click();
  });
  form.addEventListener("input", () => show());
  form.addEventListener("submit", event => event.preventDefault());
  form.addEventListener("reset", () => only());
  element("more").addEventListener("click", () => show(4 * limit));
  for (const link of document.querySelectorAll("[data-state], [data-runs]")) {
    link.addEventListener("click", () => only(link.dataset.runs, link.dataset.state));
  }
  let limitOnScreen;
  addEventListener("beforeprint", () => { limitOnScreen = limit; show(Infinity); });
  addEventListener("afterprint", () => show(limitOnScreen));
  show();
}

// What is folded opens when a link leads to it, and for printing.
function setUpFolding() {
  addEventListener("hashchange", () => document.querySelector("details:target")?.setAttribute("open", ""));
  let opened = [];
  addEventListener("beforeprint", () => {
    opened = [...document.querySelectorAll("details:not([open])")];
    for (const each of opened) each.open = true;
  });
  addEventListener("afterprint", () => opened.forEach(each => { each.open = false; }));
}

if (element("only-run")) {
  element("only-run").append(...everyRun.map(at => drawRun(at, { isTitled: false })));
} else {
  setUpList();
  setUpDialog();
}
setUpFolding();
