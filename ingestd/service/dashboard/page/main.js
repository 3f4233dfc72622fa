// Asks the daemon for what is new, a few times a second while the page is visible, and draws it.

import { curveKey, showCurve } from "./curve.js";
import { byId, setText } from "./dom.js";
import { frameKey, showFrame } from "./frame.js";
import { showHealth, showOffline } from "./health.js";
import { mapsKey, showMaps } from "./maps.js";
import { showSeries } from "./series.js";
import { Menu, choice } from "./switches.js";
import { showTraces } from "./traces.js";

const POLL_MS = 250;
const RETRY_MS = 1000;
// The banner turns red once an answer is this late, though the request waits on for longer. A daemon with many
// viewers answers slowly on purpose, so it also gets a multiple of the time that its last answers took.
const LATE_MS = 1300;
const LATE_FACTOR = 3;
const TIMEOUT_MS = 10000;

const channelMenu = new Menu(byId("channel"));
let overview = null;
/** By their keys, KIND:ANALYSIS. */
let panels = new Map();
let heardAt = null;
let answerTimes = [0];
let isPaused = false;

/** Decodes a response into the records that panel.py has packed. */
function unpack(buffer) {
  const records = [];
  for (let at = 0; at < buffer.byteLength;) {
    const length = new DataView(buffer).getUint32(at, true);
    const record = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, at + 4, length)));
    at += 4 + length;
    record.arrays = new Map();
    for (const [name, shape] of record.shapes) {
      const values = new Float32Array(
        buffer,
        at,
        shape.reduce((a, b) => a * b, 1),
      );
      record.arrays.set(name, { values, shape });
      at += values.byteLength;
    }
    records.push(record);
  }
  return records;
}

function nextQuery() {
  const query = new URLSearchParams();
  // Unless the user has chosen a channel, keep the current one for as long as it gets frames.
  const stays = overview?.channel != null && (isPaused || overview.active_channels.includes(overview.channel));
  const channel = choice("channel") ?? (stays ? overview.channel : null);
  if (channel !== null) query.set("channel", channel);
  if (!overview) return query;
  const held = [...panels.values()];
  // A paused page asks only for what it has not got, so that the menus still work.
  const isHeld = (key) => (key === "traces:" ? held.some((panel) => panel.kind === "traces") : panels.has(key));
  for (const key of [frameKey(overview), curveKey(overview, panels), mapsKey(overview), "traces:"]) {
    if (key && !(isPaused && isHeld(key))) query.append("show", key);
  }
  for (const panel of held) {
    query.append("have", panel.revision);
    if (isPaused && panel.stack) query.append("keep", panel.stack);
  }
  return query;
}

async function ask() {
  const wasPaused = isPaused;
  const response = await fetch(`page/live?${nextQuery()}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  const [latest, ...changed] = unpack(await response.arrayBuffer());
  // A daemon that was upgraded may need another page. The user's choices are in the address.
  if (overview && overview.page_version !== latest.page_version) location.reload();
  const known = [...changed, ...panels.values()];
  const current = latest.revisions.map((revision) => known.find((panel) => panel.revision === revision));
  const held = (isPaused || wasPaused) && overview?.channel === latest.channel ? [...panels.values()] : [];
  panels = new Map([...held, ...current, ...held].map((panel) => [`${panel.kind}:${panel.name}`, panel]));
  overview = latest;
  heardAt = new Date();
}

function draw() {
  if (!overview) return;
  channelMenu.offer(
    overview.channels.map((name) => [name, name]),
    overview.channel,
  );
  byId("channel-choice").hidden = overview.channels.length < 2;
  showFrame(panels, overview);
  showCurve(panels, overview);
  showMaps(panels, overview);
  showTraces(panels);
}

async function poll() {
  if (document.hidden) return setTimeout(poll, POLL_MS);
  const began = performance.now();
  // The second, short wait lets through an answer that came while the page itself was busy.
  let alarm = setTimeout(
    function sound() {
      alarm = setTimeout(() => {
        showOffline(heardAt);
        alarm = setTimeout(sound, RETRY_MS);
      }, 100);
    },
    Math.max(LATE_MS, LATE_FACTOR * Math.min(...answerTimes)),
  );
  try {
    await ask();
  } catch {
    showOffline(heardAt);
    return setTimeout(poll, RETRY_MS);
  } finally {
    clearTimeout(alarm);
  }
  answerTimes = [performance.now() - began, ...answerTimes.slice(0, 1)];
  setTimeout(poll, Math.max(0, began + POLL_MS - performance.now()));
  showHealth(overview);
  showSeries(overview);
  draw();
}

byId("pause").addEventListener("click", ({ target }) => {
  target.ariaPressed = String((isPaused = !isPaused));
  setText(target, isPaused ? "Resume" : "Pause");
});
for (const button of document.querySelectorAll(".enlarge")) {
  button.addEventListener("click", () => {
    button.ariaPressed = String(button.closest("section").classList.toggle("enlarged"));
    draw();
  });
}
for (const type of ["choice", "resize"]) addEventListener(type, draw);
poll();
