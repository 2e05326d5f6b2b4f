// The data embedded in the page. Times are in seconds from the start of a run; sites and links are indexes.

/**
 * @typedef {object} Report
 * @property {Run[]} runs
 * @property {number[][]} variants The indexes of the runs of each variant.
 * @property {Table} comparison A row for each variant.
 * @property {Mesh[]} meshes
 */

/**
 * @typedef {object} Run
 * @property {string} variant
 * @property {string} name
 * @property {string} seed
 * @property {Totals} totals
 * @property {Summary} summary
 * @property {[string, Summary][]} priorities The priorities in use, the most urgent first.
 * @property {Table} by_priority A row for each of those.
 * @property {string[]} violations
 * @property {Detail | null} detail
 */

/**
 * @typedef {object} Totals
 * @property {number} sites
 * @property {number} links
 * @property {number} ended_s
 * @property {number} link_bytes
 * @property {number} peak_backlog
 * @property {number} peak_bytes
 * @property {number} full_sites
 * @property {number | null} last_event_s
 * @property {number | null} catch_up_s
 * @property {number} violations
 */

/**
 * @typedef {object} Table
 * @property {string[]} headings
 * @property {{value: number | null, text: string, spread: string | null}[][]} rows
 */

/**
 * @typedef {object} Summary
 * @property {number} sent
 * @property {number} not_accepted
 * @property {number} delivered
 * @property {number} undelivered
 * @property {number} expired
 * @property {number} lost
 
 * @property {number | null} mean_delay_s
 * @property {number | null} p50_delay_s
 * @property {number | null} p99_delay_s
 * @property {number | null} mean_least_delay_s
 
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
 * @property {{messages: PackedJourney[], sentences: string[]}} journeys
 */

/** @typedef {[delay: number, messages: number][]} Curve */
/** @typedef {(number | null)[]} Series An entry of `-n` repeats the previous value `n` more times. */

/**
 * @typedef {object} Timeline
 * @property {number[]} moments
 * @property {number} total_moments
 * @property {[messages: number, at: number]} peak The most messages that waited in the whole mesh.
 * @property {SiteHistory[]} sites
 * @property {{states: Series, loads: Series[], bytes: number, up_ms: number, connections: number}[]} links
 * @property {[at: number, text: string][]} events
 * @property {number} total_events
 */

/**
 * @typedef {object} SiteHistory
 * @property {Series} backlog
 * @property {number} peak_backlog
 * @property {number} peak_backlog_at_s
 * @property {number} peak_bytes
 * @property {number} max_bytes
 * @property {number | null} full_at_s
 */

/** @typedef {[site: number, reached: number, waits: [time: number, sentence: number][]]} PackedStop */
/** @typedef {[number, number, number, string, number, number, string, number, number | null, PackedStop[]]} PackedJourney */
/** @typedef {{site: number, reached: number, waits: {time: number, why: string}[]}} Stop */

/**
 * @typedef {object} Journey
 * @property {number} number
 * @property {number} from
 * @property {number} to
 * @property {string} priority
 * @property {number} size
 * @property {number} sent
 * @property {string} fate
 * @property {number} ended When the message was delivered, expired or was lost, or else when the run ended.
 * @property {number | null} least_delay
 * @property {Stop[]} stops
 */

/** The names of the priorities, indexed by level. */
export const PRIORITIES = ["very-low", "low", "normal", "high", "very-high"];

/** @returns {Report} */
export function readReport() {
  return JSON.parse(document.getElementById("data")?.textContent ?? "");
}

/**
 * @param {Detail["journeys"]} journeys
 * @returns {Journey[]}
 */
export function unpackJourneys({ messages, sentences }) {
  return messages.map(([number, from, to, priority, size, sent, fate, ended, least_delay, packed]) => {
    const stops = packed.map(([site, reached, waits]) => {
      return { site, reached, waits: waits.map(([time, sentence]) => ({ time, why: sentences[sentence] })) };
    });
    return { number, from, to, priority, size, sent, fate, ended, least_delay, stops };
  });
}

/**
 * All the messages that applications submitted, whether or not an agent accepted them.
 * @param {Summary} summary
 */
export const submitted = ({ sent, not_accepted }) => sent + not_accepted;

/** @param {Run} run */
export const labelOf = ({ variant, seed }) => `${variant}, seed ${seed}`;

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
