// The three charts, drawn with uPlot. Lines differ in their dashes as well as their colours.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const DASHES = [[], [8, 3], [2, 2], [8, 3, 2, 3], [4, 4], [12, 3]];
const plots = {};

const axis = (more) => ({
  stroke: colour("quiet"),
  font: `12px ${getComputedStyle(document.body).fontFamily}`,
  grid: { stroke: colour("line"), width: 0.5 },
  ticks: { show: false },
  ...more,
});

// A vertical axis that is as wide as its labels.
const valueAxis = (unit = "") => axis({
  values: (_, ticks) => tickLabels(ticks).map((label) => label + unit),
  size: ({ ctx, axes }, labels) => {
    ctx.font = axes[1].font[0];
    return 14 + Math.ceil(Math.max(30, ...(labels ?? []).map((label) => ctx.measureText(label).width / uPlot.pxRatio)));
  },
});

const timeAxis = () => axis({
  size: 26,
  space: 90,
  values: (plot, times, _, __, gap) => times.map((time) =>
    plot.scales.x.max - plot.scales.x.min > 86400 ? clock(time).slice(0, -3)
      : timeOfDay.format(time * 1000).slice(0, gap < 60 ? 8 : 5)),
});

// `spec` has the data, and what the hooks need. A plot is made anew only when its `shape` changes.
function draw(id, spec) {
  const home = byId(id);
  home.setAttribute("aria-label", spec.empty ?? spec.label);
  if (spec.empty) {
    home.dataset.empty = spec.empty;
    return;
  }
  delete home.dataset.empty;
  const shape = JSON.stringify([spec.shape, home.clientWidth, document.documentElement.dataset.theme]);
  if (plots[id]?.shape === shape) {
    plots[id].spec = spec;
    plots[id].plot.setData(spec.data);
    return;
  }
  plots[id]?.plot.destroy();
  const known = (plots[id] = { shape, spec });
  const tip = h("div", { class: "tip", hidden: true });
  const hint = (plot) => {
    const { left, idx } = plot.cursor;
    tip.textContent = left >= 0 ? known.spec.hint(idx, plot.posToVal(left, "x"), plot) : "";
    tip.hidden = !tip.textContent;
    const flipped = left > plot.over.clientWidth / 2;
    tip.style.left = flipped ? "" : `${left + 12}px`;
    tip.style.right = flipped ? `${plot.over.clientWidth - left + 12}px` : "";
  };
  const scale = (name) => (plot, low, high) => known.spec[name]?.(low, high) ?? [low, high];
  known.plot = new uPlot({
    width: home.clientWidth,
    height: spec.height,
    padding: [10, 28, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    scales: { x: { time: spec.isTime, range: scale("xRange") }, y: { range: scale("yRange") } },
    series: [{}, ...spec.series],
    axes: spec.axes,
    hooks: { draw: [(plot) => clipped(plot, known.spec.marks)], setCursor: [hint] },
  }, spec.data, home);
  known.plot.over.append(tip);
}

// Calls `marks` with a pen that works in CSS pixels within the plotting area.
function clipped(plot, marks) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.translate(bbox.left, bbox.top);
  ctx.scale(uPlot.pxRatio, uPlot.pxRatio);
  const [width, height] = [bbox.width / uPlot.pxRatio, bbox.height / uPlot.pxRatio];
  ctx.clip(new Path2D(`M-5 -10H${width + 5}V${height + 10}H-5Z`));
  const line = (path, stroke, dash = [], thickness = 1) => {
    Object.assign(ctx, { strokeStyle: stroke, lineWidth: thickness });
    ctx.setLineDash(dash);
    ctx.stroke(new Path2D(path));
  };
  const fill = (path, style) => {
    ctx.fillStyle = style;
    ctx.fill(new Path2D(path));
  };
  const text = (words, x, y, style, align) => {
    Object.assign(ctx, { fillStyle: style, textAlign: align, textBaseline: "middle" });
    ctx.font = `11px ${getComputedStyle(document.body).fontFamily}`;
    ctx.fillText(words, x, y);
  };
  marks?.({ x: (v) => plot.valToPos(v, "x"), y: (v) => plot.valToPos(v, "y"), width, height, line, fill, text });
  ctx.restore();
}

