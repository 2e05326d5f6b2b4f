// The slider and the play button, which choose the moment of a run that is shown.

import { button, html, set } from "#map/dom.js";
import { clock } from "#map/format.js";

/** @import { History } from "#page/history.js" */

/** How long a run takes to play, in milliseconds, and the longest that one moment is shown. */
const PLAYING_TIME = 24_000;
const LONGEST_STEP = 250;

export class Player {
  moment = 0;
  #history;
  #onMove;
  #slider;
  #button = button({ id: "play" }, () => this.#setPlaying(this.#timer === undefined), "Play");
  #time = html("b", { id: "time" });
  #event = html("span", { id: "event" });
  /** @type {number | undefined} */
  #timer;

  /**
   * @param {History} history
   * @param {() => void} onMove
   */
  constructor(history, onMove) {
    const { moments, ended, timeline } = history;
    this.#history = history;
    this.#onMove = onMove;
    this.#slider = html("input", {
      id: "slider",
      type: "range",
      max: moments.length - 1,
      "aria-label": "Time",
    });
    this.#slider.addEventListener("input", () => this.seek(this.#slider.valueAsNumber));
    const marks = timeline.events.map(([at, text]) =>
      html("i", { style: `left: ${(100 * at) / (ended || 1)}%`, title: `${clock(at, ended)}: ${text}` }),
    );
    this.element = html(
      "div",
      { class: "player" },
      this.#button,
      html("p", {}, this.#time, this.#event),
      html("div", { class: "track" }, this.#slider, html("div", { class: "marks" }, ...marks)),
    );
  }

  /**
   * Stops at a moment.
   * @param {number} moment
   */
  seek(moment) {
    this.#setPlaying(false);
    this.#move(moment);
  }

  /** @param {number} moment */
  #move(moment) {
    const { moments, ended, timeline } = this.#history;
    const time = clock(moments[moment], ended);
    this.moment = moment;
    this.#slider.valueAsNumber = moment;
    set(this.#slider, { "aria-valuetext": time });
    this.#time.textContent = time;
    const latest = timeline.events.findLast(([at]) => at <= moments[moment]);
    const known = timeline.events.length === timeline.total_events || latest !== timeline.events.at(-1);
    this.#event.textContent = latest && known ? `Last event: ${latest[1]} (${clock(latest[0], ended)})` : "";
    this.#onMove();
  }

  /** @param {boolean} playing */
  #setPlaying(playing) {
    const last = this.#history.moments.length - 1;
    window.clearInterval(this.#timer);
    this.#timer = undefined;
    this.#button.textContent = playing ? "Pause" : "Play";
    if (!playing) return;
    if (this.moment === last) this.#move(0);
    const step = () => {
      if (this.moment < last && this.element.isConnected) this.#move(this.moment + 1);
      else this.#setPlaying(false);
    };
    this.#timer = window.setInterval(step, Math.min(LONGEST_STEP, PLAYING_TIME / last));
  }
}
