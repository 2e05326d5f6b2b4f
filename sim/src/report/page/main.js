// Puts the page together.

import { button, fill, html } from "#map/dom.js";
import { labelOf, readReport } from "#page/data.js";
import { delays } from "#page/delays.js";
import { headline, priorities, violations } from "#page/figures.js";
import { counted, duration } from "#map/format.js";
import { replay } from "#page/replay.js";
import { sweep } from "#page/sweep.js";

/** @import { Run } from "#page/data.js" */

const report = readReport();
const { runs } = report;
const shown = html("div", { id: "run" });

/** @param {Run} run */
function show(run) {
  const { detail, totals } = run;
  const facts = [
    counted(totals.sites, "site"),
    counted(totals.links, "link"),
    `${duration(totals.ended_s)} simulated`,
  ];
  const played = detail?.timeline.moments.length
    ? replay(run, detail, report.meshes[detail.mesh])
    : undefined;
  fill(shown, [
    html("p", { id: "about" }, html("b", {}, labelOf(run)), html("span", {}, facts.join(" · "))),
    headline(run),
    played?.stage,
    priorities(run),
    !detail &&
      html("p", { class: "card empty" }, "For this run's map and charts, make a report of it alone."),
    html(
      "div",
      { class: "pair" },
      detail && delays(run, detail, runs),
      html("div", {}, ...(played?.spots ?? [])),
    ),
  ]);
}

function themeSwitch() {
  const { style } = document.documentElement;
  const flip = () => {
    const dark = style.colorScheme
      ? style.colorScheme === "dark"
      : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = dark ? "light" : "dark";
  };
  return button({ id: "theme", "aria-label": "Switch between light and dark" }, flip, "◐");
}

const names = new Set(runs.map((run) => run.name));
const title = (names.size === 1 && runs[0].name) || counted(runs.length, "run");
document.title = `${title} · waypost simulation`;
const table = sweep(report, show);
fill(document.body, [
  html(
    "header",
    {},
    html("div", {}, html("small", {}, "waypost simulation"), html("h1", {}, title)),
    themeSwitch(),
  ),
  html("main", {}, violations(report), runs.length > 1 && table.element, shown),
]);
if (runs.length > 0) table.showFirst();
