// Places sites by longitude and latitude. A site with no position is placed among its neighbours.

import { boxOf, centreOf, spiral } from "#map/graph.js";

/** @import { Mesh, Point } from "#map/graph.js" */

/** The rounds of averaging: enough for a chain of a dozen sites without positions to spread evenly. */
const ROUNDS = 200;

/**
 * Places every site that has a position or a path to one that does. `degree` is the size on the plane of a
 * degree east and a degree north. Returns nothing unless at least two sites have different positions.
 * @param {Mesh} mesh
 * @param {number[][]} neighbours
 * @returns {{places: Map<number, Point>, degree: Point} | undefined}
 */
export function geographyOf({ sites }, neighbours) {
  const known = sites.flatMap(({ position }, site) =>
    position ? [{ site, x: position[0], y: position[1] }] : [],
  );
  const west = westernEdge(known.map(({ x }) => x));
  for (const point of known) if (point.x < west) point.x += 360;

  const box = boxOf(known);
  const narrowing = Math.max(0.2, Math.cos(((box.top + box.height / 2) * Math.PI) / 180));
  const extent = Math.max(box.width * narrowing, box.height);
  if (extent === 0) return undefined;
  // The scale makes one unit a typical gap between two sites, as it is in a layout without positions.
  const scale = (12 + 3 * Math.sqrt(known.length)) / extent;
  const degree = { x: scale * narrowing, y: -scale };

  const places = new Map(known.map(({ site, x, y }) => [site, { x: x * degree.x, y: y * degree.y }]));
  placeAmongNeighbours(places, neighbours);
  separate(places, known.length);
  return { places, degree };
}

/**
 * The longitude just east of the widest gap, so that a mesh across the Pacific stays in one piece.
 * @param {number[]} longitudes
 */
function westernEdge(longitudes) {
  const sorted = longitudes.toSorted((a, b) => a - b);
  const gap = (/** @type {number} */ nth) =>
    sorted[nth] - (sorted[nth - 1] ?? sorted[sorted.length - 1] - 360);
  return sorted[sorted.reduce((widest, _, nth) => (gap(nth) > gap(widest) ? nth : widest), 0)];
}

/**
 * @param {Map<number, Point>} places
 * @param {number[][]} neighbours
 */
function placeAmongNeighbours(places, neighbours) {
  const guessed = [];
  for (const [site, place] of places) {
    for (const next of neighbours[site].filter((next) => !places.has(next))) {
      places.set(next, place);
      guessed.push(next);
    }
  }
  for (let round = 0; round < ROUNDS; round++) {
    for (const site of guessed)
      places.set(site, centreOf(neighbours[site].flatMap((n) => places.get(n) ?? [])));
  }
}

/**
 * Moves any site that would hide an earlier one onto a spiral around it.
 * @param {Map<number, Point>} places
 * @param {number} known How many of the first sites have real positions. Those move only if they coincide.
 */
function separate(places, known) {
  const crowds = new Map();
  [...places].forEach(([site, place], nth) => {
    const [exact, near] = [1000, 2].map((grain) =>
      [grain, ...[place.x, place.y].map((v) => Math.round(v * grain))].join(),
    );
    const before = crowds.get(nth < known ? exact : near) ?? 0;
    if (before > 0) places.set(site, spiral(place, before + 1));
    for (const key of [exact, near]) crowds.set(key, (crowds.get(key) ?? 0) + 1);
  });
}
