// The map in the fleet view: converts the fleet's health and a message's trace into what `MeshMap` draws.

import { fill, html } from "#map/dom.js";
import { count, rate } from "#map/format.js";
import { MeshMap } from "#map/map.js";
import { perSecond, roughly } from "#console/parts.js";
import { CONDITIONS, heard, waiting } from "#console/site.js";

/** @import { Target } from "#map/map.js" */
/** @import { Fleet, Link, Site, Trace } from "#console/api.js" */

/** Backlogs and loads are scaled to the largest, but at least to these, so that small ones look small. */
const LEAST_BACKLOG = 200;
const LEAST_LOAD = 20_000;

/** A larger mesh is drawn without its leaves, apart from the worst few. */
const MOST_SITES = 1000;
const WORST_LEAVES = 200;

/** @type {Record<Link["state"], string>} */
const LINK_STATES = { up: "up", down: "down", closed: "outside its timetable", unknown: "unknown" };

export class Drawing {
  element = html("div", { class: "drawing" });
  note = html("p", { class: "legend", hidden: true });
  #onPick;
  /** @type {MeshMap | undefined} */
  #map;
  /** The sites and links for which the map was last laid out. */
  #shape = "";
  /** The sites in order of name, so that each keeps its place whatever its condition. @type {Site[]} */
  #sites = [];
  /** @type {Link[]} */
  #links = [];
  /** @type {string | undefined} */
  #picked;
  /** @type {Trace | undefined} */
  #trace;
  #isPicking = false;

  /** @param {(site: string | undefined) => void} onPick Called with the site that the user picked, if any. */
  constructor(onPick) {
    this.#onPick = onPick;
  }

