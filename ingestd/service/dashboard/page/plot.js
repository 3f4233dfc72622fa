// Canvases, scales, colour maps and axes.

import { brief } from "./format.js";

const style = getComputedStyle(document.documentElement);
export const color = (name) => style.getPropertyValue(`--${name}`).trim();
export const rem = () => parseFloat(style.fontSize);

const channelsOf = (hex) => [0, 2, 4].map((at) => parseInt(hex.slice(at, at + 2), 16));
const asPixel = ([red, green, blue]) => (255 << 24) | (blue << 16) | (green << 8) | red;

function colorMap(stops) {
  const colors = stops.split(" ").map(channelsOf);
  return Uint32Array.from({ length: 256 }, (_, level) => {
    const position = (level / 256) * (colors.length - 1);
    const [below, above] = colors.slice(Math.floor(position));
    return asPixel(below.map((value, index) => Math.round(value + (above[index] - value) * (position % 1))));
  });
}

// Perceptually uniform maps by van der Walt and Smith, which are in the public domain (CC0).
export const INFERNO = colorMap("000004 1b0c41 4a0c6b 781c6d a52c60 cf4446 ed6925 fb9b06 f7d13d fcffa4");
export const VIRIDIS = colorMap("440154 482878 3e4989 31688e 26828e 1f9e89 35b779 6ece58 b5de2b fde725");

const drawn = new WeakMap();

/** Clears a canvas for drawing in CSS pixels. Returns null if it already shows `state` at this size. */
export function begin(canvas, ...state) {
  const [width, height, ratio] = [canvas.clientWidth, canvas.clientHeight, devicePixelRatio];
  const key = [width, height, ratio, rem(), ...state].join();
  if (drawn.get(canvas) === key || !width || !height) return null;
  drawn.set(canvas, key);
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(height * ratio);
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = `${0.85 * rem()}px ${style.fontFamily}`;
  pen.textBaseline = "middle";
  pen.lineJoin = "round";
  return { pen, width, height, em: rem() };
}

export class Scale {
  constructor(low, high, isLog = false) {
    if (!(high > low)) [low, high] = isLog ? [(low || 1) / 2, (low || 1) * 2] : [(low || 0) - 1, (low || 0) + 1];
    Object.assign(this, { low, high, isLog });
    this.origin = isLog ? Math.log(low) : low;
    this.span = (isLog ? Math.log(high) : high) - this.origin;
  }

  /** The position of `value` on the scale: 0 at `low` and 1 at `high`. */
  of(value) {
    return ((this.isLog ? Math.log(Math.max(value, 1e-38)) : value) - this.origin) / this.span;
  }

