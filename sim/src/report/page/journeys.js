// The list of messages: where each one waited and why, and its path for the map.

import { button, fill, html, set } from "#map/dom.js";
import { unpackJourneys } from "#page/data.js";
import { card, gauge, note, tabs } from "#page/figures.js";
import { bytes, clock, count, duration } from "#map/format.js";

/** @import { Trace } from "#map/map.js" */
/** @import { Detail, Journey, Mesh, Run, Stop } from "#page/data.js" */

/** How many messages are added to the list at a time. */
const PAGE = 50;

/** @type {Record<string, string>} */
const FATES = { undelivered: "stored", "not-accepted": "not accepted", expired: "expired", lost: "lost" };

const isDelivered = (/** @type {Journey} */ { fate }) => fate === "delivered";
const timeAt = (/** @type {Stop} */ { waits }) => waits.reduce((sum, { time }) => sum + time, 0);

/**
 * @param {Run} run
 * @param {Detail} detail
 * @param {Mesh} mesh
 * @param {(journey: Journey | undefined) => void} onChoose
 */
export function journeys(run, detail, mesh, onChoose) {
  const { sent, not_accepted, delivered } = run.summary;
  const total = sent + not_accepted;
  if (total === 0) return card("journeys", "Messages", html("p", { class: "empty" }, "Nothing was sent."));

  const all = unpackJourneys(detail.journeys);
  const slowest = all.filter(isDelivered).sort((a, b) => b.ended - b.sent - (a.ended - a.sent));
  const missing = all.filter((journey) => !isDelivered(journey));
  const kinds = [
    { id: "slowest", name: "Slowest", some: slowest, of: delivered },
    { id: "missing", name: "Not delivered", some: missing, of: total - delivered },
    { id: "all", name: "All", some: all, of: total },
  ].filter(({ some }) => some.length > 0);

  const entry = entries(run, mesh, onChoose);
  const list = html("ol");
  const label = "Find a message by its number or its sites";
  const search = html("input", { type: "text", placeholder: label, "aria-label": label });
  let kind = kinds[0];
  const refill = () => {
    const found = kind.some.filter(matcher(search.value, mesh));
    set(list, { id: kind.id });
    fill(list, found.length > 0 ? [] : [html("li", { class: "empty" }, "No message in this list matches.")]);
    const more = html(
      "li",
      {},
      button({ class: "more" }, () => showPage(), "Show more"),
    );
    const showPage = () => {
      more.remove();
      list.append(...found.splice(0, PAGE).map(entry), ...(found.length > 0 ? [more] : []));
    };
    showPage();
  };
  search.addEventListener("input", refill);
  const names = kinds.map(
    ({ name, some, of }) => `${name}: ${count(some.length)}${some.length < of ? ` of ${count(of)}` : ""}`,
  );
  return card(
    "journeys",
    "Where messages waited",
    kinds.length > 0 &&
      tabs(names, (chosen) => {
        kind = kinds[chosen];
        refill();
      }),
    search,
    list,
    note(
      "Choose one to see why it waited, and to draw its path.",
      all.length < total && "For any that is not listed, use --explain with its number, or --csv.",
    ),
  );
}

/**
 * Tests a message against a search: `#` and its number, or words that its origin and destination contain.
 * @param {string} text
 * @param {Mesh} mesh
 */
function matcher(text, { sites }) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  return (/** @type {Journey} */ { number, from, to }) => {
    const names = [from, to].flatMap((site) => [sites[site].label.toLowerCase(), sites[site].name]);
    const isNumber = (/** @type {string} */ word) => word.replace(/^#/, "") === String(number);
    return words.every((word) => isNumber(word) || names.some((name) => name.includes(word)));
  };
}

/**
 * Returns a function that makes the list's entry for a message. One entry is open at a time.
 * @param {Run} run
 * @param {Mesh} mesh
 * @param {(journey: Journey | undefined) => void} onChoose
 */
