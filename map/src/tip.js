// Places the box of details where it covers neither the site or link that it describes, nor their labels.

import { crosses, touch } from "#map/labels.js";

/** @import { Box, Point } from "#map/graph.js" */

/** In pixels: the box's least distance from the edge of the map, and from what it describes. */
const EDGE = 4;
const GAP = 28;

/**
 * Where to put a box of some size on a map, or `undefined` if there is no room for it.
 * @param {{width: number, height: number}} size
 * @param {{width: number, height: number}} view
 * @param {Point[]} ends The site, or the two ends of the link.
 * @param {Box[]} others The further things that must stay visible.
 * @param {boolean} isNear Whether the box should be beside what it describes, and not in a corner.
 * @returns {Box | undefined}
 */
export function placeTip({ width, height }, view, [a, b = a], others, isNear) {
  const [right, bottom] = [view.width - width - EDGE, view.height - height - EDGE];
  const [x, y] = [(a.x + b.x) / 2, (a.y + b.y) / 2];
  const near = [y + GAP, y - GAP - height].flatMap((top) =>
    [x + GAP, x - GAP - width].map((left) => [left, top]),
  );
  const corners = [EDGE, bottom].flatMap((top) => [EDGE, right].map((left) => [left, top]));
  const boxes = [...(isNear ? near : []), ...corners].map(([left, top]) => ({
    left: Math.max(EDGE, Math.min(right, left)),
    top: Math.max(EDGE, Math.min(bottom, top)),
    width,
    height,
  }));
  const clearance = GAP / 2;
  const widened = (/** @type {Box} */ { left, top }) => ({
    left: left - clearance,
    top: top - clearance,
    width: width + 2 * clearance,
    height: height + 2 * clearance,
  });
  const isClear = (/** @type {Box} */ box) =>
    !crosses(widened(box), a, b) && !others.some((other) => touch(box, other));
  return right >= EDGE && bottom >= EDGE ? boxes.find(isClear) : undefined;
}
