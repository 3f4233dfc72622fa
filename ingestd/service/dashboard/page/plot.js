// A Bokeh figure that fills an element, in the page's colours, with zoom and pan by mouse and touch.

import { color, fontFamily, make, rem } from "./dom.js";

const ZOOM_SPEED = 1 / 400;

Bokeh.logger.set_level("warn");
// Otherwise a finger or a button that rests for 0.3 s before it moves counts as a press, and does not pan.
Bokeh.require("core/ui_gestures").UIGestures.press_threshold = 1e9;

/** The part of the data that is in view. Plots that share one move together. */
export class Viewport {
  isZoomed = false;
  x = { start: 1, end: 2 };
  y = { start: 1, end: 2 };
  /** Bokeh's ranges can belong to one figure only, so each member has its own, which are kept in step. */
  #members = new Set();
  #isSetting = false;
  #isTelling = false;

  /** `axes` names those that it follows. Returns its ranges, and a function with which it leaves. */
  join(axes, onView) {
    const member = { onView, leave: () => this.#members.delete(member) };
    for (const axis of axes) {
      const range = (member[axis] = new Bokeh.Range1d(this[axis]));
      range.on_change([range.properties.start, range.properties.end], () => {
        if (this.#isSetting) return;
        this.set(axis, range.start, range.end);
        this.isZoomed = true;
        this.#tell();
      });
    }
    this.#members.add(member);
    return member;
  }

  /** Moves an axis without it counting as the user's zoom. */
  set(axis, start, end, limits = {}) {
    Object.assign(this[axis], { start, end }, limits);
    this.#isSetting = true;
    for (const member of this.#members) member[axis]?.setv(this[axis]);
    this.#isSetting = false;
  }

  reset() {
    this.isZoomed = false;
    this.#tell();
  }

  #tell() {
    // A zoom changes up to four properties in turn, so wait for the last of them.
    if (this.#isTelling) return;
    this.#isTelling = true;
    requestAnimationFrame(() => {
      this.#isTelling = false;
      for (const member of this.#members) member.onView();
    });
  }
}

export class Plot {
  /** Where the pointer is, or a finger last was, in CSS pixels from the element's corner. */
  pointer = null;

  /**
   * `onView` is called when the user has zoomed or panned or the size has changed, and `onPointer` when the
   * pointer has moved. `margins` gives the left, right, top and bottom ones in rem.
   */
  constructor(viewport, { onView, onPointer, dimensions = "both", margins = [0, 0, 0, 0], ...options }) {
    const holder = make("div", "figure");
    this.resetButton = make("button", "reset", "Show all");
    this.resetButton.hidden = true;
    this.node = make("div", "plot", holder, this.resetButton);
    Object.assign(this, { viewport, margins });

    const changed = () => {
      this.resetButton.hidden = !viewport.isZoomed;
      this.#style();
      onView();
    };
    this.member = viewport.join(options.y_range ? ["x"] : ["x", "y"], changed);
    const zoom = new Bokeh.WheelZoomTool({ dimensions, zoom_on_axis: false, speed: ZOOM_SPEED });
    const pan = new Bokeh.PanTool({ dimensions });
    this.figure = Bokeh.Plotting.figure({
      x_range: this.member.x,
      y_range: this.member.y,
      x_axis_type: null,
      y_axis_type: null,
      tools: [zoom, pan],
      active_scroll: zoom,
      active_drag: pan,
      toolbar_location: null,
      sizing_mode: "stretch_both",
      background_fill_color: color("card"),
      border_fill_color: color("card"),
      outline_line_color: null,
      lod_threshold: null,
      min_border: 0,
      ...options,
    });
    this.#style();

    this.sizes = new ResizeObserver(() => requestAnimationFrame(changed));
    this.sizes.observe(this.node);
    this.resetButton.addEventListener("click", () => viewport.reset());
    holder.addEventListener("dblclick", () => viewport.reset());
    for (const type of ["pointerdown", "pointermove", "pointerleave"]) {
      const note = (event) => {
        // A finger leaves as soon as it is lifted, and what it pointed at should stay to be read.
        if (type === "pointerleave" && event.pointerType !== "mouse") return;
        this.pointer = type === "pointerleave" ? null : this.#inside(event);
        this.pointedAt = event.timeStamp;
        onPointer();
      };
      holder.addEventListener(type, note, { capture: type !== "pointerleave" });
    }
    // By then the caller has added its glyphs, and has put the element into the page.
    this.shown = Promise.resolve().then(() => Bokeh.Plotting.show(this.figure, holder));
  }

  remove() {
    this.member.leave();
    this.sizes.disconnect();
    this.node.remove();
    this.shown.then(() => this.figure.document.clear());
  }

  /** Gives each logarithmic axis round ticks. Under two decades, Bokeh's own would crowd at the top. */
  renewTicks() {
    const { figure, box } = this;
    const sides = [
      [figure.x_scale, figure.x_range, figure.xaxes[0], figure.xgrids[0], box.width / 4],
      [figure.y_scale, figure.y_range, figure.yaxes[0], figure.ygrids[0], box.height / 1.7],
    ];
    for (const [scale, { start, end }, axis, grid, room] of sides) {
      if (!(scale instanceof Bokeh.LogScale)) continue;
      const first = Math.floor(Math.log10(start));
      const decades = Array.from({ length: Math.ceil(Math.log10(end)) - first + 1 }, (_, n) => first + n);
      const within = (factors) =>
        decades
          .flatMap((power) => factors.map((factor) => Number(`${factor}e${power}`)))
          .filter((tick) => tick >= start && tick <= end);
      const ticks =
        [
          [1, 2, 5],
          [1, 3],
        ]
          .map(within)
          .find((found) => found.length <= room / rem()) ?? within([1]);
      const kept = ticks.filter((_, index) => index % Math.ceil((ticks.length * rem()) / room) === 0);
      if (String(kept) === axis.name) continue;
      const ticker =
        kept.length > 1 ? new Bokeh.FixedTicker({ ticks: kept }) : new Bokeh.BasicTicker({ desired_num_ticks: 4 });
      axis.setv({ name: String(kept), ticker });
      grid.ticker = ticker;
    }
  }

  /** The area of the data, in CSS pixels. */
  get box() {
    const [left, right, top, bottom] = this.margins.map((size) => Math.round(size * rem()));
    return { left, top, width: this.node.clientWidth - left - right, height: this.node.clientHeight - top - bottom };
  }

  /** The data's coordinates of a point in the element. */
  dataAt([left, top]) {
    const { box, figure } = this;
    const along = ({ start, end }, scale, share) =>
      scale instanceof Bokeh.LogScale ? start * (end / start) ** share : start + (end - start) * share;
    return [
      along(figure.x_range, figure.x_scale, (left - box.left) / box.width),
      along(figure.y_range, figure.y_scale, 1 - (top - box.top) / box.height),
    ];
  }

  #inside(event) {
    const corner = this.node.getBoundingClientRect();
    return [event.clientX - corner.left, event.clientY - corner.top];
  }

  #style() {
    if (this.styledFor === rem()) return;
    const { figure } = this;
    const em = (this.styledFor = rem());
    const [left, right, top, bottom] = this.margins.map((size) => Math.round(size * em));
    figure.setv({ min_border_left: left, min_border_right: right, min_border_top: top, min_border_bottom: bottom });
    for (const axis of [...figure.xaxes, ...figure.yaxes]) {
      axis.setv({
        major_label_text_color: color("muted"),
        major_label_text_font: fontFamily(),
        major_label_text_font_size: `${Math.round(0.85 * em)}px`,
        major_label_standoff: Math.round(0.3 * em),
        axis_line_color: null,
        major_tick_line_color: null,
        minor_tick_line_color: null,
        major_tick_out: 0,
        minor_tick_out: 0,
      });
    }
    for (const grid of [...figure.xgrids, ...figure.ygrids]) {
      grid.setv({ grid_line_color: color("grid"), grid_line_width: Math.max(1, em / 16) });
    }
  }
}

export function extremes(values, above = -Infinity) {
  let [low, high] = [Infinity, -Infinity];
  for (let index = 0; index < values.length; index++) {
    const value = values[index];
    if (value > above && value < Infinity) {
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  return low <= high ? [low, high] : [0, 0];
}
