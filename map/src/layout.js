// Gives every site of a mesh a position. The same mesh always gets the same layout.

import { geographyOf } from "#map/geography.js";
import { boxOf, neighboursOf, piecesOf } from "#map/graph.js";
import { shapeOf } from "#map/shape.js";

/** @import { Mesh, Point } from "#map/graph.js" */

/** The gap between disconnected pieces of the mesh. */
const GAP = 1.5;
const SPACING_SAMPLES = 200;

/**
 * The geographic part stays where it is, and the pieces with no position at all go in rows below it.
 * @param {Mesh} mesh
 * @returns {{places: Point[], degree: Point | undefined, spacing: number}}
 */
export function layOut(mesh) {
  const neighbours = neighboursOf(mesh);
  const geography = geographyOf(mesh, neighbours);
  /** @type {Point[]} */
  const places = [];
  for (const [site, place] of geography?.places ?? []) places[site] = place;

  const shapes = piecesOf(neighbours)
    .filter(([site]) => !places[site])
    .map((piece) => shapeOf(piece, neighbours))
    .map((shape) => ({ shape, box: boxOf(shape.values()) }));
  const land = boxOf(geography?.places.values() ?? []);
  const area = shapes.reduce((sum, { box }) => sum + (box.width + GAP) * (box.height + GAP), 0);
  const rowWidth = Math.max(land.width, Math.sqrt(2 * area));

  let [x, y, rowHeight] = [0, land.top + land.height + 2 * GAP, 0];
  for (const { shape, box } of shapes) {
    if (x > 0 && x + box.width > rowWidth) [x, y, rowHeight] = [0, y + rowHeight + GAP, 0];
    for (const [site, at] of shape)
      places[site] = { x: land.left + x + at.x - box.left, y: y + at.y - box.top };
    x += box.width + GAP;
    rowHeight = Math.max(rowHeight, box.height);
  }
  return { places, degree: geography?.degree, spacing: spacingOf(places) };
}

/**
 * The typical distance from a site to its nearest neighbour, which limits how large sites are drawn.
 * @param {Point[]} places
 */
function spacingOf(places) {
  const stride = Math.ceil(places.length / SPACING_SAMPLES);
  const gapAt = (/** @type {Point} */ a) =>
    places.reduce((least, b) => Math.min(least, Math.hypot(a.x - b.x, a.y - b.y) || Infinity), Infinity);
  const gaps = places
    .filter((_, site) => site % stride === 0)
    .map(gapAt)
    .sort((a, b) => a - b);
  return gaps[gaps.length >> 1] ?? 1;
}
