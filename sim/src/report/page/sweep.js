// The table that compares the variants of a sweep, and the choice of one run to show.

import { button, fill, html, set } from "#map/dom.js";
import { card, choices, figureCells, note, table } from "#page/figures.js";
import { count, counted } from "#map/format.js";

/** @import { Report, Run } from "#page/data.js" */

/**
 * The variants side by side, with one row for all the seeds of each. Its name is a button that chooses it.
 * @param {Report} report
 * @param {(run: Run) => void} onChoose
 */
export function sweep({ runs, variants, comparison }, onChoose) {
  const seeds = html("div", { id: "seeds", class: "tabs" });
  /** @type {(variant: number, nth: number) => void} */
  const show = (variant, nth) => {
    const labels = variants[variant].map((run) => [`seed ${runs[run].seed}`]);
    const { buttons, choose } = choices(labels, "tab", (seed) => onChoose(runs[variants[variant][seed]]));
    fill(seeds, buttons.length > 1 ? buttons : []);
    choose(nth);
  };
  const isBroken = (/** @type {number} */ run) => runs[run].totals.violations > 0;
  const names = variants.map((indexes) => [
    runs[indexes[0]].variant,
    indexes.some(isBroken) && html("em", { class: "bad" }, "broke a promise"),
  ]);
  const { buttons, choose } = choices(names, "row", (variant) =>
    show(variant, Math.max(0, variants[variant].findIndex(isBroken))),
  );
  const grid = table(
    ["Variant", ...comparison.headings],
    figureCells(comparison).map((cells, variant) => [buttons[variant], ...cells]),
  );
  makeSortable(grid, (variant, column) =>
    column === 0 ? variant : comparison.rows[variant][column - 1].value,
  );

  const detailed = runs.filter((run) => run.detail).length;
  const element = card(
    "runs",
    counted(runs.length, "run"),
    grid,
    seeds,
    note(
      "Choose a row to see it below, or a heading to sort by it.",
      variants.length < runs.length && "Each figure is the mean over the seeds, with its range below it.",
      detailed < runs.length && `To bound this file's size, only ${count(detailed)} have a map and charts.`,
    ),
  );
  // The page opens on a run that broke a promise, if there is one.
  const first = Math.max(
    0,
    variants.findIndex((indexes) => indexes.some(isBroken)),
  );
  return { element, showFirst: () => choose(first) };
}

/**
 * Turns a table's headings into buttons that sort it, upwards and then downwards. Rows with no value stay last.
 * @param {HTMLElement} grid
 * @param {(row: number, column: number) => number | null} valueAt
 */
function makeSortable(grid, valueAt) {
  const headings = [...grid.querySelectorAll("thead th")];
  const rows = [...grid.querySelectorAll("tbody tr")];
  headings.forEach((heading, column) => {
    const sort = () => {
      const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      set(heading, { "aria-sort": sign > 0 ? "ascending" : "descending" });
      const key = (/** @type {number} */ row) => sign * (valueAt(row, column) ?? sign * Number.MAX_VALUE);
      const order = [...rows.keys()].sort((a, b) => key(a) - key(b));
      grid.querySelector("tbody")?.append(...order.map((row) => rows[row]));
    };
    fill(heading, [button({ class: "row" }, sort, heading.textContent)]);
  });
}
