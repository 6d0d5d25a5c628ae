// Reads what views.py computed, fills the table, and keeps the plots in step with the controls.

const TYPED = { f8: Float64Array, i4: Int32Array, i2: Int16Array, i1: Int8Array };
const data = JSON.parse(byId("data").textContent, (_, item) => {
  if (!item?.typed) return item;
  const bytes = Uint8Array.from(atob(item.base64), (letter) => letter.charCodeAt(0));
  return Array.from(new TYPED[item.typed](bytes.buffer));
});

// The browser keeps the choices for Back and reload, unless the file has been written again.
const identity = JSON.stringify([data.title, data.trace, data.rows.map((row) => row.name)]);
const choices = history.state?.identity === identity ? history.state : { identity, row: 0, clipping: 0, x: data.trace };
let collapseRange;

const chosenRow = () => data.rows[choices.row];
// A GGML type has one view, but the clipping stays chosen for the next scheme.
const chosenView = () => chosenRow().by_clipping[choices.clipping] ?? chosenRow().by_clipping[0];

function clippingText(row) {
  if (!row.scheme) return `as ${row.name} stores it`;
  if (choices.clipping) return `clipped to keep ${data.percentiles[choices.clipping - 1]}%`;
  return data.table_is_clipped ? "with the range that the table uses" : "with no clipping";
}

function middleValue() {
  const { dots } = chosenRow();
  const middle = dots[Math.floor(dots.length / 2)];
  return digits(middle, digitsFor(middle, chosenView().scale) - 2);
}

const tracedText = () => choices.x.trim() || middleValue();
const tracedValue = () => toNumber(parseDecimal(tracedText()) ?? parseDecimal(middleValue()));
const showChosenTrace = () => showTrace(chosenRow(), chosenView(), tracedText());
const showLevels = (range) => drawLevels(chosenRow(), chosenView(), tracedText(), range);

function showCollapse(range) {
  collapseRange = range;
  drawCollapse(chosenRow(), chosenView(), range);
}

function showTracedValue() {
  byId("x").placeholder = middleValue();
  showLevels(openingRange(chosenView().levels, tracedValue()));
  showChosenTrace();
}

function showAll() {
  tableRows.forEach((tr, index) => tr.setAttribute("aria-selected", index === choices.row));
  byId("chosen").selectedIndex = choices.row;
  byId("clip").disabled = !chosenRow().scheme;
  byId("clip").selectedIndex = chosenRow().scheme ? choices.clipping : 0;
  byId("x").value = choices.x;
  showMaps();
  showCollapse(collapseRange);
  showTracedValue();
}

function choose(changes, show = showAll) {
  history.replaceState(Object.assign(choices, changes), "");
  show();
}

const size = data.matrix[0] * data.matrix[1];
const worstRmse = Math.max(...data.rows.map((row) => row.rmse)) || 1;
const tableRows = data.rows.map((row, index) => {
  const bar = element("div");
  bar.style.width = `${(100 * row.rmse) / worstRmse}%`;
  const cells = [
    row.name, scientific(row.rmse), bar, fixed(row.storage.bits_per_weight, 2), scientific(row.max_error),
    row.snr_db === null ? (row.rmse ? "-∞" : "∞") : fixed(row.snr_db, 1),
    countAndShare(row.clamped, size), `${fixed(row.storage.ratio, 2)}×`,
  ];
  const tr = element("tr", ...cells.map((content) => element("td", content)));
  bar.parentNode.className = "bar";
  tr.classList.toggle("ggml", !row.scheme);
  tr.tabIndex = 0;
  tr.onclick = () => choose({ row: index });
  onKeys(tr, { Enter: tr.onclick });
  return tr;
});

document.title = `${data.title} · quantization lab`;
byId("title").textContent = data.title;
fillList("facts", [
  ["Shape", data.shape.join(" × ")],
  ["Values", whole(size)],
  ["Mean", digits(data.mean)],
  ["Standard deviation", digits(data.deviation)],
  ["Largest magnitude", `${digits(data.largest.value, 4)} in row ${data.largest.cell[0]}, column ${data.largest.cell[1]}`],
]);
document.querySelector("#schemes tbody").append(...tableRows);
byId("chosen").append(...data.rows.map((row) => element("option", row.name)));
const clippings = [data.table_is_clipped ? "as in the table" : "none", ...data.percentiles.map((p) => `keep ${p}%`)];
byId("clip").append(...clippings.map((label) => element("option", label)));
const showMaps = controlMaps(chosenRow);
showAll();

byId("chosen").onchange = ({ target }) => choose({ row: target.selectedIndex });
byId("clip").onchange = ({ target }) => choose({ clipping: target.selectedIndex });
byId("x").oninput = ({ target }) => choose({ x: target.value }, showTracedValue);
controlZoom("collapse", showCollapse, (range) => middleDot(chosenRow().dots, range));
controlZoom("levels", showLevels, (range) => {
  const x = tracedValue();
  return clamp(x, range) === x ? x : clamp(middleOf(range), stepsOf(chosenView().levels).ends);
});
onClick(byId("levels"), (clicked) => {
  const [from, to] = byId("levels").layout.xaxis.range;
  const probe = probesIn([from, to])[Math.round(PROBES * clamp((clicked - from) / (to - from), [0, 1]))];
  choose({ x: (byId("x").value = String(probe)) }, () => showLevels([from, to]));
  showChosenTrace();
});
byId("levels").on("plotly_hover", ({ points }) => showTrace(chosenRow(), chosenView(), String(points[0].x)));
byId("levels").on("plotly_unhover", showChosenTrace);
