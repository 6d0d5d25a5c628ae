// "Levels": the staircase from value to code, and the trace of one value on it.

const OPENING_STEPS = 28; // hundreds of steps would look like a straight line
const PROBES = 500; // the values that the pointer can land on

// The distance between levels, and the value at the middle of each code's step.
function stairsOf(levels) {
  const number = (fraction) => toNumber(fraction.map(BigInt));
  const [step, origin, zero] = isQ8(levels)
    ? [levels.largest / levels.greatest || 1, 0, 0]
    : [number(levels.scale), number(levels.origin), Number(levels.zero)];
  const levelOf = (code) => origin + step * (code - zero);
  const codeAt = (x) => Math.max(levels.least, Math.min(levels.greatest, Math.round((x - origin) / step) + zero));
  // The margin shows the clamping, which Q8_0 does not have.
  const all = padded([levelOf(levels.least), levelOf(levels.greatest)], isQ8(levels) ? 0 : 0.06);
  return { step, levelOf, codeAt, all };
}

// A range of a few steps around x.
function openingRange(levels, x) {
  const { step, all: [low, high] } = stairsOf(levels);
  const width = OPENING_STEPS * step;
  if (high - low < 1.5 * width) return [low, high];
  const start = Math.max(low, Math.min(high - width, x - width / 2));
  return [start, start + width];
}

function drawLevels(row, view, traced, range) {
  const { levels } = view;
  const { step, levelOf, codeAt, all } = stairsOf(levels);
  const [from, to] = range ?? all;
  const codes = Array.from({ length: levels.greatest - levels.least + 1 }, (_, i) => levels.least + i);
  const stairs = {
    mode: "lines", hoverinfo: "skip", line: { color: ACCENT, width: 1.8, shape: "hv" },
    x: [all[0], ...codes.slice(1).map((code) => levelOf(code) - step / 2), all[1]], y: [...codes, levels.greatest],
  };
  // Short decimals, so that the value that is shown is exactly the one that is traced.
  const count = digitsFor(Math.max(Math.abs(from), Math.abs(to)), to - from) - 1;
  const x = Array.from({ length: PROBES + 1 }, (_, i) => Number(digits(from + ((to - from) * i) / PROBES, count)))
    .filter((probe) => probe >= all[0] && probe <= all[1]);
  const probes = { mode: "markers", x, y: x.map(codeAt), marker: { opacity: 0 }, hoverinfo: "none" };
  const steps = trace(levels, traced);
  const mark = {
    mode: "markers", hoverinfo: "skip", marker: { color: WARM, size: 9 },
    x: steps ? [steps.value] : [], y: steps ? [Number(steps.code)] : [],
  };
  const margin = 1 + (codeAt(to) - codeAt(from)) * 0.03;
  draw("levels", [stairs, probes, mark], {
    hovermode: "x",
    xaxis: axis("value", {
      showspikes: true, spikemode: "across", spikethickness: 1, spikecolor: WARM, spikedash: "solid", range: [from, to],
      rangeslider: {
        thickness: 0.14, bgcolor: "#f5f7fa", range: [...all], autorange: false,
        yaxis: { rangemode: "fixed", range: padded([levels.least, levels.greatest], 0.1) },
      },
    }),
    yaxis: axis("code", { tickformat: "d", fixedrange: true, range: [codeAt(from) - margin, codeAt(to) + margin] }),
  }, { doubleClick: false });
  byId("levels-note").textContent =
    `These are the ${whole(codes.length)} levels of ${row.group.where}, ${clippingText(row)}. ` +
    "Type a value, or point along the staircase, to follow it to its code and back.";
  byId("levels-help").textContent = `Drag the strip to move along, and double-click to show it all. ${KEYS_HELP}`;
}

function showTrace(row, view, text) {
  const steps = trace(view.levels, text);
  byId("x").setAttribute("aria-invalid", !steps);
  byId("x-problem").textContent = steps ? "" : parseDecimal(text)
    ? `Q8_0 holds magnitudes below ${whole(Math.ceil(view.levels.limit))}.`
    : "Type a decimal number such as -0.15, below 1e150 in magnitude.";
  if (!steps) return fillList("trace", []);
  const level = (x) => digits(x, digitsFor(steps.back, steps.scale));
  const [left, right] = [steps.includesLow, steps.includesHigh].map((is) => (is ? "≤" : "<"));
  fillList("trace", [
    ["Value x", String(steps.value)],
    ["Step s", digits(steps.scale, 4)],
    [row.scheme?.mapping === "offset" ? "(x − min) / s" : "x / s", digits(steps.position, 6)],
    ["Rounded", String(steps.offset)],
    [`Raw code (z = ${steps.zero})`, String(steps.rawCode)],
    [steps.rawCode === steps.code ? "Code" : "Code, clamped", String(steps.code)],
    ["Back", level(steps.back)],
    ["Error", (steps.error > 0 ? "+" : "") + digits(steps.error)],
    ["Shared by", `${level(steps.low)} ${left} x ${right} ${level(steps.high)}`],
  ]);
}
