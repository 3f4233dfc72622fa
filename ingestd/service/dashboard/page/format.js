// Numbers and units as text.

const UNITS = new Map([
  ["q_nm^-1", ["q", "nm⁻¹"]],
  ["q_A^-1", ["q", "Å⁻¹"]],
  ["2th_deg", ["2θ", "°"]],
  ["2th_rad", ["2θ", "rad"]],
  ["r_mm", ["r", "mm"]],
]);

export const whole = (value) => Math.round(value).toLocaleString("en-US");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const clockTime = (date) => date.toLocaleTimeString("en-GB");
export const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const seriesName = (panel) => (panel.series === null ? "" : ` of series ${panel.series}`);
export const summaryOf = (panel) =>
  `${plural(panel.frames, "frame")}${seriesName(panel)}${panel.is_final ? "" : " so far"}`;

/** The symbol and unit for one of pyFAI's radial units. */
export const radialUnit = (name) => UNITS.get(name) ?? [name, ""];

/** Whole numbers in full, and others to `digits` figures. */
export function number(value, digits = 5) {
  if (!Number.isFinite(value)) return "–";
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-3)) return value.toExponential(digits - 2);
  if (Number.isInteger(value) || size >= 10 ** (digits - 1)) return whole(value);
  return value.toLocaleString("en-US", { maximumSignificantDigits: digits });
}

/** Formats a number briefly enough for an axis label. */
export function brief(value, digits = 3) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-3)) return value.toExponential(1);
  const notation = size >= 1e4 ? "compact" : "standard";
  return value.toLocaleString("en-US", { notation, maximumSignificantDigits: digits });
}

/** The two ends of a range, with enough figures to tell them apart. */
export function briefRange(low, high) {
  const closeness = Math.max(Math.abs(low), Math.abs(high)) / (high - low);
  const digits = Number.isFinite(closeness) ? Math.min(7, Math.max(3, Math.ceil(Math.log10(closeness)) + 1)) : 4;
  return [brief(low, digits), brief(high, digits)];
}

/** A float32 in full, without passing its rounding off as digits. */
export const single = (value) =>
  Math.abs(value) > 2 ** 24 && Number.isFinite(value) ? value.toExponential(6) : number(value);

export const span = (first, last) => (first === last ? `${first}` : `${first}–${last}`);

export function byteSize(bytes) {
  const power = Math.max(0, Math.min(5, Math.floor(Math.log2(bytes) / 10)));
  return `${brief(bytes / 1024 ** power, 4)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export function byteRate(perSecond) {
  // A few bytes a second are only ZeroMQ heartbeats, so show them as no input.
  if (perSecond < 100) return "0 B/s";
  const power = Math.min(3, Math.floor(Math.log10(perSecond) / 3));
  return `${brief(perSecond / 1000 ** power)} ${["B", "kB", "MB", "GB"][power]}/s`;
}

export function duration(seconds) {
  if (seconds < 1) return `${brief(1000 * seconds, 2)} ms`;
  if (seconds < 120) return `${brief(seconds, seconds < 100 ? 2 : 3)} s`;
  if (seconds < 7200) return `${whole(seconds / 60)} min`;
  return seconds < 172800 ? `${whole(seconds / 3600)} h` : `${whole(seconds / 86400)} days`;
}
