// A line chart that fits its width, with a cursor.

import { fill, html, set, svg } from "#map/dom.js";
import { DAY, HOUR, MINUTE, duration } from "#map/format.js";

/**
 * @typedef {object} Axis
 * @property {(value: number) => number} share Where a value falls, from 0 to 1.
 * @property {(share: number) => number} value The inverse of `share`.
 * @property {(most: number) => number[]} ticks
 * @property {(value: number) => string} spell
 */

/**
 * @typedef {object} Line
 * @property {[x: number, y: number][]} points
 * @property {string} colour The name of a colour in the palette.
 * @property {"area" | "dashed" | "thin"} [style]
 */

/** The margins in pixels. The slider has the same inset, so that its thumb lines up with the charts' cursors. */
const [LEFT, RIGHT, TOP, BOTTOM] = [72, 16, 8, 20];

const ROUND = Array.from({ length: 20 }, (_, power) =>
  [1, 2, 5].map((digit) => digit * 10 ** (power - 4)),
).flat();
const ROUND_TIMES = [
  ...ROUND.filter((seconds) => seconds <= 10),
  30,
  ...[1, 2, 5, 10, 30].map((minutes) => minutes * MINUTE),
  ...[1, 2, 6, 12].map((hours) => hours * HOUR),
  ...ROUND.filter((days) => days >= 1).map((days) => days * DAY),
];

/**
 * A linear axis from zero.
 * @param {number} top
 * @param {(value: number) => string} spell
 * @param {number[]} steps The steps between ticks to choose from, in order.
 * @returns {Axis}
 */
export function linear(top, spell, steps = ROUND.filter((step) => step >= 1)) {
  top ||= 1;
  return {
    share: (value) => value / top,
    value: (share) => share * top,
    spell,
    ticks(most) {
      const step = steps.find((step) => top / step <= most) ?? top;
      return Array.from({ length: Math.floor(top / step + 1e-9) + 1 }, (_, nth) => nth * step);
    },
  };
}

/** @param {number} top In seconds. */
export const linearTime = (top) => linear(top, wholeUnits, ROUND_TIMES);

/**
 * Formats a tick in the largest unit that divides it: "70 s", not "1.17 min".
 * @param {number} seconds
 */
function wholeUnits(seconds) {
  const units = Object.entries({ d: DAY, h: HOUR, min: MINUTE, s: 1 });
  const unit = units.find(([, length]) => seconds > 0 && seconds % length === 0);
  return unit ? `${seconds / unit[1]} ${unit[0]}` : duration(seconds);
}

/**
 * A logarithmic axis of times. Values below its minimum are drawn at the minimum.
 * @param {number} bottom
 * @param {number} top
 * @returns {Axis}
 */
export function logarithmicTime(bottom, top) {
  const marks = [0.001, 0.01, 0.1, 1, 10, MINUTE, 10 * MINUTE, HOUR, 6 * HOUR, DAY, 10 * DAY, 100 * DAY];
  const span = Math.log(top / bottom);
  return {
    share: (value) => Math.log(Math.max(value, bottom) / bottom) / span,
    value: (share) => bottom * Math.exp(share * span),
    spell: duration,
    ticks(most) {
      const within = marks.filter((mark) => mark >= bottom && mark <= top);
      return within.filter((_, nth) => nth % Math.ceil(within.length / most) === 0);
    },
  };
}

export class Chart {
  /** @type {{x: Axis, y: Axis, lines: Line[]} | undefined} */
  #plot;
  /** @type {number | undefined} */
  #cursorAt;
  #cursor = svg("line", { class: "cursor", y1: TOP });
  #width = 0;
  #height = 0;

  /**
   * @param {string} description
   * @param {(x: number, event: PointerEvent) => void} onPoint
   */
  constructor(description, onPoint) {
    this.element = svg("svg", { class: "chart", role: "img", "aria-label": description });
    new ResizeObserver(([{ contentRect }]) => {
      [this.#width, this.#height] = [contentRect.width - LEFT - RIGHT, contentRect.height - TOP - BOTTOM];
      this.#draw();
    }).observe(this.element);
    const point = (/** @type {PointerEvent} */ event) => {
      const share = (event.clientX - this.element.getBoundingClientRect().left - LEFT) / this.#width;
      if (this.#plot) onPoint(this.#plot.x.value(Math.max(0, Math.min(1, share))), event);
    };
    this.element.addEventListener("pointerdown", point);
    this.element.addEventListener("pointermove", point);
  }

  /** @type {(x: Axis, y: Axis, lines: Line[]) => void} */
  plot(x, y, lines) {
    this.#plot = { x, y, lines };
    this.#draw();
  }

  /** @param {number | undefined} x */
  moveCursor(x) {
    this.#cursorAt = x;
    const at = x !== undefined && this.#plot ? LEFT + this.#plot.x.share(x) * this.#width : -1;
    set(this.#cursor, { x1: at, x2: at, y2: TOP + this.#height });
  }

  #draw() {
    if (!this.#plot || this.#width <= 0) return;
    const { x, y, lines } = this.#plot;
    const across = (/** @type {number} */ value) => LEFT + x.share(value) * this.#width;
    const up = (/** @type {number} */ value) => TOP + (1 - y.share(value)) * this.#height;
    const floor = TOP + this.#height;
    const draw = (/** @type {Line} */ { points, colour, style }) => {
      if (points.length === 0) return [];
      const d = `M${points.map(([x, y]) => `${across(x).toFixed(1)} ${up(y).toFixed(1)}`).join("L")}`;
      const paint = `--colour: var(--${colour})`;
      return [
        style === "area" && svg("path", { class: "fill", style: paint, d: `${d}V${floor}H${LEFT}Z` }),
        svg("path", { class: `line ${style ?? ""}`, style: paint, d }),
      ];
    };
    fill(this.element, [
      ...y
        .ticks(Math.max(3, this.#height / 36))
        .flatMap((tick) => [
          svg("path", { class: "grid", d: `M${LEFT} ${up(tick)}h${this.#width}` }),
          svg("text", { x: LEFT - 8, y: up(tick) + 4, "text-anchor": "end" }, tick ? y.spell(tick) : "0"),
        ]),
      ...x
        .ticks(Math.max(2, this.#width / 64))
        .flatMap((tick) => [
          svg("path", { class: "grid", d: `M${across(tick)} ${floor}v4` }),
          svg("text", { x: across(tick), y: floor + 16, "text-anchor": "middle" }, x.spell(tick)),
        ]),
      ...lines.flatMap(draw),
      this.#cursor,
    ]);
    this.moveCursor(this.#cursorAt);
  }
}

/**
 * An entry of a legend.
 * @param {string} colour
 * @param {string} text
 * @param {string} [shape]
 */
export function key(colour, text, shape = "") {
  return html("span", { class: `key ${shape}`, style: `--colour: var(--${colour})` }, text);
}
