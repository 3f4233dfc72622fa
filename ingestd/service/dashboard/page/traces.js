// Each scalar result and frame field over the recent frames: its mean as a line, and its range as a band.

import { byId, fill, make, setText } from "./dom.js";
import { briefRange, number, plural, seriesName, whole } from "./format.js";
import { extremes } from "./plot.js";
import { drawSpark, makeSpark } from "./spark.js";
import { choose } from "./switches.js";

// A boolean result is drawn as the fraction of frames in which it is true, over a window of this many frames.
const FLAG_WINDOW_FRAMES = 50;

const share = (fraction) => `${number(100 * fraction, 3)}%`;

export function tracesIn(panels) {
  return [...panels.values()]
    .filter((panel) => panel.kind === "traces")
    .flatMap((panel) => (panel.rows ??= rowsOf(panel)));
}

function rowsOf(panel) {
  const { values, shape } = panel.arrays.get("points");
  return panel.traces.map((trace, index) => {
    const [mean, lowest, highest] = [0, 1, 2].map((part) =>
      values.subarray((3 * index + part) * shape[2], (3 * index + part + 1) * shape[2]),
    );
    const names = { key: `trace:${panel.name}:${trace.label}`, title: panel.prefix + trace.label };
    return { ...trace, ...names, panel, lowest, highest, values: trace.flagged ? runningShare(mean, panel) : mean };
  });
}

/** The window never reaches back into an earlier series. */
function runningShare(means, { weights, series_starts: starts }) {
  return means.map((_, last) => {
    const first = starts.findLast((start) => start <= last) ?? 0;
    let [flagged, frames] = [0, 0];
    for (let index = last; index >= first && frames < FLAG_WINDOW_FRAMES; index--) {
      flagged += means[index] * weights[index];
      frames += weights[index];
    }
    const endsSeries = last === means.length - 1 || starts.includes(last + 1);
    return frames >= FLAG_WINDOW_FRAMES || endsSeries ? flagged / frames : NaN;
  });
}

export function showTraces(panels) {
  const traces = tracesIn(panels);
  byId("no-traces").hidden = traces.length > 0;
  byId("traces").hidden = !traces.length && !(byId("curve").hidden && byId("maps").hidden);
  const first = traces[0]?.panel;
  const count = first?.weights.reduce((a, b) => a + b);
  setText(
    byId("traces-caption"),
    first ? `${plural(count, "frame")}, up to ${first.frames.at(-1)}${seriesName(first)}` : "",
  );
  fill(byId("trace-list"), traces, makeRow, showRow);
}

function makeRow() {
  const figure = make("p", "", make("span", "value"), make("span", "unit"));
  const row = make("button", "trace", make("div", "", make("p", "label"), figure), ...makeSpark());
  row.title = "Show it as the curve";
  row.addEventListener("click", () => choose("curve-choice", row.trace.key));
  return row;
}

function showRow(row, trace) {
  if (row.trace === trace) return;
  row.trace = trace;
  const { panel, flagged, values } = trace;
  setText(row.querySelector(".label"), trace.title);
  setText(row.querySelector(".value"), flagged ? share(flagged[0] / flagged[1]) : number(trace.latest));
  setText(
    row.querySelector(".unit"),
    flagged ? `${whole(flagged[0])} of ${whole(flagged[1])} in this series` : (trace.unit ?? ""),
  );
  const rules = panel.series_starts.length < values.length / 4 ? panel.series_starts : [];
  const range = flagged ? [0, extremes(values)[1] || 1] : [extremes(trace.lowest)[0], extremes(trace.highest)[1]];
  drawSpark(
    row,
    flagged ? { values, rules } : { ...trace, rules },
    range,
    flagged ? range.map(share) : briefRange(...range),
  );
}
