// The Model, Performance and System tabs.
"use strict";

const PACE = {
  "perf/step_time": ["Step time", spell.seconds],
  "perf/tokens_per_second": ["Tokens a second", spell.number],
  "perf/examples_per_second": ["Examples a second", spell.number],
  "perf/mfu": ["MFU", spell.percent],
  "perf/tflops_per_device": ["TFLOP/s a device", spell.number],
  "perf/data_wait": ["Data wait", spell.seconds],
  "perf/host_gap": ["Host gap", spell.seconds],
};
const UNIT_FORMATS = {
  s: spell.seconds,
  By: spell.bytes,
  "By/s": (value) => `${spell.bytes(value)}/s`,
  1: spell.percent,
};

function chartControls({ ranks = [], byTimeOnly = false } = {}) {
  const query = address.query,
    change = (changes) => (address.set(changes), updateAll(document.body));
  const choice = (label, name, options, also) => {
    const select = el(
      "select",
      options.map(([value, text]) =>
        el("option", { value, selected: value === (query.get(name) ?? "") }, text),
      ),
    );
    select.onchange = () => change({ [name]: select.value, ...also });
    return el("label", label, select);
  };
  const smoothing = el("input", {
    type: "range",
    min: 0,
    max: 0.98,
    step: 0.02,
    value: query.get("smooth") ?? 0,
  });
  smoothing.onchange = () => change({ smooth: Number(smoothing.value) || null });
  const log = el("input", {
    type: "checkbox",
    checked: query.has("log"),
    onchange: () => change({ log: log.checked && 1 }),
  });
  const zoomToEnd = () => {
    const { min, max } =
      [...document.querySelectorAll(".chart")].find((node) => node.plot)?.plot.scales.x ?? {};
    if (max != null) zoomCharts((min + max) / 2, max);
  };
  return el(
    ".controls",
    !embedded &&
      ranks.length > 1 &&
      choice("Rank", "rank", [["", "lowest"], ...ranks.map((rank) => [`${rank}`, rank])]),
    !byTimeOnly &&
      choice(
        "Axis",
        "x",
        [
          ["", "step"],
          ["time", "time"],
        ],
        { from: null, to: null },
      ),
    el("label", "Smoothing", smoothing),
    el("label", log, "Log scale"),
    el("button", { onclick: zoomToEnd, title: "Or drag across a chart" }, "Zoom in"),
    el(
      "button",
      { onclick: () => zoomCharts(null, null), title: "Or double-click a chart" },
      "Reset zoom",
    ),
  );
}

const seriesOf = (run, name) => (query) =>
  ask("series", { run, name, rank: address.query.get("rank"), ...query });
const metricsOf = (run) => () => ask("metrics", { run, rank: address.query.get("rank") });

function modelTab(run, header) {
  const filter = el("input", {
    type: "search",
    placeholder: "Filter metrics",
    "aria-label": "Filter metrics",
    value: address.query.get("q") ?? "",
  });
  const load = async () => [await metricsOf(run)(), filter.value.trim().toLowerCase()];
  const charts = section(load, ([{ logged, marks }, wanted]) => {
    const groups = Map.groupBy(
      logged.filter((name) => name.toLowerCase().includes(wanted)),
      (name) => (name.includes("/") ? name.split("/")[0] : ""),
    );
    if (!logged.length)
      return empty(
        "Nothing has been logged",
        "Call ",
        code('run.log({"loss": loss})'),
        " in the loop.",
      );
    if (!groups.size) return empty("No metric matches", "Clear the filter to see them all.");
    return [...groups].map(([prefix, names]) => [
      prefix && el("h2.group", prefix),
      el(
        ".charts",
        names.map((name) => chart({ title: name, marks, load: seriesOf(run, name) })),
      ),
    ]);
  });
  filter.oninput = () => (address.set({ q: filter.value }), charts.update());
  return [el(".toolbar", filter, chartControls({ ranks: header.rank_list })), charts];
}

function performanceTab(run, header) {
  const paceChart = (name, marks) =>
    chart({
      title: PACE[name][0],
      format: PACE[name][1],
      marks,
      withMean: true,
      load: seriesOf(run, name),
    });
  return [
    el(".toolbar", el("span"), chartControls({ ranks: header.rank_list })),
    section(
      () => ask("heatmap", { run }),
      (map) => map && heatmap(map),
    ),
    section(metricsOf(run), ({ derived, marks }) => {
      const names = Object.keys(PACE).filter((name) => derived.includes(name));
      return names.length
        ? el(
            ".charts",
            names.map((name) => paceChart(name, marks)),
          )
        : empty("No step has been timed", "Figures appear once two steps have completed.");
    }),
  ];
}

function readingTitle(name) {
  const words = name
    .split("/")[1]
    .replace(/_(ratio|seconds|bytes)(_total|_per_second)?$|_total$/, "")
    .replaceAll("_", " ");
  const title = words
    .replace(/\b(hbm|ici|cpu|hlo|dcn|tcp|rtt|sdk)\b/g, (word) => word.toUpperCase())
    .replace("tensorcore", "TensorCore");
  return title[0].toUpperCase() + title.slice(1);
}

function systemTab(run) {
  const readingChart = ({ name, help, unit, rate }) => {
    const format = UNIT_FORMATS[unit] ?? spell.number,
      load = (query) => ask("readings", { run, name, ...query });
    return chart({
      title: readingTitle(name),
      help,
      axis: "time",
      load,
      format: rate ? (value) => `${format(value)}/s` : format,
    });
  };
  const noChips = () =>
    empty(
      "No chip readings",
      "This run had no TPU, or no sidecar could read it. ",
      code("tpuobs check"),
      " on its host says which.",
    );
  return [
    el(".toolbar", el("span"), chartControls({ byTimeOnly: true })),
    section(
      () => ask("system", { run }),
      (readings) =>
        [
          ["tpu/", "Chips"],
          ["host/", "Hosts"],
          ["perf/", "JAX and Ray"],
        ].map(([prefix, title]) => {
          const own = readings.filter(({ name }) => name.startsWith(prefix));
          return own.length
            ? [el("h2.group", title), el(".charts", own.map(readingChart))]
            : prefix === "tpu/" && noChips();
        }),
    ),
  ];
}
