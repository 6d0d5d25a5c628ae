// What the plots share: their look, and zooming by mouse, button or key.

const [INK, SOFT, RULE, ACCENT, WARM] = ["#1c2430", "#5d6878", "#e9ecf1", "#2563a8", "#c2571a"];
const KEYS_HELP = "With the plot in focus, ← and → move along it, + and − zoom, and 0 shows it all.";

const axis = (title, more) =>
  ({ title: { text: title, standoff: 8 }, gridcolor: RULE, zerolinecolor: RULE, automargin: true, exponentformat: "e", ...more });

// Each plot takes its size from its element, so that it follows the window.
function draw(id, traces, layout, config) {
  const shared = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: SOFT },
    margin: { l: 48, r: 8, t: 10, b: 40 },
    hoverlabel: { bgcolor: "#fff", bordercolor: SOFT, font: { color: INK } },
    showlegend: false, autosize: true,
  };
  Plotly.react(id, traces, { ...shared, ...layout }, { displayModeBar: false, responsive: true, showTips: false, ...config });
}

// Calls the action for a key, and leaves every other key, and every shortcut, to the browser.
function onKeys(node, actions) {
  node.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}

function padded([low, high], share) {
  const margin = (high - low || Math.abs(high) || 1) * share;
  return [low - margin, high + margin];
}

// Gives a plot's x range to `show(range)`, where no range means all of it. Plotly's own reset
// would go back to the range of the first scheme that it drew.
function controlZoom(id, show) {
  const plot = byId(id);
  const change = (factor, shift) => {
    const [low, high] = plot.layout.xaxis.range;
    const [middle, half] = [(low + high) / 2 + (high - low) * shift, ((high - low) / 2) * factor];
    if (middle - half < middle + half) show([middle - half, middle + half]);
  };
  const [zoomIn, zoomOut, reset] = [() => change(0.5, 0), () => change(2, 0), () => show()];
  onKeys(plot, {
    ArrowLeft: () => change(1, -0.2), ArrowRight: () => change(1, 0.2),
    "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: reset,
  });
  const buttons = Object.entries({ "Zoom in": zoomIn, "Zoom out": zoomOut, "Show all": reset });
  byId(`${id}-zoom`).append(...buttons.map(([label, onclick]) => Object.assign(element("button", label), { onclick })));
  plot.on("plotly_doubleclick", reset);
  plot.on("plotly_relayout", (changes) => {
    if (Object.keys(changes).some((key) => key.startsWith("xaxis.range"))) show([...plot.layout.xaxis.range]);
  });
}
