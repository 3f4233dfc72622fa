// A small line without axes, of which a page may have dozens. It is only for a glance, and cannot be zoomed.

import { make, setText } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const HEIGHT = 1000;

/** The line's element, and one for the ends of its range. */
export function makeSpark() {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("preserveAspectRatio", "none");
  for (const name of ["rules", "band", "line"])
    svg.appendChild(document.createElementNS(SVG, "path")).classList.add(name);
  return [make("div", "spark", svg), make("div", "range", make("span"), make("span"))];
}

/** A band lies between `lowest` and `highest`, and an upright rule before each point that is in `rules`. */
export function drawSpark(row, { values, lowest = [], highest = [], rules = [] }, [low, high], labels) {
  const svg = row.querySelector("svg");
  const yOf = (value) => Math.round(HEIGHT * (high > low ? (high - value) / (high - low) : 0.5));
  const eachFinite = (list, text) =>
    Array.from(list, (value, at) => (Number.isFinite(value) ? text(yOf(value), at) : "")).join("");
  // A line through values that jump about would be a solid block, so those are dots.
  const travel = values.reduce((sum, value, at) => sum + (Math.abs(value - values[at - 1]) || 0), 0);
  const joins = (at) => travel <= 40 * (high - low) && Number.isFinite(values[at - 1]);
  const paths = [
    rules.map((at) => `M${at} 0V${HEIGHT}`).join(""),
    eachFinite(highest, (y, at) => (Number.isFinite(lowest[at]) ? `M${at} ${y}h1V${yOf(lowest[at])}h-1z` : "")),
    eachFinite(values, (y, at) => (joins(at) ? `L${at + 0.5} ${y}` : `M${at + 0.5} ${y}h0`)),
  ];
  svg.setAttribute("viewBox", `0 0 ${values.length} ${HEIGHT}`);
  paths.forEach((path, at) => svg.children[at].getAttribute("d") === path || svg.children[at].setAttribute("d", path));
  const [above, below] = row.querySelector(".range").children;
  setText(above, labels[1]);
  setText(below, low === high ? "" : labels[0]);
}
