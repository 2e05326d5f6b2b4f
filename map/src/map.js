// Draws a mesh. Create a `MeshMap`, put its `element` in a page that has `map.css`, and call `show`.

import { button, fill, html, set, svg } from "#map/dom.js";
import { boxOf, distanceToSegment, neighboursOf } from "#map/graph.js";
import { graticule, placeLabels } from "#map/labels.js";
import { layOut } from "#map/layout.js";
import { CROWD } from "#map/shape.js";
import { placeTip } from "#map/tip.js";
import { Viewport } from "#map/viewport.js";

/** @import { Box, Mesh, Point } from "#map/graph.js" */

/** @typedef {{kind: "site" | "link", index: number}} Target */

/**
 * A site's health, if it is known. Sites with the first three marks are drawn larger, and labelled first.
 * @typedef {"bad" | "gone" | "warn" | "faint" | "good"} Mark
 */

/**
 * The state of the mesh at one moment. `backlog` and `load` are scaled to run from 0 to 1.
 * @typedef {object} State
 * @property {{off: boolean, backlog: number, badge: string, mark?: Mark}[]} sites
 * @property {{state: "up" | "brief" | "down" | "unknown", load: number}[]} links
 * @property {number} [holder] The site that has the traced message.
 */

/**
 * The path of a message.
 * @typedef {object} Trace
 * @property {{site: number, note: string}[]} stops Where labels compete, the earlier in this list wins.
 * @property {[from: number, to: number, ahead?: boolean][]} legs The hops. Those still ahead are dashed.
 */

/**
 * @typedef {object} Hooks
 * @property {(target: Target) => {title: string, facts: [string, string][]}} describe The tooltip's text.
 * @property {(target: Target | undefined) => void} onPick Called when the user's selection changes.
 */

/** In pixels: the radius of the largest backlog, and how near the pointer must be to pick a site or link. */
const LARGEST_BACKLOG = 24;
const REACH = 8;
/** In pixels: how far beside a link a message's path is drawn, and how far its holder's ring reaches beyond a site. */
const WAY_OFFSET = 7;
const HOLDER_RING = 8;
/** The size of the zoom buttons in the top right corner, with their margin. */
const CONTROLS = { width: 40, height: 104 };
/** How many of the most important labels may cover other sites. */
const FOREMOST = 3;
/** The urgency of each mark. A backlog adds at most 1. @type {Record<string, number | undefined>} */
const URGENCY = { bad: 4, gone: 3, warn: 2 };
/** The least radius in pixels of a site with an urgent mark, which must stand out among hundreds. */
const PRESSING = 5.5;
/**
 * With more sites than this in view, healthy leaves get no label, so that they do not hide sites in trouble.
 */
const CROWDED = 80;

export class MeshMap {
  #mesh;
  #hooks;
  #layout;
  #view;
  #neighbours;
  /** The sites in the order in which they get labels: the best connected first. */
  #ranking;
  #links;
  /** How boldly links are drawn: faintly where hundreds meet at one site. */
  #linkWeight;
  #backlogs;
  #sites;
  #graticule = svg("g", { class: "graticule" });
  #way = svg("g", { class: "way" });
  #labels = svg("g", { class: "labels" });
  #focus = svg("g", { class: "focus" });
  #tip = html("div", { class: "tip", role: "status", hidden: true });
  /** Where each site is on the screen. @type {Point[]} */
  #points = [];
  /** The box of each label, by the point of its site. @type {Map<Point, Box>} */
  #labelBoxes = new Map();
  #radius = 0;
  /** @type {State | undefined} */
  #state;
  /** @type {Trace | undefined} */
  #trace;
  /** @type {Target | undefined} */
  #hovered;
  /** @type {Target | undefined} */
  #picked;

