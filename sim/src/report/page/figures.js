// The parts of the page that need no chart: broken promises, the headline, and the tables of figures.

import { button, html, set } from "#map/dom.js";
import { labelOf, submitted } from "#page/data.js";
import { bytes, clock, count, counted, duration, percent } from "#map/format.js";

/** @import { Child } from "#map/dom.js" */
/** @import { Report, Run, Table } from "#page/data.js" */

/** How many broken promises are shown at the top before the rest are folded away. */
const UNFOLDED = 5;

/**
 * @param {string} id
 * @param {string} title
 * @param {Child[]} children
 */
export function card(id, title, ...children) {
  return html("section", { id, class: "card" }, html("h2", {}, title), ...children);
}

/** @param {Child[]} sentences */
export function note(...sentences) {
  return html("p", { class: "note" }, sentences.filter(Boolean).join(" "));
}

/**
 * A table whose first column names its rows.
 * @param {string[]} headings
 * @param {Child[][]} rows
 */
export function table(headings, rows) {
  const row = (/** @type {Child[]} */ [name, ...cells]) =>
    html("tr", {}, html("th", { scope: "row" }, name), ...cells.map((cell) => html("td", {}, cell)));
  const head = html("tr", {}, ...headings.map((heading) => html("th", { scope: "col" }, heading)));
  const element = html("table", {}, html("thead", {}, head), html("tbody", {}, ...rows.map(row)));
  return html("div", { class: "scroll" }, element);
}

/**
 * A figure, with a bar to compare it by.
 * @param {string} text
 * @param {number} share
 */
export function gauge(text, share) {
  const bar = html("i", { style: `width: ${100 * (share || 0)}%` });
  return html("span", { class: "gauge" }, text, html("span", {}, bar));
}

/**
 * Buttons of which one is pressed at a time.
 * @param {Child[][]} labels
 * @param {string} kind
 * @param {(index: number) => void} onChoose
 */
export function choices(labels, kind, onChoose) {
  const choose = (/** @type {number} */ chosen) => {
    buttons.forEach((one, index) => set(one, { "aria-pressed": String(index === chosen) }));
    onChoose(chosen);
  };
  const buttons = labels.map((label, index) => button({ class: kind }, () => choose(index), ...label));
  return { buttons, choose };
}

/**
 * A row of choices, with the first one made.
 * @param {string[]} names
 * @param {(index: number) => void} onChoose
 */
export function tabs(names, onChoose) {
  const { buttons, choose } = choices(
    names.map((name) => [name]),
    "tab",
    onChoose,
  );
  choose(0);
  return html("div", { class: "tabs" }, ...buttons);
}

/**
 * Every broken promise, whichever run is shown.
 * @param {Report} report
 */
export function violations({ runs }) {
  const broken = runs.filter((run) => run.totals.violations > 0).length;
  if (broken === 0) return null;
  const items = runs.flatMap((run) => {
    const more = run.totals.violations - run.violations.length;
    const texts = more > 0 ? [...run.violations, `and ${count(more)} more`] : run.violations;
    return texts.map((text) => html("li", {}, html("b", {}, labelOf(run)), " ", text));
  });
  const folded = items.splice(UNFOLDED);
  const where = runs.length > 1 ? ` in ${count(broken)} of ${count(runs.length)} runs` : "";
  return html(
    "section",
    { id: "violations", role: "alert" },
    html("h2", {}, `A promise was broken${where}`),
    html("ul", {}, ...items),
    folded.length > 0 && html("details", {}, html("summary", {}, "The rest"), html("ul", {}, ...folded)),
  );
}

/** @param {Run} run */
export function headline({ summary, totals }) {
  const sent = submitted(summary);
  const { delivered, lost, expired, mean_delay_s: mean, mean_least_delay_s: least } = summary;
  const tile = (/** @type {string[]} */ ...[name, value, detail, tone]) =>
    html("div", { class: tone }, html("dt", {}, name), html("dd", {}, html("b", {}, value), detail));
  const astray = /** @type {const} */ ([
    [summary.undelivered, "still stored"],
    [lost, "lost"],
    [expired, "expired"],
    [summary.not_accepted, "never accepted"],
  ]).filter(([messages]) => messages > 0);
  const missing = sent - delivered;
  const { last_event_s: lastEvent, catch_up_s: catchUp, full_sites: full } = totals;
  const bound =
    mean && least
      ? `${mean < 10 * least ? (mean / least).toFixed(2) : count(mean / least)}× the least possible`
      : "";
  return html(
    "dl",
    { id: "headline" },
    tile(
      "Delivered",
      percent(delivered, sent),
      sent > 0 ? `${count(delivered)} of ${counted(sent, "message")}` : "nothing was sent",
      sent > 0 && missing === 0 ? "good" : "",
    ),
    tile(
      "Not delivered",
      count(missing),
      astray.map(([messages, fate]) => `${count(messages)} ${fate}`).join(", ") || "none lost or waiting",
      lost > 0 ? "bad" : missing > 0 ? "warn" : "",
    ),
    tile(
      "Median delay",
      duration(summary.p50_delay_s),
      delivered > 0 ? "of those delivered" : "none arrived",
    ),
    tile("Mean delay", duration(mean), bound),
    tile("99th percentile", duration(summary.p99_delay_s), delivered > 0 ? "1 in 100 took longer" : ""),
    tile("Peak backlog", count(totals.peak_backlog), "the most at one site"),
    tile(
      "Peak storage",
      bytes(totals.peak_bytes),
      full > 0 ? `${counted(full, "site")} ran out of room` : "the most at one site",
      full > 0 ? "warn" : "",
    ),
    lastEvent === null
      ? tile("Carried by links", bytes(totals.link_bytes), "counted at every hop")
      : tile(
          "Caught up",
          catchUp === null ? "never" : duration(catchUp),
          `after the last event, at ${clock(lastEvent, totals.ended_s)}`,
          catchUp === null ? "warn" : "",
        ),
  );
}

/**
 * The cells of a table of figures. The simulator has formatted them, as it does for the terminal.
 * @param {Table} figures
 */
export function figureCells({ rows }) {
  return rows.map((cells) =>
    cells.map(({ text, spread }) =>
      html("span", {}, text, spread && html("small", { class: "spread" }, spread)),
    ),
  );
}

/** @param {Run} run */
export function priorities({ priorities, by_priority }) {
  if (priorities.length === 0) return null;
  const rows = figureCells(by_priority).map((cells, nth) => {
    const [priority] = priorities[nth];
    return [html("span", { class: "key", style: `--colour: var(--${priority})` }, priority), ...cells];
  });
  return card("priorities", "By priority", table(["Priority", ...by_priority.headings], rows));
}
