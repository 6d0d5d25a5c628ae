// "Side by side": the table, which can be sorted, and in which a row is chosen.

// Each has a heading, what it is sorted by, and what it shows.
function columnsOf(size) {
  const snr = (row) => row.snr_db ?? (row.rmse ? -Infinity : Infinity);
  return [
    ["Scheme", (row) => row.name, String],
    ["RMSE", (row) => row.rmse, scientific],
    ["Bits per weight", (row) => row.storage.bits_per_weight, (bits) => fixed(bits, 2)],
    ["Max error", (row) => row.max_error, scientific],
    ["SNR, dB", snr, (decibels) => (Number.isFinite(decibels) ? fixed(decibels, 1) : digits(decibels))],
    ["Clamped", (row) => row.clamped, (count) => countAndShare(count, size)],
    ["vs float32", (row) => row.storage.ratio, (ratio) => `${fixed(ratio, 2)}×`],
  ].map(([heading, value, text]) => ({ heading, value, text }));
}

const ascending = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : (a > b) - (a < b));

// A heading sorts upwards, then downwards, and then gives the command's order back.
function nextOrder(order, column) {
  if (order?.column !== column) return { column, direction: "ascending" };
  return order.direction === "ascending" ? { column, direction: "descending" } : null;
}

// A row of cells, with a bar after the RMSE.
function withBar(tag, contents, ...bar) {
  const cells = contents.map((content) => element(tag, content));
  return element("tr", ...cells.toSpliced(2, 0, Object.assign(element(tag, ...bar), { className: "bar" })));
}

// Fills the table, whose row and order are in `choices`. Returns what shows them.
function controlTable(choices, choose) {
  const columns = columnsOf(data.matrix[0] * data.matrix[1]);
  const worstRmse = Math.max(...data.rows.map((row) => row.rmse)) || 1;
  const lines = data.rows.map((row, index) => {
    const bar = element("div");
    bar.style.width = `${(100 * row.rmse) / worstRmse}%`;
    const line = withBar("td", columns.map(({ value, text }) => text(value(row))), bar);
    line.classList.toggle("ggml", !row.scheme);
    line.tabIndex = 0;
    line.onclick = () => choose({ row: index });
    onKeys(line, { Enter: line.onclick, " ": line.onclick });
    return line;
  });
  const buttons = columns.map(({ heading }, column) =>
    Object.assign(element("button", heading), { onclick: () => choose({ order: nextOrder(choices.order, column) }, sort) }));

  function sort() {
    const { column, direction } = choices.order ?? {};
    const indices = data.rows.map((_, index) => index);
    const [value, sign] = [(index) => columns[column].value(data.rows[index]), direction === "ascending" ? 1 : -1];
    if (direction) indices.sort((a, b) => sign * ascending(value(a), value(b)));
    byId("schemes").tBodies[0].append(...indices.map((index) => lines[index]));
    buttons.forEach((button, i) => button.parentNode.setAttribute("aria-sort", i === column ? direction : "none"));
  }

  byId("schemes").tHead.append(withBar("th", buttons));
  sort();
  return () => lines.forEach((line, index) => line.setAttribute("aria-selected", index === choices.row));
}
