// The graph and geometry helpers that the layout and the map share.

/**
 * @typedef {object} Mesh
 * @property {{label: string, position: [longitude: number, latitude: number] | null}[]} sites
 * @property {{ends: [number, number]}[]} links
 */

/** @typedef {{x: number, y: number}} Point */
/** @typedef {{left: number, top: number, width: number, height: number}} Box */

/**
 * The neighbours of each site.
 * @param {Mesh} mesh
 */
export function neighboursOf({ sites, links }) {
  const neighbours = sites.map(() => /** @type {number[]} */ ([]));
  for (const [a, b] of links.map((link) => link.ends)) {
    neighbours[a].push(b);
    neighbours[b].push(a);
  }
  return neighbours;
}

/**
 * The sites of each connected component (a piece), largest first. Each is in breadth-first order.
 * @param {number[][]} neighbours
 */
export function piecesOf(neighbours) {
  const seen = new Set();
  const pieces = [];
  for (const start of neighbours.keys()) {
    if (seen.has(start)) continue;
    const piece = new Set([start]);
    for (const site of piece) {
      seen.add(site);
      for (const next of neighbours[site]) piece.add(next);
    }
    pieces.push([...piece]);
  }
  return pieces.sort((a, b) => b.length - a.length);
}

/**
 * @param {Iterable<Point>} points
 * @returns {Box}
 */
export function boxOf(points) {
  let [left, top, right, bottom] = [Infinity, Infinity, -Infinity, -Infinity];
  for (const { x, y } of points) {
    [left, right] = [Math.min(left, x), Math.max(right, x)];
    [top, bottom] = [Math.min(top, y), Math.max(bottom, y)];
  }
  if (left > right) return { left: 0, top: 0, width: 0, height: 0 };
  return { left, top, width: right - left, height: bottom - top };
}

/** @param {Point[]} points */
export function centreOf(points) {
  const mean = (/** @type {"x" | "y"} */ axis) =>
    points.reduce((sum, at) => sum + at[axis], 0) / points.length;
  return { x: mean("x"), y: mean("y") };
}

/**
 * @param {Point} centre
 * @param {number} radius
 * @param {number} angle
 */
export function polar({ x, y }, radius, angle) {
  return { x: x + radius * Math.cos(angle), y: y + radius * Math.sin(angle) };
}

/**
 * The nth place on a sunflower's spiral, which fills a disc evenly with about one unit between places.
 * @param {Point} centre
 * @param {number} nth
 */
export function spiral(centre, nth) {
  return polar(centre, 0.55 * Math.sqrt(nth), nth * Math.PI * (3 - Math.sqrt(5)));
}

/**
 * How far a point is from the segment between two others.
 * @param {Point} point
 * @param {Point} a
 * @param {Point} b
 */
export function distanceToSegment(point, a, b) {
  const [dx, dy] = [b.x - a.x, b.y - a.y];
  const along = ((point.x - a.x) * dx + (point.y - a.y) * dy) / (dx * dx + dy * dy) || 0;
  const share = Math.max(0, Math.min(1, along));
  return Math.hypot(a.x + share * dx - point.x, a.y + share * dy - point.y);
}
