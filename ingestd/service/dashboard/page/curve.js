// The curve plot: I(q) above its waterfall, an average, g2, or one of the results by frame.

import { ColorImage } from "./colors.js";
import { correlation, history, profile } from "./curves.js";
import { byId, fill, make, rem, setText } from "./dom.js";
import { duration } from "./format.js";
import { Plot, Viewport, extremes } from "./plot.js";
import { Menu, choice, rememberBox } from "./switches.js";
import { tracesIn } from "./traces.js";

const NAMES = { curve: "", average: "Average: ", g2: "g2: " };
const MARGINS = [4.6, 4.2, 0.5, 1.6];
// The pointer reads the highest point this near to it, so that the top of a narrow peak is easy to catch.
const REACH_REM = 0.4;
const DOTTED_POINTS = 80;

const menu = new Menu(byId("curve-choice"));
const logBox = rememberBox(byId("curve-log"));
let view = null;

/** The key of what is chosen. Without maps or curves, the first result by frame takes their room. */
export function curveKey({ offers }, panels) {
  const curves = offers.flatMap((key) => {
    const [kind] = key.split(":");
    return kind in NAMES ? [[key, NAMES[kind] + key.slice(kind.length + 1)]] : [];
  });
  const traces = tracesIn(panels).map((trace) => [trace.key, trace.title]);
  const hasMaps = offers.some((key) => key.startsWith("maps:"));
  const none = hasMaps ? [["none", "None"]] : [];
  const key = menu.offer([...curves, ...(curves.length ? traces : []), ...none, ...(curves.length ? [] : traces)]);
  return key === "none" ? undefined : key;
}

export function showCurve(panels, overview) {
  const key = curveKey(overview, panels);
  byId("curve").hidden = !key;
  const trace = tracesIn(panels).find((one) => one.key === key);
  const panel = trace?.panel ?? panels.get(key);
  const isProfile = /^(curve|average):/.test(key);
  byId("curve-log-choice").hidden = !isProfile;
  const isLog = isProfile && logBox.checked;
  const hasData = Boolean(panel) && !panel.is_too_large;
  if (view && !(hasData && view.key === key && view.isLog === isLog)) view.remove();
  if (!hasData) {
    view = null;
    for (const id of ["curve-peak", "curve-pointer", "curve-legend"]) byId(id).replaceChildren();
    return setText(byId("curve-caption"), panel ? "too large to show" : "none has come yet");
  }
  const curve = trace ? history(trace) : isProfile ? profile(panel) : correlation(panel);
  if (!view || view.isRemoved)
    view = new CurveView(key, isLog, curve, panel, view?.key === key ? view.viewport : new Viewport());
  view.show(curve, panel);
}

class CurveView {
  constructor(key, isLog, curve, panel, viewport) {
    Object.assign(this, { key, isLog, viewport });
    const handlers = { onView: () => this.#draw(), onPointer: () => this.#describe() };
    // A single curve is zoomed along x, and its y axis follows what is in view. Those of g2 need both.
    this.isFree = Boolean(curve.isLogX);
    const axes = { x_axis_type: curve.isLogX ? "log" : "linear", y_axis_type: isLog ? "log" : "linear" };
    this.plot = new Plot(viewport, {
      ...handlers,
      ...axes,
      dimensions: this.isFree ? "both" : "width",
      margins: MARGINS,
    });
    const { figure } = this.plot;
    for (const axis of [figure.xaxes[0], figure.yaxes[0]]) {
      axis.formatter = new Bokeh.BasicTickFormatter({ power_limit_high: 5, power_limit_low: -3 });
      axis.ticker.desired_num_ticks = 4;
    }
    const fields = (...names) => Object.fromEntries(names.map((name) => [name, { field: name }]));
    this.lines = new Bokeh.ColumnDataSource({ data: { xs: [], ys: [], line_color: [] } });
    this.dots = new Bokeh.ColumnDataSource({ data: { x: [], y: [], fill_color: [] } });
    this.cursor = new Bokeh.ColumnDataSource({ data: { x: [], y: [] } });
    this.glyphs = [
      figure.multi_line({ ...fields("xs", "ys", "line_color"), source: this.lines, line_join: "round" }),
      figure.scatter({ ...fields("x", "y", "fill_color"), source: this.dots, line_color: null }),
      figure.scatter({ ...fields("x", "y"), source: this.cursor, fill_color: null, line_color: "white" }),
    ].map((renderer) => renderer.glyph);
    this.xLabel = make("span", "x-label");
    this.plot.node.append(this.xLabel);
    byId("curve-plots").append(this.plot.node);
    if (panel.kind === "curve") this.#addWaterfall(handlers);
  }

  #addWaterfall(handlers) {
    const y_range = new Bokeh.Range1d({ start: 0, end: 1 });
    const plot = new Plot(this.viewport, { ...handlers, y_range, dimensions: "width", margins: [MARGINS[0], 0, 0, 0] });
    const colors = new ColorImage(plot.figure, Bokeh.Palettes.Viridis256);
    const ages = make("div", "ages", make("span", "", "latest"), make("span"));
    plot.resetButton.remove();
    plot.node.append(ages);
    this.waterfall = { plot, colors, oldest: ages.lastChild };
    byId("curve-plots").append(make("div", "picture", plot.node, colors.node));
  }

