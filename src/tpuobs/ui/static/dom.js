// Building elements, and spelling numbers. Text only ever enters the page as text nodes.
"use strict";

function el(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes.filter(Boolean));
  for (const part of parts.flat(Infinity)) {
    if (part == null || part === false) continue;
    if (part instanceof Node || typeof part !== "object") node.append(part);
    else for (const [key, value] of Object.entries(part)) setProperty(node, key, value);
  }
  return node;
}

function setProperty(node, key, value) {
  if (key === "style") Object.assign(node.style, value);
  else if (key.includes("-") || key === "role") value != null && node.setAttribute(key, value);
  else node[key] = value;
}

const fill = (node, ...parts) => node.replaceChildren(...el("div", parts).childNodes);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const badge = (text, tone = text) => el(`span.badge.${tone}`, text);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const card = (title, ...parts) => el("section.card", title && el("h2", title), parts);
const empty = (title, ...advice) => el(".empty", el("strong", title), el("p", advice));
const code = (text) => el("code", text);
const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? code(part) : part));
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

// A heading that begins with ">" is of a column of numbers.
function table(headings, rows) {
  const cell = (tag, index, content) =>
    el(headings[index]?.[0] === ">" ? `${tag}.number` : tag, content);
  const head = headings.map((text, index) => cell("th", index, text.replace(/^>/, "")));
  const body = rows.map((row) =>
    el(
      "tr",
      row.map((content, index) => cell("td", index, content)),
    ),
  );
  return el(
    ".scroll",
    el("table", headings.some(Boolean) && el("thead", el("tr", head)), el("tbody", body)),
  );
}

function scaled(value, steps) {
  const [size, unit] = steps.findLast(([size]) => Math.abs(value) >= size) ?? steps[0];
  return Number((value / size).toPrecision(Math.abs(value / size) >= 1000 ? 4 : 3)) + unit;
}

// Absent readings are a dash, and NaN arrives as text.
const spelling = (spell) => (value) =>
  value == null ? "–" : typeof value === "string" ? value : spell(value);
const spell = {
  number: spelling((value) => {
    const size = Math.abs(value);
    if (size >= 1e4 && size < 1e15)
      return scaled(value, [
        [1e3, "k"],
        [1e6, "M"],
        [1e9, "B"],
        [1e12, "T"],
      ]);
    return size && (size < 1e-3 || size >= 1e15)
      ? value.toExponential(2)
      : String(Number(value.toPrecision(4)));
  }),
  whole: spelling((value) => value.toLocaleString("en")),
  percent: spelling((value) => `${Number((100 * value).toFixed(1))}%`),
  seconds: spelling((value) =>
    value
      ? scaled(value, [
          [1e-6, " µs"],
          [1e-3, " ms"],
          [1, " s"],
          [60, " min"],
          [3600, " h"],
          [86400, " d"],
        ])
      : "0 s",
  ),
  bytes: spelling((value) =>
    scaled(value, [
      [1, " B"],
      [2 ** 10, " KiB"],
      [2 ** 20, " MiB"],
      [2 ** 30, " GiB"],
      [2 ** 40, " TiB"],
    ]),
  ),
  moment: spelling((value) => MOMENT.format(value * 1000)),
  clock: spelling((value) => CLOCK.format(value * 1000)),
};
const DAY = {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  hourCycle: "h23",
};
const MOMENT = new Intl.DateTimeFormat("en", DAY);
const CLOCK = new Intl.DateTimeFormat("en", { ...DAY, second: "2-digit" });
