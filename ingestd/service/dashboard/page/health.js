// Whether the daemon keeps up, and if not, why.

import { byId, fill, make, setText } from "./dom.js";
import { brief, byteRate, clockTime, duration, number, percent, plural, whole } from "./format.js";
import { Scale, begin, leftAxis, line, write } from "./plot.js";
import { seriesWithWarnings } from "./series.js";

const LIMITS = {
  receive: "The limit is a receiving thread, which has filled its core. Raise input.connections.",
  engine: "The limit is the engine's thread: headers, results and any decoding on the host.",
  prepare: "The limit is preparing: kernels or a geometry are being built for new frames.",
  upload: "The limit is the upload to the device. Send compressed frames, or check the PCIe link.",
  compute: "The limit is compute on the device. Run fewer analyses, or use a faster device.",
  download: "The limit is the download of results. Publish fewer or smaller images.",
  files: "The limit is the disk of output.files.",
  push: "The limit is the reader of output.push, which is slow or absent.",
  forward: "The limit is the writer on output.forward, which is slow or absent.",
  coordinator: "The limit is the coordinator, which all results pass through. Publish fewer or smaller ones.",
};
const STAGES = {
  receive: "Receiving thread",
  engine: "Engine thread",
  upload: "Device upload",
  compute: "Device compute",
  download: "Device download",
};
const FIGURE_FITS = 1e8;

function verdict({ status, healthy, load, series }) {
  const connected = status.connections.filter((one) => one.connected).length;
  const ended = series.find((one) => one.reason);
  if (status.files?.error) return ["bad", "Not writing", `The daemon ${status.files.error}.`];
  if (!healthy) return ["bad", "Not healthy", "The pipeline has failed or hangs. See the daemon's log."];
  if (status.state !== "running") return ["warn", "Stopping", "The frames that have come are being finished."];
  if (load.limit && load.dropped_per_s) return ["bad", "Dropping frames", LIMITS[load.limit]];
  if (load.limit) return ["warn", load.limit === "receive" ? "At its limit" : "Falling behind", LIMITS[load.limit]];
  if (load.dropped_per_s) return ["bad", "Dropping frames", "The daemon's log says why; the frames may not fit the calibration files."];
  const remarks = [
    status.workers?.some((one) => one.state !== "running") && "A worker is down.",
    ended && !ended.complete && "The last series is incomplete.",
    ended?.damaged_count && `It has ${plural(ended.damaged_count, "damaged frame")}.`,
    seriesWithWarnings(series).length && "The results have warnings.",
    status.last_reload?.error && `A reload was refused: ${status.last_reload.error}`.slice(0, 200),
    status.last_reload?.needs_restart.length && `A restart is needed for ${status.last_reload.needs_restart.join(", ")}.`,
    connected > 0 && connected < status.connections.length && "Some inputs are not connected.",
  ].filter(Boolean);
  const say = (tone, title, detail) => (remarks.length ? ["warn", title, remarks.join(" ")] : [tone, title, detail]);
  if (load.frames_per_s) return say("good", "Keeping up", series[0]?.detector ?? "");
  if (!connected) return say("warn", "No detector", "No input is connected.");
  return say("", "Idle", series[0]?.detector ?? "Connected, and waiting for frames.");
}

function showVerdict(tone, title, detail) {
  byId("verdict").className = tone;
  setText(byId("verdict-title"), title);
  setText(byId("verdict-detail"), detail);
  document.title = `${title} · ingestd`;
}

export function showOffline(heardAt) {
  document.body.className = "offline";
  showVerdict("bad", "No answer", heardAt ? `The daemon was last heard at ${clockTime(heardAt)}.` : "");
}

export function showHealth(overview) {
  const { status, load } = overview;
  document.body.className = "";
  showVerdict(...verdict(overview));
  const uptime = duration(Math.max(1, Math.round(status.uptime_s)));
  setText(byId("identity"), `${status.device}\n${overview.host} · ${status.software} · config ${status.config} · up ${uptime}`);
  showFigures(overview);
  showStages(load);
  showWorkers(status.workers ?? []);
  showLinks(status, load.limit);
  drawThroughput(overview);
}

