// An answer that a view shows, with its age. This is the one place that decides when to ask again, so that no
// view can show an old answer as current.

import { html } from "#map/dom.js";
import { orProblem, Problem } from "#console/api.js";
import { action, empty, refreshNow, roughly } from "#console/parts.js";

/** @import { Child } from "#map/dom.js" */
/** @import { Scope } from "#console/commands.js" */

/** The least milliseconds between two readings: when the answer is known to have changed, and otherwise. */
const AFTER_CHANGE = 500;
const ROUTINE = 3000;

/** A reading is repeated only after this many times as long as it took, so a long list cannot hog the agent. */
const REST = 5;

/** An answer from this site gets a note of its age once it is this many milliseconds old. */
const OLD = 10_000;

/**
 * This site is asked again by itself. Another site is asked only when the user wants it, since that uses links.
 * @template T
 */
export class Reading {
  #scope;
  /** @type {string | undefined} */
  #question;
  /** @type {{answer: T | Problem, version: unknown, began: number, ended: number} | undefined} */
  #last;
  /** @type {AbortController | undefined} */
  #asking;
  #isWanted = false;
  /** @type {unknown} */
  #version;

  /** @param {Scope} scope */
  constructor(scope) {
    this.#scope = scope;
  }

  /**
   * Asks if that is due, and returns the latest answer to this question.
   * @param {string} question
   * @param {(scope: Scope) => Promise<T>} ask
   * @param {unknown} [version] Any value that changes when the answer does.
   */
  of(question, ask, version) {
    if (question !== this.#question) {
      this.again();
      [this.#question, this.#last] = [question, undefined];
    }
    this.#version = version;
    if (this.#isWanted || (!this.#asking && this.#isDue())) this.#start(ask);
    return this.#last?.answer;
  }

  /** Has the next refresh ask again. An answer that is on its way may be too old, so it is dropped. */
  again() {
    this.#asking?.abort();
    [this.#asking, this.#isWanted] = [undefined, true];
  }

  /** Whether the answer is known to be out of date. */
  get isOutdated() {
    return this.#last?.version !== this.#version;
  }

  #isDue() {
    if (!this.#last || !this.#scope.isHere) return false;
    const { began, ended } = this.#last;
    const pause = Math.max(this.isOutdated ? AFTER_CHANGE : ROUTINE, REST * (ended - began));
    return performance.now() - ended >= pause;
  }

  /** @param {(scope: Scope) => Promise<T>} ask */
  async #start(ask) {
    const [asking, version, began] = [new AbortController(), this.#version, performance.now()];
    [this.#asking, this.#isWanted] = [asking, false];
    const signal = AbortSignal.any([asking.signal, this.#scope.signal]);
    const answer = await orProblem(ask({ ...this.#scope, signal }));
    if (signal.aborted) return;
    [this.#asking, this.#last] = [undefined, { answer, version, began, ended: performance.now() }];
    refreshNow();
  }

  /**
   * The answer as `draw` shows it, under a note of its age. Until there is one, this says why not.
   * @param {string} failure The heading of an error.
   * @param {(answer: T) => Child[]} draw
   * @returns {Child[]}
   */
  show(failure, draw) {
    const { site, isHere } = this.#scope;
    if (!this.#last) return [empty(isHere ? "Looking…" : `Waiting for ${site} to answer…`)];
    const { answer, began } = this.#last;
    const age = performance.now() - began;
    const note =
      (!isHere || age > OLD) &&
      html(
        "p",
        { class: "age", "data-key": "age" },
        `As of ${roughly(age / 1000)} ago. `,
        this.#asking ? `Asking ${site} again…` : action("again", "Ask again"),
      );
    return [note, ...(answer instanceof Problem ? [empty(failure, answer.message)] : draw(answer))];
  }
}
