// Runs `waypost` commands at any site, through the API. The views of one site get all their data this way.

import { call, Problem } from "#console/api.js";

/**
 * The site that a view shows.
 * @typedef {object} Scope
 * @property {string} site
 * @property {boolean} isHere Whether this is the site that serves the console.
 * @property {AbortSignal} signal Aborted when the user leaves the view.
 */

/** @typedef {{id?: string, exit: number | null, output: string, encoding: string, error: string}} Result */

/** A command that has not reached its site after this long is dropped, since nobody waits for it any more. */
export const TTL_MINUTES = 5;

/** How long one request waits for another site. It is short, because a browser has few connections. */
const timeout = "2s";

/**
 * Runs a command, and throws a `Problem` unless it succeeds.
 * @param {Scope} scope
 * @param {string[]} words
 * @returns {Promise<Result>}
 */
export async function run({ site, signal }, words) {
  /** @type {Result} */
  let result = await call("POST", ["on", site], { timeout, ttl: `${TTL_MINUTES}m` }, words);
  while (result.exit === null && !signal.aborted)
    result = await call("GET", ["commands", result.id ?? ""], { timeout });
  if (result.exit !== 0) throw new Problem(200, result.error.trim().replace(/^error: /, ""));
  return result;
}

/** @type {(scope: Scope, words: string[]) => Promise<any>} */
export const json = async (scope, words) =>
  JSON.parse((await run(scope, withOption(words, "--json"))).output);

/** @type {(scope: Scope, words: string[]) => Promise<string>} */
export async function text(scope, words) {
  const result = await run(scope, words);
  return result.encoding === "utf8" ? result.output : new Blob([decoded(result)]).text();
}

/** @type {(scope: Scope, words: string[]) => Promise<Blob>} */
export const blob = async (scope, words) => new Blob([decoded(await run(scope, words))]);

/** @param {Result} result */
function decoded({ output, encoding }) {
  return encoding === "utf8" ? output : Uint8Array.from(atob(output), (octet) => octet.charCodeAt(0));
}

/**
 * Adds an option. Names come last, after `--`, so that none can be taken for an option.
 * @param {string[]} words
 * @param {string} option
 */
export function withOption(words, option) {
  return words.toSpliced(words.includes("--") ? words.indexOf("--") : words.length, 0, option);
}
