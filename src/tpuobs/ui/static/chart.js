// One chart. Its zoom, axis, smoothing and scale come from the address, so all charts share them.
"use strict";

const lineColour = (index) => colour(`line-${index % 10}`).trim();

function chartView(fixedAxis) {
  const query = address.query;
  const zoom = query.has("from") ? [Number(query.get("from")), Number(query.get("to"))] : null;
  const axis = fixedAxis ?? (query.get("x") === "time" ? "time" : "step");
  return { axis, zoom, smoothing: Number(query.get("smooth")) || 0, log: query.has("log") };
}

function zoomCharts(from, to) {
  address.set({ from, to });
  updateAll(document.body);
}

// A moving average that is not pulled towards zero at its start.
function smoothed(values, weight) {
  let sum = 0,
    total = 0;
  return values.map((value) => {
    if (value == null) return null;
    [sum, total] = [sum * weight + value, total * weight + 1];
    return sum / total;
  });
}

function columnsOf(line, view) {
  const xs = line[view.axis];
  const order = xs.map((_, index) => index).sort((a, b) => xs[a] - xs[b]);
  const sorted = (values) =>
    order.map((index) => (view.log && values[index] <= 0 ? null : values[index]));
  const columns = [order.map((index) => xs[index]), sorted(line.value)];
  return view.smoothing
    ? [...columns, smoothed(sorted(line.trend ?? line.value), view.smoothing)]
    : columns;
}

function drawOverlays(plot, state) {
  const { ctx, bbox } = plot,
    ratio = devicePixelRatio,
    { axis } = state.view;
  const rule = (x0, y0, x1, y1, tone, dash) => {
    Object.assign(ctx, { strokeStyle: tone, fillStyle: tone, lineWidth: ratio });
    ctx.setLineDash(dash.map((length) => length * ratio));
    ctx.stroke(new Path2D(`M${x0} ${y0}L${x1} ${y1}`));
  };
  ctx.save();
  ctx.clip(new Path2D(`M${bbox.left} ${bbox.top}h${bbox.width}v${bbox.height}h${-bbox.width}z`));
  Object.assign(ctx, { font: `${11 * ratio}px system-ui`, textAlign: "left", textBaseline: "top" });
  const [{ mean, deviation }] = state.lines;
  for (const offset of state.withMean && typeof mean === "number" ? [0, -1, 1] : []) {
    const y = plot.valToPos(mean + offset * deviation, "y", true);
    rule(bbox.left, y, bbox.left + bbox.width, y, colour("muted"), offset ? [2, 4] : [8, 4]);
  }
  const broken = state.lines.flatMap((line) =>
    line.non_finite.map((at) => ({ ...at, label: "NaN or ∞", bad: true })),
  );
  let labelledTo = -Infinity;
  for (const mark of [...broken, ...state.marks]
    .filter((at) => at[axis] != null)
    .sort((a, b) => a[axis] - b[axis])) {
    const x = plot.valToPos(mark[axis], "x", true),
      label = mark.label.slice(0, 24);
    rule(
      x,
      bbox.top,
      x,
      bbox.top + bbox.height,
      colour(mark.bad ? "critical" : "muted"),
      mark.bad ? [] : [3, 3],
    );
    if (x > labelledTo) {
      const width = ctx.measureText(label).width + 4 * ratio;
      ctx.fillText(
        label,
        x + width > bbox.left + bbox.width ? x - width : x + 4 * ratio,
        bbox.top + 2 * ratio,
      );
      labelledTo = x + width + 40 * ratio;
    }
  }
  ctx.restore();
}

