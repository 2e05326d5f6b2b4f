// Updates a part of the page by changing only what differs, so that a refresh keeps the user's focus,
// selection and scroll position. Elements are matched by `data-key`. Event listeners are not copied.

import { html } from "#map/dom.js";

/** @import { Child } from "#map/dom.js" */

/**
 * @param {Element} element
 * @param {Child[]} children
 */
export function patch(element, ...children) {
  merge(element, [...html("div", {}, ...children).childNodes]);
}

/** @param {Node} node */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);

/**
 * @param {Element} element
 * @param {Node[]} wanted
 */
function merge(element, wanted) {
  const keyed = new Map([...element.childNodes].map((node) => [keyOf(node), node]));
  const plain = [...element.childNodes].filter((node) => keyOf(node) === null);
  const nodes = wanted.map((node) => {
    const old = keyOf(node) === null ? plain.shift() : keyed.get(keyOf(node));
    keyed.delete(keyOf(node));
    return old?.nodeName === node.nodeName ? update(old, node) : node;
  });
  const staying = new Set(nodes);
  for (const node of [...element.childNodes]) if (!staying.has(node)) node.remove();
  nodes.forEach((node, index) => {
    if (element.childNodes[index] !== node) element.insertBefore(node, element.childNodes[index] ?? null);
  });
}

/**
 * @param {Node} old
 * @param {Node} wanted
 */
function update(old, wanted) {
  if (old.isEqualNode(wanted)) return old;
  if (!(old instanceof Element && wanted instanceof Element)) return wanted;
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) old.setAttribute(name, value);
  merge(old, [...wanted.childNodes]);
  return old;
}
