// Draws what views.py computed. Nothing is quantized here, and text is only ever set as text.
"use strict";

const TYPED = { f8: Float64Array, f4: Float32Array, i4: Int32Array, i2: Int16Array, i1: Int8Array };
const [INK, SOFT, RULE, ACCENT, WARM] = ["#1c2430", "#5d6878", "#e9ecf1", "#2563a8", "#c2571a"];
const CONFIG = { displaylogo: false, responsive: true, modeBarButtonsToRemove: ["select2d", "lasso2d", "toImage", "sendChartToCloud"] };

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent, (_, item) => {
  if (!item?.typed) return item;
  const bytes = Uint8Array.from(atob(item.base64), (letter) => letter.charCodeAt(0));
  return Array.from(new TYPED[item.typed](bytes.buffer));
});

const digits = (x, count = 3) =>
  Number.isFinite(x) ? String(Number(x.toPrecision(count))) : x < 0 ? "−∞" : "∞";
const signed = (x) => (x > 0 ? "+" : "") + digits(x);
const whole = (n) => n.toLocaleString("en-US");
const percent = (share) => (share ? `${digits(100 * share, 2)}%` : "0");

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function fillList(id, pairs) {
  const row = ([term, text]) => element("div", element("dt", term), element("dd", text));
  byId(id).replaceChildren(...pairs.map(row));
}

const axis = (title, more) =>
  ({ title: { text: title, standoff: 8 }, gridcolor: RULE, zerolinecolor: RULE, automargin: true, ...more });

function draw(id, traces, layout) {
  const shared = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: SOFT },
    margin: { l: 48, r: 8, t: 26, b: 40 },
    hoverlabel: { bgcolor: "#fff", bordercolor: SOFT, font: { color: INK } },
    showlegend: false,
  };
  return Plotly.react(id, traces, { ...shared, ...layout }, CONFIG);
}

function drawHeat(row) {
  const { top, left, shape: [height, width], values, outliers } = data.window;
  const grid = (cell) => Array.from({ length: height }, (_, r) =>
    Array.from({ length: width }, (_, c) => cell(r * width + c)));
  const { code, back, error, scale } = row.heat;
  const text = grid((i) =>
    `value ${digits(values[i], 9)}<br>step ${digits(scale[i], 6)}<br>code ${code[i]}` +
    `<br>back ${digits(back[i], 9)}<br>error ${digits(error[i], 6)}`);
  const map = {
    type: "heatmap", x0: left, y0: top, text,
    hovertemplate: "row %{y:d}, column %{x:d}<br>%{text}<extra></extra>",
    colorbar: { thickness: 10, outlinewidth: 0, tickformat: ".2~g" },
  };
  const around = (middle, signs) => [...signs.map((sign) => middle + sign / 2), null];
  const outlines = {
    mode: "lines", hoverinfo: "skip", line: { color: INK, width: 1.2 },
    x: outliers.flatMap(([, c]) => around(left + c, [-1, 1, 1, -1, -1])),
    y: outliers.flatMap(([r]) => around(top + r, [-1, -1, 1, 1, -1])),
  };
  const cells = { showgrid: false, zeroline: false, tickformat: "d" };
  const layout = () => ({
    height: Math.min(340, 150 + 14 * height), uirevision: "kept",
    xaxis: axis("column", { ...cells, range: [left - 0.5, left + width - 0.5] }),
    yaxis: axis("row", { ...cells, range: [top + height - 0.5, top - 0.5], dtick: Math.ceil(height / 8) }),
  });
  const reach = data.saturation || 1;
  const diverging = [[0, "#1f5fa8"], [0.25, "#8db8dd"], [0.5, "#fafafa"], [0.75, "#f0a981"], [1, "#b8351b"]];
  const rising = [[0, "#fcfaf6"], [0.35, "#f6c98a"], [0.7, "#d2602a"], [1, "#571a3c"]];
  const weights = { z: grid((i) => values[i]), zmin: data.mean - reach, zmax: data.mean + reach };
  const errors = { z: grid((i) => Math.abs(error[i])), zmin: 0, zmax: Math.max(...error.map(Math.abs)) || 1 };
  draw("weights", [{ ...map, ...weights, colorscale: diverging }, outlines], layout());
  draw("errors", [{ ...map, ...errors, colorscale: rising }, { ...outlines }], layout());

  const isAll = height === data.matrix[0] && width === data.matrix[1];
  byId("heat-note").textContent =
    (isAll ? "The whole tensor." : `A window around the largest magnitude: rows ${top} to ${top + height - 1}, ` +
      `columns ${left} to ${left + width - 1}.`) +
    " Weights saturate at three standard deviations, and those beyond are outlined. Hover for a cell's values.";
}