const cross = (x, y) => `M${x - 4} ${y - 4}l8 8m0 -8l-8 8`;
const triangle = (x, y) => `M${x - 4} ${y + 4}h8l-4 -8z`;
const box = (from, to, top, tall) => `M${from} ${top}H${Math.max(to, from + 1.5)}v${tall}H${from}z`;

// Says in which steps a metric was no number, or returns null.
function missing(view, metric) {
  const nulls = new Map(view.nulls).get(metric) ?? [];
  const total = nulls.reduce((sum, [, n]) => sum + n, 0);
  return total ? `${NO_NUMBER} in ${plural(total, "step")}, first in step ${count(nulls[0][0])}` : null;
}

function drawCurve(view, metric) {
  const nulls = new Map(view.nulls).get(metric) ?? [];
  const [steps, values] = new Map(view.curves).get(metric) ?? [[], []];
  draw("curve", {
    empty: steps.length ? null : "No step has logged a number yet.",
    label: `${metric} by step, from ${values[0]} to ${values.at(-1)}`.replaceAll(" null", " no number")
      + (nulls.length ? `; ${missing(view, metric)}` : "")
      + view.course.map((each) => `; a ${each.kind} after step ${count(each.step)}`).join(""),
    shape: steps.length < 40,
    height: 220,
    isTime: false,
    data: [steps, values],
    series: [{ stroke: colour("blue"), width: 2, points: { show: steps.length < 40, size: 5, fill: colour("blue") } }],
    axes: [
      axis({ size: 26, space: 70, incrs: [0, 1, 2, 3, 4, 5, 6, 7].flatMap((n) => [1, 2, 5].map((m) => m * 10 ** n)) }),
      valueAxis(),
    ],
    xRange: (_, high) => [0, Math.max(high, 2)],
    yRange: (low, high) => {
      const margin = (high / 2 - low / 2) / 5 || Math.abs(high) / 10 || 1;
      return low == null ? [0, 1] : [low >= 0 ? Math.max(low - margin, 0) : low - margin, high + margin];
    },
    marks: (pen) => {
      pen.line(nulls.map(([step]) => cross(pen.x(step), -4)).join(""), colour("bad"), [], 1.5);
      // A value between two gaps has no line.
      const alone = steps.flatMap((step, n) => (values[n] != null && values[n - 1] == null && values[n + 1] == null
        ? box(pen.x(step) - 1.5, pen.x(step) + 1.5, pen.y(values[n]) - 1.5, 3) : []));
      pen.fill(alone.join(""), colour("blue"));
      for (const step of new Set(view.course.map((each) => each.step))) {
        const kinds = new Set(view.course.filter((each) => each.step === step).map((each) => each.kind));
        const [x, flipped] = [pen.x(step), pen.x(step) > pen.width / 2];
        pen.line(`M${x} 0V${pen.height}`, colour("warn"), [4, 3]);
        pen.text([...kinds].join(", "), x + (flipped ? -4 : 4), -2, colour("warn"), flipped ? "right" : "left");
      }
    },
    hint: (index) => [`step ${count(steps[index])}`, `${metric.slice(-40)} ${values[index] ?? NO_NUMBER}`, ...view.course
      .filter((each) => each.step <= steps[index] && each.step > (steps[index - 1] ?? -1))
      .map((each) => each.text.slice(0, 120))].join("\n"),
  });
}

