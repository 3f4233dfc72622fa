// An image in false colours, whose limits follow the data unless the user has typed one into an end of its bar.

import { color, make, setText } from "./dom.js";
import { brief, briefRange } from "./format.js";
import { extremes } from "./plot.js";
import { choice, choose } from "./switches.js";

const { ndarray } = Bokeh.require("core/util/ndarray");
const TICKS = [0.75, 0.5, 0.25];

/** Limits from percentiles, so that a few hot or cold pixels do not set them. */
function robustLimits(values, isLog) {
  const step = 2 * Math.floor(values.length / 40000) + 1;
  const picked = [];
  for (let index = 0; index < values.length; index += step) {
    if (Number.isFinite(values[index]) && (!isLog || values[index] > 0)) picked.push(values[index]);
  }
  const sorted = Float32Array.from(picked).sort();
  let [low, high] = [0.005, 0.9997].map((share) => sorted[Math.round(share * (sorted.length - 1))]);
  if (!(high > low)) [low, high] = extremes(values, isLog ? 0 : -Infinity);
  // Start below the lowest positive value, so that pixels with one photon stand out from empty ones.
  if (isLog) return high > 0 ? [Math.max(0.7 * low, high / 1e5), high] : [0.7, 1];
  return high > low ? [low, high] : [low - 1, low + 1];
}

const noImage = () => ({ image: [], x: [], y: [], dw: [], dh: [] });
const asPixels = (colors) =>
  new Uint32Array(Uint8Array.from(colors.flatMap((rgba) => [24, 16, 8, 0].map((shift) => rgba >>> shift))).buffer);

export class ColorImage {
  #automatic = null;
  #last = {};

  /** `palette` is one of Bokeh's with 256 colours, and `noValue` the word for NaN. */
  constructor(figure, palette, noValue) {
    // Bokeh's own colour mappers keep their first limits in an image, so the colours are looked up here.
    this.pixels = asPixels([...palette, parseInt(`${color("invalid").slice(1)}ff`, 16)]);
    this.source = new Bokeh.ColumnDataSource({ data: noImage() });
    const fields = Object.fromEntries(Object.keys(noImage()).map((name) => [name, { field: name }]));
    figure.add_glyph(new Bokeh.ImageRGBA({ ...fields, origin: "top_left", anchor: "top_left" }), this.source);

    this.inputs = ["low", "high"].map((end) => {
      const input = make("input", end);
      Object.assign(input, { inputMode: "decimal", ariaLabel: `The ${end} end of the colours` });
      input.title = "Type a limit, or leave it empty to follow the data";
      input.addEventListener("change", () => choose(`${end}:${this.#last.key}`, input.value.trim()));
      return input;
    });
    this.unit = make("span");
    this.ramp = make("div", "ramp", ...TICKS.map(() => make("span")));
    const stops = palette
      .filter((_, index) => index % 17 === 0)
      .map((one) => `#${(one >>> 0).toString(16).padStart(8, "0")}`);
    this.ramp.style.setProperty("--ramp", stops.join());
    this.node = make("div", "colors", this.unit, this.inputs[1], this.ramp, this.inputs[0]);
    if (noValue) this.node.append(make("span", "no-value", noValue));
  }

  clear() {
    [this.#last, this.source.data] = [{}, noImage()];
  }

  /** Draws `values` with their top left corner at (x, y). Typed limits are remembered under `key`. */
  draw({ values, shape, x, y, dw, dh }, { key, isLog, unit }) {
    const [to, from] = isLog ? [Math.log, Math.exp] : [Number, Number];
    const isRestyled = key !== this.#last.key || isLog !== this.#last.isLog;
    const isNew = isRestyled || values !== this.#last.values;
    if (isNew) {
      const fresh = robustLimits(values, isLog);
      const [[low, high], [wasLow, wasHigh]] = [fresh, this.#automatic ?? fresh].map((limits) => limits.map(to));
      // Keep the last limits unless they fit badly, so that noise causes no flicker.
      if (isRestyled || Math.abs(low - wasLow) + Math.abs(high - wasHigh) > 0.15 * (wasHigh - wasLow))
        this.#automatic = fresh;
    }

    const texts = ["low", "high"].map((end) => choice(`${end}:${key}`) ?? "");
    const typed = texts.map((text) => (text && Number.isFinite(to(Number(text))) ? Number(text) : null));
    if (typed[0] !== null && typed[1] !== null && typed[0] >= typed[1]) typed.fill(null);
    let [low, high] = typed.map((limit, end) => limit ?? this.#automatic[end]);
    if (low >= high && typed[0] === null) low = isLog ? high / 10 : high - 1;
    if (low >= high) high = isLog ? low * 10 : low + 1;

    briefRange(low, high).forEach((text, end) => {
      const input = this.inputs[end];
      if (document.activeElement !== input) input.value = texts[end];
      Object.assign(input, { placeholder: text, ariaInvalid: String(texts[end] !== "" && typed[end] === null) });
    });
    TICKS.forEach((share, at) => setText(this.ramp.children[at], brief(from(to(low) + share * (to(high) - to(low))))));
    setText(this.unit, unit ?? "");
    if (!isNew && low === this.#last.low && high === this.#last.high) return;
    this.#last = { values, key, isLog, low, high };

    const [image, origin, factor] = [new Uint32Array(values.length), to(low), 256 / (to(high) - to(low))];
    for (let at = 0; at < values.length; at++) {
      const value = values[at];
      const level =
        value <= low ? 0 : value >= high ? 255 : Math.floor(((isLog ? Math.log(value) : value) - origin) * factor);
      image[at] = this.pixels[Number.isNaN(value) ? 256 : level];
    }
    this.source.data = { image: [ndarray(image, { dtype: "uint32", shape })], x: [x], y: [y], dw: [dw], dh: [dh] };
  }
}
