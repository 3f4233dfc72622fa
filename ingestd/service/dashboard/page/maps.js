// Scan maps as they fill: sums, centres of mass, radial ranges, and the phase. They zoom together.

import { byId, make, rem, setText } from "./dom.js";
import { percent, seriesName } from "./format.js";
import { Picture } from "./picture.js";
import { Viewport } from "./plot.js";
import { Menu } from "./switches.js";

const ALL = "all";

const grid = byId("map-grid");
const [analysisMenu, mapMenu] = ["maps-choice", "map-choice"].map((id) => new Menu(byId(id)));
const viewport = new Viewport();
const tiles = [];

/** The key of the panel that is chosen, if there are any maps. */
export function mapsKey({ offers }) {
  const entries = offers.filter((key) => key.startsWith("maps:")).map((key) => [key, key.slice(5)]);
  return analysisMenu.offer(entries);
}

export function showMaps(panels, overview) {
  const key = mapsKey(overview);
  byId("maps").hidden = !key;
  if (!key) return;
  const panel = panels.get(key);
  const labels = panel?.images?.map((image) => image.label) ?? [""];
  const chosen = mapMenu.offer([[ALL, "All"], ...labels.map((label) => [`map:${label}`, label])]);
  mapMenu.select.hidden = labels.length < 2;
  const shown = [...labels.keys()].filter((index) => [ALL, `map:${labels[index]}`].includes(chosen));

  while (tiles.length > shown.length) removeTile(tiles.pop());
  while (tiles.length < shown.length) tiles.push(addTile());
  grid.style.gridTemplateColumns = `repeat(${bestColumns(shown.length, panel?.shape ?? [1, 1])}, minmax(0, 1fr))`;
  tiles.forEach(({ label }, at) => setText(label, labels[shown[at]]));
  // The maps share one view, so their plots must be of one size, however many lines their names take.
  const nameHeight = Math.max(...tiles.map(({ label }) => label.offsetHeight));
  tiles.forEach(({ label, picture }, at) => {
    label.parentNode.style.height = `${nameHeight}px`;
    picture.show(panel, shown[at], { key: `${key}:${labels[shown[at]]}`, isLog: false }, "No map has come yet");
  });
}

function addTile() {
  const label = make("p", "label");
  const picture = new Picture(viewport, Bokeh.Palettes.Viridis256, "not measured", describe);
  grid.append(make("div", "tile", make("div", "", label), picture.node));
  return { label, picture };
}

function removeTile({ picture }) {
  picture.show(null);
  picture.plot.remove();
  picture.node.parentNode.remove();
}

/** The number of grid columns that makes the maps largest. */
function bestColumns(count, [rows, columns]) {
  const zoomWith = (across) =>
    Math.min(grid.clientWidth / across / columns, (grid.clientHeight / Math.ceil(count / across) - 3.4 * rem()) / rows);
  return Array.from({ length: count }, (_, n) => n + 1).reduce((best, n) => (zoomWith(n) > zoomWith(best) ? n : best));
}

function describe() {
  const { panel, window } = tiles[0]?.picture.drawn ?? {};
  let caption = "";
  if (panel) {
    const binned = window.bin > 1 ? `, means of ${window.bin} × ${window.bin}` : "";
    const gone = tiles[0].picture.isGone ? "; no more of it is held" : "";
    caption = `${panel.shape.join(" × ")} scan${seriesName(panel)}, ${percent(Math.floor(100 * panel.measured) / 100)} measured${binned}${gone}`;
  }
  setText(byId("maps-caption"), caption);
  const pointed = tiles
    .filter(({ picture }) => picture.reading)
    .sort((a, b) => b.picture.plot.pointedAt - a.picture.plot.pointedAt);
  setText(byId("maps-pointer"), pointed[0]?.picture.reading ?? "");
}
