// The parts of the page that need no chart: broken promises, the headline, and the tables of runs and priorities.

import { button, html, set } from "#map/dom.js";
import { bytes, count, counted, duration, percent } from "#map/format.js";

/** @import { Child } from "#map/dom.js" */
/** @import { Report, Run, Summary } from "#page/data.js" */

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
export function violations({ runs, total_runs, broken_runs }) {
  if (broken_runs === 0) return null;
  const items = runs.flatMap((run) => {
    const more = run.total_violations - run.violations.length;
    const texts = more > 0 ? [...run.violations, `and ${count(more)} more`] : run.violations;
    return texts.map((text) => html("li", {}, html("b", {}, run.label), " ", text));
  });
  const folded = items.splice(UNFOLDED);
  const where = total_runs > 1 ? ` in ${count(broken_runs)} of ${count(total_runs)} runs` : "";
  return html(
    "section",
    { id: "violations", role: "alert" },
    html("h2", {}, `A promise was broken${where}`),
    html("ul", {}, ...items),
    folded.length > 0 && html("details", {}, html("summary", {}, "The rest"), html("ul", {}, ...folded)),
  );
}

/** @param {Run} run */
export function headline({ summary, ...run }) {
  const { sent, delivered, lost, expired, mean_delay_s: mean, mean_least_delay_s: least } = summary;
  const tile = (/** @type {string[]} */ ...[name, value, detail, tone]) =>
    html("div", { class: tone }, html("dt", {}, name), html("dd", {}, html("b", {}, value), detail));
  const astray = /** @type {const} */ ([
    [summary.undelivered, "still stored"],
    [lost, "lost"],
    [expired, "expired"],
    [run.not_accepted, "never accepted"],
  ]).filter(([messages]) => messages > 0);
  const missing = sent - delivered + run.not_accepted;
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
    tile("Carried by links", bytes(run.bytes), "counted at every hop"),
  );
}

/**
 * The table columns for some summaries, leaving out those that would have only zeros.
 * @param {Summary[]} summaries
 */
function columns(summaries) {
  /** @typedef {[heading: string, cell: (summary: Summary) => Child]} Column */
  /** @type {(heading: string, field: keyof Summary, spell?: (value: number) => string) => Column[]} */
  const ifAny = (heading, field, spell = count) =>
    summaries.some((one) => one[field]) ? [[heading, (one) => (one[field] ? spell(one[field]) : "–")]] : [];
  /** @type {(heading: string, field: keyof Summary) => Column} */
  const gauged = (heading, field) => {
    const most = Math.max(...summaries.map((one) => one[field] ?? 0));
    if (summaries.length === 1) return [heading, (one) => duration(one[field])];
    return [heading, (one) => gauge(duration(one[field]), (one[field] ?? 0) / most)];
  };
  /** @type {Column[]} */
  const all = [
    ["Sent", (one) => count(one.sent)],
    ["Delivered", (one) => percent(one.delivered, one.sent)],
    ...ifAny("Still stored", "undelivered"),
    ...ifAny("Expired", "expired"),
    ...ifAny("Lost", "lost"),
    ...ifAny("Duplicated", "duplicated"),
    ...ifAny("Out of order", "out_of_order"),
    gauged("Median", "p50_delay_s"),
    gauged("Mean", "mean_delay_s"),
    gauged("99th percentile", "p99_delay_s"),
    ["Least mean", (one) => duration(one.mean_least_delay_s)],
    ...ifAny("Replies", "replied"),
    ...ifAny("Round trip", "mean_round_trip_s", duration),
  ];
  return {
    headings: all.map(([heading]) => heading),
    cells: (/** @type {Summary} */ summary) => all.map(([, cell]) => cell(summary)),
  };
}

/** @param {Run} run */
export function priorities(run) {
  if (run.priorities.length === 0) return null;
  const { headings, cells } = columns(run.priorities.map(([, summary]) => summary));
  const rows = run.priorities.map(([priority, summary]) => [
    html("span", { class: "key", style: `--colour: var(--${priority})` }, priority),
    ...cells(summary),
  ]);
  return card("priorities", "By priority", table(["Priority", ...headings], rows));
}

/**
 * The runs side by side. The name of each is a button that chooses it.
 * @param {Report} report
 * @param {(run: Run) => void} onChoose
 */
export function comparison({ runs, total_runs }, onChoose) {
  const { headings, cells } = columns(runs.map((run) => run.summary));
  const names = runs.map((run) => [
    run.label,
    run.total_violations > 0 && html("em", { class: "bad" }, "broke a promise"),
    !run.detail && html("em", {}, "figures only"),
  ]);
  const { buttons, choose } = choices(names, "row", (index) => onChoose(runs[index]));
  const rows = runs.map((run, index) => [buttons[index], ...cells(run.summary), bytes(run.bytes)]);
  const detailed = runs.filter((run) => run.detail).length;
  const element = card(
    "runs",
    counted(total_runs, "run"),
    table(["Run", ...headings, "Carried"], rows),
    note(
      "Choose a run to see it below.",
      runs.length < total_runs && `Only ${count(runs.length)} are listed; --csv and --json give them all.`,
      detailed < runs.length && `To bound this file's size, only ${count(detailed)} have a map and charts.`,
    ),
  );
  return { element, choose };
}