function plotOptions(state, format, onHover) {
  const { lines, view } = state;
  const axis = {
    stroke: colour("muted"),
    font: "11px system-ui",
    ticks: { show: false },
    grid: { stroke: colour("grid"), width: 1 },
  };
  const series = lines.flatMap((line, index) => {
    const drawn = {
      stroke: lineColour(index),
      width: 1.5,
      points: { show: line.value.length < 30, size: 5, fill: lineColour(index) },
    };
    return view.smoothing ? [{ ...drawn, alpha: 0.22, points: { show: false } }, drawn] : [drawn];
  });
  const steps = {
    incrs: [...Array(16).keys()].flatMap((n) => [1, 2, 5].map((m) => m * 10 ** n)),
    values: (_, ticks) => ticks.map(spell.whole),
  };
  const onSelect = (plot) => {
    const { left, width } = plot.select;
    plot.setSelect({ left: 0, width: 0 }, false);
    if (width > 4 && plot.cursor.event)
      zoomCharts(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
  };
  const extent = (_, low, high) =>
    state.view.zoom ?? (low === high ? [low - 1, high + 1] : [low, high]);
  return {
    width: 100,
    height: 200,
    legend: { show: false },
    padding: [8, 14, 0, 0],
    series: [{}, ...series],
    scales: { x: { time: view.axis === "time", range: extent }, y: { distr: view.log ? 3 : 1 } },
    axes: [
      {
        ...axis,
        space: 80,
        size: view.axis === "time" ? 40 : 28,
        ...(view.axis === "step" && steps),
      },
      {
        ...axis,
        size: 64,
        values: (_, ticks) => ticks.map((tick) => (tick == null ? "" : format(tick))),
      },
    ],
    cursor: {
      y: false,
      drag: { x: true, y: false, setScale: false },
      sync: {
        key: view.axis,
        filters: { pub: (type) => type === "mousemove" || type === "mouseleave" },
      },
      bind: { dblclick: () => () => zoomCharts(null, null) },
    },
    hooks: {
      draw: [(plot) => drawOverlays(plot, state)],
      setSelect: [onSelect],
      setCursor: [onHover],
    },
  };
}

// `load(query)` gives {lines, of}. Nothing is asked for until the chart is near the screen.
function chart({ title, help, load, format = spell.number, marks = [], withMean = false, axis }) {
  const [figure, legend, holder] = [
    el("span.figure"),
    el(".legend"),
    el(".plot", el("p.loading", "Loading…")),
  ];
  const heading = el("header", el("h3", { title: help ?? title }, title), figure);
  const node = el(
    "figure.card.chart",
    { "data-live": "", "data-name": title },
    heading,
    holder,
    legend,
  );
  const state = { marks, withMean };
  let isNear = false,
    shape,
    latest = 0,
    values = [];

  function describe(plot) {
    const index = plot?.cursor.idx,
      per = state.view.smoothing ? 2 : 1,
      isOne = state.lines.length === 1;
    const at = (n) => (index == null ? state.lines[n].last : plot.data[1 + n * per][index]);
    const x =
      index == null
        ? ""
        : state.view.axis === "time"
          ? spell.clock(plot.data[0][index])
          : `step ${spell.whole(plot.data[0][index])}`;
    fill(figure, el("small", x), isOne && format(at(0)));
    values.forEach((value, n) => (value.textContent = format(at(n))));
  }

  function draw({ lines, of, extremes }, view) {
    Object.assign(state, { lines, view });
    const next = JSON.stringify([
      view.axis,
      view.log,
      !view.smoothing,
      lines.map((line) => [line.label, line.value.length < 30]),
    ]);
    const data = uPlot.join(lines.map((line) => columnsOf(line, view)));
    if (next !== shape) {
      node.plot?.destroy();
      holder.replaceChildren();
      node.plot = new uPlot(
        { ...plotOptions(state, format, describe), width: holder.clientWidth },
        data,
        holder,
      );
    } else node.plot.setData(data);
    shape = next;
    values = lines.length > 1 ? lines.map(() => el("b")) : [];
    const keys = values.map((value, n) =>
      el("span", el("i", { style: { background: lineColour(n) } }), lines[n].label, value),
    );
    const left =
      of > lines.length &&
      el(
        "span",
        extremes ? `The highest and lowest five of ${of}` : `The first ${lines.length} of ${of}`,
      );
    const spread =
      withMean &&
      lines.length === 1 &&
      el("span", `mean ${format(lines[0].mean)} ± ${format(lines[0].deviation)}`);
    fill(
      legend,
      keys,
      left,
      spread,
      lines.length === 1 && lines[0].label && el("span", lines[0].label),
    );
    describe();
    setProperty(holder, "role", "img");
    setProperty(
      holder,
      "aria-label",
      `${title}: latest ${lines.map((line) => format(line.last)).join(", ")}`,
    );
  }

  node.update = async () => {
    if (!isNear) return;
    const view = chartView(axis),
      turn = ++latest;
    try {
      const answer = await load(
        view.zoom ? { axis: view.axis, from: view.zoom[0], to: view.zoom[1] } : {},
      );
      if (turn !== latest || !node.isConnected) return;
      if (!answer.lines.length) throw new Error("No values yet.");
      draw(answer, view);
    } catch (error) {
      shape = undefined;
      fill(holder, el("p.loading", error.message));
    }
  };
  new IntersectionObserver((entries) => (isNear = entries.at(-1).isIntersecting) && node.update(), {
    rootMargin: "600px",
  }).observe(node);
  new ResizeObserver(() =>
    node.isConnected
      ? node.plot?.setSize({ width: holder.clientWidth, height: 200 })
      : node.plot?.destroy(),
  ).observe(holder);
  return node;
}
