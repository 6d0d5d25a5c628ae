// Reads what views.py computed, and keeps the table and the plots in step with the controls.

const TYPED = { f8: Float64Array, i4: Int32Array, i2: Int16Array, i1: Int8Array };
const data = JSON.parse(byId("data").textContent, (_, item) => {
  if (!item?.typed) return item;
  const bytes = Uint8Array.from(atob(item.base64), (letter) => letter.charCodeAt(0));
  return Array.from(new TYPED[item.typed](bytes.buffer));
});

// The browser keeps the choices for Back and reload, unless the file has been written again.
const identity = JSON.stringify([data.title, data.trace, data.rows.map((row) => row.name)]);
const choices = history.state?.identity === identity ? history.state : { identity, row: 0, clipping: 0, x: data.trace, order: null };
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
const shownLevels = () => stretchedTo(chosenView().levels, tracedValue());
const showChosenTrace = () => showTrace(chosenRow(), shownLevels(), tracedText());
const showLevels = (range) => drawLevels(chosenRow(), chosenView(), shownLevels(), tracedText(), range);

function showCollapse(range) {
  collapseRange = range;
  drawCollapse(chosenRow(), chosenView(), range);
}

function showTracedValue() {
  byId("x").placeholder = middleValue();
  showLevels(openingRange(shownLevels(), tracedValue()));
  showChosenTrace();
}

function showAll() {
  showTable();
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

document.title = `${data.title} · quantization lab`;
byId("title").textContent = data.title;
fillList("facts", [
  ["Shape", data.shape.join(" × ")],
  ["Values", whole(data.matrix[0] * data.matrix[1])],
  ["Mean", digits(data.mean)],
  ["Standard deviation", digits(data.deviation)],
  ["Largest magnitude", `${digits(data.largest.value, 4)} in row ${data.largest.cell[0]}, column ${data.largest.cell[1]}`],
]);
byId("left-out").append(...data.notes.map((note) => element("li", note)));
const showTable = controlTable(choices, choose);
byId("chosen").append(...data.rows.map((row) => element("option", row.name)));
const clippings = [data.table_is_clipped ? "as in the table" : "none", ...data.percentiles.map((p) => `keep ${p}%`)];
byId("clip").append(...clippings.map((label) => element("option", label)));
const showMaps = controlMaps(chosenRow);
showAll();

byId("chosen").onchange = ({ target }) => choose({ row: target.selectedIndex });
byId("clip").onchange = ({ target }) => choose({ clipping: target.selectedIndex });
byId("x").oninput = ({ target }) => choose({ x: target.value }, showTracedValue);
onChoice(byId("levels"), (clicked) => {
  const [before, [from, to]] = [choices.x, byId("levels").layout.xaxis.range];
  const follow = (x) => choose({ x: (byId("x").value = x) }, () => {
    showLevels([from, to]);
    showChosenTrace();
  });
  follow(String(probesIn([from, to])[Math.round(PROBES * clamp((clicked - from) / (to - from), [0, 1]))]));
  return () => follow(before);
});
controlZoom("collapse", showCollapse, (range) => middleDot(chosenRow().dots, range));
controlZoom("levels", showLevels, (range) => {
  const x = tracedValue();
  return clamp(x, range) === x ? x : clamp(middleOf(range), stepsOf(shownLevels()).ends);
});
byId("levels").on("plotly_hover", ({ points }) => showTrace(chosenRow(), shownLevels(), String(points[0].x)));
byId("levels").on("plotly_unhover", showChosenTrace);
