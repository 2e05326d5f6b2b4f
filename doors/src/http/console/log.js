// The log view: the latest lines of a site's log, the newest first.

import { html } from "#map/dom.js";
import { text } from "#console/commands.js";
import { empty, onAction, visible } from "#console/parts.js";
import { patch } from "#console/patch.js";
import { Reading } from "#console/reading.js";

/** @import { Scope } from "#console/commands.js" */
/** @import { View } from "#console/parts.js" */

const LINES = 300;

/**
 * @param {Scope} scope
 * @returns {View}
 */
export function logView(scope) {
  /** @type {Reading<string>} */
  const log = new Reading(scope);
  const lines = html("div", { class: "scroll padded" });
  const title = html("header", {}, html("h2", {}, `The last ${LINES} lines, the newest first`));
  const element = html(
    "div",
    { class: "view single" },
    html("section", { class: "card", id: "log" }, title, lines),
  );
  onAction(element, { again: () => log.again() });

  /** @param {string} all */
  function draw(all) {
    if (all === "") return [empty("The agent has logged nothing yet")];
    return [html("pre", {}, ...visible(all.trimEnd().split("\n").reverse().join("\n")))];
  }

  return {
    element,
    refresh() {
      log.of("", (scope) => text(scope, ["logs", `--lines=${LINES}`]));
      patch(lines, ...log.show("The log cannot be shown", draw));
    },
  };
}
