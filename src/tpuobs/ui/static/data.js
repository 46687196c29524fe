// Asking for views, and keeping parts of the page up to date with them.
"use strict";

const embedded = JSON.parse(document.getElementById("embedded").textContent);

// `query` is an object, or a list of pairs where a name repeats.
async function ask(view, query = {}, method = "GET") {
  let answer;
  if (embedded) {
    const key = [view, query.name ?? query.capture].filter((part) => part != null).join(" ");
    answer =
      key in embedded.answers
        ? embedded.answers[key]
        : { error: "This was left out of the report." };
  } else {
    const pairs = (Array.isArray(query) ? query : Object.entries(query)).filter(
      ([, value]) => value != null,
    );
    const options = { method, headers: { "Content-Type": "application/json" } };
    const reply = await fetch(`api/${view}?${new URLSearchParams(pairs)}`, options).catch(() => {
      throw new Error("The server cannot be reached. Start it again with `tpuobs ui`.");
    });
    answer = await reply
      .json()
      .catch(() => ({ error: `The server answered ${reply.status}. See its output.` }));
  }
  if (answer?.error) throw new Error(answer.error);
  return answer;
}

// Elements that have an `update` method. The page calls it while a run is live.
const updateAll = (root) =>
  Promise.all([...root.querySelectorAll("[data-live]")].map((node) => node.update()));

// A part of the page that is drawn from an answer, and drawn again only when that changes.
function section(load, draw) {
  const node = el(".section", { "data-live": "" }, el("p.loading", { role: "status" }, "Loading…"));
  let shown;
  node.update = async () => {
    try {
      const answer = await load();
      const text = JSON.stringify(answer);
      if (text !== shown && node.isConnected) keepingFocus(node, () => fill(node, draw(answer)));
      shown = text;
    } catch (error) {
      shown = undefined;
      fill(
        node,
        el(
          ".empty.problem",
          { role: "alert" },
          el("strong", "This could not be loaded"),
          el("p", withCode(error.message)),
        ),
      );
    }
  };
  node.update();
  return node;
}

function keepingFocus(node, redraw) {
  const focusable = () => [...node.querySelectorAll("a, button, input, select, summary")];
  const focused = focusable().indexOf(document.activeElement);
  const opened = [...node.querySelectorAll("details")].map((details) => details.open);
  redraw();
  node
    .querySelectorAll("details")
    .forEach((details, index) => (details.open = opened[index] ?? details.open));
  focusable()[focused]?.focus({ preventScroll: true });
}

// The address holds the whole state, so that any view can be shared.
const address = {
  get parts() {
    return location.hash
      .slice(2)
      .split("?")[0]
      .split("/")
      .map((part) => decodeURIComponent(part));
  },
  get query() {
    return new URLSearchParams(location.hash.split("?")[1]);
  },
  set(changes) {
    const query = this.query;
    for (const [name, value] of Object.entries(changes))
      value || value === 0 ? query.set(name, value) : query.delete(name);
    history.replaceState(
      null,
      "",
      `${location.hash.split("?")[0] || "#/"}${query.size ? `?${query}` : ""}`,
    );
  },
  ofRun: (run, tab = "overview") => `#/run/${encodeURIComponent(run)}/${tab}`,
};
