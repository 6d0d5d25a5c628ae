// "Where the error falls": a window of the weights, and of their errors.

const DIVERGING = [[0, "#1f5fa8"], [0.25, "#8db8dd"], [0.5, "#fafafa"], [0.75, "#f0a981"], [1, "#b8351b"]];
// The colours change fastest near zero, so that a fine scheme still shows beside a coarse one.
const RISING = [[0, "#fcfaf6"], [0.12, "#f9dfb0"], [0.35, "#f0a95e"], [0.65, "#cc5528"], [1, "#571a3c"]];

function cellFacts(row, index) {
  const [value, { code, back, scale }] = [data.window.values[index], row.heat];
  return [
    `value ${digits(value, 9)}`, `step ${digits(scale[index], 4)}`, `code ${code[index]}`,
    `back ${digits(back[index], 9)}`, `error ${digits(back[index] - value)}`,
  ];
}

function outline(cells, color, width) {
  const { top, left } = data.window;
  const around = (middle, signs) => [...signs.map((sign) => middle + sign / 2), null];
  return {
    mode: "lines", hoverinfo: "skip", line: { color, width },
    x: cells.flatMap(([, column]) => around(left + column, [-1, 1, 1, -1, -1])),
    y: cells.flatMap(([row]) => around(top + row, [-1, -1, 1, 1, -1])),
  };
}

// `cursor` is the cell that the arrow keys have chosen, if any.
function drawHeat(row, cursor) {
  const { top, left, shape: [height, width], values, outliers } = data.window;
  const grid = (cell) => Array.from({ length: height }, (_, r) =>
    Array.from({ length: width }, (_, c) => cell(r * width + c)));
  row.hoverText ??= grid((i) => cellFacts(row, i).join("<br>"));
  const drawMap = (id, colours) => {
    const map = {
      type: "heatmap", x0: left, y0: top, text: row.hoverText,
      hovertemplate: "row %{y:d}, column %{x:d}<br>%{text}<extra></extra>",
      colorbar: { thickness: 10, outlinewidth: 0, exponentformat: "e" }, ...colours,
    };
    const cells = { showgrid: false, zeroline: false, tickformat: "d" };
    byId(id).style.height = `${Math.min(340, 130 + 12 * height)}px`;
    draw(id, [map, outline(outliers, INK, 1.2), outline(cursor ? [cursor] : [], "#0a8f4d", 3)], {
      uirevision: "kept",
      xaxis: axis("column", { ...cells, range: [left - 0.5, left + width - 0.5] }),
      yaxis: axis("row", { ...cells, range: [top + height - 0.5, top - 0.5], dtick: Math.ceil(height / 8) }),
    }, { doubleClick: "reset" });
  };
  const reach = data.saturation || 1;
  const darkest = Math.max(...data.rows.map(({ heat }) => heat.high_error)) || Math.max(...data.rows.map((r) => r.max_error)) || 1;
  drawMap("weights", { z: grid((i) => values[i]), zmin: data.mean - reach, zmax: data.mean + reach, colorscale: DIVERGING });
  drawMap("errors", { z: grid((i) => Math.abs(row.heat.back[i] - values[i])), zmin: 0, zmax: darkest, colorscale: RISING });

  const isAll = height === data.matrix[0] && width === data.matrix[1];
  byId("heat-note").textContent =
    (isAll ? "The maps show the whole tensor" : `The maps show a window around the largest magnitude, rows ${top} to ` +
      `${top + height - 1} and columns ${left} to ${left + width - 1}`) +
    ". Weights beyond three standard deviations are outlined. All schemes share one scale of error colours, " +
    "and the clipping control does not change these maps.";
  byId("cell").textContent = cursor
    ? `Row ${top + cursor[0]}, column ${left + cursor[1]}: ${cellFacts(row, cursor[0] * width + cursor[1]).join(", ")}.`
    : "Point at a cell to see its values, or focus the maps and use the arrow keys.";
}

// The first key puts the cursor on the largest magnitude.
function movedCursor(cursor, move) {
  const { top, left, shape } = data.window;
  if (!cursor) return [data.largest.cell[0] - top, data.largest.cell[1] - left];
  return cursor.map((place, i) => Math.max(0, Math.min(shape[i] - 1, place + move[i])));
}
