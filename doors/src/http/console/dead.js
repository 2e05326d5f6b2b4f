// The dead letters view: lists this site's dead letters, shows one, and sends them again.

import { html } from "#map/dom.js";
import { count, counted } from "#map/format.js";
import { call, orProblem, Problem } from "#console/api.js";
import { messageCard } from "#console/message.js";
import {
  action,
  cutShort,
  empty,
  href,
  onAction,
  refreshNow,
  roughly,
  search,
  table,
} from "#console/parts.js";
import { patch } from "#console/patch.js";

/** @import { DeadLetter, Message } from "#console/api.js" */
/** @import { View } from "#console/parts.js" */

const ROWS = 200;

/** More dead letters than this are listed only on request, because the API returns them all at once. */
const MANY = 5000;

/** The milliseconds after which a short list is fetched again, even if its length has not changed. */
const STALE = 10_000;

/** @returns {View} */
export function deadView() {
  /** @type {{letters: DeadLetter[], count: number, at: number} | undefined} */
  let fetched;
  /** @type {{id: string, answer: (DeadLetter & Message) | Problem} | undefined} */
  let opened;
  let wantsMany = false;

  const finder = search("Find by id, address or cause", refreshNow);
  const [all, outcome] = [html("div"), html("p", { class: "outcome", role: "status" })];
  const [list, letter] = [html("div", { class: "scroll" }), html("div", { class: "scroll padded" })];
  const element = html(
    "div",
    { class: "view split" },
    html("section", { class: "card", id: "dead" }, html("header", {}, finder, all), outcome, list),
    html("section", { class: "card", id: "letter" }, letter),
  );

  /** @param {Record<string, string>} which */
  async function retry(which) {
    /** @type {{count: number} | Problem} */
    const answer = await orProblem(call("POST", ["dead", "retry"], which));
    outcome.classList.toggle("bad", answer instanceof Problem);
    patch(
      outcome,
      answer instanceof Problem ? answer.message : `${counted(answer.count, "message")} sent again.`,
    );
    [fetched, opened] = [undefined, undefined];
  }
  onAction(element, {
    retry: (id) => retry({ id }),
    "retry-all": (total) => confirm(`Send all ${total} dead letters again?`) && retry({ all: "true" }),
    "list-many": () => (wantsMany = true),
  });

  return {
    element,
    async refresh([, id], { site, dead }) {
      const isStale = !fetched || fetched.count !== dead || performance.now() - fetched.at > STALE;
      if (dead > MANY ? wantsMany : isStale) {
        fetched = { letters: await call("GET", ["dead"]), count: dead, at: performance.now() };
        wantsMany = false;
      }
      patch(all, dead > 0 && action("retry-all", "Retry all", count(dead)));
      patch(list, ...(fetched ? listing(fetched.letters, finder.value, id) : [tooMany(dead)]));

      if (!id || fetched?.letters.every((letter) => letter.id !== id)) {
        return patch(letter, empty("Choose a dead letter to see what it holds"));
      }
      if (opened?.id !== id) opened = { id, answer: await orProblem(call("GET", ["dead", id])) };
      const { answer } = opened;
      if (answer instanceof Problem)
        return patch(letter, empty("The dead letter cannot be shown", answer.message));
      const cause = html(
        "div",
        { class: "finding critical" },
        html("b", {}, answer.cause),
        html("p", {}, `Sent to ${answer.to}.`),
      );
      patch(letter, cause, messageCard(answer, site));
    },
  };
}

/** @param {number} dead */
const tooMany = (dead) => empty(`There are ${count(dead)} dead letters`, action("list-many", "List them"));

/**
 * @param {DeadLetter[]} letters
 * @param {string} words
 * @param {string | undefined} chosen
 */
function listing(letters, words, chosen) {
  if (letters.length === 0)
    return [empty("No dead letters", "Messages that expire or keep failing at this site are kept here.")];
  const matching = letters
    .filter(({ id, to, cause }) => `${id} ${to} ${cause}`.toLowerCase().includes(words.trim().toLowerCase()))
    .sort((a, b) => a.dead_for_s - b.dead_for_s);
  const rows = matching.slice(0, ROWS).map(({ id, to, cause, dead_for_s }) => ({
    key: `${id} ${to}`,
    chosen: id === chosen,
    cells: [
      html("a", { href: href("dead", id) }, to, html("code", { class: "id" }, id)),
      cause,
      roughly(dead_for_s),
      action("retry", "Retry", id),
    ],
  }));
  if (rows.length === 0) return [empty("No dead letter matches")];
  return [table(["For", "Cause", " Dead for", " "], rows), cutShort(ROWS, matching.length)];
}
