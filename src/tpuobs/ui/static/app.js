// Routing, the frame of a run's page, the theme, and the timer that keeps a live page current.
"use strict";

const TABS = {
  overview: ["Overview", overviewTab],
  model: ["Model", modelTab],
  performance: ["Performance", performanceTab],
  system: ["System", systemTab],
  profiles: ["Profiles", profilesTab],
  logs: ["Logs and events", logsTab],
  details: ["Details", detailsTab],
};
const main = el("main");

function runPage(run, wanted) {
  const tab = Object.hasOwn(TABS, wanted) ? wanted : "overview";
  const link = ([name, [title]]) =>
    el(
      "a",
      { href: address.ofRun(run, name), "aria-current": name === tab ? "page" : null },
      title,
    );
  const body = el("div");
  let status;
  const title = section(
    () => ask("header", { run }),
    (header) => {
      document.title = `${header.name} · tpuobs`;
      if (!status || (header.status !== status && tab === "profiles"))
        fill(body, TABS[tab][1](run, header));
      status = header.status;
      const facts = [
        header.id,
        header.group,
        header.accelerator,
        `${plural(header.ranks, "rank")} on ${plural(header.hosts, "host")}`,
        `started ${spell.moment(header.started)}`,
      ];
      return el(
        ".title",
        el(
          "div",
          el("h1", header.name, badge(status)),
          el("p.muted", facts.filter(Boolean).join(" · ")),
        ),
      );
    },
  );
  return [
    title,
    el("nav.tabs", { "aria-label": "Views of this run" }, Object.entries(TABS).map(link)),
    body,
  ];
}

function route() {
  const [page, run, tab] = address.parts,
    wasOnTabs = document.activeElement?.closest(".tabs");
  document.title = "tpuobs";
  if (embedded || page === "run") fill(main, runPage(embedded?.run ?? run, tab));
  else fill(main, page === "compare" ? comparePage(address.query.getAll("run")) : runsPage());
  if (wasOnTabs) main.querySelector("[aria-current]")?.focus();
}

// Storage is refused for a report that is opened from a file in some browsers.
function remembered(theme) {
  try {
    return theme ? localStorage.setItem("theme", theme) : localStorage.getItem("theme");
  } catch {
    return null;
  }
}

function switchTheme() {
  const root = document.documentElement;
  root.dataset.theme = root.dataset.theme === "dark" ? "light" : "dark";
  remembered(root.dataset.theme);
  route();
}

// A large run is asked for less often: the page spends at most a quarter of its time waiting.
async function keepCurrent() {
  const began = Date.now();
  if (!document.hidden && getSelection().isCollapsed) await updateAll(main);
  setTimeout(
    keepCurrent,
    Math.max(main.querySelector(".badge.running") ? 2000 : 5000, 3 * (Date.now() - began)),
  );
}

document.documentElement.dataset.theme =
  remembered() ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
document.body.append(
  el(
    "header.top",
    el("a.brand", { href: "#/" }, el("i"), "tpuobs"),
    embedded ? el("span.muted", "Saved report") : el("a", { href: "#/" }, "Runs"),
    el("button", { onclick: switchTheme }, "Light / dark"),
  ),
  main,
);
addEventListener("hashchange", route);
route();
if (!embedded) setTimeout(keepCurrent, 2000);