function drawCollapse(row) {
  const view = row.collapse[byId("clip").selectedIndex];
  const { dots, group } = row;
  const marker = { size: 6, opacity: 0.75, color: view.clamped.map((is) => (is ? WARM : ACCENT)) };
  const text = dots.map((x, i) =>
    `${digits(x, 7)} → code ${view.code[i]}${view.clamped[i] ? " (clamped)" : ""} → ${digits(view.back[i], 6)}`);
  const points = { mode: "markers", marker, text, hovertemplate: "%{text}<extra></extra>" };
  const falls = {
    mode: "lines", yaxis: "y2", hoverinfo: "skip", line: { color: "rgba(93,104,120,0.3)", width: 0.7 },
    x: dots.flatMap((x, i) => [x, view.back[i], null]), y: dots.flatMap(() => [1, 0, null]),
  };
  const tallest = Math.max(4, ...view.stack);
  draw("collapse", [
    falls,
    { ...points, yaxis: "y2", x: dots, y: dots.map(() => 1) },
    { ...points, x: view.back, y: view.stack },
  ], {
    height: 380, uirevision: row.name, hovermode: "closest",
    xaxis: axis("value"),
    yaxis: axis("values on the code", { domain: [0, 0.66], range: [tallest * 1.05, 1 - tallest * 0.025], fixedrange: true, dtick: Math.ceil(tallest / 5), zeroline: false }),
    yaxis2: axis("", { domain: [0.66, 1], range: [0, 1.15], fixedrange: true, showgrid: false, tickvals: [0, 1], ticktext: ["codes", "values"] }),
  });
  fillList("clip-facts", [
    ["Step", digits(view.scale)], ["RMSE in this group", digits(view.rmse)],
    ["Clamped", percent(view.clamped_share)], ["Codes the dots use", whole(view.codes_used)],
  ]);
  const collisions = view.collisions.map((c) => [`Code ${c.code}`, `${whole(c.distinct)} distinct values`]);
  fillList("collisions", collisions.length ? collisions : [["No two values share a code", ""]]);
  byId("collapse-note").textContent =
    `The group that holds the largest magnitude: ${group.where}. ` +
    (dots.length < group.size ? `The dots are a sample of ${whole(dots.length)} of its ${whole(group.size)} values. ` : "") +
    (group.sampled < group.size ? `Clipping and its figures use a sample of ${whole(group.sampled)}. ` : "") +
    "Each value falls to its code's level; clamped ones are orange. Drag to zoom, shift-drag to pan, double-click to reset.";
}

function showTrace(row, index) {
  const at = (step) => row.levels[step][index];
  fillList("trace", [
    ["Value x", digits(at("value"), 6)],
    ["Step s", digits(at("scale"), 6)],
    [row.mapping === "offset" ? "(x − min) / s" : "x / s", digits(at("position"), 6)],
    ["Rounded", String(at("offset"))],
    [`Raw code (z = ${at("zero")})`, String(at("raw_code"))],
    [at("raw_code") === at("code") ? "Code" : "Code, clamped", String(at("code"))],
    ["Back", digits(at("back"), 6)],
    ["Error", signed(at("error"))],
    ["Shared by", `${digits(at("low"), 5)} to ${digits(at("high"), 5)}`],
  ]);
}

