// The queues view: lists a site's queues, and peeks at the messages in one without consuming them.

import { html } from "#map/dom.js";
import { bytes, count } from "#map/format.js";
import { Actions } from "#console/actions.js";
import { Problem } from "#console/api.js";
import { blob, json, withOption } from "#console/commands.js";
import { messageCard } from "#console/message.js";
import {
  back,
  cutShort,
  empty,
  form,
  hrefAt,
  onAction,
  pill,
  refreshNow,
  roughly,
  search,
  table,
} from "#console/parts.js";
import { patch } from "#console/patch.js";
import { Reading } from "#console/reading.js";

/** @import { Message, Queue } from "#console/api.js" */
/** @import { Scope } from "#console/commands.js" */
/** @import { View } from "#console/parts.js" */

const ROWS = 200;
const MESSAGES = 20;

/**
 * @param {Scope} scope
 * @returns {View}
 */
export function queuesView(scope) {
  /** @type {Reading<Queue[]>} */
  const listing = new Reading(scope);
  /** @type {Reading<Message[]>} */
  const peeking = new Reading(scope);
  const actions = new Actions(scope);
  /** The queue that is open, and the filter that the user has applied to it. @type {Queue | undefined} */
  let queue;
  let where = "";

  const finder = search("Find a queue", refreshNow);
  const filter = html("input", {
    placeholder: "body.total > 100 AND header.unit = 'EUR'",
    "aria-label": "Only the messages that match this filter",
    spellcheck: "false",
  });
  const again = () => [listing, peeking].forEach((reading) => reading.again());
  const look = (/** @type {string} */ text) => {
    where = text;
    again();
    refreshNow();
  };
  const title = html("h2");
  const head = html(
    "header",
    {},
    back(hrefAt(scope, "queues")),
    title,
    form(filter, look, html("button", {}, "Look")),
  );
  const [list, messages] = [html("div", { class: "scroll" }), html("div", { class: "scroll padded" })];
  const element = html(
    "div",
    { class: "view split even" },
    actions.element,
    html("section", { class: "card list", id: "queues" }, html("header", {}, finder), list),
    html("section", { class: "card detail", id: "messages" }, head, messages),
  );
  onAction(element, {
    again,
    download(value) {
      const [name, id, offset] = JSON.parse(value);
      const command = peek(name, where, offset);
      return actions.download(id, () => blob(scope, withOption(command, `--body=${id}`)));
    },
  });

  /** @param {Queue[]} queues */
  function rows(queues) {
    const words = finder.value.trim().toLowerCase();
    const matching = queues.filter((queue) => queue.name.includes(words)).sort((a, b) => b.ready - a.ready);
    if (queues.length === 0) return [empty("No queues yet", "A queue is created when it is first used.")];
    if (matching.length === 0) return [empty("No queue matches")];
    const columns = ["Queue", " Ready", " Leased", " Delayed", " Consumers", " Unread for"];
    const shown = matching.slice(0, ROWS).map((one) => row(scope, one, one === queue));
    return [table(columns, shown), cutShort(ROWS, matching.length)];
  }

  return {
    element,
    refresh({ route: [, name], status }) {
      const version = scope.isHere && JSON.stringify(status.queues);
      const queues = listing.of("", (scope) => json(scope, ["queue", "list", "--health"]), version);
      const chosen = queues instanceof Problem ? undefined : queues?.find((queue) => queue.name === name);
      if (chosen?.name !== queue?.name) {
        where = filter.value = "";
        actions.clear();
        peeking.again();
      }
      queue = chosen;
      patch(list, ...listing.show("The queues cannot be listed", rows));
      head.hidden = !chosen;
      element.classList.toggle("open", chosen !== undefined);
      if (!chosen)
        return patch(
          messages,
          empty("Choose a queue to look at its messages", "Looking does not consume them."),
        );

      const { stream, ready, leased } = chosen;
      const offset = stream && (where ? stream.first : Math.max(stream.first, stream.next - MESSAGES));
      const command = withOption(peek(name, where, offset), `--count=${MESSAGES}`);
      const wasCurrent = !peeking.isOutdated;
      peeking.of(`${name} ${where}`, (scope) => json(scope, command), `${ready} ${leased} ${stream?.next}`);
      // The list has just come, and contradicts the messages that are shown.
      if (wasCurrent && peeking.isOutdated && !scope.isHere) {
        peeking.again();
        refreshNow();
      }
      const card = (/** @type {Message} */ message) =>
        messageCard(message, status.site, JSON.stringify([name, message.id, message.offset ?? null]));
      const cards = peeking.show("Its messages cannot be shown", (found) => [
        ...found.map(card),
        found.length === 0 && empty(peeking.isOutdated ? "Looking…" : "No matching message is ready"),
        found.length === MESSAGES &&
          html("p", { class: "note" }, `At most ${MESSAGES} are shown. A filter finds others.`),
      ]);
      patch(title, name);
      patch(messages, groups(chosen), ...cards);
    },
  };
}

/**
 * The command that peeks at a queue.
 * @param {string} name
 * @param {string} where
 * @param {number | null} offset Where to start, in a stream.
 */
function peek(name, where, offset) {
  const options = [where && `--where=${where}`, offset !== null && `--offset=${offset}`];
  return ["queue", "peek", ...options.flatMap((option) => option || []), "--", name];
}

/**
 * @param {Scope} scope
 * @param {Queue} queue
 * @param {boolean} chosen
 */
function row(scope, { name, ready, leased, delayed, stream, consumers, unread_s, full }, chosen) {
  const link = html("a", { href: hrefAt(scope, "queues", name) }, name);
  const label = html("span", {}, link, stream && pill("", "stream"), full && pill("warning", "full"));
  const unread = unread_s ? roughly(unread_s) : "–";
  return { key: name, chosen, cells: [label, ...[ready, leased, delayed, consumers].map(count), unread] };
}

/** @param {Queue} queue */
function groups({ stream }) {
  if (!stream) return undefined;
  const rows = stream.groups.map(({ name, lag, leased, missed }) => ({
    key: name,
    cells: [name, ...[lag, leased, missed].map(count)],
  }));
  return html(
    "div",
    {},
    html(
      "p",
      { class: "note" },
      `The stream keeps ${count(stream.next - stream.first)} messages, of ${bytes(stream.bytes)}.`,
    ),
    rows.length > 0 && table(["Group", " Lag", " Leased", " Missed"], rows),
  );
}
