// The contracts view: how many messages under each of this site's contracts arrived on time.

import { html } from "#map/dom.js";
import { count, percent } from "#map/format.js";
import { bar, empty, prose } from "#console/parts.js";
import { patch } from "#console/patch.js";

/** @import { Contract } from "#console/api.js" */
/** @import { View } from "#console/parts.js" */

/** @returns {View} */
export function contractsView() {
  const element = html("div", { class: "view", id: "contracts" });
  const about =
    "A `[contract.NAME]` in waypost.toml sets a maximum delay, and `--qos NAME` sends a message under it.";
  return {
    element,
    async refresh(_, { contracts }) {
      const none = html("section", { class: "card" }, empty("No contracts", ...prose(about)));
      patch(element, ...(contracts.length > 0 ? contracts.map(card) : [none]));
    },
  };
}

/** @param {Contract} contract */
function card({ name, on_time, late, degraded, refused, benefit }) {
  /** @type {[string, number, string][]} */
  const results = [
    ["ok", on_time, "on time"],
    ["warning", late, "late"],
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
    html("p", {}, html("b", {}, percent(on_time, on_time + late + degraded + refused)), " on time"),
    bar(results.map(([kind, amount]) => [kind, amount])),
    html("div", { class: "chips" }, ...keys),
    html(
      "small",
      {},
      `Benefit ${benefit.toFixed(1)}: the sum of its messages' priorities, reduced for delay.`,
    ),
  );
}
