// One run: what became of it, its results, curves, scores and settings.

const RUNS = JSON.parse(embedded("run-data"));
const CURVE_NAMES = { loss: "training loss", accuracy: "training accuracy" };
let detailLines;

const settingOf = (key, at) => RUNS.settings[key].values[RUNS.settings[key].of[at]];
const stateOf = at => RUNS.states[at] + (RUNS.remarks[at] && ` (${RUNS.remarks[at]})`);

function smallTable(title, header, rows) {
  const line = (cells, tag) => html("tr", {}, cells.map((cell, at) => html(tag, at ? { class: "number" } : {}, cell)));
  const table = html("table", { style: `--columns: ${header.length}` },
    html("thead", {}, line(header, "th")), html("tbody", {}, rows.map(row => line(row, "td"))));
  return html("div", {}, html("h3", {}, title), html("div", { class: "scroll" }, table));
}

// By figure, a map of its parts, with the figure itself under "".
function figuresOf(values) {
  const figures = new Map();
  RUNS.figures.forEach((column, at) => {
    if (values[at] === null) return;
    const cut = column in RUNS.headings ? column.length : column.indexOf("@"), name = column.slice(0, cut);
    figures.set(name, (figures.get(name) ?? new Map()).set(column.slice(cut + 1), values[at]));
  });
  return figures;
}

// A row for each part and one for their mean. `columns` pairs a heading with a figure's parts.
function partsTable(title, kind, columns) {
  const parts = [...new Set(columns.flatMap(([, found]) => [...found.keys()]))].filter(Boolean);
  const row = (label, part) => [label, ...columns.map(([, found]) => formatted(found.get(part)))];
  const rows = parts.map(part => row(kind === "set" && RUNS.groups.includes(part) ? `mean of ${part}` : part, part));
  if (parts.length > 1) rows.push(row("mean", ""));
  return smallTable(title, [kind, ...columns.map(([heading]) => heading)], rows);
}

// A column for the parts themselves, and one for each severity that they have.
function bySeverity(parts) {
  const columns = new Map([["value", new Map()]]);
  for (const [part, value] of parts) {
    const [, row = part, level] = part.match(/^(.+)\/severity(\d+)$/) ?? [];
    const heading = level ? `severity ${level}` : "value";
    columns.set(heading, (columns.get(heading) ?? new Map()).set(row, value));
  }
  return [...columns];
}

function drawResults(figures) {
  const rest = new Map(figures), tables = [];
  rest.delete("noise_accuracy");
  for (const [prefix, where] of [["", "each OOD set"], ["validation_", "the validation outliers"]]) {
    for (const metric of ["auroc", "fpr95", "aupr"]) {
      const names = RUNS.scores.map(score => [score, `${prefix}${metric}_${score}`]).filter(([, name]) => rest.delete(name));
      const title = `${metric.toUpperCase()} for ${where}${metric === "fpr95" ? " (lower is better)" : ""}`;
      if (names.length) tables.push(partsTable(title, "set", names.map(([score, name]) => [score, figures.get(name)])));
    }
  }
  const heading = name => RUNS.headings[name] ?? name;
  for (const [name, parts] of rest) {
    if (parts.size > parts.has("")) tables.push(partsTable(heading(name), "", bySeverity(parts)));
  }
  const tiles = [...rest].filter(([, parts]) => parts.has("")).map(([name, parts]) =>
    html("div", {}, html("dt", {}, heading(name)), html("dd", {}, formatted(parts.get("")))));
  return [html("dl", { class: "tiles" }, tiles), html("div", { class: "side-by-side" }, tables)];
}

function linePlot(title, xLabel, yLabel, lines) {
  const series = lines.map(([label, place, mean], look) => ({ label, look, mark: "line", place, mean }));
  const [xLimits, yLimits] = ["place", "mean"].map(axis => limitsOf(series.flatMap(each => each[axis])));
  return { title, xLabel, yLabel, series, xLimits, yLimits };
}

function drawCurves({ curves, epochs: [first, step] }, figures) {
  const plots = Object.entries(curves).filter(([, values]) => values.some(Number.isFinite)).map(([name, values]) => {
    const label = CURVE_NAMES[name] ?? name.replaceAll("_", " ");
    return linePlot(label, "epoch", label.split(" ").pop(), [[label, values.map((_, at) => first + at * step), values]]);
  });
  const noisy = [...figures.get("noise_accuracy") ?? []].map(([level, value]) => [Number(level), value]);
  if (noisy.length) {
    const points = [[0, figures.get("test_accuracy")?.get("")], ...noisy].sort(([a], [b]) => a - b);
    const line = ["test accuracy", points.map(([level]) => level), points.map(([, value]) => value)];
    plots.push(linePlot("test accuracy under noise", "noise level", "accuracy", [line]));
  }
  const accuracies = plots.filter(plot => plot.yLabel === "accuracy");
  const shared = limitsOf(accuracies.flatMap(plot => plot.series[0].mean));
  for (const plot of accuracies) plot.yLimits = shared;
  return plots.length > 0 && [html("h3", {}, "Curves"), drawPlots(plots)];
}

function drawHistograms(histograms) {
  const names = [...new Set(Object.values(histograms).flatMap(({ sets }) => sets.map(([name]) => name)))];
  const style = label => label === "test" ? { label, look: null, mark: "area" } : { label, look: names.indexOf(label) - names.includes("test"), mark: "steps" };
  const plots = Object.entries(histograms).map(([score, { range: [low, high], sets }]) => ({
    title: score,
    xLabel: "score",
    yLabel: "% of the set",
    xLimits: limitsOf([low, high]),
    yLimits: [0, 1.06 * Math.max(...sets.flatMap(([, shares]) => shares))],
    series: sets.map(([name, shares]) => ({
      ...style(name),
      place: [...shares, 0].flatMap((_, at) => Array(2).fill(low + (high - low) * at / shares.length)),
      mean: [0, ...shares.flatMap(share => [share, share]), 0],
    })),
  }));
  return plots.length > 0 && [
    html("h3", {}, "Scores"), drawLegend(names.map(style)), drawPlots(plots),
    html("p", { class: "caption" }, "A higher score calls an image more like the training images. A set that lies left of the test images is detected."),
  ];
}

function drawRun(at, { isTitled = true } = {}) {
  detailLines ??= embedded("run-details").split("\n");
  const details = JSON.parse(detailLines[at]), figures = figuresOf(details.figures);
  const [tiles, tables] = drawResults(figures);
  const given = key => settingOf(key, at) !== undefined;
  const settings = Object.keys(RUNS.settings).filter(given).map(key => [key, settingOf(key, at) || "none"]);
  return html("div", { class: "run" },
    isTitled && html("h2", {}, RUNS.names[at]),
    html("p", { class: "chips" },
      html("span", { class: `badge ${RUNS.states[at]}` }, stateOf(at)),
      RUNS.swept.filter(given).map(key => html("code", {}, `${key}=${settingOf(key, at) || "none"}`))),
    details.story.map(line => html("p", {}, line)),
    details.traceback && html("details", {}, html("summary", {}, "Traceback"), html("pre", {}, details.traceback)),
    tiles,
    drawCurves(details, figures),
    drawHistograms(details.histograms ?? {}),
    tables,
    details.unreadable && html("p", { class: "remark" }, details.unreadable),
    html("h3", {}, "Settings"),
    html("dl", { class: "settings" }, settings.map(([key, value]) => html("div", {}, html("dt", {}, key), html("dd", {}, value)))),
    html("p", { class: "caption" }, "Its files are in ", html("code", {}, details.folder)),
  );
}
