// I(q) of the latest frame, above its waterfall.

import { byId, chosenPanel, setText } from "./dom.js";
import { brief, duration, number, radialUnit, seriesName } from "./format.js";
import { Scale, VIRIDIS, begin, colorBar, extremes, leftAxis, line, paint, robustScale, rule, trackPointer, write, yOf } from "./plot.js";

const canvas = byId("curve-plot");
const pointerIn = trackPointer(canvas, showPointer);
let shown = null;
let area = null;

export function showCurve(panels) {
  shown = chosenPanel(byId("curve-choice"), panels);
  if (!shown) return;
  const sectors = shown.sectors ? `, mean of ${shown.sectors} sectors` : "";
  setText(byId("curve-caption"), `frame ${shown.frame}${seriesName(shown)}${sectors}`);
  const curve = shown.arrays.get("curve").values;
  const top = curve.indexOf(extremes(curve)[1]);
  setText(byId("curve-peak"), top < 0 ? "" : `Highest: ${reading(top)}`);
  const isLog = byId("curve-log").checked;
  const surface = begin(canvas, shown.revision, isLog);
  if (surface) draw(surface, curve, isLog);
  showPointer();
}

/** The radial axis, from the outer edge of the first bin to the outer edge of the last. */
function radialScale(count) {
  const [first, last] = shown.radial_range;
  const half = count > 1 ? (last - first) / (count - 1) / 2 : 0;
  return new Scale(first - half, last + half);
}

function reading(index) {
  const curve = shown.arrays.get("curve").values;
  const [{ low, high }, [symbol, unit]] = [radialScale(curve.length), radialUnit(shown.radial_unit)];
  const position = low + ((index + 0.5) / curve.length) * (high - low);
  return `${number(curve[index], 4)} ${shown.unit} at ${symbol} = ${number(position, 4)} ${unit}`;
}

function draw({ pen, width, height, em }, curve, isLog) {
  const [left, across, free] = [3.6 * em, width - 7.4 * em, height - 2.4 * em];
  const upper = { left, top: 0.5 * em, width: across, height: 0.52 * free };
  const lower = { left, top: upper.top + upper.height + 1.7 * em, width: across, height: 0.48 * free };
  area = { left, top: 0, width: across, height };
  const waterfall = shown.arrays.get("waterfall");

  // Take the top of the axis from the whole waterfall, so that it holds still while the beam flickers.
  const [low] = extremes(curve, isLog ? 0 : -Infinity);
  const [, high] = extremes(waterfall.values);
  const scale = isLog ? new Scale(Math.max(0.8 * low, high / 1e7), 1.2 * high, true) : new Scale(Math.min(0, low), 1.05 * high);
  leftAxis(pen, upper, scale);
  const radial = radialScale(curve.length);
  const axisY = upper.top + upper.height + 0.9 * em;
  for (const tick of radial.ticks(Math.floor(across / em / 3))) {
    const x = left + across * radial.of(tick);
    rule(pen, x, upper.top, x, upper.top + upper.height);
    if (x < left + across - 0.5 * em) write(pen, brief(tick, 4), x, axisY, "center");
  }
  write(pen, radialUnit(shown.radial_unit).filter(Boolean).join(" / "), width, axisY, "right");
  write(pen, shown.unit, width, upper.top + 0.2 * em, "right");
  line(pen, curve, (index) => left + (across * (index + 0.5)) / curve.length, upper, scale, "line", true);

  const colors = robustScale(waterfall.values, isLog);
  paint(pen, waterfall.values, waterfall.shape, colors, VIRIDIS, lower);
  const bar = { ...lower, left: left + across + 0.5 * em, width: 0.6 * em };
  colorBar(pen, VIRIDIS, bar);
  for (const tick of colors.ticks(Math.floor(bar.height / em / 2.2))) {
    const y = Math.min(yOf(bar, colors, tick), height - 0.5 * em);
    write(pen, brief(tick), bar.left + 0.9 * em, y);
  }
  write(pen, "latest", left - 0.4 * em, lower.top + 0.5 * em, "right");
  const oldest = shown.span_s >= 1 ? `−${duration(Math.round(shown.span_s))}` : "first";
  if (waterfall.shape[0] > 1) write(pen, oldest, left - 0.4 * em, lower.top + lower.height - 0.5 * em, "right");
}

function showPointer() {
  const at = shown && pointerIn(area);
  setText(byId("curve-pointer"), at ? reading(Math.floor(at.across * shown.arrays.get("curve").values.length)) : "");
}
