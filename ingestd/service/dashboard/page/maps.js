// Scan maps, as they fill.

import { byId, chosenPanel, fill, make, setText } from "./dom.js";
import { briefRange, number, percent, seriesName } from "./format.js";
import { VIRIDIS, begin, colorBar, fit, paint, rem, robustScale, trackPointer, write } from "./plot.js";

const grid = byId("map-grid");
const tiles = new WeakMap();
let shown = null;

export function showMaps(panels) {
  shown = chosenPanel(byId("maps-choice"), panels);
  if (!shown) return;
  const { values, shape: [count, ...shape] } = shown.arrays.get("images");
  grid.style.gridTemplateColumns = `repeat(${bestColumns(count, shape)}, 1fr)`;
  const size = shape[0] * shape[1];
  const maps = shown.maps.map((map, index) => ({ ...map, shape, values: values.subarray(index * size, (index + 1) * size) }));
  fill(grid, maps, makeTile, (node, map) => {
    setText(node.firstChild, map.label);
    Object.assign(tiles.get(node), map);
  });
  for (const node of grid.children) draw(tiles.get(node));
  showCaption();
}

/** The number of grid columns that makes the maps largest. */
function bestColumns(count, shape) {
  const widthWith = (columns) => {
    const height = grid.clientHeight / Math.ceil(count / columns) - 3.2 * rem();
    return fit(shape, grid.clientWidth / columns, height).width;
  };
  return Array.from({ length: count }, (_, n) => n + 1).reduce((best, n) => (widthWith(n) > widthWith(best) ? n : best));
}

function makeTile() {
  const canvas = make("canvas");
  const node = make("div", "", make("p", "label"), make("div", "plot", canvas));
  tiles.set(node, { canvas, pointerIn: trackPointer(canvas, showCaption) });
  return node;
}

function draw(tile) {
  const surface = begin(tile.canvas, shown.revision);
  if (!surface) return;
  const { pen, width, height, em } = surface;
  const box = (tile.box = { ...fit(tile.shape, width, height - 1.7 * em), top: 0 });
  const scale = robustScale(tile.values, false);
  paint(pen, tile.values, tile.shape, scale, VIRIDIS, box);
  colorBar(pen, VIRIDIS, { ...box, top: box.height + 0.25 * em, height: 0.3 * em });
  const [low, high] = briefRange(scale.low, scale.high);
  write(pen, low, box.left, box.height + 1.2 * em);
  write(pen, high, box.left + box.width, box.height + 1.2 * em, "right");
}

function showCaption() {
  const thinned = shown.step > 1 ? `, one position in ${shown.step} each way` : "";
  const done = percent(Math.floor(100 * shown.measured) / 100);
  let text = `${shown.scan.join(" × ")} scan${seriesName(shown)}, ${done} measured${thinned}`;
  for (const node of grid.children) {
    const { pointerIn, box, shape, values, unit } = tiles.get(node);
    const at = pointerIn(box);
    if (!at) continue;
    const [row, column] = [Math.floor(at.down * shape[0]), Math.floor(at.across * shape[1])];
    text = `row ${row * shown.step}, column ${column * shown.step}: ${number(values[row * shape[1] + column])} ${unit}`;
  }
  setText(byId("maps-caption"), text);
}