  ticks(most) {
    const { low, high } = this;
    if (this.isLog && high / low > 4) {
      const first = Math.floor(Math.log10(low));
      const powers = Array.from({ length: Math.ceil(Math.log10(high)) - first + 1 }, (_, n) => 10 ** (first + n));
      const within = (factors) =>
        powers.flatMap((power) => factors.map((factor) => factor * power)).filter((v) => v >= low && v <= high);
      const found = [[1, 2, 5], [1, 3]].map(within).find((ticks) => ticks.length <= most) ?? within([1]);
      return found.filter((_, index) => index % Math.ceil(found.length / most) === 0);
    }
    const least = (high - low) / Math.max(1, most);
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
    const first = Math.ceil(low / step);
    return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step + 0);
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

/** A colour scale for an image, from percentiles, so that a few hot or cold pixels do not set it. */
export function robustScale(values, isLog) {
  const step = 2 * Math.floor(values.length / 60000) + 1;
  const picked = [];
  for (let index = 0; index < values.length; index += step) {
    if (Number.isFinite(values[index]) && (!isLog || values[index] > 0)) picked.push(values[index]);
  }
  const sorted = Float32Array.from(picked).sort();
  let [low, high] = [0.005, 0.9997].map((share) => sorted[Math.round(share * (sorted.length - 1))]);
  if (!(high > low)) [low, high] = extremes(values, isLog ? 0 : -Infinity);
  if (!isLog) return new Scale(low, high);
  // Start the scale below the lowest positive value, so that pixels with one photon stand out from empty
  // ones.
  return new Scale(Math.max(0.7 * low, high / 1e5), high, true);
}

const scratch = document.createElement("canvas");

/** Draws `values` into `box`. NaN has the colour for what is invalid. */
export function paint(pen, values, [rows, columns], scale, colors, box) {
  const image = new ImageData(columns, rows);
  const pixels = new Uint32Array(image.data.buffer);
  const invalid = asPixel(channelsOf(color("invalid").slice(1)));
  for (let index = 0; index < pixels.length; index++) {
    const level = 255 * scale.of(values[index]);
    pixels[index] = Number.isNaN(level) ? invalid : colors[Math.max(0, Math.min(255, Math.round(level)))];
  }
  [scratch.width, scratch.height] = [columns, rows];
  scratch.getContext("2d").putImageData(image, 0, 0);
  // Draw strongly magnified pixels as sharp squares. Smooth the image otherwise, or a fractional
  // magnification would show as a grid pattern.
  pen.imageSmoothingEnabled = rows > 1 && box.width * devicePixelRatio < 2.5 * columns;
  pen.imageSmoothingQuality = "high";
  pen.drawImage(scratch, box.left, box.top, box.width, box.height);
}

const LEVELS = Float32Array.from({ length: 256 }, (_, level) => level);

export function colorBar(pen, colors, box) {
  const isUpright = box.height > box.width;
  const levels = isUpright ? LEVELS.toReversed() : LEVELS;
  paint(pen, levels, isUpright ? [256, 1] : [1, 256], new Scale(0, 255), colors, box);
}

export function write(pen, text, x, y, align = "left", tone = "muted") {
  pen.textAlign = align;
  pen.fillStyle = color(tone);
  pen.fillText(text, x, y);
}

export function rule(pen, x0, y0, x1, y1, tone = "grid") {
  pen.beginPath();
  pen.moveTo(x0, y0);
  pen.lineTo(x1, y1);
  pen.strokeStyle = color(tone);
  pen.lineWidth = Math.max(1, rem() / 16);
  pen.stroke();
}

export const yOf = (box, scale, value) => box.top + box.height * (1 - Math.max(0, Math.min(1, scale.of(value))));

export function leftAxis(pen, box, scale, label = brief) {
  for (const tick of scale.ticks(Math.max(2, Math.floor(box.height / rem() / 2)))) {
    const y = yOf(box, scale, tick);
    rule(pen, box.left, y, box.left + box.width, y);
    write(pen, label(tick), box.left - 0.4 * rem(), y, "right");
  }
}

/** A line through `values`, broken at NaN. With `shade`, what lies under it is tinted. */
export function line(pen, values, xAt, box, scale, tone, shade = false) {
  const [path, area, floor] = [new Path2D(), new Path2D(), box.top + box.height];
  values.forEach((value, index) => {
    if (!Number.isFinite(value)) return;
    const [x, y] = [xAt(index), yOf(box, scale, value)];
    if (!Number.isFinite(values[index - 1])) {
      path.moveTo(x - 0.01, y);
      area.moveTo(x, floor);
    }
    path.lineTo(x, y);
    area.lineTo(x, y);
    if (!Number.isFinite(values[index + 1])) area.lineTo(x, floor);
  });
  pen.strokeStyle = pen.fillStyle = color(tone);
  pen.lineWidth = 0.11 * rem();
  pen.lineCap = "round";
  pen.stroke(path);
  if (shade) {
    pen.globalAlpha = 0.16;
    pen.fill(area);
    pen.globalAlpha = 1;
  }
}

/** The largest centred box with the image's aspect ratio that fits into `width` x `height`. */
export function fit([rows, columns], width, height) {
  const zoom = Math.max(0, Math.min(width / columns, height / rows));
  return { left: (width - zoom * columns) / 2, top: (height - zoom * rows) / 2, width: zoom * columns, height: zoom * rows };
}

/**
 * Calls `react` whenever the pointer moves. Returns a function that gives the pointer's position in a box, as
 * fractions of the box's size, or null if the pointer is outside.
 */
export function trackPointer(canvas, react) {
  let at = null;
  for (const type of ["pointermove", "pointerleave"]) {
    canvas.addEventListener(type, (event) => {
      at = type === "pointermove" ? [event.offsetX, event.offsetY] : null;
      react();
    });
  }
  return (box) => {
    if (!at || !box) return null;
    const place = { across: (at[0] - box.left) / box.width, down: (at[1] - box.top) / box.height };
    return Object.values(place).every((share) => share >= 0 && share < 1) ? place : null;
  };
}
