// The dead letters view: lists a site's dead letters, shows one, and sends them again.

import { html } from "#map/dom.js";
import { count, counted } from "#map/format.js";
import { Actions } from "#console/actions.js";
import { Problem, request } from "#console/api.js";
import { blob, json } from "#console/commands.js";
import { messageCard } from "#console/message.js";
import {
  action,
  back,
  cutShort,
  empty,
  hrefAt,
  onAction,
  refreshNow,
  roughly,
  slowSearch,
  table,
  visible,
} from "#console/parts.js";
import { patch } from "#console/patch.js";
import { Reading } from "#console/reading.js";

/** @import { DeadLetter, Message } from "#console/api.js" */
/** @import { Scope } from "#console/commands.js" */
/** @import { View } from "#console/parts.js" */

/** @typedef {{total: number, newest: DeadLetter[]}} Listing */

const ROWS = 200;

/** For how many milliseconds no row can be retried after the rows have moved, in case a click was on its way. */
const SETTLING = 600;

/**
 * A message for several sites has a dead letter for each, so a row stands for an id and an address.
 * @param {{id: string, to: string}} letter
 */
const keyOf = ({ id, to }) => `${id} ${to}`;

/** The words that name a row in a command. @param {string} key */
const wordsFor = (key) => [`--to=${key.split(" ")[1]}`, "--", key.split(" ")[0]];

/**
 * @param {Scope} scope
 * @returns {View}
 */
export function deadView(scope) {
  /** @type {Reading<Listing>} */
  const listing = new Reading(scope);
  /** @type {Reading<DeadLetter & Message>} */
  const opened = new Reading(scope);
  const [actions, finder] = [new Actions(scope), slowSearch("Find by id, address or cause")];
  /** The list that an action has made untrue, until the next one has come. @type {unknown} */
  let untrue;
  /** @type {Listing | Problem | undefined} */
  let shown;
  let [settledAt, lastVisit] = [0, 0];

  const [all, list, letter] = [
    html("div"),
    html("div", { class: "scroll" }),
    html("div", { class: "scroll padded" }),
  ];
  const element = html(
    "div",
    { class: "view split" },
    actions.element,
    html("section", { class: "card list", id: "dead" }, html("header", {}, finder.element, all), list),
    html("section", { class: "card detail", id: "letter" }, letter),
  );

  /** @param {string[]} which */
  const retry = (which) =>
    actions.perform(async () => {
      try {
        return `${counted((await json(scope, ["dead", "retry", ...which])).count, "message")} sent again.`;
      } finally {
        untrue = shown;
        listing.again();
      }
    });
  /** @param {string} key */
  async function body(key) {
    const [id, to] = key.split(" ");
    // This site can stream a body of any size, whereas the output of a command has a limit.
    if (scope.isHere) return (await request("GET", ["dead", id, "body"], { to })).blob();
    return blob(scope, ["dead", "show", "--body", ...wordsFor(key)]);
  }
  onAction(element, {
    retry: (key) => retry(wordsFor(key)),
    "retry-all"(value) {
      const [total, words] = JSON.parse(value);
      const which = words
        ? `the ${count(total)} dead letters that match "${words}"`
        : `all ${count(total)} dead letters`;
      return (
        confirm(`Send ${which} at ${scope.site} again?`) && retry([words ? `--match=${words}` : "--all"])
      );
    },
    download: (key) => actions.download(key.split(" ")[0], () => body(key)),
    again: () => [listing, opened].forEach((reading) => reading.again()),
  });

  return {
    element,
    refresh({ route: [, id, to], status, visit }) {
      if (visit !== lastVisit) actions.clear();
      lastVisit = visit;
      const words = finder.text();
      const command = ["dead", "list", `--newest=${ROWS}`, `--match=${words}`];
      shown = listing.of(words, (scope) => json(scope, command), scope.isHere && status.dead);
      if (untrue && untrue !== shown) {
        [untrue, settledAt] = [undefined, performance.now() + SETTLING];
        setTimeout(refreshNow, SETTLING + 20);
      }
      const isLocked = actions.isBusy || untrue !== undefined || performance.now() < settledAt;
      const found = shown instanceof Problem ? undefined : shown;
      const label = words ? `Retry all ${count(found?.total ?? 0)} matches` : "Retry all";
      const value = JSON.stringify([found?.total, words]);
      patch(
        all,
        found && found.total > 0 && action("retry-all", label, value, isLocked || finder.isTyping()),
      );

      const chosen = found?.newest.find((letter) => letter.id === id && (!to || letter.to === to));
      const how = { scope, words, chosen, isLocked };
      patch(list, ...listing.show("The dead letters cannot be listed", (listing) => rows(listing, how)));
      element.classList.toggle("open", chosen !== undefined);
      if (!chosen) return patch(letter, empty("Choose a dead letter to see what it holds"));

      const key = keyOf(chosen);
      opened.of(key, (scope) => json(scope, ["dead", "show", ...wordsFor(key)]));
      const details = opened.show("The dead letter cannot be shown", (answer) => [
        html(
          "div",
          { class: "finding critical" },
          html("b", {}, ...visible(answer.cause)),
          html("p", {}, `Sent to ${answer.to}.`),
        ),
        messageCard(answer, status.site, key),
      ]);
      patch(letter, back(hrefAt(scope, "dead")), ...details);
    },
  };
}

/**
 * @param {Listing} listing
 * @param {{scope: Scope, words: string, chosen: DeadLetter | undefined, isLocked: boolean}} how
 */
function rows({ total, newest }, { scope, words, chosen, isLocked }) {
  if (total === 0 && words) return [empty("No dead letter matches")];
  if (total === 0)
    return [empty("No dead letters", "Messages that expire or keep failing at this site are kept here.")];
  const row = (/** @type {DeadLetter} */ letter) => ({
    key: keyOf(letter),
    chosen: letter === chosen,
    cells: [
      html(
        "a",
        { href: hrefAt(scope, "dead", letter.id, letter.to) },
        letter.to,
        html("code", { class: "id" }, letter.id),
      ),
      html("span", {}, ...visible(letter.cause)),
      roughly(letter.dead_for_s),
      action("retry", "Retry", keyOf(letter), isLocked),
    ],
  });
  return [table(["For", "Cause", " Dead for", " "], newest.map(row)), cutShort(ROWS, total)];
}