  /**
   * @param {Mesh} mesh
   * @param {Hooks} hooks
   */
  constructor(mesh, hooks) {
    this.#mesh = mesh;
    this.#hooks = hooks;
    this.#layout = layOut(mesh);
    const neighbours = (this.#neighbours = neighboursOf(mesh));
    this.#ranking = [...mesh.sites.keys()].sort((a, b) => neighbours[b].length - neighbours[a].length);
    this.#linkWeight = Math.max(
      0.25,
      Math.min((100 / mesh.links.length) ** 0.2, 6 / Math.sqrt(neighbours[this.#ranking[0]]?.length ?? 1)),
    );
    this.#links = mesh.links.map(() => svg("line"));
    this.#backlogs = mesh.sites.map(() => svg("circle"));
    this.#sites = mesh.sites.map(() => svg("circle"));

    const canvas = svg(
      "svg",
      {
        tabindex: 0,
        role: "application",
        "aria-label": "Map. Arrows pan, plus and minus zoom, 0 shows all.",
      },
      this.#graticule,
      svg("g", { class: "links" }, ...this.#links),
      svg("g", { class: "backlogs" }, ...this.#backlogs),
      svg("g", { class: "sites" }, ...this.#sites),
      this.#way,
      this.#focus,
      this.#labels,
    );
    const view = new Viewport(canvas, boxOf(this.#layout.places), () => this.#drawPlaces());
    this.#view = view;
    this.#listen(canvas);
    const controls = html(
      "div",
      { class: "zoom" },
      button({ "aria-label": "Zoom in" }, () => view.zoomBy(1.6), "+"),
      button({ "aria-label": "Zoom out" }, () => view.zoomBy(1 / 1.6), "−"),
      button({ "aria-label": "Show the whole mesh" }, () => view.frame(), "⌂"),
    );
    this.element = html("div", { class: "mesh-map" }, canvas, controls, this.#tip);
  }

  /** @param {State} state */
  show(state) {
    this.#state = state;
    this.#drawState();
  }

  /**
   * Draws the path of a message and brings it into view, or clears the path.
   * @param {Trace | undefined} trace
   */
  trace(trace) {
    this.#trace = trace;
    this.element.classList.toggle("tracing", trace !== undefined);
    this.#frame(trace?.stops.map(({ site }) => site) ?? [...this.#mesh.sites.keys()]);
  }

  /**
   * Picks a site or a link as a click would, and brings it into view.
   * @param {Target | undefined} target
   */
  pick(target) {
    this.#pick(target);
    if (target?.kind === "site") this.#frame([target.index, ...this.#neighbours[target.index]]);
    else if (target) this.#frame(this.#sitesOf(target));
  }

  /** @param {Target | undefined} target */
  #pick(target) {
    this.#picked = target;
    this.#hooks.onPick(target);
    this.#drawFocus();
  }

  /** @param {number[]} sites */
  #frame(sites) {
    // Zoom in only as far as still shows about a dozen sites.
    const mostZoom = Math.max(1, Math.sqrt(this.#mesh.sites.length / 12));
    this.#view.frame(boxOf(sites.map((site) => this.#layout.places[site])), mostZoom);
  }

  /** @param {Target} target */
  #sitesOf({ kind, index }) {
    return kind === "site" ? [index] : this.#mesh.links[index].ends;
  }

  /** @param {SVGElement} canvas */
  #listen(canvas) {
    const hover = (/** @type {Target | undefined} */ target) => {
      this.#hovered = target;
      canvas.classList.toggle("pointing", target !== undefined);
      this.#drawFocus();
    };
    const under = (/** @type {MouseEvent} */ event) => this.#targetAt(this.#view.pointer(event));
    canvas.addEventListener("pointermove", (event) => hover(event.buttons ? undefined : under(event)));
    canvas.addEventListener("pointerleave", () => hover(undefined));
    canvas.addEventListener("click", (event) => {
      if (!this.#view.dragged) this.#pick(under(event));
    });
    canvas.addEventListener("keydown", (event) => {
      if (event.key === "Escape") this.#pick(undefined);
    });
  }

  /**
   * @param {Point} point
   * @returns {Target | undefined}
   */
  #targetAt(point) {
    const at = this.#points;
    const site = nearest(at.map(({ x, y }) => Math.hypot(x - point.x, y - point.y) - this.#radius));
    if (site !== undefined) return { kind: "site", index: site };
    const link = nearest(this.#mesh.links.map(({ ends: [a, b] }) => distanceToSegment(point, at[a], at[b])));
    return link === undefined ? undefined : { kind: "link", index: link };
  }

  /**
   * Draws everything that depends on the view. Sites keep their size on screen, so zooming separates them.
   */
  #drawPlaces() {
    const view = this.#view;
    const { places, degree, spacing } = this.#layout;
    const points = (this.#points = places.map((place) => view.toScreen(place)));
    this.#radius = Math.max(1.5, Math.min(6, 0.8 * Math.sqrt(spacing * view.scale) - 0.8));
    const linkWeight = Math.min(1, this.#linkWeight * view.zoom);
    this.element.style.setProperty("--link-weight", linkWeight.toFixed(2));

    this.#mesh.links.forEach(({ ends: [a, b] }, link) =>
      set(this.#links[link], between(points[a], points[b])),
    );
    points.forEach(({ x, y }, site) => {
      set(this.#sites[site], { cx: x, cy: y });
      set(this.#backlogs[site], { cx: x, cy: y });
    });
    fill(this.#graticule, degree ? graticule(degree, view) : []);
    fill(this.#way, [
      ...(this.#trace?.legs ?? []).flatMap(([from, to, ahead]) => arrow(points[from], points[to], ahead)),
      ...(this.#trace?.stops ?? []).map(({ site }) => ring(points[site], this.#radius + 1)),
    ]);
    this.#drawState();
  }

  #drawState() {
    if (!this.#state || this.#view.width === 0) return;
    const { sites, links } = this.#state;
    links.forEach(({ state, load }, link) => {
      set(this.#links[link], { class: load > 0 && state === "up" ? "up busy" : state });
      // A strict content security policy allows setting a property, but not the `style` attribute.
      this.#links[link].style.setProperty("--load", load > 0 ? Math.sqrt(load).toFixed(1) : "");
    });
    const largest = Math.min(LARGEST_BACKLOG, 4 * this.#radius);
    const radii = sites.map(({ backlog }) =>
      backlog > 0 ? 1.2 * this.#radius + largest * Math.sqrt(backlog) : 0,
    );
    const linked = new Set(
      this.#mesh.links.flatMap(({ ends }, link) => (links[link].state === "up" ? ends : [])),
    );
    sites.forEach(({ off, mark }, site) => {
      const r = URGENCY[mark ?? ""] ? Math.max(PRESSING, this.#radius + 1) : this.#radius;
      set(this.#sites[site], { class: mark ?? (off ? "off" : !linked.has(site) && "alone"), r });
      set(this.#backlogs[site], { r: radii[site].toFixed(1) });
      radii[site] = Math.max(radii[site], r + (this.#trace ? HOLDER_RING : 1));
    });
    this.#drawLabels(this.#state, radii);
    this.#drawFocus();
  }

  /**
   * @param {State} state
   * @param {number[]} radii The radius of everything that is drawn at each site.
   */
  #drawLabels({ sites }, radii) {
    const label = (/** @type {number} */ site, /** @type {string} */ detail) => ({
      at: this.#points[site],
      clearance: radii[site],
      neighbours: this.#neighbours[site].map((next) => this.#points[next]),
      text: this.#mesh.sites[site].label,
      detail,
    });
    const stops = this.#trace?.stops;
    const urgency = (/** @type {number} */ site) =>
      URGENCY[sites[site].mark ?? ""] ?? (sites[site].off ? 1 : sites[site].backlog);
    const urgent = this.#ranking.filter(urgency).sort((a, b) => urgency(b) - urgency(a));
    const foremost = new Set([
      ...this.#ranking.slice(0, 1),
      ...urgent.filter((site, nth) => nth < FOREMOST || urgency(site) > 1),
    ]);
    const { width, height } = this.#view;
    const inView = this.#points.filter(({ x, y }) => x >= 0 && y >= 0 && x <= width && y <= height).length;
    const others = this.#ranking.filter(
      (site) => inView <= CROWDED || !sites[site].mark || this.#neighbours[site].length > 1,
    );
    const labels = stops
      ? stops.map(({ site, note }, nth) => ({ ...label(site, note), strong: nth < FOREMOST }))
      : [...new Set([...foremost, ...urgent, ...others])].map((site) => ({
          ...label(site, sites[site].badge),
          strong:
            foremost.has(site) ||
            (inView > CROWDED && sites[site].mark !== undefined && this.#neighbours[site].length > CROWD),
          kind: sites[site].mark,
        }));
    const obstacles = this.#points.map(({ x, y }, site) => {
      const r = sites[site].backlog > 0 ? radii[site] : this.#radius;
      return { left: x - r, top: y - r, width: 2 * r, height: 2 * r };
    });
    const { elements, boxes } = placeLabels(labels, obstacles, this.#controls(), this.#view);
    this.#labelBoxes = boxes;
    fill(this.#labels, elements);
  }

  #controls() {
    return { left: this.#view.width - CONTROLS.width, top: 0, ...CONTROLS };
  }

  #drawFocus() {
    if (this.#view.width === 0) return;
    const pointsOf = (/** @type {Target} */ target) =>
      this.#sitesOf(target).map((site) => this.#points[site]);
    const outline = (/** @type {Target} */ target) => {
      const [a, b] = pointsOf(target);
      return b ? svg("line", between(a, b)) : ring(a, this.#radius + 4);
    };
    const holder = this.#state?.holder;
    fill(this.#focus, [
      ...[this.#picked, this.#hovered].map((target) => target && outline(target)),
      holder !== undefined && ring(this.#points[holder], this.#radius + 3, "holder"),
    ]);

    const target = this.#hovered ?? this.#picked;
    this.#tip.hidden = !target;
    if (!target) {
      this.element.style.marginBottom = "";
      return;
    }
    const { title, facts } = this.#hooks.describe(target);
    const rows = facts.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
    fill(this.#tip, [html("b", {}, title), html("dl", {}, ...rows)]);

    // A selection may last a long time, so its tooltip prefers a corner. On a small map, it may have to go below.
    const [ends, size] = [pointsOf(target), { width: this.#tip.offsetWidth, height: this.#tip.offsetHeight }];
    const others = [this.#controls(), ...ends.flatMap((end) => this.#labelBoxes.get(end) ?? [])];
    // Making room below may resize the map, so the box then stays there, or it could jump back and forth.
    const staysBelow = this.element.style.marginBottom !== "";
    const box = staysBelow
      ? undefined
      : placeTip(size, this.#view, ends, others, this.#hovered !== undefined);
    this.#tip.style.left = `${box?.left ?? 0}px`;
    this.#tip.style.top = box ? `${box.top}px` : "calc(100% + 6px)";
    this.element.style.marginBottom = box ? "" : `${size.height + 6}px`;
  }
}

/**
 * The index of the least distance, if that is within reach.
 * @param {number[]} distances
 */
function nearest(distances) {
  const best = distances.reduce((best, distance, index) => (distance < distances[best] ? index : best), 0);
  return distances[best] <= REACH ? best : undefined;
}

/** @type {(a: Point, b: Point) => Record<string, number>} */
const between = (a, b) => ({ x1: a.x, y1: a.y, x2: b.x, y2: b.y });

/** @type {(centre: Point, r: number, kind?: string) => SVGElement} */
const ring = ({ x, y }, r, kind) => svg("circle", { cx: x, cy: y, r, class: kind });

/**
 * An arrow that runs beside a link, on its right, so that it hides neither the link's state nor an arrow the other way.
 * @param {Point} start
 * @param {Point} end
 */
function arrow(start, end, ahead = false) {
  const [dx, dy] = [end.x - start.x, end.y - start.y];
  const aside = WAY_OFFSET / (Math.hypot(dx, dy) || 1);
  const [from, to] = [start, end].map(({ x, y }) => ({ x: x - aside * dy, y: y + aside * dx }));
  const turn = (Math.atan2(dy, dx) * 180) / Math.PI;
  const transform = `translate(${from.x + 0.6 * dx} ${from.y + 0.6 * dy}) rotate(${turn})`;
  return [
    svg("line", { ...between(from, to), class: ahead && "ahead" }),
    Math.hypot(dx, dy) > 24 && svg("path", { d: "M6 0L-5 4V-4Z", transform }),
  ];
}
