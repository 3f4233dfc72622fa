// Each scalar result over the recent frames: its mean as a line, and its range as a band.

import { byId, fill, make, setText } from "./dom.js";
import { briefRange, number, percent, seriesName, whole } from "./format.js";
import { Scale, begin, color, extremes, line, rule, write, yOf } from "./plot.js";

// A flag is drawn as the share of recent frames that have it, once there are this many.
const FLAG_WINDOW_FRAMES = 50;

export function showTraces(panels) {
  byId("no-traces").hidden = panels.length > 0;
  const [first] = panels;
  const count = first?.weights.reduce((a, b) => a + b);
  const caption = first ? `${whole(count)} frames, up to frame ${first.frames.at(-1)}${seriesName(first)}` : "";
  setText(byId("traces-caption"), caption);
  const rows = panels.flatMap((panel) => {
    const { values, shape } = panel.arrays.get("points");
    const slice = (index) => values.subarray(index * shape[2], (index + 1) * shape[2]);
    return panel.traces.map((trace, index) => {
      const [mean, lowest, highest] = [0, 1, 2].map((part) => slice(3 * index + part));
      return { ...trace, panel, mean, lowest, highest };
    });
  });
  fill(byId("trace-list"), rows, makeRow, showRow);
}

function makeRow() {
  const figure = make("p", "", make("span", "value"), make("span", "unit"));
  return make("div", "trace", make("div", "", make("p", "label"), figure), make("div", "plot", make("canvas")));
}

function runningShare(means, weights) {
  return means.map((_, last) => {
    let [flagged, frames] = [0, 0];
    for (let index = last; index >= 0 && frames < FLAG_WINDOW_FRAMES; index--) {
      flagged += means[index] * weights[index];
      frames += weights[index];
    }
    return flagged / frames;
  });
}

function showRow(node, trace) {
  const { panel, is_flag: isFlag } = trace;
  const values = isFlag ? runningShare(trace.mean, panel.weights) : trace.mean;
  const label = `${panel.name}: ${trace.label}`;
  // A region's name says enough.
  setText(node.querySelector(".label"), panel.has_regions ? trace.label : label);
  node.title = label;
  setText(node.querySelector(".value"), isFlag ? percent(values.at(-1)) : number(trace.latest));
  setText(node.querySelector(".unit"), isFlag ? "of frames" : (trace.unit ?? ""));

  const surface = begin(node.querySelector("canvas"), panel.revision, label);
  if (!surface) return;
  const { pen, width, height, em } = surface;
  const box = { left: 0.2 * em, top: 0.45 * em, width: width - 4.2 * em, height: height - 0.9 * em };
  const [low, high] = isFlag ? [0, extremes(values)[1] || 1] : [extremes(trace.lowest)[0], extremes(trace.highest)[1]];
  const scale = new Scale(low, high);
  const step = box.width / values.length;
  const xAt = (index) => box.left + step * (index + 0.5);
  if (panel.series_starts.length < values.length / 4) {
    for (const index of panel.series_starts) rule(pen, xAt(index - 0.5), 0, xAt(index - 0.5), height, "invalid");
  }
  if (!isFlag) drawBand(pen, trace, xAt, step, box, scale);
  line(pen, values, xAt, box, scale, "line", isFlag);
  const [below, above] = isFlag ? [low, high].map(percent) : briefRange(low, high);
  const x = width - 3.6 * em;
  if (low === high) return write(pen, above, x, height / 2);
  write(pen, above, x, box.top + 0.25 * em);
  write(pen, below, x, box.top + box.height - 0.2 * em);
}

function drawBand(pen, { lowest, highest }, xAt, step, box, scale) {
  const band = new Path2D();
  highest.forEach((value, index) => {
    const top = yOf(box, scale, value);
    band.rect(xAt(index - 0.5), top, step, yOf(box, scale, lowest[index]) - top);
  });
  pen.fillStyle = color("line");
  pen.globalAlpha = 0.22;
  pen.fill(band);
  pen.globalAlpha = 1;
}