// The time that the memory chart and the timeline show.
function period(view, incidents, memory, last) {
  const times = [view.bars[0]?.[2], view.bars.at(-1)?.[3], memory?.times[0], memory?.times.at(-1),
    incidents[0]?.time, incidents.at(-1)?.time, view.state === "running" ? view.now : null].filter(Boolean);
  const end = Math.max(...times);
  return [Math.min(Math.max(Math.min(...times), end - (last || Infinity)), end - 10), end];
}

function drawMemory(view, incidents, host, wanted, [from, to]) {
  const memory = new Map(view.memory).get(host);
  if (!memory) {
    show("memory-key");
    draw("memory", { empty: "No reading of memory yet." });
    return;
  }
  const actors = [...memory.actors].sort((a, b) => (b[0] === wanted) - (a[0] === wanted)).slice(0, DASHES.length);
  actors.sort((a, b) => a[0].localeCompare(b[0], "en", { numeric: true }));
  const alone = actors.find(([name]) => name === wanted);
  const lines = alone ? [[...alone, "blue", [], 2]] : [
    ["node", memory.used, "blue", [], 2.5],
    ...actors.map(([name, sizes], n) => [name, sizes, `s${n}`, DASHES[n], 1.5]),
  ];
  const node = view.nodes.find((each) => each.host === host);
  const rates = Object.entries(node?.growth ?? {}).filter(([name]) => !alone || name === wanted);
  const slope = view.seconds_left ? rates.reduce((sum, [, rate]) => sum + rate, 0) / MIB / view.step_seconds : 0;
  const [lastTime, lastSize] = [memory.times.at(-1), lines[0][1].at(-1)];
  const ahead = slope > 0 && lastSize != null ? Math.min(view.seconds_left, node.room / MIB / slope, to - from) : 0;
  const peak = Math.max(1, ...lines[0][1], lastSize + slope * ahead);
  const ours = new Set(alone ? [wanted] : memory.actors.map(([name]) => name));
  const roles = new Set();
  for (const actor of view.actors) {
    if (!alone && actor.host === host) ours.add(actor.name);
    if (ours.has(actor.name)) roles.add(actor.role);
  }
  const deaths = incidents.filter((each) => ours.has(each.actor) || view.hosts.length === 1 && !alone);
  const saves = view.checkpoints.filter((each) => roles.has(each.actor));
  const unit = (alone ? peak : memory.limit) > 2048 ? 1024 : 1;
  draw("memory", {
    label: `Memory of ${alone ? wanted : host} over time: last ${amount((lastSize ?? 0) * MIB)}, limit ${amount(memory.limit * MIB)}`,
    shape: [lines.map(([name]) => name), unit],
    height: 200,
    isTime: true,
    data: [memory.times, ...lines.map(([, sizes]) => sizes.map((size) => size && size / unit))],
    series: lines.map(([, , name, dash, width]) =>
      ({ stroke: colour(name), dash: dash.map((n) => n * uPlot.pxRatio), width, points: { show: false } })),
    axes: [timeAxis(), valueAxis(unit > 1 ? " GiB" : " MiB")],
    xRange: () => [from, Math.max(to, lastTime + ahead)],
    yRange: () => [0, (1.15 * (alone ? peak : Math.max(peak, memory.limit))) / unit],
    marks: (pen) => {
      const levels = [["limit", memory.limit, "bad", [], -7], ["Ray kills", memory.ray_threshold, "warn", [6, 4], 9]];
      for (const [name, level, tone, dash, offset] of levels.filter((each) => each[1])) {
        const y = pen.y(level / unit);
        pen.line(`M0 ${y}H${pen.width}`, colour(tone), dash);
        pen.text(`${name} at ${amount(level * MIB)}`, 4, y + offset, colour(tone), "left");
      }
      if (ahead > 0) {
        const [x, y] = [pen.x(lastTime + ahead), pen.y((lastSize + slope * ahead) / unit)];
        pen.line(`M${pen.x(lastTime)} ${pen.y(lastSize / unit)}L${x} ${y}`, colour("blue"), [2, 4], 2);
      }
      pen.fill(saves.map((each) => triangle(pen.x(each.time), -5)).join(""), colour("good"));
      if (deaths.length <= 40) pen.line(deaths.map((each) => `M${pen.x(each.time)} 0V${pen.height}`).join(""), colour("bad"), [1, 3]);
      pen.line(deaths.map((each) => cross(pen.x(each.time), -4)).join(""), colour("bad"), [], 1.5);
    },
    hint: (n) => [clock(memory.times[n]), ...lines.filter(([, sizes]) => sizes[n] != null)
      .map(([name, sizes]) => `${name} ${amount(sizes[n] * MIB)}`)].join("\n"),
  });
  const sample = ([name, , tone, dash, width]) => h("span", null,
    h("svg", { width: 24, height: 8, "aria-hidden": "true" },
      h("line", { x1: 0, x2: 24, y1: 4, y2: 4, stroke: colour(tone), "stroke-width": width, "stroke-dasharray": dash.join(" ") })),
    name);
  show("memory-key", lines.map(sample), ahead > 0 && sample(["forecast", null, "blue", [2, 4], 2]),
    !view.guard && h("span", null, h("span", { class: "good" }, "▲"), " save"), h("span", null, h("span", { class: "bad" }, "✕"), " death"));
}