  /**
   * @param {Fleet} fleet
   * @param {string | undefined} picked
   * @param {Trace | undefined} trace
   */
  show(fleet, picked, trace) {
    const drawn = worthDrawing(fleet, [fleet.site, picked, trace?.at, ...(trace?.way ?? [])]);
    this.note.hidden = drawn.length === fleet.sites.length;
    this.note.textContent = `${count(fleet.sites.length - drawn.length)} outlying sites are not drawn. The list has them all.`;
    const sites = (this.#sites = drawn.toSorted((a, b) => (a.site < b.site ? -1 : 1)));
    const indexes = new Map(sites.map(({ site }, index) => [site, index]));
    const links = (this.#links = fleet.links.filter(({ ends }) => ends.every((end) => indexes.has(end))));
    const map = this.#layOut(indexes);

    const most = sites.reduce((most, site) => Math.max(most, waiting(site)), LEAST_BACKLOG);
    const busiest = links.reduce((most, link) => Math.max(most, link.bytes_per_s ?? 0), LEAST_LOAD);
    map.show({
      sites: sites.map((site) => ({
        off: false,
        backlog: waiting(site) / most,
        badge: waiting(site) > 0 ? count(waiting(site)) : "",
        mark: CONDITIONS[site.condition].mark,
      })),
      links: links.map(({ state, bytes_per_s }) => ({
        state: state === "closed" ? "unknown" : state,
        load: (bytes_per_s ?? 0) / busiest,
      })),
      holder: trace && indexes.get(trace.at),
    });

    if (trace !== this.#trace) map.trace(trace && pathOf(trace, indexes));
    if (picked !== this.#picked) {
      const index = picked === undefined ? undefined : indexes.get(picked);
      this.#isPicking = true;
      map.pick(index === undefined ? undefined : { kind: "site", index });
      this.#isPicking = false;
    }
    [this.#trace, this.#picked] = [trace, picked];
  }

  /** @param {Map<string, number>} indexes */
  #layOut(indexes) {
    const ends = this.#links.map(
      ({ ends }) => /** @type {[number, number]} */ (ends.map((end) => indexes.get(end))),
    );
    const shape = JSON.stringify([[...indexes.keys()], ends]);
    if (this.#map && shape === this.#shape) return this.#map;
    const mesh = {
      sites: this.#sites.map(({ site }) => ({ label: site, position: null })),
      links: ends.map((ends) => ({ ends })),
    };
    this.#map = new MeshMap(mesh, {
      describe: (target) => this.#describe(target),
      onPick: (target) => {
        if (this.#isPicking) return;
        this.#picked = target?.kind === "site" ? this.#sites[target.index].site : undefined;
        this.#onPick(this.#picked);
      },
    });
    [this.#shape, this.#picked, this.#trace] = [shape, undefined, undefined];
    fill(this.element, [this.#map.element]);
    return this.#map;
  }

  /**
   * @param {Target} target
   * @returns {{title: string, facts: [string, string][]}}
   */
  #describe({ kind, index }) {
    /** @type {[string, string | false | null][]} */
    let facts;
    let title;
    if (kind === "link") {
      const { ends, state, down_s, bytes_per_s } = this.#links[index];
      title = ends.join(" – ");
      facts = [
        ["Link", LINK_STATES[state] + (down_s === null ? "" : ` for ${roughly(down_s)}`)],
        ["Messages", bytes_per_s !== null && rate(8 * bytes_per_s)],
      ];
    } else {
      const site = this.#sites[index];
      title = site.site;
      facts = [
        ["Condition", CONDITIONS[site.condition].name],
        ["Heard", heard(site)],
        ["Waiting", site.health && count(waiting(site))],
        ["Sending", site.rates && perSecond(site.rates.sent)],
      ];
    }
    return { title, facts: facts.flatMap(([name, value]) => (value ? [[name, value]] : [])) };
  }
}

/**
 * The sites to draw. Thousands of leaves would hide each other, and take seconds to draw.
 * @param {Fleet} fleet
 * @param {(string | undefined)[]} wanted The sites that are drawn in any case.
 */
function worthDrawing({ sites, links }, wanted) {
  if (sites.length <= MOST_SITES) return sites;
  const degrees = new Map();
  for (const end of links.flatMap(({ ends }) => ends)) degrees.set(end, (degrees.get(end) ?? 0) + 1);
  // The agent lists the worst first.
  const worst = sites
    .slice(0, WORST_LEAVES)
    .filter(({ condition }) => ["critical", "unreachable", "warning"].includes(condition));
  const hubs = sites.filter(({ site }) => degrees.get(site) > 1);
  const busiest = hubs
    .sort((a, b) => degrees.get(b.site) - degrees.get(a.site))
    .slice(0, MOST_SITES - WORST_LEAVES);
  const kept = new Set([...wanted, ...[...worst, ...busiest].map(({ site }) => site)]);
  return sites.filter(({ site }) => kept.has(site));
}

/**
 * The paths of a message and all its copies. Sites that are not on the map are left out.
 * @param {Trace} trace
 * @param {Map<string, number>} indexes
 */
function pathOf(trace, indexes) {
  const copies = trace.copies ?? [trace];
  const ways = copies.map(({ way }) => way.flatMap((site) => indexes.get(site) ?? []));
  const legs = ways.flatMap((way, copy) => {
    const { at, state } = copies[copy];
    const reached = state === "replied" ? way.length : way.indexOf(indexes.get(at) ?? -1);
    return way
      .slice(1)
      .map((to, nth) => /** @type {[number, number, boolean]} */ ([way[nth], to, nth >= reached]));
  });
  const notes = new Map(copies.map(({ at, state }) => [indexes.get(at), state.replace("-", " ")]));
  const stops = new Set([...notes.keys(), ...ways.flat()].filter((site) => site !== undefined));
  return {
    stops: [...stops].map((site) => ({ site, note: notes.get(site) ?? "" })),
    legs: [...new Map(legs.map((leg) => [leg.join(), leg])).values()],
  };
}

export function legend() {
  const key = (/** @type {string[]} */ ...[kind, text]) => html("span", {}, html("i", { class: kind }), text);
  return html(
    "p",
    { class: "legend" },
    key("line", "up"),
    key("line busy", "carrying traffic"),
    key("line down", "down"),
    key("line unknown", "closed or unknown"),
    key("halo", "messages waiting"),
  );
}