function entries(run, mesh, onChoose) {
  const details = html("div", { id: "way" });
  /** @type {HTMLElement | undefined} */
  let open;
  return (/** @type {Journey} */ journey) => {
    const toggle = () => {
      open?.setAttribute("aria-expanded", "false");
      open = open === element ? undefined : element;
      details.remove();
      if (open) {
        set(open, { "aria-expanded": "true" });
        fill(details, account(journey, mesh, run.totals.ended_s));
        open.after(details);
      }
      onChoose(open && journey);
    };
    const element = button({ class: "row", "aria-expanded": "false" }, toggle, ...gist(journey, mesh));
    return html("li", {}, element);
  };
}

/**
 * The two lines that describe a message in the list.
 * @param {Journey} journey
 * @param {Mesh} mesh
 */
function gist(journey, { sites }) {
  const { number, from, to, sent, ended, fate, stops, priority } = journey;
  const hasArrived = isDelivered(journey);
  const stop = hasArrived ? longestStop(journey) : stops[stops.length - 1];
  const where = hasArrived ? `${duration(timeAt(stop))} at` : "last reached";
  return [
    html("span", {}, html("bdi", {}, sites[from].label), " → ", html("bdi", {}, sites[to].label)),
    html(
      "b",
      { class: !hasArrived && (fate === "lost" ? "bad" : "warn") },
      FATES[fate] ?? duration(ended - sent),
    ),
    html("small", {}, `${where} ${sites[stop.site].label}`),
    html("small", {}, `#${number}, ${priority}`),
  ];
}

/** @param {Journey} journey */
const longestStop = ({ stops }) =>
  stops.reduce((longest, stop) => (timeAt(stop) > timeAt(longest) ? stop : longest));

/**
 * A time in the middle of a message's longest stop.
 * @param {Journey} journey
 */
export function worstTime(journey) {
  const stop = longestStop(journey);
  return stop.reached + timeAt(stop) / 2;
}

/**
 * @param {Journey} journey
 * @param {Mesh} mesh
 * @param {number} runEnded
 */
function account({ stops, size, sent, ended, least_delay, fate }, { sites }, runEnded) {
  const describe = (/** @type {Stop} */ { site, reached, waits }) => [
    html("h3", {}, html("bdi", {}, sites[site].label), html("small", {}, clock(reached, runEnded))),
    html(
      "dl",
      {},
      ...waits.flatMap(({ time, why }) => [
        html("dt", {}, gauge(duration(time), time / (ended - sent))),
        html("dd", {}, why),
      ]),
    ),
  ];
  return [
    ...stops.flatMap(describe),
    note(
      `${bytes(size)}, sent at ${clock(sent, runEnded)}.`,
      fate === "expired" && `It expired at ${clock(ended, runEnded)}.`,
      fate === "lost" && `It was lost at ${clock(ended, runEnded)}.`,
      least_delay === null
        ? "No path opened before the run ended."
        : `The least possible was ${duration(least_delay)}.`,
    ),
  ];
}

/**
 * @param {Journey} journey
 * @returns {Trace}
 */
export function traceOf(journey) {
  const { from, to, stops } = journey;
  /** @type {Trace["legs"]} */
  const legs = stops.slice(1).map(({ site }, nth) => [stops[nth].site, site]);
  const waits = new Map();
  for (const stop of stops) waits.set(stop.site, (waits.get(stop.site) ?? 0) + timeAt(stop));
  const longestFirst = [...waits.keys()].sort((a, b) => waits.get(b) - waits.get(a));
  const slight = waits.get(longestFirst[0]) / 100;
  const noteAt = (/** @type {number} */ site) => {
    if (site === to) return isDelivered(journey) ? "delivered" : "not delivered";
    return waits.get(site) > slight ? duration(waits.get(site)) : "";
  };
  const sites = new Set([longestFirst[0], from, to, ...longestFirst]);
  return { legs, stops: [...sites].map((site) => ({ site, note: noteAt(site) })) };
}

/**
 * The site that had a message at some time. None has it before it is sent, or once it has expired or been lost.
 * @param {Journey} journey
 * @param {number} time
 */
export function holderAt({ stops, fate, ended }, time) {
  const isGone = (fate === "expired" || fate === "lost") && time >= ended;
  return isGone ? undefined : stops.findLast(({ reached }) => reached <= time)?.site;
}
