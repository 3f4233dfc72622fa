// A colour scale, whose limits follow the data unless the user has typed one into an end of its bar.

import { color, make, setText } from "./dom.js";
import { brief, briefRange } from "./format.js";
import { extremes } from "./plot.js";
import { choice, choose } from "./switches.js";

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

export class ColorScale {
  #automatic = null;

  /** Draws the image of `source` in `figure`. `palette` is one of Bokeh's. */
  constructor(figure, source, palette, noValue) {
    const shared = { palette, nan_color: color("invalid"), low: 1, high: 2 };
    this.mappers = [new Bokeh.LinearColorMapper(shared), new Bokeh.LogColorMapper(shared)];
    const fields = Object.fromEntries(["image", "x", "y", "dw", "dh"].map((name) => [name, { field: name }]));
    this.glyph = new Bokeh.Image({ ...fields, origin: "top_left", anchor: "top_left", color_mapper: this.mappers[0] });
    figure.add_glyph(this.glyph, source);

    this.inputs = ["low", "high"].map((end) => {
      const input = make("input", end);
      Object.assign(input, { inputMode: "decimal", ariaLabel: `The ${end} end of the colours` });
      input.title = "Type a limit, or leave it empty to follow the data";
      input.addEventListener("change", () => choose(`${end}:${this.key}`, input.value.trim()));
      return input;
    });
    this.unit = make("span");
    this.ramp = make("div", "ramp", ...TICKS.map(() => make("span")));
    const stops = palette.filter((_, index) => index % 17 === 0).map((one) => `#${(one >>> 0).toString(16).padStart(8, "0")}`);
    this.ramp.style.setProperty("--ramp", stops.join());
    this.node = make("div", "colors", this.unit, this.inputs[1], this.ramp, this.inputs[0]);
    if (noValue) this.node.append(make("span", "no-value", noValue));
  }

  /** Fits the colours to `values`. Typed limits are remembered under `key`. */
  fit(values, { key, isLog, unit }) {
    const [to, from] = isLog ? [Math.log, Math.exp] : [Number, Number];
    const [fresh, last] = [values === this.values && isLog === this.isLog ? this.#automatic : robustLimits(values, isLog), this.#automatic];
    // Keep the last limits unless they fit badly, so that noise causes no flicker.
    const moved = last && (Math.abs(to(fresh[0]) - to(last[0])) + Math.abs(to(fresh[1]) - to(last[1]))) / (to(last[1]) - to(last[0]));
    if (!(last && key === this.key && isLog === this.isLog && moved < 0.15)) this.#automatic = fresh;
    Object.assign(this, { values, key, isLog });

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
    const mapper = this.mappers[Number(isLog)];
    mapper.setv({ low, high });
    this.glyph.color_mapper = mapper;
  }
}

/** The data of a source for `ColorScale`: an image with its top left corner at (x, y). */
export function imageData(values, shape, x, y, dw, dh) {
  return { image: [Bokeh.LinAlg.ndarray(values, { dtype: "float32", shape })], x: [x], y: [y], dw: [dw], dh: [dh] };
}

export const noImage = () => ({ image: [], x: [], y: [], dw: [], dh: [] });
