// "Collapse": one group's values above, and the levels that they fall to below.

// The middle one of the dots in a range, or if it holds none, the dot that is nearest to it.
function middleDot(dots, [low, high]) {
  const inside = dots.filter((x) => low <= x && x <= high);
  const distance = (x) => Math.abs(x - middleOf([low, high]));
  return inside[Math.floor(inside.length / 2)] ?? dots.reduce((a, b) => (distance(b) < distance(a) ? b : a));
}

function drawCollapse(row, view, range) {
  const [values, { code, back, stack, clamped }] = [row.dots, view.dots];
  const marker = { size: 6, opacity: 0.75, color: clamped.map((is) => (is ? WARM : ACCENT)) };
  const text = values.map((x, i) => {
    const count = digitsFor(back[i], view.scale);
    return `value ${digits(x, count + 1)}<br>code ${code[i]}${clamped[i] ? ", clamped" : ""}<br>back ${digits(back[i], count)}`;
  });
  const points = { mode: "markers", marker, text, hovertemplate: "%{text}<extra></extra>" };
  const falls = {
    mode: "lines", yaxis: "y2", hoverinfo: "skip", line: { color: "rgba(93,104,120,0.3)", width: 0.7 },
    x: values.flatMap((x, i) => [x, back[i], null]), y: values.flatMap(() => [1, 0, null]),
  };
  const tallest = Math.max(4, ...stack);
  const heights = [1, 2, 3, 4, 5].map((n) => n * Math.max(2, Math.ceil(tallest / 5))); // clear of the label "codes"
  // The tensor's range, and not the group's, so that the axis holds still between schemes.
  const all = padded([Math.min(data.extremes[0], back[0]), Math.max(data.extremes[1], back.at(-1))], 0.04);
  draw("collapse", [
    falls,
    { ...points, yaxis: "y2", x: values, y: values.map(() => 1) },
    { ...points, x: back, y: stack },
  ], {
    hovermode: "closest",
    xaxis: axis("value", { range: range ?? all }),
    yaxis: axis("dots on the code", {
      domain: [0, 0.66], range: [tallest * 1.05, 1 - tallest * 0.025], fixedrange: true, tickvals: heights, zeroline: false,
    }),
    yaxis2: axis("", {
      domain: [0.66, 1], range: [0, 1.15], fixedrange: true, showgrid: false, tickvals: [0, 1], ticktext: ["codes", "values"],
    }),
  });

  const { where, size } = row.group;
  fillList("clip-facts", [
    [isStored(view.levels) ? "Mean step" : "Step", digits(view.scale, 4)], ["RMSE in this group", digits(view.rmse)],
    ["Clamped", countAndShare(view.clamped, size)], ["Codes in use", whole(view.codes_used)],
  ]);
  fillList("collisions", view.collisions.map((found) => [`Code ${found.code}`, counted(found.distinct, "distinct value")]));
  byId("collapse-note").textContent =
    `This is the group that holds the largest magnitude: ${where}, ${clippingText(row)}. ` +
    `Each value falls to its code's level, and clamped ones are orange. ` +
    (values.length < size ? `The dots are a sample of ${whole(values.length)}, evenly spaced in rank, but the figures cover all ${whole(size)} values.` : "");
  byId("collapse-help").textContent = `Drag to zoom, shift-drag to pan, and double-click to show it all. ${KEYS_HELP}`;
}
