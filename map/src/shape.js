// Lays out one connected piece of a mesh that has no positions. Each link is about one unit long.

import { centreOf, polar, spiral } from "#map/graph.js";

/** @import { Point } from "#map/graph.js" */

/** A site with this many leaves has a crowd: they are placed around it, apart from the main layout. */
export const CROWD = 8;
/** The largest crowd that is drawn as a ring. A larger one fills a disc. */
const RING = 36;
/** The longest chain of sites that is drawn straight. A longer one is folded into rows. */
const STRAIGHT = 10;
/** About how many pairs of sites pull on each other. It bounds the work for any size of mesh. */
const PAIRS = 200_000;
const ROUNDS = 30;
/** The most that a piece is stretched to keep its crowds apart. */
const STRETCH = 1.8;

/**
 * @param {number[]} piece
 * @param {number[][]} neighbours
 * @returns {Map<number, Point>}
 */
export function shapeOf(piece, neighbours) {
  const isLeaf = (/** @type {number} */ site) => neighbours[site].length === 1;
  const end = piece.find(isLeaf);
  if (end !== undefined && piece.every((site) => neighbours[site].length <= 2)) return fold(end, neighbours);

  const crowds = new Map(piece.map((site) => [site, neighbours[site].filter(isLeaf)]));
  for (const [site, leaves] of crowds) if (leaves.length < CROWD) crowds.delete(site);
  const core = piece.filter((site) => !(isLeaf(site) && crowds.has(neighbours[site][0])));
  const indexes = new Map(core.map((site, index) => [site, index]));
  const radii = core.map((site) => crowdRadius(crowds.get(site)?.length ?? 0));
  const points = relax(
    core.map((site) => neighbours[site].flatMap((next) => indexes.get(next) ?? [])),
    radii,
  );
  partCrowds(points, radii);
  layFlat(points);

  const places = new Map(core.map((site, index) => [site, points[index]]));
  core.forEach((hub, index) => {
    crowds.get(hub)?.forEach((leaf, nth, { length }) => {
      const angle = (2 * Math.PI * (nth + 0.5)) / length;
      const at = points[index];
      places.set(leaf, length <= RING ? polar(at, crowdRadius(length), angle) : spiral(at, nth + length / 8));
    });
  });
  return places;
}

/** @param {number} leaves */
function crowdRadius(leaves) {
  return 0.6 * Math.sqrt(leaves);
}

/**
 * Spreads the points if crowds would overlap, as they do when many hubs surround one centre.
 * @param {Point[]} points
 * @param {number[]} radii
 */
function partCrowds(points, radii) {
  const hubs = [...points.keys()].filter((index) => radii[index] > 0);
  let stretch = 1;
  for (const a of hubs) {
    for (const b of hubs.filter((b) => b > a)) {
      const apart = Math.hypot(points[a].x - points[b].x, points[a].y - points[b].y);
      stretch = Math.max(stretch, Math.min(STRETCH, (radii[a] + radii[b] + 0.5) / apart));
    }
  }
  for (const point of points) Object.assign(point, { x: point.x * stretch, y: point.y * stretch });
}

/**
 * Lays out a chain of sites, starting from one end, in rows that alternate in direction.
 * @param {number} end
 * @param {number[][]} neighbours
 */
function fold(end, neighbours) {
  const line = new Set([end]);
  for (const site of line) for (const next of neighbours[site]) line.add(next);
  const columns = line.size <= STRAIGHT ? line.size : Math.ceil(Math.sqrt(2 * line.size));
  return new Map(
    [...line].map((site, nth) => {
      const [y, x] = [Math.floor(nth / columns), nth % columns];
      return [site, { x: y % 2 === 0 ? x : columns - 1 - x, y }];
    }),
  );
}

/**
 * Places sites so that distances on the page match those along the links, by minimising stress with
 * stochastic
 * gradient descent.
 * @param {number[][]} neighbours
 * @param {number[]} radii The space that each site needs around it.
 */
function relax(neighbours, radii) {
  // A fixed seed, so that a mesh always looks the same.
  let seed = 1;
  const random = () => (seed = (seed * 48271) % 0x7fffffff) / 0x7fffffff;
  const points = neighbours.map(() => ({ x: random(), y: random() }));

  const pairs = distances(neighbours, radii);
  for (let last = pairs.length - 1; last > 0; last--) {
    const other = Math.floor(random() * (last + 1));
    [pairs[last], pairs[other]] = [pairs[other], pairs[last]];
  }
  const hottest = pairs.reduce((most, pair) => Math.max(most, pair.length), 1) ** 2;
  for (let round = 0; round < ROUNDS; round++) {
    const heat = hottest * (0.02 / hottest) ** (round / (ROUNDS - 1));
    for (const { a, b, length } of pairs) {
      const dx = points[a].x - points[b].x;
      const dy = points[a].y - points[b].y;
      const apart = Math.sqrt(dx * dx + dy * dy) || 1;
      const pull = (Math.min(1, heat / (length * length)) * (apart - length)) / (2 * apart);
      points[a].x -= pull * dx;
      points[a].y -= pull * dy;
      points[b].x += pull * dx;
      points[b].y += pull * dy;
    }
  }
  return points;
}

/**
 * How far apart pairs of sites should be: all pairs in a small mesh; in a large one, the ends of each link
 * and the pairs that include one of a few evenly chosen sites.
 * @param {number[][]} neighbours
 * @param {number[]} radii
 */
function distances(neighbours, radii) {
  const stride = Math.ceil(neighbours.length ** 2 / PAIRS);
  /** @type {(a: number, b: number) => number} */
  const span = (a, b) => 1 + radii[a] + radii[b];
  const pairs = [];
  for (const a of neighbours.keys()) {
    if (a % stride !== 0) {
      for (const b of neighbours[a]) if (a < b) pairs.push({ a, b, length: span(a, b) });
      continue;
    }
    const reached = new Map([[a, 0]]);
    for (const [b, length] of reached) {
      if (a !== b) pairs.push({ a, b, length });
      for (const next of neighbours[b]) if (!reached.has(next)) reached.set(next, length + span(b, next));
    }
  }
  return pairs;
}

/**
 * Turns the points so that their longest axis runs across the page.
 * @param {Point[]} points
 */
function layFlat(points) {
  const centre = centreOf(points);
  let [skew, stretch] = [0, 0];
  for (const point of points) {
    const [x, y] = [point.x - centre.x, point.y - centre.y];
    skew += 2 * x * y;
    stretch += x * x - y * y;
  }
  const tilt = Math.atan2(skew, stretch) / 2;
  for (const point of points) {
    Object.assign(point, polar(centre, Math.hypot(point.x, point.y), Math.atan2(point.y, point.x) - tilt));
  }
}
