// The text on a map: as many labels as fit without overlapping, and the lines of longitude and latitude.

import { svg } from "#map/dom.js";

/** @import { Box, Point } from "#map/graph.js" */
/** @import { Viewport } from "#map/viewport.js" */

/**
 * @typedef {object} Label
 * @property {Point} at
 * @property {number} clearance The radius of the site that is labelled.
 * @property {Point[]} neighbours The far ends of the site's links, which the label avoids if it can.
 * @property {string} text
 * @property {string} [detail] Shown after the text, in brackets.
 * @property {string} [kind] The label's CSS class.
 * @property {boolean} [strong] Strong labels may cover sites, though not each other.
 */

const HEIGHT = 14;
const MOST_CHARS = 24;
/** The least area of map for each label, in square pixels. */
const AREA_PER_LABEL = 9000;
const STEPS = [0.001, 0.005, 0.02, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 90];

const ruler = document.createElement("canvas").getContext("2d");
if (ruler) ruler.font = "11px system-ui, sans-serif";

/**
 * Returns the elements of the labels that fit, and the box of each by its `at`.
 * @param {Label[]} labels The labels, most important first.
 * @param {Box[]} obstacles
 * @param {Box} controls The buttons on the map, which would cover a label.
 * @param {Viewport} view
 */
export function placeLabels(labels, obstacles, controls, view) {
  const taken = [controls];
  /** @type {Map<Point, Box>} */
  const boxes = new Map();
  const elements = [];
  const inView = (/** @type {Box} */ { left, top, width, height }) =>
    left >= 0 && top >= 0 && left + width <= view.width && top + height <= view.height;

  for (const { at, clearance, neighbours, text, detail = "", kind, strong = false } of labels) {
    if (!strong && boxes.size >= (view.width * view.height) / AREA_PER_LABEL) break;
    if (!inView({ left: at.x, top: at.y, width: 0, height: 0 })) continue;
    const chars = [...text];
    const short = chars.length > MOST_CHARS ? `${chars.slice(0, MOST_CHARS - 1).join("")}…` : text;
    const aside = detail && ` (${detail})`;
    const fits = (/** @type {Box[]} */ others) => (/** @type {Box} */ box) =>
      inView(box) && !taken.some((other) => touch(box, other)) && !others.some((other) => touch(box, other));
    const crossings = (/** @type {Box} */ box) => neighbours.filter((end) => crosses(box, at, end)).length;
    const sides = around(at, clearance + 3, measure(short + aside), view.width)
      .map((box) => ({ ...box, crossings: crossings(box) }))
      .sort((a, b) => a.crossings - b.crossings);
    const box = sides.find(fits(obstacles)) ?? (strong ? sides.find(fits([])) : undefined);
    if (!box) continue;
    taken.push(box);
    boxes.set(at, box);
    const attributes = { x: box.left + box.width / 2, y: box.top + 11, class: kind };
    elements.push(svg("text", attributes, short, aside && svg("tspan", {}, aside)));
  }
  return { elements, boxes };
}

/** @param {string} text */
function measure(text) {
  if (!ruler) return 7 * text.length;
  return ruler.measureText(text).width + 2;
}

/**
 * The candidate positions for a label: below, above, right and left. The first two are moved sideways if
 * they would leave the map.
 * @param {Point} point
 * @param {number} gap
 * @param {number} width
 * @param {number} mapWidth
 */
function around({ x, y }, gap, width, mapWidth) {
  const centred = Math.max(0, Math.min(mapWidth - width, x - width / 2));
  return [
    [centred, y + gap],
    [centred, y - gap - HEIGHT],
    [x + gap, y - HEIGHT / 2],
    [x - gap - width, y - HEIGHT / 2],
  ].map(([left, top]) => ({ left, top, width, height: HEIGHT }));
}

/**
 * Whether the line from one point to another passes through a box.
 * @type {(box: Box, a: Point, b: Point) => boolean}
 */
export function crosses({ left, top, width, height }, a, b) {
  // On each axis, the line is within the box for some range of its length. It crosses the box if the ranges overlap.
  /** @type {(from: number, to: number, least: number, size: number) => number[]} */
  const within = (from, to, least, size) =>
    [least, least + size].map((edge) => (edge - from) / (to - from || 1e-9)).sort((p, q) => p - q);
  const [across, down] = [within(a.x, b.x, left, width), within(a.y, b.y, top, height)];
  return Math.max(0, across[0], down[0]) <= Math.min(1, across[1], down[1]);
}

/** @type {(a: Box, b: Box) => boolean} */
export const touch = (a, b) =>
  a.left < b.left + b.width &&
  b.left < a.left + a.width &&
  a.top < b.top + b.height &&
  b.top < a.top + a.height;

/**
 * @param {Point} degree The size on the plane of a degree east and a degree north.
 * @param {Viewport} view
 */
export function graticule(degree, view) {
  const step = STEPS.find((step) => step * degree.x * view.scale > 90) ?? 90;
  const [near, far] = [view.toPlane({ x: 0, y: 0 }), view.toPlane({ x: view.width, y: view.height })];
  /** @type {(value: number, above: string, below: string) => string} */
  const name = (value, above, below) => {
    const size = Number(Math.abs(value).toFixed(3));
    return `${size}°${size % 180 === 0 ? "" : value > 0 ? above : below}`;
  };
  const elements = [];
  for (let nth = Math.ceil(near.x / degree.x / step); nth * step < far.x / degree.x; nth++) {
    const { x } = view.toScreen({ x: nth * step * degree.x, y: 0 });
    const east = nth * step - 360 * Math.round((nth * step) / 360);
    elements.push(svg("path", { d: `M${x} 0V${view.height}` }));
    elements.push(svg("text", { x: x + 3, y: view.height - 5 }, name(east, "E", "W")));
  }
  const north = Math.min(90, near.y / degree.y);
  for (let nth = Math.ceil(Math.max(-90, far.y / degree.y) / step); nth * step <= north; nth++) {
    const { y } = view.toScreen({ x: 0, y: nth * step * degree.y });
    elements.push(svg("path", { d: `M0 ${y}H${view.width}` }));
    if (y < view.height - 20) elements.push(svg("text", { x: 4, y: y - 3 }, name(nth * step, "N", "S")));
  }
  return elements;
}
