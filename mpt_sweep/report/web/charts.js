// Draws plots as SVG, in the page's own colours. Users' text only ever becomes text nodes.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter(child => child || child === 0));
  return node;
}
const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const embedded = id => document.getElementById(id).textContent;

const LOOKS = Number(getComputedStyle(document.documentElement).getPropertyValue("--looks"));
const DASHES = ["none", "6 3", "1.5 2.5", "7 2.5 1.5 2.5"];
const circle = r => `m${-r},0a${r},${r} 0 1 0 ${2 * r},0a${r},${r} 0 1 0 ${-2 * r},0`;
const SHAPES = [circle(3), "m-2.7,-2.7h5.4v5.4h-5.4z", "m0,-3.5l3.3,6h-6.6z", "m0,-3.7l3.7,3.7l-3.7,3.7l-3.7,-3.7z", "m0,3.5l3.3,-6h-6.6z"];
const SPECIAL_SHAPES = { ring: circle(7), cross: "m-3.5,-3.5l7,7m0,-7l-7,7" };
const NARROW = 300, WIDE = 420, LETTER = 7.2, MOST_MARKERS = 12, MOST_PLOTS = 12;

function formatted(value) {
  if (value === null || value === undefined) return "";
  const size = Math.abs(value = Number(value));
  if (size === Infinity) return value > 0 ? "∞" : "−∞";
  return size === 0 || (size >= 0.001 && size < 1000) ? value.toFixed(3) : value.toExponential(2);
}

// Round values within the limits, as [place, label].
function roundTicks([low, high], most, isWhole) {
  const rough = (high - low) / most, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(isWhole ? 1 : 0, power * [1, 2, 5, 10].find(factor => factor * power >= rough));
  const first = Math.ceil(low / step), count = Math.floor(high / step) - first + 1;
  const decimals = Math.max(0, -Math.floor(Math.log10(step) + 1e-9));
  const isExtreme = Math.max(-low, high) >= 1e5 || Math.max(-low, high) < 1e-3;
  return Array.from({ length: Math.min(count, most + 1) || 0 }, (_, at) => {
    const value = (first + at) * step + 0;
    const label = isExtreme && value ? Number(value.toPrecision(6)).toExponential() : value.toFixed(Math.min(decimals, 20));
    return [value, label];
  });
}

function limitsOf(values) {
  const finite = values.filter(Number.isFinite);
  const low = Math.min(...finite), high = Math.max(...finite);
  const margin = 0.06 * (high - low) || 0.06 * Math.abs(high) || 0.06;
  return finite.length ? [low - margin, high + margin] : [0, 1];
}

const coloured = (look, ...children) =>
  svg("g", { class: "series", style: look === null ? "" : `--look: var(--look${look % LOOKS})` }, children);

function marker(look, mark, x, y, title) {
  const shape = SPECIAL_SHAPES[mark] ?? SHAPES[(look ?? 0) % SHAPES.length];
  return svg("path", { class: mark, d: `M${x},${y}${shape}` }, title && svg("title", {}, title));
}

const trace = (look, d) => svg("path", { class: "trace", d, "stroke-dasharray": DASHES[look % DASHES.length] });

function drawLegend(entries) {
  return html("div", { class: "legend" }, entries.map(({ label, look, mark }) => {
    const key = coloured(
      look,
      ["line", "steps"].includes(mark) && trace(look, "M0,8h30"),
      mark === "area" ? svg("path", { class: "area", d: "M0,2h30v12h-30z" }) : mark !== "steps" && marker(look, mark, 15, 8),
    );
    return html("span", {}, svg("svg", { viewBox: "0 0 30 16", "aria-hidden": true }, key), label);
  }));
}

