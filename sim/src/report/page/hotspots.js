// The sites that stored most, and the links that carried most.

import { button } from "#map/dom.js";
import { card, gauge, table } from "#page/figures.js";
import { bytes, clock, count, rate } from "#map/format.js";
import { largest } from "#page/history.js";

/** @import { Target } from "#map/map.js" */
/** @import { History } from "#page/history.js" */

const ROWS = 6;

/**
 * @param {History} history
 * @param {(target: Target, moment: number) => void} onChoose Called with a site or link and the moment of its peak.
 */
export function hotspots(history, onChoose) {
  const { timeline, directedLoads, loads, ended } = history;
  /** @type {(target: Target, moment: number) => HTMLElement} */
  const name = (target, moment) =>
    button({ class: "row" }, () => onChoose(target, moment), history.name(target));

  // The sites that ran out of room come first, however little they hold.
  const isFull = (/** @type {number} */ site) => timeline.sites[site].full_at_s !== null;
  const sites = top(
    timeline.sites.map((site) => site.peak_bytes),
    isFull,
  ).map(({ index, value }) => {
    const { peak_backlog, peak_backlog_at_s, max_bytes, full_at_s } = timeline.sites[index];
    return [
      name({ kind: "site", index }, history.momentAt(peak_backlog_at_s)),
      count(peak_backlog),
      `${bytes(value)} of ${bytes(max_bytes)}`,
      full_at_s === null ? "-" : clock(full_at_s, ended),
    ];
  });
  const links = top(timeline.links.map((link) => link.bytes)).map(({ index, value, share }) => [
    name({ kind: "link", index }, loads[index].indexOf(largest(loads[index]))),
    gauge(bytes(value), share),
    rate(largest(directedLoads[index].flat())),
    history.availability(index),
  ]);
  return [
    sites.length > 0 &&
      card(
        "sites",
        "Fullest sites, at their peaks",
        table(["Site", "Backlog", "Stored", "Out of room"], sites),
      ),
    links.length > 0 &&
      card("links", "Busiest links", table(["Link", "Carried", "Peak, one way", "Up"], links)),
  ];
}

/**
 * @param {number[]} values
 * @param {(index: number) => boolean} goesFirst
 */
function top(values, goesFirst = () => false) {
  const most = largest(values);
  const entries = values.map((value, index) => ({ index, value, share: value / most }));
  return entries
    .filter(({ value }) => value > 0)
    .sort((a, b) => Number(goesFirst(b.index)) - Number(goesFirst(a.index)) || b.value - a.value)
    .slice(0, ROWS);
}
