// "Where the error falls": a window of the weights, and of their errors.

const DIVERGING = [[0, "#1f5fa8"], [0.25, "#8db8dd"], [0.5, "#fafafa"], [0.75, "#f0a981"], [1, "#b8351b"]];
const COLOUR_BAR = { thickness: 10, outlinewidth: 0, exponentformat: "e" };
const RISING = [[0, "#fcfaf6"], [0.15, "#f9dfb0"], [0.45, "#f0a95e"], [0.75, "#cc5528"], [1, "#571a3c"]];

function cellFacts(row, index) {
  const [value, { code, back, scale }] = [data.window.values[index], row.heat];
  return [
    `value ${digits(value, 9)}`, `step ${digits(scale[index], 4)}`, `code ${code[index]}`,
    `back ${digits(back[index], 9)}`, `error ${digits(back[index] - value)}`,
  ];
}

const inWindow = ([row, column]) => [row - data.window.top, column - data.window.left];

function outline(cells, color, width) {
  const { top, left } = data.window;
  const around = (middle, signs) => [...signs.map((sign) => middle + sign / 2), null];
  return {
    mode: "lines", hoverinfo: "skip", line: { color, width },
    x: cells.flatMap(([, column]) => around(left + column, [-1, 1, 1, -1, -1])),
    y: cells.flatMap(([row]) => around(top + row, [-1, -1, 1, 1, -1])),
  };
}

// One scale for all schemes. It is logarithmic, so that a fine scheme still shows beside a coarse one.
function errorColours() {
  const logs = (name) => data.rows.map((row) => row.heat[name]).filter(Boolean).map(Math.log10);
  const highs = logs("high_error");
  const [finest, zmax] = highs.length ? [Math.min(...logs("middle_error")), Math.max(...highs)] : [0, 0];
  // The finest scheme's middle error is at least a quarter of the way up.
  const zmin = finest - Math.max(0.7, (zmax - finest) / 3);
  const marks = Array.from({ length: Math.ceil(zmax - zmin) + 1 }, (_, i) => Math.floor(zmin) + i)
    .flatMap((power) => (zmax - zmin < 2 ? [1, 3] : [1]).map((digit) => `${digit}e${power}`));
  const colorbar = { ...COLOUR_BAR, tickvals: marks.map(Number).map(Math.log10), ticktext: marks };
  return { zmin, zmax, colorscale: RISING, colorbar };
}

// An area is a range of rows and a range of columns, each from edge to edge of its cells.
function wholeWindow() {
  const { top, left, shape } = data.window;
  return [top, left].map((first, i) => [first - 0.5, first + shape[i] - 0.5]);
}

// An area of whole cells inside the window, of about these sizes and centred near this place.
const areaAround = (place, sizes) => wholeWindow().map((bounds, i) =>
  rangeAround(place[i], Math.max(1, Math.round(sizes[i])), bounds).map((edge) => Math.round(edge - 0.5) + 0.5));
const sizesOf = (area) => area.map(([low, high]) => high - low);
const holds = (area, cell) => area.every(([low, high], i) => low < cell[i] && cell[i] < high);

// `cursor` is the cell that has been chosen, if any. Both maps show `area`.
function drawHeat(row, cursor, [rows, columns]) {
  const { top, left, shape: [height, width], values, outliers } = data.window;
  const grid = (cell) => Array.from({ length: height }, (_, r) =>
    Array.from({ length: width }, (_, c) => cell(r * width + c)));
  row.hoverText ??= grid((i) => cellFacts(row, i).join("<br>"));
  const drawMap = (id, colours) => {
    const map = {
      type: "heatmap", x0: left, y0: top, text: row.hoverText,
      hovertemplate: "row %{y:d}, column %{x:d}<br>%{text}<extra></extra>",
      colorbar: COLOUR_BAR, ...colours,
    };
    const cells = { showgrid: false, zeroline: false };
    byId(id).style.height = `${Math.min(340, 130 + 12 * height)}px`;
    draw(id, [map, outline(outliers, INK, 1.2), outline(cursor ? [inWindow(cursor)] : [], "#0a8f4d", 3)], {
      xaxis: axis("column", { ...cells, range: [...columns], ...wholeTicks(columns) }),
      yaxis: axis("row", { ...cells, range: [rows[1], rows[0]], ...wholeTicks(rows) }),
    });
  };
  const [reach, colours] = [data.saturation || 1, errorColours()];
  drawMap("weights", { z: grid((i) => values[i]), zmin: data.mean - reach, zmax: data.mean + reach, colorscale: DIVERGING });
  drawMap("errors", { z: grid((i) => Math.max(colours.zmin, Math.log10(Math.abs(row.heat.back[i] - values[i])))), ...colours });

  const isAll = height === data.matrix[0] && width === data.matrix[1];
  byId("heat-note").textContent =
    (isAll ? "The maps show the whole tensor" : `The maps show a window around the largest magnitude, rows ${top} to ` +
      `${top + height - 1} and columns ${left} to ${left + width - 1}`) +
    ". Weights beyond three standard deviations are outlined. All schemes share one logarithmic scale of error colours, " +
    "and the clipping control does not change these maps.";
  const [down, across] = inWindow(cursor ?? [top, left]);
  byId("cell").textContent = cursor
    ? `Row ${cursor[0]}, column ${cursor[1]}: ${cellFacts(row, down * width + across).join(", ")}.`
    : "Point at a cell to see its values, or choose one by a click or the arrow keys. Drag to zoom both maps, or use +, − and 0.";
}

// Draws the maps for `chosenRow()`, and keeps their cursor and their area. Returns what redraws them.
function controlMaps(chosenRow) {
  let [cursor, area] = [null, wholeWindow()];
  const show = (shown = area) => drawHeat(chosenRow(), cursor, (area = shown));
  show();

  const choose = (place) => {
    cursor = areaAround(place, [1, 1]).map(middleOf);
    show(holds(area, cursor) ? area : areaAround(cursor, sizesOf(area)));
  };
  // Before there is a cursor, keys and zooming start from the largest magnitude.
  const subject = () => [cursor, data.largest.cell].find((cell) => cell && holds(area, cell)) ?? area.map(middleOf);
  const move = (down, across) => () => choose(cursor ? [cursor[0] + down, cursor[1] + across] : subject());
  const zoom = (factor) => show(areaAround(subject(), sizesOf(area).map((size) => size * factor)));
  const pan = (...directions) => () => {
    const sizes = sizesOf(area);
    show(areaAround(area.map((range, i) => middleOf(range) + directions[i] * Math.ceil(sizes[i] / 4)), sizes));
  };

  const plots = ["weights", "errors"].map(byId);
  onKeys(byId("maps"), { ArrowUp: move(-1, 0), ArrowDown: move(1, 0), ArrowLeft: move(0, -1), ArrowRight: move(0, 1) });
  for (const plot of plots) {
    onChoice(plot, (column, row) => {
      const before = cursor;
      choose([row, column]);
      return () => (cursor = before);
    });
    onDrag(plot, () => {
      const dragged = [plot.layout.yaxis.range.toReversed(), plot.layout.xaxis.range];
      show(areaAround(dragged.map(middleOf), sizesOf(dragged)));
    });
  }
  offerZoom(byId("maps"), plots, zoom, () => show(wholeWindow()), { Left: pan(0, -1), Right: pan(0, 1), Up: pan(-1, 0), Down: pan(1, 0) });
  return show;
}