function showFigures({ status: { counters, ring }, load, missing }) {
  const count = (value) => (value < FIGURE_FITS ? whole(value) : brief(value, 4));
  const lost = counters.dropped + counters.corrupt + missing;
  const figures = {
    rate: [number(load.frames_per_s, 3)],
    "input-rate": [byteRate(load.bytes_per_s)],
    ring: [`${ring.slots_in_use} of ${ring.slots}`, load.held_back ? "warn" : ""],
    latency: [load.latency_s === null ? "–" : duration(load.latency_s)],
    processed: [count(counters.processed)],
    lost: [count(lost), lost ? "bad" : ""],
  };
  for (const [id, [text, tone = ""]] of Object.entries(figures)) {
    setText(byId(id), text);
    byId(id).className = tone;
  }
}

function showStages(load) {
  const stages = "coordinator" in load.shares ? { ...STAGES, coordinator: "Coordinator" } : STAGES;
  const rows = Object.entries(stages).map(([name, label]) => [label, load.shares[name] ?? 0, name === load.limit]);
  rows.push(["Input held back", load.held_back, load.held_back > 0]);
  const makeRow = () => make("div", "", make("span", "label"), make("div", "bar", make("div")), make("span", "value"));
  fill(byId("stage-rows"), rows, makeRow, (row, [label, share, standsOut]) => {
    row.className = standsOut ? "stage warn" : "stage";
    setText(row.firstChild, label);
    row.children[1].firstChild.style.width = percent(share);
    setText(row.lastChild, percent(share));
  });
}

function showWorkers(workers) {
  byId("workers").hidden = !workers.length;
  const rows = workers.map((one) => {
    const isUp = one.state === "running";
    const state = [isUp ? `${number(one.frames_per_s, 3)} frames/s` : "down", one.restarts && plural(one.restarts, "restart")];
    return [`${one.worker} · ${one.host} · ${one.device}`, state.filter(Boolean).join(", "), isUp && !one.limit ? "good" : "warn"];
  });
  showLines(byId("worker-rows"), rows);
}

function showLinks({ connections, readers }, limit) {
  const rows = [...new Set(connections.map((one) => one.endpoint))].map((endpoint) => {
    const own = connections.filter((one) => one.endpoint === endpoint);
    const up = own.filter((one) => one.connected).length;
    const state = own.length > 1 ? `${up} of ${own.length}` : up ? "connected" : "waiting";
    return [endpoint, state, up === own.length ? "good" : "warn"];
  });
  for (const [name, count] of Object.entries(readers)) {
    const holdsBack = name === limit || (name !== "publish" && !count);
    rows.push([`output.${name}`, plural(count, "reader"), holdsBack ? "warn" : count ? "good" : ""]);
  }
  showLines(byId("link-rows"), rows);
}

function showLines(parent, rows) {
  const makeRow = () => make("div", "", make("span", "label"), make("span", "value"));
  fill(parent, rows, makeRow, (row, [label, state, tone]) => {
    row.className = `link ${tone}`;
    setText(row.firstChild, label);
    setText(row.lastChild, state);
  });
}

function drawThroughput({ history, status }) {
  const surface = begin(byId("throughput-plot"), history.length, history.at(-1), Math.floor(status.uptime_s));
  if (!surface) return;
  const { pen, width, height, em } = surface;
  const [processed, dropped, ring] = [0, 1, 2].map((column) => history.map((entry) => entry[column]));
  const seconds = 60 * Math.max(1, Math.ceil(history.length / 60));
  const [left, across, free] = [3 * em, width - 3.2 * em, height - 3.2 * em];
  const xAt = (index) => left + across * (1 - (history.length - 1 - index) / (seconds - 1));
  const upper = { left, top: 0.5 * em, width: across, height: 0.72 * free };
  const lower = { left, top: upper.top + upper.height + 1.3 * em, width: across, height: 0.28 * free };

  const rates = new Scale(0, 1.1 * Math.max(1, ...processed, ...dropped));
  leftAxis(pen, upper, rates);
  line(pen, processed, xAt, upper, rates, "line", true);
  if (dropped.some(Boolean)) line(pen, dropped, xAt, upper, rates, "bad", true);
  const shares = new Scale(0, 1);
  leftAxis(pen, lower, shares, percent);
  line(pen, ring, xAt, lower, shares, "warn", true);
  write(pen, `${seconds / 60} min ago`, left, height - 0.5 * em);
  write(pen, "now", left + across, height - 0.5 * em, "right");
}
