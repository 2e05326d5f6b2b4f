// The small components that the console's views share: buttons, forms, tables and bars.

import { html, svg } from "#map/dom.js";
import { DAY, HOUR, MINUTE, count } from "#map/format.js";

/** @import { Child } from "#map/dom.js" */
/** @import { Status } from "#console/api.js" */
/** @import { Scope } from "#console/commands.js" */

/**
 * One tab of the console. `refresh` is called repeatedly while the view is shown, with the status of the site
 * that serves the console. `visit` changes whenever the user goes somewhere.
 * @typedef {object} View
 * @property {HTMLElement} element
 * @property {(now: {route: string[], status: Status, visit: number}) => Promise<{hurry: boolean}> | void} refresh
 */

/**
 * The URL of a view. It is a fragment, so it is never sent to the server.
 * @param {string[]} route
 */
export const href = (...route) => `#/${route.map(encodeURIComponent).join("/")}`;

/** The URL of a view of one site. @type {(scope: Pick<Scope, "site" | "isHere">, ...route: string[]) => string} */
export const hrefAt = ({ site, isHere }, ...route) => (isHere ? href(...route) : href("at", site, ...route));

/** The link from a detail to its list, on a screen that is too narrow for both. @param {string} url */
export const back = (url) => html("a", { class: "button back", href: url }, "Back");

/** Refreshes the page at once. */
export const refreshNow = () => void dispatchEvent(new Event("refresh"));

/**
 * A button whose clicks go to the handler called `name` in `onAction`.
 * @param {string} name
 * @param {string} label
 * @param {string} [value]
 */
export function action(name, label, value, disabled = false) {
  return html("button", { type: "button", "data-action": name, value, disabled }, label);
}

/**
 * @param {HTMLElement} element
 * @param {Record<string, (value: string) => unknown>} handlers
 */
export function onAction(element, handlers) {
  element.addEventListener("click", async ({ target, detail: clicks }) => {
    // The first click of a double click may have put another button under the pointer.
    if (clicks > 1) return;
    const button = target instanceof Element && target.closest("[data-action]");
    if (!(button instanceof HTMLButtonElement)) return;
    const handler = handlers[button.dataset.action ?? ""];
    if (!handler) return;
    await handler(button.value);
    refreshNow();
  });
}

/**
 * @param {string} label
 * @param {() => void} onInput
 */
export function search(label, onInput) {
  const input = html("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    spellcheck: "false",
  });
  input.addEventListener("input", onInput);
  return input;
}

/**
 * A search that the agent carries out, and that therefore waits until the user has stopped typing.
 * @param {string} label
 */
export function slowSearch(label) {
  let text = "";
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  let timer;
  const apply = () => {
    text = element.value.trim();
    refreshNow();
  };
  const element = search(label, () => {
    clearTimeout(timer);
    timer = setTimeout(apply, 300);
  });
  return { element, text: () => text, isTyping: () => element.value.trim() !== text };
}

/**
 * @param {HTMLInputElement} input
 * @param {(text: string) => unknown} onSubmit
 * @param {Child[]} more
 */
export function form(input, onSubmit, ...more) {
  const element = html("form", {}, input, ...more);
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    onSubmit(input.value.trim());
  });
  return element;
}

/** @type {(kind: string, text: string) => HTMLElement} */
export const pill = (kind, text) => html("span", { class: `pill ${kind}` }, text);

/** @type {(title: string, ...more: Child[]) => HTMLElement} */
export const empty = (title, ...more) =>
  html("div", { class: "empty" }, html("b", {}, title), more.length > 0 && html("p", {}, ...more));

/** @param {[name: string, value: Child][]} pairs Pairs with no value are left out. */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value);
  return html(
    "dl",
    {},
    ...given.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );
}

/**
 * @param {string[]} columns The headings. One that starts with a space marks a column of numbers.
 * @param {{key: string, chosen?: boolean, cells: Child[]}[]} rows
 */
export function table(columns, rows) {
  const kind = (/** @type {number} */ column) => ({ class: columns[column].startsWith(" ") && "number" });
  const head = columns.map((name, column) => html("th", kind(column), name.trim()));
  const body = rows.map(({ key, chosen, cells }) =>
    html(
      "tr",
      { "data-key": key, class: chosen && "chosen" },
      ...cells.map((cell, column) =>
        html("td", { ...kind(column), "data-label": columns[column].trim() }, cell),
      ),
    ),
  );
  return html("table", {}, html("thead", {}, html("tr", {}, ...head)), html("tbody", {}, ...body));
}

/**
 * A stacked bar. Every part is drawn wide enough to see.
 * @param {[kind: string, amount: number][]} parts
 */
export function bar(parts) {
  const total = parts.reduce((sum, [, amount]) => sum + amount, 0);
  const shown = parts.filter(([, amount]) => amount > 0);
  const widths = shown.map(([, amount]) => Math.max(amount / total, 0.012));
  const scale = 100 / widths.reduce((sum, width) => sum + width, 0);
  let left = 0;
  const pieces = shown.map(([kind], nth) => {
    const x = left;
    left += scale * widths[nth];
    return svg("rect", { class: kind, x: `${x}%`, width: `${left - x}%`, height: "100%" });
  });
  return svg("svg", { class: "bar", "aria-hidden": "true" }, ...pieces);
}

/**
 * A note that a list is truncated, if it is.
 * @type {(shown: number, all: number) => Child}
 */
export const cutShort = (shown, all) =>
  all > shown &&
  html("p", { class: "note" }, `The first ${count(shown)} of ${count(all)}. Search to narrow them.`);

/** Formats a duration in its largest unit. @param {number} seconds */
export function roughly(seconds) {
  if (seconds < MINUTE) return `${Math.floor(seconds)} s`;
  if (seconds < HOUR) return `${Math.floor(seconds / MINUTE)} min`;
  return seconds < 2 * DAY ? `${Math.floor(seconds / HOUR)} h` : `${Math.floor(seconds / DAY)} d`;
}

/** @param {number} value */
export const perSecond = (value) => `${value >= 10 || value === 0 ? count(value) : value.toPrecision(2)}/s`;

/** Runs of characters that have no shape, or that change how others are shown. Tabs and line feeds are kept. */
const UNSEEN = /((?:(?![\t\n\u200d])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}])+)/u;

/**
 * Renders any text so that every character in it can be seen.
 * @param {string} text
 */
export function visible(text) {
  const escape = (/** @type {string} */ character) => {
    const code = (character.codePointAt(0) ?? 0).toString(16);
    return code.length > 2 ? `\\u{${code}}` : `\\x${code.padStart(2, "0")}`;
  };
  const marked = (/** @type {string} */ run) =>
    html("span", { class: "unseen" }, [...run].map(escape).join(""));
  return text.split(UNSEEN).map((part, nth) => (nth % 2 === 1 ? marked(part) : part));
}

/**
 * Renders text from the agent, with the parts between backticks as code.
 * @param {string} text
 */
export function prose(text) {
  return text.split("`").map((part, nth) => (nth % 2 === 1 ? html("code", {}, part) : part));
}
