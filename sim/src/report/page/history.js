// A run's timeline, unpacked: the state of the mesh at each moment, and the details of each site and link.

import { expand } from "#page/data.js";
import { bytes, clock, count, counted, duration, percent, rate } from "#map/format.js";

/** @import { State, Target } from "#map/map.js" */
/** @import { Mesh, Timeline } from "#page/data.js" */

/** The smallest backlog that may be drawn at full size, so that one message never looks like a crisis. */
const MANY = 20;

const LINK_STATES = /** @type {const} */ (["down", "brief", "up"]);
const LINK_WORDS = { down: "down", brief: "down, but up since the last step", up: "up" };

/** @param {(number | null)[]} values */
export const largest = (values) =>
  values.reduce((/** @type {number} */ most, value) => Math.max(most, value ?? 0), 0);

export class History {
  /**
   * @param {Mesh} mesh
   * @param {Timeline} timeline
   * @param {number} ended
   */
  constructor(mesh, timeline, ended) {
    const { moments } = timeline;
    this.mesh = mesh;
    this.timeline = timeline;
    this.ended = ended;
    this.moments = moments;
    /** The backlog of each site at each moment. */
    this.backlogs = timeline.sites.map((site) => expand(site.backlog));
    this.states = timeline.links.map((link) => expand(link.states).map((state) => LINK_STATES[state ?? 0]));
    /** The load of each link in each direction at each moment, in bits a second. */
    this.directedLoads = timeline.links.map(({ loads }) =>
      loads.map((series) =>
        expand(series).map((load, nth) => {
          const step = moments[nth] - moments[nth - 1];
          return step > 0 ? (8 * (load ?? 0)) / step : 0;
        }),
      ),
    );
    /** The same for both directions together. */
    this.loads = this.directedLoads.map((directions) => this.total(directions));
    this.largestBacklog = Math.max(MANY, largest(this.backlogs.map(largest)));
    this.largestLoad = largest(this.loads.map(largest));
  }

  /**
   * The sum of some series at each moment.
   * @param {(number | null)[][]} series
   */
  total(series) {
    return this.moments.map((_, moment) => series.reduce((sum, values) => sum + (values[moment] ?? 0), 0));
  }

  /**
   * The first moment that is not before a time.
   * @param {number} time
   */
  momentAt(time) {
    const moment = this.moments.findIndex((at) => at >= time);
    return moment < 0 ? this.moments.length - 1 : moment;
  }

  /**
   * @param {number} moment
   * @returns {State}
   */
  stateAt(moment) {
    return {
      sites: this.backlogs.map(({ [moment]: backlog }) => ({
        off: backlog === null,
        backlog: backlog ? backlog / this.largestBacklog : 0,
        badge: backlog === null ? "off" : backlog > 0 ? count(backlog) : "",
      })),
      links: this.states.map(({ [moment]: state }, link) => ({
        state,
        load: this.loads[link][moment] / this.largestLoad || 0,
      })),
    };
  }

  /** @param {Target} target */
  name({ kind, index }) {
    const sites = kind === "site" ? [index] : this.mesh.links[index].ends;
    return sites.map((site) => this.mesh.sites[site].label).join(" – ");
  }

  /**
   * The share of the run for which a link had a connection.
   * @param {number} link
   */
  availability(link) {
    const whole = Math.floor(this.ended * 1000);
    return percent(Math.min(whole, this.timeline.links[link].up_ms), whole);
  }

  /**
   * @param {Target} target
   * @param {number} moment
   */
  describe(target, moment) {
    const { kind, index } = target;
    const facts = kind === "site" ? this.#siteFacts(index, moment) : this.#linkFacts(index, moment);
    return { title: this.name(target), facts: facts.filter(([, value]) => value) };
  }

  /** @type {(site: number, moment: number) => [string, string][]} */
  #siteFacts(site, moment) {
    const { name, label, position } = this.mesh.sites[site];
    const backlog = this.backlogs[site][moment];
    const links = this.states.filter((_, link) => this.mesh.links[link].ends.includes(site));
    const { peak_backlog, peak_bytes, max_bytes, full_at_s } = this.timeline.sites[site];
    const guessed = !position && this.mesh.sites.some((other) => other.position);
    return [
      ["Site", name === label ? "" : name],
      ["Now", backlog === null ? "off" : `${counted(backlog, "message")} waiting`],
      [
        "Links up",
        `${count(links.filter((states) => states[moment] === "up").length)} of ${count(links.length)}`,
      ],
      ["Peak backlog", count(peak_backlog)],
      ["Peak bytes", `${bytes(peak_bytes)} of ${bytes(max_bytes)}`],
      ["Out of room", full_at_s === null ? "" : `first at ${clock(full_at_s, this.ended)}`],
      ["Position", guessed ? "not given" : ""],
    ];
  }

  /** @type {(link: number, moment: number) => [string, string][]} */
  #linkFacts(link, moment) {
    const { ends, line, timetabled } = this.mesh.links[link];
    const whole = this.timeline.links[link];
    /** @type {(side: number) => [string, string]} */
    const direction = (side) => {
      const load = this.directedLoads[link][side][moment];
      // Bytes are counted whole, which over a very short step can come to a little more than the rate.
      const use =
        line && load > 0 ? `, ${percent(Math.min(load, 8 * line[1]), 8 * line[1])} of its rate` : "";
      return [
        side === 0 ? "Load" : "Load back",
        `${rate(load)} to ${this.mesh.sites[ends[1 - side]].label}${use}`,
      ];
    };
    return [
      ["Now", LINK_WORDS[this.states[link][moment]]],
      direction(0),
      direction(1),
      ["Line", line ? `${rate(8 * line[1])}, ${duration(line[0])}` : ""],
      ["Opens", timetabled ? "by timetable" : ""],
      ["Up", `${this.availability(link)} of the run, in ${counted(whole.connections, "connection")}`],
      ["Carried", bytes(whole.bytes)],
    ];
  }
}
