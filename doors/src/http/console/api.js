// The console's client for the HTTP API, and the types of its responses. The token is sent only in a header.

/**
 * @typedef {"critical" | "unreachable" | "warning" | "cut-off" | "away" | "unknown" | "ok"} Condition
 * @typedef {{severity: "critical" | "warning", kind: string, problem: string, remedy: string}} Finding
 */

/**
 * @typedef {object} Health
 * @property {string} version
 * @property {number} uptime_ms
 * @property {number} outbox
 * @property {number} in_transit
 * @property {number} arriving
 * @property {number} ready
 * @property {number} dead
 * @property {number} stored_bytes
 * @property {number} max_bytes
 * @property {Finding[]} findings
 * @property {number} more_findings
 */

/**
 * @typedef {object} Site
 * @property {string} site
 * @property {boolean} leaf
 * @property {Condition} condition
 * @property {string | null} why
 * @property {boolean} metered
 * @property {Health | null} health
 * @property {number | null} age_s
 * @property {{sent: number, delivered: number, acknowledged: number, over_s: number} | null} rates
 */

/**
 * @typedef {object} Link
 * @property {[string, string]} ends
 * @property {"up" | "down" | "closed" | "unknown"} state
 * @property {number | null} down_s
 * @property {number | null} bytes_per_s
 */

/** @typedef {{site: string, asking: number, sites: Site[], links: Link[]}} Fleet */

/**
 * @typedef {{name: string, lag: number, leased: number, missed: number}} Group
 * @typedef {{first: number, next: number, bytes: number, groups: Group[]}} Stream
 * @typedef {Record<"ready" | "leased" | "delayed" | "consumers" | "unread_s", number>} QueueFigures
 * @typedef {{name: string, full: boolean, stream: Stream | null} & QueueFigures} Queue
 * @typedef {Record<"on_time" | "late" | "overdue" | "degraded" | "refused" | "benefit", number>} Results
 * @typedef {{name: string} & Results} Contract
 * @typedef {{site: string, dead: number, queues: object[], contracts: Contract[]}} Status
 * @typedef {{site: string, state: "applied" | "pending" | "refused" | "rolled-back", why: string | null}} PartState
 * @typedef {{id: string, to: string, size: number, failure: string, cause: string, dead_for_s: number}} DeadLetter
 */

/**
 * @typedef {object} Member
 * @property {string} site
 * @property {string | null} role
 * @property {boolean} admin
 * @property {"invited" | "joined" | "revoked"} state
 * @property {string | null} version
 * @property {number | null} last_heard_s
 */

/**
 * @typedef {object} Message
 * @property {string} id
 * @property {string} from
 * @property {string} priority
 * @property {Record<string, string>} headers
 * @property {"utf8" | "base64"} encoding
 * @property {string} [body] Absent if the body is large. A peek gives only its start.
 * @property {number} size
 * @property {string} [sent]
 * @property {string} [topic]
 * @property {string} [order_key]
 * @property {number} [offset]
 * @property {boolean} [expects_reply]
 */

/**
 * @typedef {object} Trace
 * @property {string} state
 * @property {string} at
 * @property {number | null} waiting_s
 * @property {string} why
 * @property {string[]} way
 * @property {{size: number, sent: number, arrived: number | null}} [progress]
 * @property {(Trace & {site: string, queue: string})[]} [copies] One for each queue, if there are several.
 */

/** The token's key in session storage, which lasts as long as the tab. */
const KEY = "waypost-token";

/** The timeout of a request in milliseconds, which is longer than a command may run. */
const TIMEOUT = 70_000;

/** An error response. A status of 0 means that there was no response at all. */
export class Problem extends Error {
  /**
   * @param {number} status
   * @param {string} detail
   */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const token = {
  exists: () => sessionStorage.getItem(KEY) !== null,
  keep: (/** @type {string} */ text) => sessionStorage.setItem(KEY, text),
  forget: () => sessionStorage.removeItem(KEY),
};

const noAnswer = () => Promise.reject(new Problem(0, "The agent does not answer."));

/**
 * Makes a request, and throws a `Problem` unless it succeeds.
 * @param {"GET" | "POST"} method
 * @param {string[]} path
 * @param {Record<string, string>} query
 * @param {RequestInit} more
 */
export async function request(method, path, query, more = {}) {
  const url = new URL(["v1", ...path].map(encodeURIComponent).join("/"), document.baseURI);
  url.search = new URLSearchParams(query).toString();
  const headers = { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` };
  const response = await fetch(url, { method, headers, ...more }).catch(noAnswer);
  if (response.ok) return response;
  const { detail } = await response.json().catch(noAnswer);
  throw new Problem(response.status, String(detail ?? response.statusText));
}

/**
 * As `request`, for JSON.
 * @param {"GET" | "POST"} method
 * @param {string[]} path
 * @param {Record<string, string>} query
 * @param {unknown} [body]
 * @returns {Promise<any>}
 */
export async function call(method, path, query = {}, body) {
  const more = { body: JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT) };
  return (await request(method, path, query, more)).json().catch(noAnswer);
}

/**
 * Returns a request's problem instead of throwing it, so that it can be shown in place of the answer.
 * @template T
 * @param {Promise<T>} answer
 * @returns {Promise<T | Problem>}
 */
export function orProblem(answer) {
  return answer.catch((error) => (error instanceof Problem ? error : Promise.reject(error)));
}
