// "Levels": the staircase from value to code, and the trace of one value on it.

const OPENING_STEPS = 28; // hundreds of steps would look like a straight line
const PROBES = 500; // the values that the pointer can land on

// The steps from left to right: each one's code, and the values at which the next one begins.
function stepsOf(levels) {
  if (isStored(levels)) {
    const { values, codes } = levels;
    return { step: levels.scale || 1, codes, edges: edgesOf(levels), ends: [values[0], values.at(-1)] };
  }
  const number = (fraction) => toNumber(fraction.map(BigInt));
  const [step, origin, zero] = isQ8(levels)
    ? [levels.largest / levels.greatest || 1, 0, 0]
    : [number(levels.scale), number(levels.origin), Number(levels.zero)];
  const levelOf = (code) => origin + step * (code - zero);
  const codes = Array.from({ length: levels.greatest - levels.least + 1 }, (_, i) => levels.least + i);
  return { step, codes, edges: codes.slice(1).map((code) => levelOf(code) - step / 2), ends: [levels.least, levels.greatest].map(levelOf) };
}

// The whole staircase, which reaches out to the traced value x. A margin shows any clamping.
function extentOf(levels, x) {
  const { ends: [low, high] } = stepsOf(levels);
  return padded([Math.min(low, x ?? low), Math.max(high, x ?? high)], isQ8(levels) ? 0.01 : 0.06);
}

// A range of a few steps around x, or if x lies beyond them all, from it to the nearest few.
function openingRange(levels, x) {
  const [{ step, ends }, all] = [stepsOf(levels), extentOf(levels, x)];
  const width = OPENING_STEPS * step;
  if (ends[1] - ends[0] < 1.5 * width) return all;
  if (clamp(x, ends) === x) return rangeAround(x, width, all);
  const [low, high] = rangeAround(x, width, ends);
  return padded([Math.min(low, x), Math.max(high, x)], 0.06);
}

// Short decimals, so that the value that is shown is exactly the one that is traced.
function probesIn([from, to]) {
  const count = digitsFor(Math.max(Math.abs(from), Math.abs(to)), to - from) - 1;
  return Array.from({ length: PROBES + 1 }, (_, i) => Number(digits(from + ((to - from) * i) / PROBES, count)));
}

function stretchText(stored, shown) {
  if (stored === shown) return "";
  const [before, after] = [stored, shown].map(({ largest, greatest }) => digits(toFloat16(largest / greatest), 4));
  return "Q8_0 never clamps, so they are stretched here to the traced value, which would be the block's largest: " +
    `the step grows from ${before} to ${after}. `;
}

// `levels` are the view's, or in Q8_0 those that the traced value would make of them.
function drawLevels(row, view, levels, traced, range) {
  const [{ codes, edges, ends }, steps] = [stepsOf(levels), trace(levels, traced)];
  const all = extentOf(levels, steps?.value);
  const [from, to] = range ?? all;
  const codeAt = (x) => codes[countUpTo(edges, x)];
  // The end steps run on where values are clamped.
  const [first, last] = isQ8(levels) && levels.largest ? ends : [Math.min(all[0], from), Math.max(all[1], to)];
  const stairs = {
    mode: "lines", hoverinfo: "skip", line: { color: ACCENT, width: 1.8, shape: "hv" },
    x: [first, ...edges, last], y: [...codes, codes.at(-1)],
  };
  const x = probesIn([from, to]).filter((probe) => first <= probe && probe <= last);
  const probes = { mode: "markers", x, y: x.map(codeAt), marker: { opacity: 0 }, hoverinfo: "none" };
  const mark = {
    mode: "markers", hoverinfo: "skip", marker: { color: WARM, size: 9 },
    x: steps ? [steps.value] : [], y: steps ? [Number(steps.code)] : [],
  };
  const [least, greatest] = [from, to].map(codeAt).sort((a, b) => a - b); // under a negative scale, codes fall
  const margin = 1 + (greatest - least) * 0.03;
  const shownCodes = [least - margin, greatest + margin];
  draw("levels", [stairs, probes, mark], {
    hovermode: "x",
    xaxis: axis("value", {
      showspikes: true, spikemode: "across", spikethickness: 1, spikecolor: WARM, spikedash: "solid", range: [from, to],
      rangeslider: {
        thickness: 0.14, bgcolor: "#f5f7fa", range: [...all], autorange: false,
        yaxis: { rangemode: "fixed", range: padded([levels.least, levels.greatest], 0.1) },
      },
    }),
    yaxis: axis("code", { fixedrange: true, range: shownCodes, ...wholeTicks(shownCodes) }),
  });
  byId("levels-note").textContent =
    `The ${counted(codes.length, "level")} of ${row.group.where}, ${clippingText(row)}. ` +
    (isStored(levels) ? "A traced value goes to the nearest of them. " : stretchText(view.levels, levels)) +
    "Type a value, or point or click along the staircase, to follow it to its code and back.";
  byId("levels-help").textContent = `Drag the strip to move along, and double-click to show it all. ${KEYS_HELP}`;
}

function showTrace(row, levels, text) {
  const steps = trace(levels, text);
  byId("x").setAttribute("aria-invalid", !steps);
  byId("x-problem").textContent = steps ? "" : parseDecimal(text)
    ? `Q8_0 holds magnitudes below ${whole(Math.ceil(levels.limit))}.`
    : "Type a decimal number such as -0.15, below 1e150 in magnitude.";
  if (!steps) return fillList("trace", []);
  const level = (x) => digits(x, digitsFor(steps.back, steps.scale));
  const [left, right] = [steps.includesLow, steps.includesHigh].map((is) => (is ? "≤" : "<"));
  const arithmetic = isStored(levels) ? [] : [
    ["Step s", digits(steps.scale, 4)],
    [row.scheme?.mapping === "offset" ? "(x − min) / s" : "x / s", digits(steps.position, 6)],
    ["Rounded", String(steps.offset)],
    [`Raw code (z = ${steps.zero})`, String(steps.rawCode)],
  ];
  fillList("trace", [
    ["Value x", String(steps.value)],
    ...arithmetic,
    [steps.rawCode === steps.code ? "Code" : "Code, clamped", String(steps.code)],
    ["Back", level(steps.back)],
    ["Error", (steps.error > 0 ? "+" : "") + digits(steps.error)],
    ["Shared by", `${level(steps.low)} ${left} x ${right} ${level(steps.high)}`],
  ]);
}
