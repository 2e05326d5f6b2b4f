// The contracts view: how many messages under each of a site's contracts arrived on time.

import { html } from "#map/dom.js";
import { count, percent } from "#map/format.js";
import { json } from "#console/commands.js";
import { bar, empty, onAction, prose } from "#console/parts.js";
import { patch } from "#console/patch.js";
import { Reading } from "#console/reading.js";

/** @import { Contract, Status } from "#console/api.js" */
/** @import { Scope } from "#console/commands.js" */
/** @import { View } from "#console/parts.js" */

/**
 * @param {Scope} scope
 * @returns {View}
 */
export function contractsView(scope) {
  /** @type {Reading<Status>} */
  const reading = new Reading(scope);
  const element = html("div", { class: "view", id: "contracts" });
  onAction(element, { again: () => reading.again() });
  return {
    element,
    refresh({ status }) {
      if (scope.isHere) return patch(element, ...cards(status));
      reading.of("", (scope) => json(scope, ["status"]));
      patch(element, ...reading.show("The contracts cannot be shown", cards));
    },
  };
}

/** @param {Status} status */
function cards({ contracts }) {
  if (contracts.length > 0) return contracts.map(card);
  const about =
    "A `[contract.NAME]` in waypost.toml sets a maximum delay, and `--qos NAME` sends a message under it.";
  return [html("section", { class: "card" }, empty("No contracts", ...prose(about)))];
}

/** @param {Contract} contract */
function card({ name, on_time, late, overdue, degraded, refused, benefit }) {
  /** @type {[string, number, string][]} */
  const results = [
    ["ok", on_time, "on time"],
    ["warning", late, "late"],
    ["unreachable", overdue, "overdue"],
    ["away", degraded, "degraded"],
    ["critical", refused, "refused"],
  ];
  const keys = results.map(([kind, amount, text]) =>
    html("span", {}, html("i", { class: `dot ${kind}` }), html("b", {}, count(amount)), text),
  );
  return html(
    "section",
    { class: "card contract", "data-key": name },
    html("h2", {}, name),
    html("p", {}, html("b", {}, percent(on_time, on_time + late + overdue + degraded + refused)), " on time"),
    bar(results.map(([kind, amount]) => [kind, amount])),
    html("div", { class: "chips" }, ...keys),
    html(
      "small",
      {},
      `Benefit ${benefit.toFixed(1)}: the sum of its messages' priorities, reduced for delay.`,
    ),
  );
}
