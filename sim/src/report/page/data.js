// The data embedded in the page. Times are in seconds from the start of a run; sites and links are indexes.

/**
 * @typedef {object} Report
 * @property {Run[]} runs
 * @property {number} total_runs
 * @property {number} broken_runs
 * @property {Mesh[]} meshes
 */

/**
 * @typedef {object} Run
 * @property {string} label
 * @property {string} name
 * @property {string} seed
 * @property {number} ended
 * @property {number} sites
 * @property {number} links
 * @property {number} bytes
 * @property {number} not_accepted
 * @property {Summary} summary
 * @property {[string, Summary][]} priorities The priorities in use, the most urgent first.
 * @property {string[]} violations
 * @property {number} total_violations
 * @property {Detail | null} detail
 */

/**
 * @typedef {object} Summary
 * @property {number} sent
 * @property {number} delivered
 * @property {number} undelivered
 * @property {number} expired
 * @property {number} lost
 * @property {number} duplicated
 * @property {number} out_of_order
 * @property {number | null} mean_delay_s
 * @property {number | null} p50_delay_s
 * @property {number | null} p99_delay_s
 * @property {number | null} mean_least_delay_s
 * @property {number} replied
 * @property {number | null} mean_round_trip_s
 */

/**
 * @typedef {object} Mesh
 * @property {{name: string, label: string, position: [number, number] | null}[]} sites
 * @property {{ends: [number, number], line: [delay: number, rate: number] | null, timetabled: boolean}[]} links
 */

/**
 * @typedef {object} Detail
 * @property {number} mesh
 * @property {Timeline} timeline
 * @property {{all: Curve, least: Curve, priorities: Curve[]}} delays
 * @property {{slowest: Journey[], missing: Journey[], per_pair: number}} journeys
 */

/** @typedef {[delay: number, messages: number][]} Curve */
/** @typedef {(number | null)[]} Series An entry of `-n` repeats the previous value `n` more times. */

/**
 * @typedef {object} Timeline
 * @property {number[]} moments
 * @property {number} total_moments
 * @property {{backlog: Series, peak: number}[]} sites
 * @property {{states: Series, load: Series, bytes: number, up_ms: number, connections: number}[]} links
 * @property {[at: number, text: string][]} events
 * @property {number} total_events
 */

/**
 * @typedef {object} Journey
 * @property {number} from
 * @property {number} to
 * @property {string} priority
 * @property {number} size
 * @property {number} sent
 * @property {string} fate
 * @property {number | null} delay
 * @property {number | null} least_delay
 * @property {[site: number, at: number, wait: number][]} stops
 * @property {number} total_stops
 */

/** The names of the priorities, indexed by level. */
export const PRIORITIES = ["very-low", "low", "normal", "high", "very-high"];

/** @returns {Report} */
export function readReport() {
  return JSON.parse(document.getElementById("data")?.textContent ?? "");
}

/**
 * Expands a run-length encoded series into the value at each moment.
 * @param {Series} series
 */
export function expand(series) {
  /** @type {(number | null)[]} */
  const values = [];
  for (const entry of series) {
    if (entry !== null && entry < 0) values.push(...Array(-entry).fill(values.at(-1)));
    else values.push(entry);
  }
  return values;
}
