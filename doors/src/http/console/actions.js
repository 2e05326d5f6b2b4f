// The line in which a view says what became of the user's last action.

import { html } from "#map/dom.js";
import { orProblem, Problem } from "#console/api.js";
import { TTL_MINUTES } from "#console/commands.js";
import { refreshNow } from "#console/parts.js";
import { patch } from "#console/patch.js";

/** @import { Scope } from "#console/commands.js" */

/** For how many milliseconds a result is shown. */
const SHOWN = 8000;

export class Actions {
  element = html("p", { class: "outcome", role: "status" });
  isBusy = false;
  #scope;
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #timer;

  /** @param {Scope} scope */
  constructor(scope) {
    this.#scope = scope;
  }

  /**
   * Carries out an action, unless another is under way.
   * @param {() => Promise<string>} work Returns the result, as a sentence.
   */
  async perform(work) {
    if (this.isBusy) return;
    const { site, isHere } = this.#scope;
    this.#say(isHere ? "Working…" : `Waiting for ${site}, for up to ${TTL_MINUTES} minutes…`);
    this.isBusy = true;
    refreshNow();
    const result = await orProblem(work());
    this.isBusy = false;
    this.#say(result);
    this.#timer = setTimeout(() => this.clear(), SHOWN);
  }

  /**
   * Saves a body as a file.
   * @param {string} id
   * @param {() => Promise<Blob>} fetchBody
   */
  download(id, fetchBody) {
    return this.perform(async () => {
      const url = URL.createObjectURL(new Blob([await fetchBody()], { type: "application/octet-stream" }));
      html("a", { href: url, download: `${id}.bin` }).click();
      setTimeout(() => URL.revokeObjectURL(url), SHOWN);
      return `The body of ${id} is saved.`;
    });
  }

  clear() {
    if (!this.isBusy) this.#say("");
  }

  /** @param {string | Problem} result */
  #say(result) {
    clearTimeout(this.#timer);
    this.element.classList.toggle("bad", result instanceof Problem);
    patch(this.element, result instanceof Problem ? result.message : result);
  }
}
