// Numbers as the command prints them, and text that is only ever set as text.
"use strict";

const byId = (id) => document.getElementById(id);

// Python rounds a float's exact value, halves to even. toFixed and toPrecision round halves up.
const formats = {};
function formatted(x, options) {
  formats[JSON.stringify(options)] ??= new Intl.NumberFormat("en-US", { roundingMode: "halfEven", useGrouping: false, ...options });
  return formats[JSON.stringify(options)].format(x.toExponential(60));
}

const fixed = (x, places) => formatted(x, { minimumFractionDigits: places, maximumFractionDigits: places });
const scientific = (x, count = 3) =>
  formatted(x, { notation: "scientific", minimumSignificantDigits: count, maximumSignificantDigits: count }).toLowerCase();
const digits = (x, count = 3) => (Number.isFinite(x) ? String(Number(scientific(x, count))) : x < 0 ? "-∞" : "∞");
const whole = (n) => n.toLocaleString("en-US");
const counted = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;
const countAndShare = (n, total) => (n ? `${whole(n)} (${digits((100 * n) / total, 2)}%)` : "0");

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function fillList(id, pairs) {
  const row = ([term, text]) => element("div", element("dt", term), element("dd", text));
  byId(id).replaceChildren(...pairs.map(row));
}
