// Asks the daemon for what is new, a few times a second while the page is visible, and draws it.

import { showCurve } from "./curve.js";
import { byId, offerChoices } from "./dom.js";
import { showFrame } from "./frame.js";
import { showHealth, showOffline } from "./health.js";
import { showMaps } from "./maps.js";
import { showSeries } from "./series.js";
import { showTraces } from "./traces.js";

const POLL_MS = 250;
const RETRY_MS = 1000;
const TIMEOUT_MS = 10000;

let overview = null;
let panels = [];
let heardAt = null;
let chosenChannel = new URLSearchParams(location.search).get("channel");

/** Decodes a response into the records that panel.py has packed. */
function unpack(buffer) {
  const records = [];
  for (let at = 0; at < buffer.byteLength; ) {
    const length = new DataView(buffer).getUint32(at, true);
    const record = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, at + 4, length)));
    at += 4 + length;
    record.arrays = new Map();
    for (const [name, shape] of record.shapes) {
      const values = new Float32Array(buffer, at, shape.reduce((a, b) => a * b, 1));
      record.arrays.set(name, { values, shape });
      at += values.byteLength;
    }
    records.push(record);
  }
  return records;
}

async function ask() {
  const query = new URLSearchParams({ have: panels.map((panel) => panel.revision).join() });
  // Unless the user has chosen a channel, keep the current one for as long as it gets frames.
  const channel = chosenChannel ?? overview?.active_channels.find((name) => name === overview.channel);
  if (channel !== undefined) query.set("channel", channel);
  const response = await fetch(`page/live?${query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  const [latest, ...changed] = unpack(await response.arrayBuffer());
  // A restarted daemon may be a new version with different page files, so load the page again.
  if (overview && overview.instance !== latest.instance) location.reload();
  const known = [...changed, ...panels];
  panels = latest.revisions.map((revision) => known.find((panel) => panel.revision === revision));
  overview = latest;
  heardAt = new Date();
}

function draw() {
  if (!overview) return;
  const ofKind = (kind) => panels.filter((panel) => panel.kind === kind);
  offerChoices(byId("channel"), overview.channels);
  byId("channel").value = overview.channels.includes(chosenChannel) ? chosenChannel : overview.channel;
  byId("channel-choice").hidden = overview.channels.length < 2;
  byId("curve").hidden = !ofKind("curve").length;
  byId("maps").hidden = !ofKind("maps").length;
  const hasOnlyTraces = byId("curve").hidden && byId("maps").hidden;
  byId("traces").hidden = !ofKind("traces").length && !hasOnlyTraces;
  // Where there is little else to show, the frame takes a whole column.
  document.querySelector("main").classList.toggle("frame-first", hasOnlyTraces);
  const column = byId(hasOnlyTraces ? "traces" : "frame").parentNode;
  if (byId("series").parentNode !== column) column.append(byId("warnings"), byId("series"));
  showSeries(overview.series);
  showFrame(ofKind("frame")[0], overview);
  showCurve(ofKind("curve"));
  showMaps(ofKind("maps"));
  showTraces(ofKind("traces"));
}

async function poll() {
  const began = performance.now();
  let pause = POLL_MS;
  if (!document.hidden) {
    try {
      await ask();
    } catch {
      showOffline(heardAt);
      setTimeout(poll, RETRY_MS);
      return;
    }
    pause -= performance.now() - began;
  }
  setTimeout(poll, Math.max(0, pause));
  if (!document.hidden && overview) {
    showHealth(overview);
    draw();
  }
}

byId("channel").addEventListener("change", (event) => {
  chosenChannel = event.target.value;
  history.replaceState(null, "", `?${new URLSearchParams({ channel: chosenChannel })}`);
});
for (const type of ["change", "resize"]) addEventListener(type, draw);
poll();
