// One site in the fleet view: its row in the list, and the details of its last health report.

import { html } from "#map/dom.js";
import { bytes, count } from "#map/format.js";
import { action, facts, href, hrefAt, perSecond, pill, prose, roughly } from "#console/parts.js";

/** @import { Mark } from "#map/map.js" */
/** @import { Condition, Finding, Health, Site } from "#console/api.js" */

/** The conditions, most urgent first. @type {Record<Condition, {name: string, mark: Mark}>} */
export const CONDITIONS = {
  critical: { name: "critical", mark: "bad" },
  unreachable: { name: "unreachable", mark: "gone" },
  warning: { name: "warning", mark: "warn" },
  "cut-off": { name: "cut off", mark: "faint" },
  away: { name: "away", mark: "faint" },
  unknown: { name: "not yet heard", mark: "faint" },
  ok: { name: "healthy", mark: "good" },
};

/** The views of one site that its details link to. */
const VIEWS = { queues: "Its queues", dead: "Its dead letters", log: "Its log", config: "Its config" };

/** A report counts as current for this many seconds, which is a few rounds of polling. */
const FRESH = 15;

/** The number of messages that have yet to leave a site or be consumed there. @param {Site} site */
export const waiting = ({ health }) =>
  health ? health.outbox + health.in_transit + health.arriving + health.ready : 0;

/** @param {Site} site */
export const isAbsent = ({ condition }) => ["unreachable", "cut-off", "away"].includes(condition);

/** @param {Site} site */
export const heard = ({ age_s }) =>
  age_s === null ? "never" : age_s < FRESH ? "just now" : `${roughly(age_s)} ago`;

/**
 * @param {Site} site
 * @param {{isOpen: boolean, isHere: boolean}} how
 */
export function siteRow(site, { isOpen, isHere }) {
  const { condition, health, rates, why } = site;
  const isSelfReported = condition === "critical" || condition === "warning";
  const more = health && isSelfReported ? health.findings.length + health.more_findings - 1 : 0;
  const figures = [
    waiting(site) > 0 && `${count(waiting(site))} waiting`,
    rates && rates.sent > 0 && `sends ${perSecond(rates.sent)}`,
    site.age_s === null ? "never heard" : heard(site),
  ];
  const summary = html(
    "a",
    { href: isOpen ? href() : href("site", site.site), "aria-expanded": String(isOpen) },
    html("i", { class: `dot ${condition}` }),
    html("b", {}, site.site),
    condition === "ok" ? isHere && pill("", "this site") : pill(condition, CONDITIONS[condition].name),
    html("small", {}, figures.filter(Boolean).join(" · ")),
    why &&
      !(isOpen && isSelfReported) &&
      html("p", {}, why, more > 0 && html("small", {}, ` and ${count(more)} more`)),
  );
  return html(
    "li",
    { "data-key": site.site, class: isOpen && "chosen" },
    summary,
    isOpen && details(site, isHere),
  );
}

/**
 * @param {Site} site
 * @param {boolean} isHere
 */
function details(site, isHere) {
  const { health, metered } = site;
  return html(
    "div",
    { class: "details" },
    health && isAbsent(site) && html("h3", {}, `What it said ${heard(site)}`),
    ...(health?.findings.map(finding) ?? []),
    health &&
      health.more_findings > 0 &&
      html(
        "p",
        { class: "note" },
        ...prose(`\`waypost doctor\` there lists ${count(health.more_findings)} more.`),
      ),
    health && figures(site, health),
    html(
      "nav",
      {},
      ...Object.entries(VIEWS).map(([view, label]) =>
        html("a", { href: hrefAt({ site: site.site, isHere }, view) }, label),
      ),
    ),
    !isHere &&
      html(
        "footer",
        {},
        action("ask", "Ask now", site.site),
        metered && html("small", {}, "The route to this site is metered, so it is polled less often."),
      ),
  );
}

/** @param {Finding} finding */
function finding({ severity, problem, remedy }) {
  return html(
    "div",
    { class: `finding ${severity}` },
    html("b", {}, problem),
    html("p", {}, ...prose(remedy)),
  );
}

/**
 * @param {Site} site
 * @param {Health} health
 */
function figures({ rates, leaf }, health) {
  return facts([
    ["Outbox", count(health.outbox)],
    ["In transit", count(health.in_transit)],
    ["Ready", count(health.ready)],
    ["Dead letters", count(health.dead)],
    ["Sending", rates && perSecond(rates.sent)],
    ["Receiving", rates && perSecond(rates.delivered)],
    ["Consuming", rates && perSecond(rates.acknowledged)],
    ["Arriving", health.arriving > 0 && count(health.arriving)],
    ["Stored", bytes(health.stored_bytes)],
    ["Space", bytes(health.max_bytes)],
    ["Running", roughly(health.uptime_ms / 1000)],
    ["Version", health.version + (leaf ? ", leaf" : "")],
  ]);
}
