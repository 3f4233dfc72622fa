// The latest frame, the last hit or a mean image, with its peaks and the regions.

import { byId, color, rem, setText } from "./dom.js";
import { duration, plural, seriesName, summaryOf } from "./format.js";
import { Picture } from "./picture.js";
import { Viewport } from "./plot.js";
import { Regions } from "./regions.js";
import { Menu, rememberBox } from "./switches.js";

const STALE_S = 3;
const ABSENCES = { frame: "Waiting for a frame", hit: "No hit has come yet", mean: "No mean image has come yet" };

const menu = new Menu(byId("frame-choice"));
const [logBox, marksBox] = ["frame-log", "overlay"].map((id) => rememberBox(byId(id)));
const picture = new Picture(new Viewport(), Bokeh.Palettes.Inferno256, "invalid", describe);
byId("frame-image").append(picture.node);
const spots = new Bokeh.ColumnDataSource({ data: { x: [], y: [] } });
const circles = picture.plot.figure.scatter({
  x: { field: "x" },
  y: { field: "y" },
  source: spots,
  fill_color: null,
  line_color: color("mark"),
});
const regions = new Regions(picture);
let overview = null;
let marked = null;

/** The key of the panel that is chosen. */
export function frameKey({ offers }) {
  const means = offers.filter((key) => key.startsWith("mean:")).map((key) => [key, `Mean: ${key.slice(5)}`]);
  const entries = [["frame:", "Latest"], ...(offers.includes("hit:") ? [["hit:", "Hits only"]] : []), ...means];
  menu.select.hidden = entries.length < 2;
  return menu.offer(entries);
}

export function showFrame(panels, latest) {
  overview = latest;
  const key = frameKey(overview);
  const [kind] = key.split(":");
  const absence = overview.channel === null ? "No frame has come yet" : ABSENCES[kind];
  picture.show(panels.get(key), 0, { key: kind === "mean" ? key : "frame", isLog: logBox.checked }, absence);
}

/** All of this is of the image that is drawn, which may be one behind the latest panel. */
function describe() {
  if (!overview) return;
  const { panel, window } = picture.drawn ?? {};
  const lists = panel?.peaks ?? [];
  let [caption, facts] = ["", ""];
  if (panel) {
    const age = overview.clock - panel.at;
    caption = panel.kind === "mean" ? summaryOf(panel) : `${panel.frame}${seriesName(panel)}`;
    if (age > STALE_S) caption += `, ${duration(Math.round(age))} ago`;
    facts = `${panel.shape.join(" × ")}, ${window.bin > 1 ? `means of ${window.bin} × ${window.bin}` : "single pixels"}`;
    if (picture.isGone) facts += "; no more of it is held";
  }
  const named = (list) => (lists.length > 1 ? `${list.name}: ` : "");
  setText(byId("frame-caption"), caption);
  setText(byId("frame-facts"), facts);
  setText(
    byId("frame-peaks"),
    lists.map((list) => `${named(list)}${plural(list.found, "peak")}, ${list.hit ? "hit" : "no hit"}`).join("; "),
  );
  setText(byId("frame-pointer"), picture.reading);

  byId("overlay-choice").hidden = !(lists.length || overview.regions.length);
  regions.show(panel && marksBox.checked ? overview.regions : [], overview.control);
  circles.visible = marksBox.checked;
  circles.glyph.setv({ size: Math.max(0.9 * rem(), 7 * (picture.zoom || 0)), line_width: 0.11 * rem() });
  if (marked !== panel) {
    marked = panel;
    const places = lists.flatMap((list) => [...panel.arrays.get(`peaks ${list.name}`).values]);
    spots.data = { x: places.filter((_, at) => at % 2), y: places.filter((_, at) => at % 2 === 0).map((row) => -row) };
  }
}
