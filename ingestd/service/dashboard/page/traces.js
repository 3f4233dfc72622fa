// Each scalar result over the recent frames: its mean as a line, and its range as a band.

import { byId, fill, make, setText } from "./dom.js";
import { brief, briefRange, number, percent, seriesName, whole } from "./format.js";
import { Scale, begin, color, extremes, leftAxis, line, rem, rule, write, yOf } from "./plot.js";

// A boolean result is drawn as the fraction of frames in which it is true, over a window of this many frames.
const FLAG_WINDOW_FRAMES = 50;
const ROOMY_REM = 9;

export function showTraces(panels) {
  byId("no-traces").hidden = panels.length > 0;
  const [first] = panels;
  const count = first?.weights.reduce((a, b) => a + b);
  const caption = first ? `${whole(count)} frames, up to frame ${first.frame}${seriesName(first)}` : "";
  setText(byId("traces-caption"), caption);
  const rows = panels.flatMap((panel) => {
    const { values, shape } = panel.arrays.get("points");
    const slice = (index) => values.subarray(index * shape[2], (index + 1) * shape[2]);
    return panel.traces.map((trace, index) => {
      const [mean, lowest, highest] = [0, 1, 2].map((part) => slice(3 * index + part));
      return { ...trace, panel, mean, lowest, highest };
    });
  });
  const list = byId("trace-list");
  const isRoomy = list.clientHeight > ROOMY_REM * rem() * rows.length;
  list.classList.toggle("roomy", isRoomy);
  // The rows share the list's height, so all must exist before the first is measured and drawn.
  fill(list, rows, makeRow, () => {});
  rows.forEach((row, index) => showRow(list.children[index], row, isRoomy));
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
    return frames >= FLAG_WINDOW_FRAMES || last === means.length - 1 ? flagged / frames : NaN;
  });
}

/** Whether values jump about so much that a line through them would be a solid block. */
function isScattered(values, scale) {
  let travel = 0;
  for (let index = 1; index < values.length; index++) travel += Math.abs(values[index] - values[index - 1]) || 0;
  return travel > 40 * (scale.high - scale.low);
}

function drawDots(pen, values, xAt, box, scale) {
  const size = 0.16 * rem();
  pen.fillStyle = color("line");
  values.forEach((value, index) => pen.fillRect(xAt(index) - size / 2, yOf(box, scale, value) - size / 2, size, size));
}

function showRow(node, trace, isRoomy) {
  const { panel, is_flag: isFlag } = trace;
  const values = isFlag ? runningShare(trace.mean, panel.weights) : trace.mean;
  const label = `${panel.name}: ${trace.label}`;
  // A region's trace is labelled with the region's name alone, without the analysis's.
  setText(node.querySelector(".label"), panel.has_regions ? trace.label : label);
  node.title = label;
  setText(node.querySelector(".value"), isFlag ? percent(values.at(-1)) : number(trace.latest));
  setText(node.querySelector(".unit"), isFlag ? "of frames" : (trace.unit ?? ""));

  const surface = begin(node.querySelector("canvas"), panel.revision, label);
  if (!surface) return;
  const { pen, width, height, em } = surface;
  const box = { left: (isRoomy ? 4 : 0.2) * em, top: 0.45 * em, width: width - 4.2 * em, height: height - 0.9 * em };
  const [low, high] = isFlag ? [0, extremes(values)[1] || 1] : [extremes(trace.lowest)[0], extremes(trace.highest)[1]];
  const margin = isRoomy ? 0.1 * (high - low) : 0;
  const scale = new Scale(low === 0 ? 0 : low - margin, isFlag ? Math.min(1, high + margin) : high + margin);
  if (isRoomy) leftAxis(pen, box, scale, isFlag ? (share) => `${brief(100 * share)}%` : (tick) => brief(tick, 5));
  const step = box.width / values.length;
  const xAt = (index) => box.left + step * (index + 0.5);
  if (panel.series_starts.length < values.length / 4) {
    for (const index of panel.series_starts) rule(pen, xAt(index - 0.5), 0, xAt(index - 0.5), height, "invalid");
  }
  if (!isFlag) drawBand(pen, trace, xAt, step, box, scale);
  if (isScattered(values, scale)) drawDots(pen, values, xAt, box, scale);
  else line(pen, values, xAt, box, scale, "line", isFlag);
  if (isRoomy) return;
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