function drawTimeline(view, incidents, [from, to]) {
  const endOf = (each) => each.closed_at ?? (each.outcome === "recovering" && view.state === "running" ? to : each.time);
  const lanes = [
    ["Steps", "blue", view.bars.map(([first, last, began, ended]) => [began, ended,
      `${first === last ? `step ${count(first)}` : `steps ${count(first)} to ${count(last)}`}: ${duration(ended - began)}`])],
    ["Saves", "good", view.checkpoints.map((each) => [each.time, each.time + each.seconds,
      `${each.actor} saved step ${count(each.step)}: ${duration(each.seconds)}`])],
    ["Recoveries", "bad", incidents.map((each) => [each.time, endOf(each),
      `${each.actor}, ${each.cause}: ${duration(each.seconds_lost)} lost`])],
  ];
  if (view.guard) lanes.splice(0, 2, ...(view.training?.has_metrics ? [lanes[0]] : []));
  const middles = lanes.map((_, lane) => lanes.length - lane - 0.5);
  draw("timeline", {
    empty: lanes.some(([, , spans]) => spans.length) ? null : lanes.length === 1 ? "Nothing has died." : "Nothing has happened yet.",
    label: `Timeline of ${plural(view.step, "step")}${view.guard ? "" : `, ${plural(view.saves, "save")}`} and ${plural(incidents.length, "incident")}`,
    shape: lanes.length,
    height: 36 + 24 * lanes.length,
    isTime: true,
    data: [[from, to], [0, 3]],
    series: [{ paths: () => null, points: { show: false } }],
    axes: [timeAxis(), axis({ size: 84, grid: { show: false }, splits: middles, values: lanes.map(([name]) => name) })],
    xRange: () => [from, to],
    yRange: () => [0, lanes.length],
    marks: (pen) => lanes.forEach(([name, tone, spans], lane) => {
      const top = pen.y(middles[lane]) - 7;
      const gap = ([began, ended]) => (name === "Steps" && pen.x(ended) - pen.x(began) > 5 ? 1.5 : 0);
      pen.fill(spans.map((span) => box(pen.x(span[0]), pen.x(span[1]) - gap(span), top, 14)).join(""), colour(tone));
    }),
    hint: (_, time, plot) => {
      const near = (to - from) / plot.over.clientWidth;
      return lanes.flatMap(([name, , spans]) => spans
        .filter(([began, ended]) => began - 3 * near * (name !== "Steps") <= time && time <= ended + 3 * near * (name !== "Steps"))
        .slice(0, 2).map((span) => span[2])).join("\n");
    },
  });
}
