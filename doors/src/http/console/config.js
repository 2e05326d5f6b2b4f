// The config view: whether a site has its part of the fleet file, and its config as `waypost check` prints it.

import { html } from "#map/dom.js";
import { json, text } from "#console/commands.js";
import { onAction, pill, visible } from "#console/parts.js";
import { patch } from "#console/patch.js";
import { Reading } from "#console/reading.js";

/** @import { PartState } from "#console/api.js" */
/** @import { Scope } from "#console/commands.js" */
/** @import { View } from "#console/parts.js" */

/** @type {Record<PartState["state"], string>} */
const TONES = { applied: "ok", pending: "away", refused: "critical", "rolled-back": "critical" };

/** @param {PartState} part */
export const partPill = ({ state }) => pill(TONES[state], state.replace("-", " "));

/**
 * @param {Scope} scope
 * @param {Scope} here
 * @returns {View}
 */
export function configView(scope, here) {
  /** @type {Reading<string>} */
  const config = new Reading(scope);
  /** @type {Reading<PartState[]>} */
  const parts = new Reading(here);
  const [state, settings] = [html("div"), html("div")];
  const card = html(
    "section",
    { class: "card", id: "config" },
    html("div", { class: "scroll padded" }, state, settings),
  );
  const element = html("div", { class: "view single" }, card);
  onAction(element, { again: () => [config, parts].forEach((reading) => reading.again()) });

  /** @param {PartState[]} all */
  function drawState(all) {
    const part = all.find(({ site }) => site === scope.site);
    if (!part)
      return [
        html(
          "p",
          { class: "note" },
          `No fleet file that was applied at ${here.site} has a part for this site.`,
        ),
      ];
    return [html("h3", {}, "Fleet config ", partPill(part)), part.why && html("p", {}, ...visible(part.why))];
  }

  return {
    element,
    refresh() {
      parts.of("", (here) => json(here, ["fleet", "status", "--", scope.site]));
      config.of("", (scope) => text(scope, ["check"]));
      patch(state, ...parts.show("The state of the fleet config cannot be shown", drawState));
      patch(
        settings,
        ...config.show("The config cannot be shown", (text) => [html("pre", {}, ...visible(text))]),
      );
    },
  };
}
