// The card that shows a message with its headers and body. All of that is untrusted, and is shown only as
// text.

import { html } from "#map/dom.js";
import { bytes, count } from "#map/format.js";
import { action, href, pill, visible } from "#console/parts.js";

/** @import { Message } from "#console/api.js" */

/** The most characters that are shown of a text body, and the most bytes of a binary one. */
const CHARACTERS = 10_000;
const BYTES = 256;

/**
 * @param {Message} message
 * @param {string} here This site's name. Only the site that sent a message can trace it.
 * @param {string} key What the view's `download` action is given.
 */
export function messageCard(message, here, key) {
  const { id, from, priority, sent, topic, order_key, offset, expects_reply, headers } = message;
  const about = [
    `from ${from}`,
    sent && `sent ${sent.slice(0, 19).replace("T", " ")} UTC`,
    topic && `topic ${topic}`,
    order_key && `order key ${order_key}`,
    offset !== undefined && `offset ${count(offset)}`,
  ];
  const pairs = Object.entries(headers).flatMap(([name, value]) => [
    html("dt", {}, ...visible(name)),
    html("dd", {}, ...visible(value)),
  ]);
  return html(
    "article",
    { class: "message", "data-key": `${id} ${offset}` },
    html(
      "header",
      {},
      html("code", { class: "id" }, id),
      priority !== "normal" && pill("", priority),
      expects_reply && pill("", "request"),
      from === here && html("a", { href: href("trace", id) }, "Trace"),
      message.size > 0 && action("download", "Download", key),
    ),
    html("small", {}, ...visible(about.filter(Boolean).join(" · "))),
    pairs.length > 0 && html("dl", { class: "headers" }, ...pairs),
    ...bodyOf(message),
  );
}

/** @param {Message} message */
function bodyOf({ body, encoding, size }) {
  const note = (/** @type {string} */ text) => html("p", { class: "note" }, text);
  if (body === undefined) return [note(`The body of ${bytes(size)} is too large to show.`)];
  if (body === "") return [note("The body is empty.")];
  if (encoding === "utf8") {
    const shown = body.slice(0, CHARACTERS);
    const isCut = new Blob([shown]).size < size;
    return [
      html("pre", {}, ...visible(shown)),
      isCut && note(`The first ${count(shown.length)} characters of ${bytes(size)}.`),
    ];
  }
  const octets = atob(body);
  const hex = [...octets.slice(0, BYTES)].map((octet) => octet.charCodeAt(0).toString(16).padStart(2, "0"));
  return [
    html("pre", {}, hex.join(" ")),
    note(`Not text: ${count(hex.length)} of ${count(size)} bytes, in hex.`),
  ];
}
