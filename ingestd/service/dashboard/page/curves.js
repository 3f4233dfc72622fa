// What the curve plot can show. Each function turns a panel into `lines` over `x`, and the words for them.

import { color } from "./dom.js";
import { number, plural, radialUnit, seriesName, single, summaryOf, whole } from "./format.js";

/** I(q) of a frame, or the average of a series. */
export function profile(panel) {
  const [x, y] = ["radial", "curve"].map((name) => panel.arrays.get(name).values);
  const [symbol, unit] = radialUnit(panel.radial_unit);
  const remarks = [
    panel.kind === "average" ? summaryOf(panel) : `frame ${panel.frame}${seriesName(panel)}`,
    panel.sectors && `mean of ${panel.sectors} sectors`,
    panel.bins > x.length && `each point the highest of up to ${Math.ceil(panel.bins / x.length)} bins`,
  ];
  return {
    x,
    lines: [{ y, tint: color("line") }],
    xLabel: [symbol, unit].filter(Boolean).join(" / "),
    caption: remarks.filter(Boolean).join(", "),
    reading: (at) => `${single(y[at])} ${panel.unit ?? ""} at ${symbol} = ${number(x[at])} ${unit}`,
    hasPeak: true,
  };
}

export function correlation(panel) {
  // Lag 0 holds the shot noise, and has no place on a logarithmic axis.
  const x = panel.lags.slice(1);
  const [g2, sigma] = ["g2", "sigma"].map((name) => panel.arrays.get(name).values);
  const [symbol, unit] = radialUnit(panel.radial_unit);
  const lines = panel.labels.map((label, index) => ({
    y: g2.subarray(index * panel.lags.length + 1, (index + 1) * panel.lags.length),
    name: panel.radial ? `${symbol} = ${number(panel.radial[index], 3)} ${unit}` : `region ${label}`,
    tint: `hsl(${Math.round(210 - (240 * index) / panel.labels.length)}, 90%, 66%)`,
  }));
  const some = panel.region_count > lines.length ? `, the first ${lines.length} of ${panel.region_count} regions` : "";
  return {
    x,
    lines,
    xLabel: "lag / frames",
    isLogX: true,
    caption: summaryOf(panel) + some,
    reading: (at, index) => {
      const error = number(sigma[index * panel.lags.length + 1 + at], 3);
      return `${lines[index].name}: g2 = ${number(lines[index].y[at])} ± ${error} at lag ${whole(x[at])}`;
    },
  };
}

/** One of the results by frame. */
export function history({ panel, values, lowest, highest, unit, flagged }) {
  let behind = panel.weights.reduce((a, b) => a + b);
  const x = panel.weights.map((weight) => -(behind -= weight));
  const band = flagged ? [] : [lowest, highest].map((y) => ({ y, tint: color("invalid"), isBound: true }));
  return {
    x,
    lines: [...band, { y: values, tint: color("line") }],
    xLabel: "frames ago",
    caption: `up to frame ${panel.frames.at(-1)}${seriesName(panel)}`,
    reading: (at) => {
      const frame = panel.frames[at];
      if (flagged) return `${number(100 * values[at], 3)}% of the series' recent frames, up to frame ${frame}`;
      const which = panel.weights[at] > 1 ? `mean of ${plural(panel.weights[at], "frame")} up to` : "frame";
      return `${which} ${frame}: ${single(values[at])} ${unit ?? ""}`;
    },
  };
}
