// The panel beside the map that says where a traced message is, and lists the sites on its path.

import { html } from "#map/dom.js";
import { bytes, count } from "#map/format.js";
import { Problem } from "#console/api.js";
import { action, bar, empty, href, pill, roughly, table } from "#console/parts.js";
import { isAbsent } from "#console/site.js";

/** @import { Fleet, Trace } from "#console/api.js" */

const COPIES = 500;

/** @type {Record<string, string | undefined>} */
const TONES = { delivered: "ok", replied: "ok", expired: "critical", failed: "critical", cancelled: "" };

/** @param {Trace} trace */
const state = ({ state }) => pill(TONES[state] ?? "travelling", state.replace("-", " "));

/**
 * @param {{id: string, began: number, answer?: Trace | Problem}} traced
 * @param {Fleet} fleet
 */
export function tracePanel({ id, began, answer }, fleet) {
  return [
    html(
      "header",
      {},
      html("h2", {}, "Trace"),
      answer && html("small", {}, `As of ${roughly((performance.now() - began) / 1000)} ago`),
      action("trace", "Ask again"),
      html("a", { href: href(), class: "button" }, "Close"),
    ),
    html("div", { class: "scroll padded" }, html("code", { class: "id" }, id), ...body(answer, fleet)),
  ];
}

/**
 * @param {Trace | Problem | undefined} trace
 * @param {Fleet} fleet
 */
function body(trace, fleet) {
  if (!trace) return [empty("Asking the sites on its path…")];
  if (trace instanceof Problem) return [empty("It cannot be traced", trace.message)];
  const { at, waiting_s, why, progress, copies } = trace;
  const arrived = progress?.arrived ?? 0;
  return [
    html("h3", {}, state(trace), !copies && ` at ${at}`, waiting_s !== null && ` for ${roughly(waiting_s)}`),
    html("p", { class: "why" }, why),
    progress &&
      html(
        "div",
        {},
        bar([
          ["ok", arrived],
          ["travelling", Math.max(0, progress.sent - arrived)],
          ["unknown", progress.size - Math.max(arrived, progress.sent)],
        ]),
        html(
          "small",
          {},
          `Of ${bytes(progress.size)}, ${bytes(progress.sent)} have left`,
          progress.arrived !== null && ` and ${bytes(arrived)} arrived`,
        ),
      ),
    copies
      ? table(
          ["For", "State", "At", "Why"],
          copies
            .toSorted((a, b) => Number(a.state === "delivered") - Number(b.state === "delivered"))
            .slice(0, COPIES)
            .map((copy) => {
              const key = `${copy.queue}@${copy.site}`;
              return { key, cells: [key, state(copy), copy.at, copy.why] };
            }),
        )
      : stops(trace, fleet),
    copies &&
      copies.length > COPIES &&
      html(
        "p",
        { class: "note" },
        `${count(COPIES)} of ${count(copies.length)} copies are shown, the undelivered first.`,
      ),
    html("p", { class: "note" }, "This is the current route. The message may have travelled by another."),
  ];
}

/**
 * @param {Trace} trace
 * @param {Fleet} fleet
 */
function stops({ way, at, state }, { sites }) {
  const reached = state === "replied" ? way.length : way.indexOf(at);
  const stop = (/** @type {string} */ name, /** @type {number} */ nth) => {
    const site = sites.find(({ site }) => site === name);
    return html(
      "li",
      { class: nth < reached ? "passed" : nth === reached && "holder" },
      site ? html("a", { href: href("site", name) }, name) : name,
      html("small", {}, site ? isAbsent(site) && site.why : "it is not on the map"),
    );
  };
  return html("ol", { class: "stops" }, ...way.map(stop));
}