// `point` gives the position of a place and a value.
function drawSeries({ label, look, mark, place, mean, low = [], high = [], lost = [], names = [] }, point) {
  const drawn = [...place.keys()].filter(at => Number.isFinite(mean[at]));
  const path = drawn.map((at, rank) => (drawn[rank - 1] === at - 1 ? "L" : "M") + point(place[at], mean[at])).join("");
  if (mark === "area") return coloured(look, svg("path", { class: "area", d: path }));
  if (mark === "steps") return coloured(look, trace(look, path));
  const barred = drawn.filter(at => Number.isFinite(low[at]));
  const every = mark === "line" && !barred.length ? Math.ceil(drawn.length / MOST_MARKERS) : 1;
  const told = at => `${label}, ${names[at] ?? place[at]}: ${formatted(mean[at])}`
    + (Number.isFinite(low[at]) ? ` (${formatted(low[at])} to ${formatted(high[at])})` : "");
  return coloured(
    look,
    barred.map(at => svg("path", { class: "interval", d: `M${point(place[at], low[at])}L${point(place[at], high[at])}` })),
    mark === "line" && trace(look, path),
    drawn.filter((at, rank) => lost[at] || rank % every === 0)
      .map(at => marker(look, lost[at] ? "cross" : mark, ...point(place[at], mean[at]), told(at))),
  );
}

function drawPlot({ title, xLabel, yLabel, xLimits, yLimits, ticks, sideways, series }, width) {
  const widest = found => LETTER * Math.max(0, ...found.map(([, label]) => label.length));
  const [across, down] = sideways ? [yLimits, [xLimits[1], xLimits[0]]] : [xLimits, yLimits];
  const sideTicks = sideways ? ticks : roundTicks(down, 6);
  const left = widest(sideTicks) + (sideways ? 8 : 26), right = width - 10, top = 8;
  const bottom = top + (sideways ? Math.max(60, ticks.length * Math.max(20, 6 * series.length + 6)) : 70 + 0.3 * width);
  let footTicks = sideways ? null : ticks;
  for (let most = 7; !footTicks; most--) {
    const found = roundTicks(across, most, xLabel === "epoch");
    if (most < 3 || (found.length + 1) * (widest(found) + 8) < right - left + 20) footTicks = found;
  }
  const scale = ([low, high], start, end) => value => +(start + (value - low) / (high - low) * (end - start)).toFixed(1);
  const x = scale(across, left, right), y = scale(down, bottom, top);
  const point = (place, value) => sideways ? [x(value), y(place)] : [x(place), y(value)];
  const text = (atX, atY, anchor, words, more) => svg("text", { x: atX, y: atY, "text-anchor": anchor, ...more }, words);
  const rule = (kind, d) => svg("path", { class: kind, d });
  const middle = (top + bottom) / 2;
  return html("figure", {}, html("figcaption", {}, title), svg(
    "svg",
    { viewBox: `0 0 ${width} ${bottom + 40}`, role: "img", "aria-label": `${title}: ${yLabel} by ${xLabel}` },
    sideTicks.map(([at, label]) => [
      rule("grid", `M${left},${y(sideways ? at - 0.5 : at)}H${right}`),
      text(left - 6, y(at) + 4, "end", label),
    ]),
    footTicks.map(([at, label]) => [
      sideways ? rule("grid", `M${x(at)},${top}V${bottom}`) : rule("axis", `M${x(at)},${bottom}v4`),
      text(x(at), bottom + 18, "middle", label),
    ]),
    rule("axis", `M${left},${bottom}H${right}`),
    text((left + right) / 2, bottom + 35, "middle", sideways ? yLabel : xLabel),
    !sideways && text(11, middle, "middle", yLabel, { transform: `rotate(-90 11 ${middle})` }),
    series.map(each => drawSeries(each, point)),
  ));
}

function drawPlots(plots) {
  const isWide = plots.length < 3 && innerWidth > 600;
  return html("div", { class: isWide ? "plots wide" : "plots" }, plots.map(plot => drawPlot(plot, isWide ? WIDE : NARROW)));
}

for (const [name, { legend, plots }] of Object.entries(JSON.parse(embedded("figure-data")))) {
  const shown = plots.length > MOST_PLOTS ? MOST_PLOTS / 2 : plots.length, rest = plots.slice(shown);
  build(document.querySelector(`[data-figure=${name}]`), {}, [
    drawLegend(legend),
    drawPlots(plots.slice(0, shown)),
    rest.length > 0 && html("details", {}, html("summary", {}, `${rest.length} more plots`), drawPlots(rest)),
  ]);
}
