// The banner, whose words the daemon chooses, and the figures that show how well it keeps up.

import { byId, fill, make, setText } from "./dom.js";
import { brief, byteRate, byteSize, clockTime, duration, number, percent, plural, whole } from "./format.js";
import { drawSpark, makeSpark } from "./spark.js";

const STAGES = {
  receive: "Receiving thread",
  engine: "Engine thread",
  upload: "Device upload",
  compute: "Device compute",
  download: "Device download",
};
const FIGURE_FITS = 1e8;

function showBanner([{ tone, title, detail }, ...others]) {
  byId("verdict").className = tone;
  setText(byId("verdict-title"), title);
  setText(byId("verdict-detail"), detail);
  document.title = `${title} · ingestd`;
  // The warnings themselves follow in the same box.
  const faults = others.filter((one) => one.title !== "Warnings");
  setText(byId("verdict-more"), others.length ? `+${others.length} more` : "");
  fill(
    byId("fault-rows"),
    faults,
    () => make("p", "", make("strong"), make("span")),
    (row, fault) => {
      row.className = fault.tone;
      setText(row.firstChild, `${fault.title}: `);
      setText(row.lastChild, fault.detail);
    },
  );
}

export function showOffline(heardAt) {
  document.body.className = "offline";
  const silence =
    heardAt && `Nothing from ${location.host} for ${duration(Math.max(1, Math.round((Date.now() - heardAt) / 1000)))}`;
  const detail = heardAt
    ? `${silence}, since ${clockTime(heardAt)}. The daemon has stopped or hangs, or the network is down.`
    : "";
  showBanner([{ tone: "bad", title: "No answer", detail }]);
}

export function showHealth(overview) {
  const { status, load } = overview;
  document.body.className = "";
  showBanner(overview.findings);
  const uptime = duration(Math.max(1, Math.round(status.uptime_s)));
  setText(
    byId("identity"),
    `${overview.host} · ${status.software} · up ${uptime}\nconfig ${status.config} · ${status.device}`,
  );
  byId("identity").title = status.device;
  showFigures(overview);
  showFiles(overview);
  showStages(load);
  showWorkers(status.workers ?? []);
  showLinks(status, load.limit);
  showThroughput(overview.history);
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

function showFiles({ status: { files }, stem, findings }) {
  byId("files").hidden = !files;
  if (!files) return;
  const isShort = findings.some((one) => one.title === "Disk nearly full");
  setText(byId("files-free"), files.free_bytes === null ? "space unknown" : `${byteSize(files.free_bytes)} free`);
  byId("files-free").className = files.error ? "bad" : isShort ? "warn" : "";
  setText(byId("files-path"), stem ? `${stem}*` : files.folder);
  const counts = ["written", "vetoed", "unwritten"].filter((name) => files[name] || name === "written");
  setText(byId("files-counts"), `Frames: ${counts.map((name) => `${whole(files[name])} ${name}`).join(", ")}`);
  byId("files-counts").classList.toggle("bad", files.unwritten > 0);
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
    const state = [
      isUp ? `${number(one.frames_per_s, 3)} frames/s` : "down",
      one.restarts && plural(one.restarts, "restart"),
    ];
    return [
      `${one.worker} · ${one.host} · ${one.device}`,
      state.filter(Boolean).join(", "),
      isUp && !one.limit ? "good" : "warn",
    ];
  });
  showLines(byId("worker-rows"), rows);
}

function showLinks({ connections, readers, streams }, limit) {
  const rows = [...new Set(connections.map((one) => one.endpoint))].map((endpoint) => {
    const own = connections.filter((one) => one.endpoint === endpoint);
    const up = own.filter((one) => one.connected).length;
    const state = own.length > 1 ? `${up} of ${own.length}` : up ? "connected" : "waiting";
    return [endpoint, state, up === own.length ? "good" : "warn"];
  });
  for (const [name, { connected }] of Object.entries(streams)) {
    rows.push([`stream ${name}`, connected ? "connected" : "waiting", connected ? "good" : "warn"]);
  }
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

function showThroughput(history) {
  const seconds = 60 * Math.max(1, Math.ceil(history.length / 60));
  setText(byId("throughput-caption"), `last ${seconds / 60} min`);
  const column = (index) => [...Array(seconds - history.length).fill(NaN), ...history.map((entry) => entry[index])];
  const top = Math.max(1, ...history.flatMap((entry) => entry.slice(0, 2)));
  const rows = [
    { label: "frames/s", tone: "", values: column(0), high: top, format: brief },
    { label: "dropped", tone: "bad", values: column(1), high: top, format: brief },
    { label: "ring", tone: "warn", values: column(2), high: 1, format: percent },
  ].filter((row) => row.tone !== "bad" || row.values.some(Boolean));
  const makeRow = () => make("div", "trace", make("p", "label"), ...makeSpark());
  fill(byId("throughput-rows"), rows, makeRow, (node, { label, tone, values, high, format }) => {
    node.className = `trace ${tone}`;
    setText(node.firstChild, label);
    drawSpark(
      node,
      { values, lowest: values.map((value) => 0 * value), highest: values },
      [0, high],
      ["", format(high)],
    );
  });
}
