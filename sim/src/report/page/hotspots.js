// The sites with the largest backlogs and the links that carried most.

import { button } from "#map/dom.js";
import { card, gauge, table } from "#page/figures.js";
import { bytes, count, rate } from "#map/format.js";
import { largest } from "#page/history.js";

/** @import { Target } from "#map/map.js" */
/** @import { History } from "#page/history.js" */

const ROWS = 6;

/**
 * @param {History} history
 * @param {(target: Target, moment: number) => void} onChoose Called with a site or link and the moment of its peak.
 */
export function hotspots(history, onChoose) {
  const { timeline, backlogs, loads } = history;
  /** @type {(target: Target, series: (number | null)[]) => HTMLElement} */
  const name = (target, series) =>
    button({ class: "row" }, () => onChoose(target, series.indexOf(largest(series))), history.name(target));

  const sites = top(timeline.sites.map((site) => site.peak)).map(({ index, value, share }) => [
    name({ kind: "site", index }, backlogs[index].map(Number)),
    gauge(count(value), share),
    backlogs[index].at(-1) === null ? "off" : count(backlogs[index].at(-1) ?? 0),
  ]);
  const links = top(timeline.links.map((link) => link.bytes)).map(({ index, value, share }) => [
    name({ kind: "link", index }, loads[index]),
    gauge(bytes(value), share),
    rate(largest(loads[index])),
    history.availability(index),
  ]);
  return [
    sites.length > 0 && card("sites", "Largest backlogs", table(["Site", "Peak", "At the end"], sites)),
    links.length > 0 && card("links", "Busiest links", table(["Link", "Carried", "Peak load", "Up"], links)),
  ];
}

/** @param {number[]} values */
function top(values) {
  const most = largest(values);
  const entries = values.map((value, index) => ({ index, value, share: value / most }));
  return entries
    .filter(({ value }) => value > 0)
    .sort((a, b) => b.value - a.value)
    .slice(0, ROWS);
}