function drawLevels(row) {
  const { value, code, low, high } = row.levels;
  const [first, last] = [value[0], value.at(-1)];
  const treads = code.flatMap((c, i) => (i && c === code[i - 1] ? [] : [i]));
  const stairs = {
    mode: "lines", hoverinfo: "skip", line: { color: ACCENT, width: 1.8 },
    x: treads.flatMap((i) => [Math.max(low[i], first), Math.min(high[i], last)]),
    y: treads.flatMap((i) => [code[i], code[i]]),
  };
  // Hundreds of steps look like a straight line, so the view opens on the middle ones.
  const middle = Math.floor(treads.length / 2);
  const [from, to] = treads.length > 40 ? [treads[middle - 14], treads[middle + 14]] : [0, value.length - 1];
  const probes = { mode: "markers", x: value, y: code, marker: { opacity: 0 }, hovertemplate: "code %{y}<extra></extra>" };
  draw("levels", [stairs, probes], {
    height: 380, uirevision: row.name, hovermode: "x",
    xaxis: axis("value", {
      showspikes: true, spikemode: "across", spikethickness: 1, spikecolor: WARM, spikedash: "solid",
      range: [value[from], value[to]], rangeslider: { thickness: 0.14, bgcolor: "#f5f7fa", yaxis: { rangemode: "auto" } },
    }),
    yaxis: axis("code", { tickformat: "d", fixedrange: false, range: [code[from] - 1, code[to] + 1] }),
  });
  showTrace(row, Math.floor(from + (to - from) * 0.62));
  const shown = treads.length < code.at(-1) - code[0] + 1 ? `A sample of ${whole(treads.length)} levels` : "Every level";
  byId("levels-note").textContent =
    `${shown} of the same group. Move along the staircase to follow one of ${whole(value.length)} evenly spaced values; ` +
    "the strip below it shows and moves the part in view.";
}

const chosenRow = () => data.rows[byId("chosen").selectedIndex];

function choose(index) {
  byId("chosen").selectedIndex = index;
  tableRows.forEach((tr, i) => tr.setAttribute("aria-selected", i === index));
  const row = chosenRow();
  const unclipped = row.has_own_clipping ? "as in the table" : row.mapping ? "none" : "Q8_0 never clips";
  const label = ({ percentile }) => (percentile ? `keep ${percentile}%` : unclipped);
  byId("clip").replaceChildren(...row.collapse.map((view) => element("option", label(view))));
  byId("clip").disabled = row.collapse.length === 1;
  drawHeat(row);
  drawCollapse(row);
  drawLevels(row);
}

const worstRmse = Math.max(...data.rows.map((row) => row.rmse)) || 1;
const tableRows = data.rows.map((row, index) => {
  const bar = element("div");
  bar.style.width = `${(100 * row.rmse) / worstRmse}%`;
  const cells = [
    row.name, row.rmse.toExponential(2), bar, row.max_error.toExponential(2), row.snr_db?.toFixed(1) ?? "∞",
    percent(row.clamped_share), row.storage.bits_per_weight.toFixed(2), `${row.storage.ratio.toFixed(2)}×`,
  ].map((content) => element("td", content));
  bar.parentNode.className = "bar";
  const tr = element("tr", ...cells);
  tr.tabIndex = 0;
  tr.onclick = () => choose(index);
  tr.onkeydown = (event) => event.key === "Enter" && choose(index);
  return tr;
});

document.title = `${data.title} · quantization lab`;
byId("title").textContent = data.title;
fillList("facts", [
  ["Shape", data.shape.join(" × ")],
  ["Values", whole(data.matrix[0] * data.matrix[1])],
  ["Mean", digits(data.mean)],
  ["Standard deviation", digits(data.deviation)],
  ["Largest magnitude", `${digits(data.largest.value, 4)} in row ${data.largest.cell[0]}, column ${data.largest.cell[1]}`],
]);
document.querySelector("#schemes tbody").append(...tableRows);
byId("chosen").append(...data.rows.map((row) => element("option", row.name)));
byId("chosen").onchange = (event) => choose(event.target.selectedIndex);
byId("clip").onchange = () => drawCollapse(chosenRow());
choose(0);
byId("levels").on("plotly_relayout", (change) => {
  if (!change["xaxis.range"]) return; // only the strip moves x without y
  const { value, code } = chosenRow().levels;
  const [from, to] = change["xaxis.range"].map((x) => code.at(value.findIndex((v) => v >= x)));
  Plotly.relayout("levels", { "yaxis.range": [from - 1, to + 1] });
});
byId("levels").on("plotly_hover", ({ points }) => showTrace(chosenRow(), points[0].pointIndex));
