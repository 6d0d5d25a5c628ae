// What the plots share: their look, and zooming by mouse, button or key.

const [INK, SOFT, RULE, ACCENT, WARM] = ["#1c2430", "#5d6878", "#e9ecf1", "#2563a8", "#c2571a"];
const KEYS_HELP = "With the plot in focus, ← and → move along it, + and − zoom, and 0 shows it all.";
const MOST_TICKS = 9;
const DRAG_PIXELS = 8; // from which Plotly takes a press for a drag

const axis = (title, more) =>
  ({ title: { text: title, standoff: 8 }, gridcolor: RULE, zerolinecolor: RULE, automargin: true, exponentformat: "e", ...more });

// Ticks for an axis that counts. Plotly's own would fall between the whole numbers of a short range.
function wholeTicks([start, end]) {
  const least = Math.max(1, Math.abs(end - start) / MOST_TICKS);
  const power = 10 ** Math.floor(Math.log10(least));
  return { tickformat: "d", tick0: 0, dtick: power * [1, 2, 5, 10].find((factor) => factor * power >= least) };
}

// Each plot takes its size from its element, so that it follows the window.
function draw(id, traces, layout) {
  const shared = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: SOFT },
    margin: { l: 48, r: 8, t: 10, b: 40 },
    hoverlabel: { bgcolor: "#fff", bordercolor: SOFT, font: { color: INK } },
    showlegend: false, autosize: true,
  };
  Plotly.react(id, traces, { ...shared, ...layout }, { displayModeBar: false, responsive: true, showTips: false, doubleClick: false });
}

// Calls the action for a key. Other keys, shortcuts, and typing in an axis's end are the browser's.
function onKeys(node, actions) {
  node.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.isContentEditable) return;
    if (!Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}

const clamp = (x, [low, high]) => Math.max(low, Math.min(high, x));
const middleOf = ([low, high]) => (low + high) / 2;

function padded([low, high], share) {
  const margin = (high - low || Math.abs(high) || 1) * share;
  return [low - margin, high + margin];
}

// A range of this width, centred on x as nearly as its bounds allow.
function rangeAround(x, width, [low, high] = [-Infinity, Infinity]) {
  if (width >= high - low) return [low, high];
  const start = clamp(x - width / 2, [low, high - width]);
  return [start, start + width];
}

// Gives the focus to `node` when it is clicked or dragged, which Plotly would prevent. Plotly would
// also zoom by a swipe, so it sees touches only on the strip. A tap still reaches it, as a click.
function sharePointer(node) {
  const focus = ({ target }) => target.isContentEditable || node.focus({ preventScroll: true });
  node.addEventListener("mousedown", focus, { capture: true });
  const hide = (event) => event.target.closest(".rangeslider-container") || event.stopPropagation();
  node.addEventListener("touchstart", hide, { capture: true, passive: true });
}

// Calls `action` with the x and y of a click that is the `nth` in a row. Plotly's own event gives
// the point that was last under the mouse, which a finger does not have.
function onClick(plot, nth, action) {
  let pressed;
  plot.addEventListener("mousedown", (event) => (pressed = event), { capture: true });
  plot.addEventListener("click", ({ target, clientX, clientY }) => {
    if (pressed?.detail !== nth || !target.matches(".nsewdrag")) return;
    const moved = Math.hypot(clientX - pressed.clientX, clientY - pressed.clientY);
    pressed = null; // Plotly sends a click of its own beside the browser's
    if (moved >= DRAG_PIXELS) return;
    const box = target.getBoundingClientRect();
    const along = ({ range: [start, end] }, share) => start + (end - start) * share;
    action(along(plot.layout.xaxis, (clientX - box.left) / box.width), along(plot.layout.yaxis, (box.bottom - clientY) / box.height));
  });
}

// Calls `choose(x, y)` for a click. It returns what takes the choice back, which happens if the click
// turns out to be half of a double click. Call this before `offerZoom`, which then shows it all.
function onChoice(plot, choose) {
  let takeBack;
  onClick(plot, 1, (x, y) => (takeBack = choose(x, y)));
  onClick(plot, 2, () => takeBack?.());
}

// Calls `action` when the plot has been zoomed or panned by the mouse, or by typing an axis's end.
function onDrag(plot, action) {
  plot.on("plotly_relayout", (changes) => Object.keys(changes).some((key) => key.includes("axis.range")) && action());
}

// Puts zooming on the keys of `node`, on its buttons, and on a double click in its plots. Plotly's
// own reset would go back to the range of the first scheme that it drew.
function offerZoom(node, plots, zoom, showAll, moreButtons = {}) {
  const [zoomIn, zoomOut] = [() => zoom(0.5), () => zoom(2)];
  onKeys(node, { "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: showAll });
  const buttons = Object.entries({ "Zoom in": zoomIn, "Zoom out": zoomOut, "Show all": showAll, ...moreButtons });
  byId(`${node.id}-zoom`).append(...buttons.map(([label, onclick]) => Object.assign(element("button", label), { onclick })));
  plots.forEach((plot) => onClick(plot, 2, () => showAll()));
  sharePointer(node);
}

// Gives a plot's x range to `show(range)`, where no range means all of it. `subject(range)` is the
// x that zooming in closes on.
function controlZoom(id, show, subject) {
  const plot = byId(id);
  const shown = () => [...plot.layout.xaxis.range];
  const showIfWide = ([low, high]) => low < high && show([low, high]);
  const zoom = (factor) => {
    const [low, high] = shown();
    const x = factor < 1 ? subject([low, high]) : middleOf([low, high]);
    const staysInside = factor < 1 && low <= x && x <= high;
    showIfWide(rangeAround(x, (high - low) * factor, staysInside ? [low, high] : undefined));
  };
  const move = (share) => () => {
    const [low, high] = shown();
    showIfWide([low, high].map((end) => end + (high - low) * share));
  };
  onKeys(plot, { ArrowLeft: move(-0.2), ArrowRight: move(0.2) });
  offerZoom(plot, [plot], zoom, () => show(), { Left: move(-0.2), Right: move(0.2) });
  onDrag(plot, () => show(shown().sort((a, b) => a - b))); // a typed end may pass the other
}
