// Follows one value to its code and back. A typed value cannot be computed ahead, so this repeats
// tracing.py on the levels that views.py gives. Tests hold the two together.

// A fraction is [numerator, denominator], in BigInts, with a positive denominator.
const plus = ([a, b], [c, d]) => [a * d + c * b, b * d];
const minus = (x, [c, d]) => plus(x, [-c, d]);
const times = ([a, b], [c, d]) => [a * c, b * d];
const over = (x, [c, d]) => times(x, [d, c]);

function toNumber([numerator, denominator]) {
  const places = String(denominator).length + 30;
  return Number(`${(numerator * 10n ** BigInt(places)) / denominator}e-${places}`);
}

// The fraction that a decimal stands for, or null if the command would refuse it too.
function parseDecimal(text) {
  const match = /^([+-]?)(\d*)\.?(\d*)(?:e([+-]?\d+))?$/i.exec(text.trim().replaceAll("−", "-"));
  if (!match || !(match[2] + match[3])) return null;
  const [, sign, before, after, exponent = 0] = match;
  const [units, power] = [BigInt(before + after), Number(exponent) - after.length];
  const magnitude = String(units).length - 1 + power;
  if (magnitude >= 150 || magnitude <= -400) return null;
  const tens = 10n ** BigInt(Math.abs(power));
  return times([sign === "-" ? -units : units, 1n], power < 0 ? [1n, tens] : [tens, 1n]);
}

function roundTies([numerator, denominator], ties) {
  const remainder = ((numerator % denominator) + denominator) % denominator;
  const floor = (numerator - remainder) / denominator;
  if (2n * remainder !== denominator) return 2n * remainder < denominator ? floor : floor + 1n;
  const goesUp = { even: floor % 2n !== 0n, away: numerator > 0n, up: true }[ties];
  return goesUp ? floor + 1n : floor;
}

function traceScheme(levels, x) {
  const [scale, origin] = [levels.scale.map(BigInt), levels.origin.map(BigInt)];
  const [zero, least, greatest] = [levels.zero, levels.least, levels.greatest].map(BigInt);
  const positionOf = (value) => over(minus(value, origin), scale);
  const rawCodeOf = (value) => roundTies(positionOf(value), levels.ties) + zero;
  const rawCode = rawCodeOf(x);
  const code = rawCode < least ? least : rawCode > greatest ? greatest : rawCode;
  const back = plus(origin, times(scale, [code - zero, 1n]));
  const [low, high] = [-1n, 1n].map((side) => plus(back, times(scale, [side, 2n])));
  return {
    scale: toNumber(scale), zero, position: toNumber(positionOf(x)), offset: rawCode - zero, rawCode, code,
    back: toNumber(back), error: toNumber(minus(back, x)),
    low: code > least ? toNumber(low) : -Infinity, includesLow: code > least && rawCodeOf(low) === code,
    high: code < greatest ? toNumber(high) : Infinity, includesHigh: code < greatest && rawCodeOf(high) === code,
  };
}

function toFloat16(x) {
  const spacing = 2 ** Math.max(Math.floor(Math.log2(x)) - 10, -24);
  const nearest = Math.round(x / spacing);
  return (nearest - x / spacing === 0.5 && nearest % 2 ? nearest - 1 : nearest) * spacing;
}

// spec/q8_0.md's steps, in float32. A value beyond the block's largest raises the block's scale.
function traceQ8(levels, exact) {
  const [x, top, float32] = [toNumber(exact), levels.greatest, Math.fround];
  if (Math.abs(x) >= levels.limit) return null;
  const largest = Math.max(Math.abs(x), levels.largest);
  const [step, step32] = [largest / top, float32(float32(largest) / top)];
  const inverse = Number.isFinite(float32(1 / step32)) ? float32(1 / step32) : 0;
  const code = Math.sign(x) * Math.round(Math.abs(float32(float32(x) * inverse))) || 0;
  const scale = toFloat16(step32);
  return {
    scale, zero: 0, position: step ? x / step : 0, offset: code, rawCode: code, code,
    back: scale * code, error: scale * code - x,
    low: step * Math.max(code - 0.5, -top), includesLow: code > 0 || code === -top,
    high: step * Math.min(code + 0.5, top), includesHigh: code < 0 || code === top,
  };
}

// How many of these ascending numbers are at most x.
function countUpTo(numbers, x) {
  let [low, high] = [0, numbers.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    [low, high] = numbers[middle] <= x ? [middle + 1, high] : [low, middle];
  }
  return low;
}

const edgesOf = ({ values }) => values.slice(1).map((value, i) => (values[i] + value) / 2);

// How many codes x lies beyond the end level at `place`, if the last step were repeated.
function codesBeyond({ values, codes }, place, x) {
  if (values.length === 1) return Math.sign(x - values[0]);
  const inner = x < values[0] ? 1 : x > values.at(-1) ? place - 1 : null;
  if (inner === null) return 0;
  const steps = (x - values[place]) / (values[place] - values[inner]);
  return Math.ceil(steps - 0.5) * Math.sign(codes[place] - codes[inner]);
}

// The other GGML types: x goes to the nearest of a group's stored levels.
function traceStored(levels, exact) {
  const [x, edges] = [toNumber(exact), edgesOf(levels)];
  const place = countUpTo(edges, x);
  const [code, back] = [levels.codes[place], levels.values[place]];
  return {
    scale: levels.scale, rawCode: code + codesBeyond(levels, place, x), code, back, error: back - x,
    low: edges[place - 1] ?? -Infinity, includesLow: place > 0, high: edges[place] ?? Infinity, includesHigh: false,
  };
}

const isStored = (levels) => "values" in levels;
const isQ8 = (levels) => "largest" in levels;

// Q8_0 never clamps: its levels are those that the block would have with x among its values.
const stretchedTo = (levels, x) =>
  isQ8(levels) && levels.largest < Math.abs(x) && Math.abs(x) < levels.limit ? { ...levels, largest: Math.abs(x) } : levels;

// The steps for the decimal in `text`, or null if it cannot be traced.
function trace(levels, text) {
  const x = parseDecimal(text);
  const steps = x && (isQ8(levels) ? traceQ8 : isStored(levels) ? traceStored : traceScheme)(levels, x);
  return steps && { value: toNumber(x), ...steps };
}

// The significant digits that tell a level from its neighbours.
const digitsFor = (level, step) =>
  Math.min(17, Math.max(6, String(BigInt(Math.trunc(step ? Math.abs(level) / step : 0))).length + 3));
