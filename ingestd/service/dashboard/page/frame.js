// The latest frame, with its peaks and regions.

import { byId, setText } from "./dom.js";
import { brief, duration, number, plural, seriesName } from "./format.js";
import { INFERNO, begin, color, colorBar, fit, paint, robustScale, trackPointer, write, yOf } from "./plot.js";

const STALE_S = 3;
const REGION_COLORS = ["#4df0e0", "#8dff70", "#7fb8ff", "#ffffff"];

const canvas = byId("frame-plot");
const pointerIn = trackPointer(canvas, showPointer);
let shown = null;
let shownChannel = null;
let box = null;
let scale = null;

const isHit = (panel) => panel.peaks.some((list) => list.hit);

export function showFrame(latest, overview) {
  const waitsForHit = byId("hits-only").checked && latest?.peaks.length && !isHit(latest);
  if (!(waitsForHit && shown && shownChannel === overview.channel)) shown = latest;
  shownChannel = overview.channel;
  byId("no-frame").hidden = Boolean(shown);
  setText(byId("no-frame"), overview.channel === null ? "No frame has come yet" : "Waiting for a frame");
  byId("hits-only-choice").hidden = !shown?.peaks.length;
  byId("overlay-choice").hidden = !(shown?.peaks.length || shown?.regions.length);
  describe(overview.clock);
  const [isLog, hasMarks] = [byId("frame-log").checked, byId("overlay").checked];
  const surface = begin(canvas, shown?.revision, isLog, hasMarks);
  if (surface && shown) draw(surface, isLog, hasMarks);
  showPointer();
}

function describe(clock) {
  let [caption, facts, peaks] = ["", "", ""];
  if (shown) {
    const age = clock - shown.at;
    caption = `${shown.frame}${seriesName(shown)}${age > STALE_S ? `, ${duration(Math.round(age))} ago` : ""}`;
    facts = `${shown.shape.join(" × ")}${shown.bin > 1 ? `, binned by ${shown.bin}` : ""}`;
    const named = (list) => (shown.peaks.length > 1 ? `${list.name}: ` : "");
    peaks = shown.peaks.map((list) => `${named(list)}${plural(list.found, "peak")}, ${list.hit ? "hit" : "no hit"}`).join("; ");
  }
  setText(byId("frame-caption"), caption);
  setText(byId("frame-facts"), facts);
  setText(byId("frame-peaks"), peaks);
}

/** Keeps the previous frame's colour scale unless it fits badly, so that noise causes no flicker. */
function steadyScale(values, isLog) {
  const fresh = robustScale(values, isLog);
  const isNear = scale?.isLog === isLog && Math.abs(scale.of(fresh.low)) + Math.abs(scale.of(fresh.high) - 1) < 0.15;
  return isNear ? scale : fresh;
}

function draw({ pen, width, height, em }, isLog, hasMarks) {
  const { values, shape } = shown.arrays.get("image");
  box = fit(shape, width - 4.6 * em, height);
  scale = steadyScale(values, isLog);
  paint(pen, values, shape, scale, INFERNO, box);

  const legendHeight = Math.min(height, Math.max(box.height, 16 * em));
  const [top, bottom] = [(height - legendHeight) / 2, (height + legendHeight) / 2];
  const bar = { left: box.left + box.width + 0.7 * em, top: top + 1.8 * em, width: 0.8 * em, height: legendHeight - 4.8 * em };
  colorBar(pen, INFERNO, bar);
  write(pen, shown.unit, bar.left, top + 0.6 * em);
  for (const tick of scale.ticks(Math.floor(bar.height / em / 3.5))) {
    write(pen, brief(tick), bar.left + 1.15 * em, yOf(bar, scale, tick));
  }
  pen.fillStyle = color("invalid");
  pen.fillRect(bar.left, bottom - 2.1 * em, bar.width, bar.width);
  write(pen, "invalid", bar.left, bottom - 0.55 * em);

  if (!hasMarks) return;
  pen.beginPath();
  pen.rect(box.left, box.top, box.width, box.height);
  pen.clip();
  // Peaks and regions are in unbinned detector pixels, with the first pixel's centre at (0, 0).
  const zoom = box.width / (shape[1] * shown.bin);
  const place = (row, column) => [box.left + (column + 0.5) * zoom, box.top + (row + 0.5) * zoom];
  pen.lineWidth = 0.11 * em;
  shown.peaks.forEach((list, index) => {
    const spots = shown.arrays.get(`peaks ${list.name}`).values;
    pen.strokeStyle = REGION_COLORS[index % REGION_COLORS.length];
    for (let at = 0; at < spots.length; at += 2) circle(pen, place(spots[at], spots[at + 1]), 0.45 * em);
  });
  shown.regions.forEach((region, index) => {
    drawRegion(pen, region, place, zoom, em, REGION_COLORS[index % REGION_COLORS.length]);
  });
}

function circle(pen, [x, y], radius) {
  pen.beginPath();
  pen.arc(x, y, radius, 0, 2 * Math.PI);
  pen.stroke();
}

function drawRegion(pen, { name, rect, annulus }, place, zoom, em, tint) {
  pen.strokeStyle = tint;
  pen.lineWidth = Math.round(0.14 * em);
  let x, y;
  if (rect) {
    const [left, top] = place(rect.rows[0] - 0.5, rect.columns[0] - 0.5);
    const [right, bottom] = place(rect.rows[1] - 0.5, rect.columns[1] - 0.5);
    pen.strokeRect(left, top, right - left, bottom - top);
    [x, y] = [(left + right) / 2, top];
  } else {
    const center = place(...annulus.center);
    for (const radius of [annulus.inner, annulus.outer]) circle(pen, center, radius * zoom);
    [x, y] = [center[0], center[1] - annulus.outer * zoom];
  }
  const half = pen.measureText(name).width / 2 + 0.3 * em;
  x = Math.max(box.left + half, Math.min(box.left + box.width - half, x));
  y = Math.max(box.top + 0.6 * em, y);
  pen.fillStyle = color("page");
  pen.fillRect(x - half, y - 0.6 * em, 2 * half, 1.2 * em);
  pen.fillStyle = tint;
  pen.textAlign = "center";
  pen.fillText(name, x, y);
}

function showPointer() {
  const at = shown && pointerIn(box);
  let text = "";
  if (at) {
    const { values, shape } = shown.arrays.get("image");
    const [row, column] = [Math.floor(at.down * shape[0]), Math.floor(at.across * shape[1])];
    const value = values[row * shape[1] + column];
    const reading = Number.isNaN(value) ? "invalid" : `${number(value)} ${shown.unit}`;
    text = `row ${row * shown.bin}, column ${column * shown.bin}: ${reading}`;
  }
  setText(byId("frame-pointer"), text);
}