  remove() {
    this.isRemoved = true;
    this.plot.remove();
    this.waterfall?.plot.remove();
    byId("curve-plots").replaceChildren();
  }

  show(curve, panel) {
    Object.assign(this, { curve, panel });
    setText(byId("curve-caption"), curve.caption);
    setText(this.xLabel, curve.xLabel);
    fill(
      byId("curve-legend"),
      curve.lines.filter((line) => line.name),
      () => make("span"),
      (node, line) => {
        setText(node, line.name);
        node.style.color = line.tint;
      },
    );
    this.#draw();
  }

  /** The first point from `low` on, and one past the last up to `high`. */
  #between(low, high) {
    const { x } = this.curve;
    const first = x.findIndex((value) => value >= low);
    return first < 0 ? [0, 0] : [first, Math.max(first, x.findLastIndex((value) => value <= high) + 1)];
  }

  #draw() {
    const { curve, viewport, isLog, plot } = this;
    if (this.isRemoved || !curve?.x.length) return;
    const limits = ["low", "high"].map((end) => choice(`${end}:${this.key}`));
    const state = () =>
      [this.panel.revision, viewport.isZoomed, viewport.x.start, viewport.x.end, plot.box.width, rem(), limits].join();
    if (state() === this.drawn) return;
    const { x } = curve;
    const half = x.length > 1 ? (x[1] - x[0]) / 2 : 0.5;
    if (!viewport.isZoomed)
      viewport.set("x", ...(curve.isLogX ? [x[0] / 1.2, x.at(-1) * 1.2] : [x[0] - half, x.at(-1) + half]));
    this.drawn = state();
    const [first, end] = this.#between(viewport.x.start, viewport.x.end);
    if (!(this.isFree && viewport.isZoomed)) this.#fitY(first, end);
    plot.renewTicks();

    const usable = (values) => Float64Array.from(values, (value) => (isLog && value <= 0 ? NaN : value));
    const lines = curve.lines.map((line) => ({ ...line, y: usable(line.y) }));
    this.lines.data = {
      xs: lines.map(() => x),
      ys: lines.map((line) => line.y),
      line_color: lines.map((line) => line.tint),
    };
    const dotted = end - first <= DOTTED_POINTS ? lines.filter((line) => !line.isBound) : [];
    this.dots.data = {
      x: dotted.flatMap(() => [...x.slice(first, end)]),
      y: dotted.flatMap((line) => [...line.y.slice(first, end)]),
      fill_color: dotted.flatMap((line) => Array(end - first).fill(line.tint)),
    };
    this.glyphs[0].line_width = this.glyphs[2].line_width = 0.11 * rem();
    [this.glyphs[1].size, this.glyphs[2].size] = [0.32 * rem(), 0.8 * rem()];
    if (this.waterfall) this.#drawWaterfall(x[0] - half, x.at(-1) + half);
    const top = curve.hasPeak ? this.#highest(first, end) : -1;
    setText(byId("curve-peak"), top < 0 ? "" : `Highest${viewport.isZoomed ? " in view" : ""}: ${curve.reading(top)}`);
    this.#describe();
  }

  #fitY(first, end) {
    const { viewport, isLog } = this;
    const ends = this.curve.lines.map((line) =>
      extremes(line.y.slice(Math.max(0, first - 1), end + 1), isLog ? 0 : -Infinity),
    );
    let [low, high] = extremes(ends.filter(([least, most]) => least || most).flat());
    const [to, from] = isLog ? [Math.log, Math.exp] : [Number, Number];
    [low, high] = (isLog ? [Math.max(low, high / 1e7) || 1, high || 1] : [low, high]).map(to);
    const margin = 0.08 * (high - low) || Math.max(1, 1e-3 * Math.abs(high));
    // Keep the axis while it fits well, so that it holds still while the beam flickers.
    const [below, above] = [low - to(viewport.y.start), to(viewport.y.end) - high];
    if (this.isFitted && Math.min(below, above) > 0 && below + above < 5 * margin) return;
    this.isFitted = true;
    viewport.set("y", from(low - margin), from(high + margin));
  }

  /** A column of the screen gets the highest of its bins, so that no narrow peak falls between two. */
  #drawWaterfall(left, right) {
    const { plot, colors, oldest } = this.waterfall;
    const {
      values,
      shape: [rows, columns],
    } = this.panel.arrays.get("waterfall");
    const width = (right - left) / columns;
    const { start, end } = this.viewport.x;
    const step = Math.max(1, Math.ceil((end - start) / width / Math.max(1, plot.box.width * devicePixelRatio)));
    const across = Math.ceil(columns / step);
    const thinned = step === 1 ? values : new Float32Array(rows * across).fill(NaN);
    for (let at = 0; step > 1 && at < values.length; at++) {
      const to = Math.floor(at / columns) * across + Math.floor((at % columns) / step);
      if (values[at] > thinned[to] || Number.isNaN(thinned[to])) thinned[to] = values[at];
    }
    const image = { values: thinned, shape: [rows, across], x: left, y: 1, dw: across * step * width, dh: 1 };
    colors.draw(image, { key: this.key, isLog: this.isLog });
    setText(oldest, rows < 2 ? "" : this.panel.span_s >= 1 ? `−${duration(Math.round(this.panel.span_s))}` : "first");
  }

  #highest(first, end) {
    const { y } = this.curve.lines[0];
    let top = -1;
    for (let at = first; at < end; at++) if (Number.isFinite(y[at]) && (top < 0 || y[at] > y[top])) top = at;
    return top;
  }

  #describe() {
    const [plot] = [this.plot, this.waterfall?.plot]
      .filter((one) => one?.pointer)
      .sort((a, b) => b.pointedAt - a.pointedAt);
    const { curve } = this;
    let [at, index] = [-1, 0];
    if (plot && curve?.x.length) {
      const [left, top] = plot.pointer;
      const [[low], [x, y], [high]] = [-1, 0, 1].map((side) => plot.dataAt([left + side * REACH_REM * rem(), top]));
      const nearest = (values, to) => {
        const distances = Array.from(values, (value) => Math.abs(value - to));
        return distances.indexOf(extremes(distances)[0]);
      };
      if (curve.hasPeak) at = this.#highest(...this.#between(low, high));
      if (at < 0) at = nearest(curve.x, x);
      index = this.isFree
        ? Math.max(
            0,
            nearest(
              curve.lines.map((line) => line.y[at]),
              y,
            ),
          )
        : curve.lines.length - 1;
    }
    setText(byId("curve-pointer"), at < 0 ? "" : curve.reading(at, index));
    if (at >= 0 || this.cursor.data.x.length) {
      this.cursor.data = at < 0 ? { x: [], y: [] } : { x: [curve.x[at]], y: [curve.lines[index].y[at]] };
    }
  }
}
