// The slowest messages and those that did not arrive: where each waited, and its path for the map.

import { button, fill, html, set } from "#map/dom.js";
import { neighboursOf } from "#map/graph.js";
import { card, gauge, note, table, tabs } from "#page/figures.js";
import { bytes, clock, count, duration } from "#map/format.js";

/** @import { Trace } from "#map/map.js" */
/** @import { Detail, Journey, Mesh, Run } from "#page/data.js" */

/**
 * @param {Run} run
 * @param {Detail} detail
 * @param {Mesh} mesh
 * @param {(journey: Journey | undefined) => void} onChoose
 */
export function journeys(run, { journeys: { slowest, missing, per_pair } }, mesh, onChoose) {
  const { sent, delivered } = run.summary;
  if (sent === 0) return card("journeys", "Messages", html("p", { class: "empty" }, "Nothing was sent."));

  const details = html("div", { id: "way" });
  /** @type {HTMLElement | undefined} */
  let open;
  const entry = (/** @type {Journey} */ journey) => {
    const toggle = () => {
      open?.setAttribute("aria-expanded", "false");
      open = open === element ? undefined : element;
      details.remove();
      if (open) {
        set(open, { "aria-expanded": "true" });
        fill(details, account(journey, mesh, run.ended));
        open.after(details);
      }
      onChoose(open && journey);
    };
    const element = button({ class: "row", "aria-expanded": "false" }, toggle, ...gist(journey, mesh));
    return html("li", {}, element);
  };
  const kinds = [
    { id: "slowest", name: "Slowest", some: slowest, of: delivered },
    { id: "missing", name: "Not delivered", some: missing, of: sent - delivered },
  ].filter(({ some }) => some.length > 0);
  const lists = kinds.map(({ id, some }) => html("ol", { id }, ...some.map(entry)));
  const names = kinds.map(
    ({ name, some, of }) => `${name}: ${some.length}${some.length < of ? ` of ${count(of)}` : ""}`,
  );
  return card(
    "journeys",
    "Where messages waited",
    tabs(names, (chosen) => lists.forEach((list, index) => (list.hidden = index !== chosen))),
    ...lists,
    note(
      "Choose one to draw its path. Time at a site includes crossing to the next.",
      slowest.length + missing.length < sent && `Each list has at most ${per_pair} for a pair of sites.`,
    ),
  );
}

/**
 * The two lines that describe a message in the list.
 * @param {Journey} journey
 * @param {Mesh} mesh
 */
function gist(journey, { sites }) {
  const { from, to, delay, fate, stops, priority } = journey;
  const [site, , wait] = delay === null ? stops[stops.length - 1] : longestStop(journey);
  const where = delay === null ? "last reached" : `${duration(wait)} at`;
  const outcome = delay === null ? fate.replace("undelivered", "stored") : duration(delay);
  return [
    html("span", {}, html("bdi", {}, sites[from].label), " → ", html("bdi", {}, sites[to].label)),
    html("b", { class: delay === null && (fate === "lost" ? "bad" : "warn") }, outcome),
    html("small", {}, `${where} ${sites[site].label}`),
    html("small", {}, priority),
  ];
}

/** @param {Journey} journey */
export function longestStop({ stops }) {
  return stops.reduce((longest, stop) => (stop[2] > longest[2] ? stop : longest));
}

/**
 * @param {Journey} journey
 * @param {Mesh} mesh
 * @param {number} ended
 */
function account(journey, { sites }, ended) {
  const { stops, total_stops, least_delay, fate } = journey;
  const longest = longestStop(journey)[2];
  const rows = stops.map(([site, at, wait]) => [
    sites[site].label,
    clock(at, ended),
    gauge(duration(wait), wait / longest),
  ]);
  return [
    table(["Site", "Reached", "Time there"], rows),
    note(
      `${bytes(journey.size)}, sent at ${clock(journey.sent, ended)}.`,
      least_delay === null
        ? "No path opened before the run ended."
        : `The least possible was ${duration(least_delay)}.`,
      fate !== "delivered" &&
        "These are the sites that any copy reached; the last time runs to the end of the run.",
      stops.length < total_stops && `Of ${count(total_stops)} stops, these are the ends and the longest.`,
    ),
  ];
}

/**
 * @param {Journey} journey
 * @param {Mesh} mesh
 * @returns {Trace}
 */
export function traceOf({ from, to, stops, fate }, mesh) {
  const neighbours = neighboursOf(mesh);
  /** @type {Trace["legs"]} */
  const legs = [];
  const waits = new Map();
  stops.forEach(([site, , wait], nth) => {
    // Copies may branch, so a stop need not follow from the one just before it.
    const previous = stops.slice(0, nth).findLast(([earlier]) => neighbours[site].includes(earlier));
    if (previous) legs.push([previous[0], site]);
    waits.set(site, (waits.get(site) ?? 0) + wait);
  });
  const longestFirst = [...waits.keys()].sort((a, b) => waits.get(b) - waits.get(a));
  const slight = waits.get(longestFirst[0]) / 100;
  const noteAt = (/** @type {number} */ site) =>
    site === to
      ? fate === "delivered"
        ? "delivered"
        : "not delivered"
      : waits.get(site) > slight
        ? duration(waits.get(site))
        : "";
  const sites = new Set([longestFirst[0], from, to, ...longestFirst]);
  return { legs, stops: [...sites].map((site) => ({ site, note: noteAt(site) })) };
}

/**
 * The site that a message had last reached at some time, if it had been sent.
 * @param {Journey} journey
 * @param {number} time
 */
export function holderAt({ stops }, time) {
  return stops.findLast(([, at]) => at <= time)?.[0];
}
