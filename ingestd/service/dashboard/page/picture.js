// An image that can be zoomed down to single pixels. Only the part in view is fetched, binned to fit the screen.
// In its plot a pixel's centre is at x = column and y = -row.

import { ColorImage } from "./colors.js";
import { make, setText } from "./dom.js";
import { single, span } from "./format.js";
import { Plot } from "./plot.js";

const MAX_SIDE = 1024;
const FEWEST_PIXELS = 6;
const TIMEOUT_MS = 15000;

// A browser has few connections to a server, and the banner must not wait for one. So the images that share a
// view take turns.
const lastFetches = new WeakMap();

export class Picture {
  /** What is drawn: its `panel`, the image's `index` in it, the `window` and its `values`. */
  drawn = null;
  #wanted = null;
  #isFetching = false;
  #fitted = "";

  /** `onChange` is called when another image is drawn, or the view or the pointer has moved. */
  constructor(viewport, palette, noValue, onChange) {
    Object.assign(this, { viewport, noValue, onChange });
    this.plot = new Plot(viewport, { onView: () => this.#update(), onPointer: onChange });
    this.colors = new ColorImage(this.plot.figure, palette, noValue);
    this.note = make("p", "empty");
    this.plot.node.append(this.note);
    this.node = make("div", "picture", this.plot.node, this.colors.node);
  }

  /** `style` has the `key` and `isLog` of the colours. Without a panel, it shows `absence`. */
  show(panel, index, style, absence = "") {
    this.#wanted = panel?.stack ? { panel, index, style } : null;
    if (!this.#wanted && this.drawn) {
      this.drawn = null;
      this.colors.clear();
    }
    setText(this.note, this.#wanted ? "" : panel?.is_too_large ? "Too large to show" : absence);
    this.colors.node.style.visibility = this.#wanted ? "" : "hidden";
    this.#update();
  }

  /** CSS pixels for each pixel of the image. */
  get zoom() {
    return this.plot.box.width / (this.viewport.x.end - this.viewport.x.start);
  }

  placeOf(row, column) {
    return [(column - this.viewport.x.start) * this.zoom, (row + this.viewport.y.end) * this.zoom];
  }

  /** Whether finer pixels are wanted than those drawn, and the daemon has them no longer. */
  get isGone() {
    return Boolean(this.drawn) && this.gone === this.drawn.panel.stack;
  }

  /** The value under the pointer, as a sentence that says whether it is one pixel's or a mean. */
  get reading() {
    if (!this.drawn || !this.plot.pointer) return "";
    const { panel, index, window, values } = this.drawn;
    const [x, y] = this.plot.dataAt(this.plot.pointer);
    const [row, column] = [Math.round(-y), Math.round(x)];
    const [down, across] = [row - window.top, column - window.left].map((offset) => Math.floor(offset / window.bin));
    if (down < 0 || across < 0 || down >= window.rows || across >= window.columns) return "";
    if (row >= panel.shape[0] || column >= panel.shape[1]) return "";
    const value = values[down * window.columns + across];
    const text = Number.isNaN(value) ? this.noValue : `${single(value)} ${panel.images[index].unit ?? ""}`;
    if (window.bin === 1) return `row ${row}, column ${column}: ${text}`;
    const [rows, columns] = [window.top + down * window.bin, window.left + across * window.bin].map((first, axis) =>
      span(first, Math.min(first + window.bin, panel.shape[axis]) - 1),
    );
    return `mean of rows ${rows}, columns ${columns}: ${text}`;
  }

  #update() {
    const { width, height } = this.plot.box;
    if (this.#wanted && width > 0 && height > 0) {
      this.#fit(this.#wanted.panel.shape, width, height);
      if (this.drawn) this.#draw(this.#wanted.style);
      if (!this.#isFetching && this.#missing()) {
        this.#isFetching = true;
        const turn = lastFetches.get(this.viewport) ?? Promise.resolve();
        lastFetches.set(this.viewport, turn.then(() => this.#fetch()).catch(reportError));
      }
    }
    this.onChange();
  }

  /** Shows the whole image, or else keeps the user's centre and zoom. Either way pixels stay square. */
  #fit([rows, columns], width, height) {
    const { viewport } = this;
    const { x, y } = viewport;
    if (viewport.shape !== `${rows},${columns}`) [viewport.shape, viewport.isZoomed] = [`${rows},${columns}`, false];
    const state = [viewport.shape, width, height, viewport.isZoomed].join();
    if (state === this.#fitted) return;
    this.#fitted = state;
    const whole = Math.max(columns / width, rows / height);
    const finest = Math.min(whole, FEWEST_PIXELS / Math.min(width, height));
    const scale = viewport.isZoomed ? Math.max(finest, Math.min(whole, (x.end - x.start) / width)) : whole;
    const middles = viewport.isZoomed
      ? [x, y].map(({ start, end }) => (start + end) / 2)
      : [(columns - 1) / 2, (1 - rows) / 2];
    ["x", "y"].forEach((name, axis) => {
      const side = [width, height][axis];
      const limits = { min_interval: 0.999 * finest * side, max_interval: 1.5 * whole * side };
      viewport.set(name, middles[axis] - (scale * side) / 2, middles[axis] + (scale * side) / 2, limits);
    });
  }

  /** What has to be fetched for the view as it is now, if anything. */
  #missing() {
    if (!this.#wanted) return null;
    const { panel, index } = this.#wanted;
    const { x, y } = this.viewport;
    const spans = [
      [-y.end, -y.start],
      [x.start, x.end],
    ].map(([first, last], axis) => [Math.max(0, Math.round(first)), Math.min(panel.shape[axis] - 1, Math.round(last))]);
    if (this.gone === panel.stack || !spans.every(([first, last]) => first <= last)) return null;
    // More bins than the screen has pixels would be skipped in drawing, and a spot could vanish with them.
    const longest = Math.max(...spans.map(([first, last]) => last - first + 1));
    const bin = Math.min(
      longest,
      Math.ceil(Math.max(0.999 / (this.zoom * devicePixelRatio), longest / (MAX_SIDE - 1))),
    );
    const [[top, rows], [left, columns]] = spans.map(([first, last]) => {
      const start = Math.floor(first / bin);
      return [start * bin, Math.floor(last / bin) - start + 1];
    });
    const window = { top, left, rows, columns, bin };
    const request = String(new URLSearchParams({ stack: panel.stack, index, ...window }));
    return request === this.drawn?.request ? null : { ...this.#wanted, window, request };
  }

  async #fetch() {
    const missing = this.#missing();
    let body = null;
    try {
      const response =
        missing && (await fetch(`page/image?${missing.request}`, { signal: AbortSignal.timeout(TIMEOUT_MS) }));
      if (response?.status === 204) this.gone = missing.panel.stack;
      if (response?.status === 200) body = await response.arrayBuffer();
    } catch {
      // The banner tells of a daemon that does not answer, and the next `show` tries again.
    }
    this.#isFetching = false;
    if (!body || !this.#wanted) return this.onChange();
    this.drawn = { ...missing, values: new Float32Array(body) };
    this.#update();
  }

  #draw(style) {
    const {
      values,
      panel,
      index,
      window: { top, left, rows, columns, bin },
    } = this.drawn;
    const image = { values, shape: [rows, columns], x: left - 0.5, y: 0.5 - top, dw: columns * bin, dh: rows * bin };
    this.colors.draw(image, { ...style, unit: panel.images[index].unit });
  }
}
