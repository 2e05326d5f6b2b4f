// The part of the plane that is in view, and the gestures and keys that move it.

/** @import { Box, Point } from "#map/graph.js" */

const MOST_ZOOM = 200;
/** The margin around the mesh. This and the following constants are in pixels. */
const MARGIN = 36;
/**
 * The longest that one unit is drawn, so that a mesh of two or three sites does not spread into the corners.
 */
const LONGEST_UNIT = 220;
const KEY_STEP = 60;
/** A press that moves less than this is a click. */
const SLOP = 4;

export class Viewport {
  width = 0;
  height = 0;
  /** The zoom factor, where 1 shows the whole mesh. */
  zoom = 1;
  #centre;
  #element;
  #whole;
  #onChange;
  /** @type {Map<number, Point>} */
  #pointers = new Map();
  #travel = 0;

  /**
   * @param {SVGElement} element
   * @param {Box} whole
   * @param {() => void} onChange
   */
  constructor(element, whole, onChange) {
    this.#element = element;
    this.#whole = whole;
    this.#centre = middle(whole);
    this.#onChange = onChange;
    new ResizeObserver(([{ contentRect }]) => {
      if (contentRect.width === 0) return;
      [this.width, this.height] = [contentRect.width, contentRect.height];
      onChange();
    }).observe(element);

    element.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      element.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, this.pointer(event));
      this.#travel = 0;
    });
    element.addEventListener("pointermove", (event) => this.#drag(event));
    element.addEventListener("lostpointercapture", (event) => this.#pointers.delete(event.pointerId));
    element.addEventListener("dblclick", (event) => this.zoomBy(2, this.pointer(event)));
    element.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    element.addEventListener("keydown", (event) => this.#key(event));
  }

  /** The pixels in one unit of the plane. */
  get scale() {
    return this.#scaleFor(this.#whole) * this.zoom;
  }

  /** Whether the latest press moved the view. */
  get dragged() {
    return this.#travel > SLOP;
  }

  /** @param {Point} point */
  toScreen({ x, y }) {
    const { scale, width, height } = this;
    return { x: (x - this.#centre.x) * scale + width / 2, y: (y - this.#centre.y) * scale + height / 2 };
  }

  /** @param {Point} point */
  toPlane({ x, y }) {
    const { scale, width, height } = this;
    return { x: (x - width / 2) / scale + this.#centre.x, y: (y - height / 2) / scale + this.#centre.y };
  }

  /** @param {MouseEvent} event */
  pointer(event) {
    const { left, top } = this.#element.getBoundingClientRect();
    return { x: event.clientX - left, y: event.clientY - top };
  }

  /**
   * Shows a part of the plane, or all of it.
   * @param {Box} box
   * @param {number} mostZoom
   */
  frame(box = this.#whole, mostZoom = 1) {
    this.zoom = clamp((0.8 * this.#scaleFor(box)) / this.#scaleFor(this.#whole), 1, mostZoom);
    this.#moveTo(middle(this.zoom === 1 ? this.#whole : box));
  }

  /**
   * @param {number} factor
   * @param {Point} about The point on the screen that stays put.
   */
  zoomBy(factor, about = { x: this.width / 2, y: this.height / 2 }) {
    const fixed = this.toPlane(about);
    this.zoom = clamp(this.zoom * factor, 1, MOST_ZOOM);
    const now = this.toScreen(fixed);
    this.#panBy(about.x - now.x, about.y - now.y);
  }

  /** @param {Box} box */
  #scaleFor({ width, height }) {
    // Labels need more space to the sides than above and below.
    const across = Math.max(1, this.width - 2 * Math.max(MARGIN, this.width / 14)) / width;
    return Math.min(across, Math.max(1, this.height - 2 * MARGIN) / height, LONGEST_UNIT);
  }

  /** @type {(dx: number, dy: number) => void} */
  #panBy(dx, dy) {
    this.#moveTo({ x: this.#centre.x - dx / this.scale, y: this.#centre.y - dy / this.scale });
  }

  /** @param {Point} centre */
  #moveTo({ x, y }) {
    const { left, top, width, height } = this.#whole;
    this.#centre = { x: clamp(x, left, left + width), y: clamp(y, top, top + height) };
    this.#element.classList.toggle("zoomed", this.zoom > 1);
    this.#onChange();
  }

  /** @param {PointerEvent} event */
  #drag(event) {
    const from = this.#pointers.get(event.pointerId);
    if (!from) return;
    const to = this.pointer(event);
    const other = [...this.#pointers.values()].find((point) => point !== from);
    this.#pointers.set(event.pointerId, to);
    this.#travel += distance(from, to);
    if (other) this.zoomBy(distance(to, other) / (distance(from, other) || 1), other);
    else this.#panBy(to.x - from.x, to.y - from.y);
  }

  /** @param {WheelEvent} event */
  #wheel(event) {
    // Scrolling the page past the map must not zoom the map.
    if (!event.ctrlKey && !event.metaKey && document.activeElement !== this.#element) return;
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30);
    this.zoomBy(Math.exp(-clamp(pixels, -100, 100) / 250), this.pointer(event));
  }

  /** @param {KeyboardEvent} event */
  #key(event) {
    /** @type {Record<string, (() => void) | undefined>} */
    const actions = {
      ArrowLeft: () => this.#panBy(KEY_STEP, 0),
      ArrowRight: () => this.#panBy(-KEY_STEP, 0),
      ArrowUp: () => this.#panBy(0, KEY_STEP),
      ArrowDown: () => this.#panBy(0, -KEY_STEP),
      "+": () => this.zoomBy(1.5),
      "=": () => this.zoomBy(1.5),
      "-": () => this.zoomBy(1 / 1.5),
      0: () => this.frame(),
    };
    const action = actions[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }
}

/** @type {(value: number, least: number, most: number) => number} */
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

/** @type {(a: Point, b: Point) => number} */
const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);

/** @param {Box} box */
const middle = ({ left, top, width, height }) => ({ x: left + width / 2, y: top + height / 2 });
