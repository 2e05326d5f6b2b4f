// The queues view: lists this site's queues, and peeks at the messages in one without consuming them.

import { html } from "#map/dom.js";
import { bytes, count } from "#map/format.js";
import { call, orProblem, Problem } from "#console/api.js";
import { messageCard } from "#console/message.js";
import { cutShort, empty, form, href, pill, refreshNow, roughly, search, table } from "#console/parts.js";
import { patch } from "#console/patch.js";

/** @import { Message, Queue, QueueFigures } from "#console/api.js" */
/** @import { View } from "#console/parts.js" */

const ROWS = 200;
const MESSAGES = 20;

/** @returns {View} */
export function queuesView() {
  /**
   * The result of the last peek, which is kept until the user peeks again.
   * @type {{name: string, answer?: Message[] | Problem} | undefined}
   */
  let look;

  const finder = search("Find a queue", refreshNow);
  const filter = html("input", {
    placeholder: "body.total > 100 AND header.unit = 'EUR'",
    "aria-label": "Only the messages that match this filter",
    spellcheck: "false",
  });
  const lookAgain = () => {
    look = undefined;
    refreshNow();
  };
  const title = html("h2");
  const head = html("header", {}, title, form(filter, lookAgain, html("button", {}, "Look")));
  const [list, messages] = [html("div", { class: "scroll" }), html("div", { class: "scroll padded" })];
  const element = html(
    "div",
    { class: "view split even" },
    html("section", { class: "card", id: "queues" }, html("header", {}, finder), list),
    html("section", { class: "card", id: "messages" }, head, messages),
  );

  /** @param {Queue} queue */
  async function peek({ name, stream }) {
    const started = (look = /** @type {NonNullable<typeof look>} */ ({ name }));
    /** @type {Record<string, string>} */
    const query = { peek: "true", count: String(MESSAGES) };
    if (filter.value.trim()) query.where = filter.value;
    if (stream) query.offset = query.where ? "start" : String(Math.max(stream.first, stream.next - MESSAGES));
    started.answer = await orProblem(call("POST", ["queues", name, "receive"], query));
    refreshNow();
  }

  return {
    element,
    async refresh([, name], { site, queues }) {
      /** @type {{queues: QueueFigures[]}} */
      const health = await call("GET", ["doctor"]);
      const figures = new Map(health.queues.map((queue) => [queue.name, queue]));
      const matching = queues
        .filter((queue) => queue.name.includes(finder.value.trim().toLowerCase()))
        .sort((a, b) => b.ready - a.ready);
      const rows = matching
        .slice(0, ROWS)
        .map((queue) => row(queue, figures.get(queue.name), queue.name === name));
      const columns = ["Queue", " Ready", " Leased", " Delayed", " Consumers", " Unread for"];
      const none =
        queues.length > 0
          ? empty("No queue matches")
          : empty("No queues yet", "A queue is created when it is first used.");
      patch(list, rows.length > 0 ? table(columns, rows) : none, cutShort(ROWS, matching.length));

      // Peeking at a queue would create it, so a name from the URL is first checked against the list.
      const queue = queues.find((queue) => queue.name === name);
      head.hidden = !queue;
      if (!queue) {
        look = undefined;
        return patch(
          messages,
          empty("Choose a queue to look at its messages", "Looking does not consume them."),
        );
      }
      if (look?.name !== name) peek(queue);
      patch(title, name);
      patch(messages, groups(queue), ...shown(look?.answer, site));
    },
  };
}

/**
 * @param {Queue} queue
 * @param {QueueFigures | undefined} figures
 * @param {boolean} chosen
 */
function row({ name, ready, leased, delayed, stream }, figures, chosen) {
  const link = html("a", { href: href("queues", name) }, name);
  const label = html(
    "span",
    {},
    link,
    stream && pill("", "stream"),
    figures?.full && pill("warning", "full"),
  );
  const unread = figures?.unread_s ? roughly(figures.unread_s) : "–";
  return {
    key: name,
    chosen,
    cells: [label, ...[ready, leased, delayed, figures?.consumers ?? 0].map(count), unread],
  };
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

/**
 * @param {Message[] | Problem | undefined} answer
 * @param {string} here
 */
function shown(answer, here) {
  if (!answer) return [empty("Looking…")];
  if (answer instanceof Problem) return [empty("Its messages cannot be shown", answer.message)];
  if (answer.length === 0) return [empty("No matching message is ready")];
  const rest =
    answer.length === MESSAGES &&
    html("p", { class: "note" }, `At most ${MESSAGES} are shown. A filter finds others.`);
  return [...answer.map((message) => messageCard(message, here)), rest];
}
