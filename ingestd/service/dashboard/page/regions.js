// The outlines and names of regions on the frame, and moving them through the daemon's control server.

import { byId, fill, make, rem, setText } from "./dom.js";

const TINTS = ["#4df0e0", "#8dff70", "#7fb8ff", "#ffffff"];
const LOOPBACK = /^(localhost|127(\.\d+){3}|\[::1\])$/;

const tenths = (value) => Math.round(10 * value) / 10;

/** Where a region's name and its two handles are, as rows and columns. */
function gripsOf({ rect, annulus }) {
  if (rect) {
    const [[top, bottom], [left, right]] = [rect.rows, rect.columns].map((ends) => ends.map((end) => end - 0.5));
    return [
      [top, (left + right) / 2],
      [top, left],
      [bottom, right],
    ];
  }
  const {
    center: [row, column],
    inner,
    outer,
  } = annulus;
  return [
    [row - outer, column],
    [row, column - inner],
    [row, column + outer],
  ];
}

/** The region after one of its grips has been dragged by so many rows and columns. */
function dragged({ rect, annulus }, grip, shift) {
  if (rect) {
    const [rows, columns] = [rect.rows, rect.columns].map(([first, end], axis) => {
      const by = Math.max(grip === 2 ? first + 1 - end : -first, Math.round(shift[axis]));
      return [
        [first + by, end + by],
        [Math.min(first + by, end - 1), end],
        [first, end + by],
      ][grip];
    });
    return { rect: { rows, columns } };
  }
  let { center, inner, outer } = annulus;
  if (grip === 0) center = center.map((place, axis) => tenths(place + shift[axis]));
  if (grip === 1) inner = tenths(Math.max(0, Math.min(outer - 1, inner - shift[1])));
  if (grip === 2) outer = tenths(Math.max(inner + 1, outer + shift[1]));
  return { annulus: { center, inner, outer } };
}

export class Regions {
  #regions = [];
  #control = null;
  /** The region that is being dragged, or that the daemon has yet to answer for. */
  #moved = null;
  #drawn = "";

  constructor(picture) {
    this.picture = picture;
    this.source = new Bokeh.ColumnDataSource({ data: { xs: [], ys: [], tint: [] } });
    const fields = { xs: { field: "xs" }, ys: { field: "ys" }, line_color: { field: "tint" } };
    this.outlines = picture.plot.figure.multi_line({ ...fields, source: this.source });
    this.layer = make("div", "marks");
    picture.plot.node.append(this.layer);
    byId("move-regions").addEventListener("change", () => this.#draw());
  }

  show(regions, control) {
    [this.#regions, this.#control] = [regions, control];
    // Control without a token is on loopback. A foreign page that frames this one could trick its user into a drag.
    const isInReach = control && (control.needs_token || LOOPBACK.test(location.hostname)) && window.top === window;
    byId("moving").hidden = !(isInReach && location.protocol === "http:" && regions.length && !regions[0].is_fixed);
    this.#draw();
  }

  #draw() {
    const { picture } = this;
    const isMoved = (one) => one.analysis === this.#moved?.analysis && one.name === this.#moved.name;
    const regions = this.#regions.map((one) => (isMoved(one) ? this.#moved : one));
    const isMovable = !byId("moving").hidden && byId("move-regions").checked;
    byId("control-token").hidden = !(isMovable && this.#control.needs_token);
    const state = JSON.stringify([regions, isMovable, picture.placeOf(0, 0), picture.zoom, picture.plot.box]);
    if (state === this.#drawn) return;
    this.#drawn = state;
    this.layer.classList.toggle("movable", isMovable);
    this.#drawOutlines(regions);

    const grips = regions.flatMap((region, index) =>
      gripsOf(region).map((place, grip) => ({ region, index, grip, place })),
    );
    const taken = [];
    fill(
      this.layer,
      grips,
      () => this.#makeGrip(),
      (node, { region, index, grip, place }) => {
        node.own = { region, grip };
        node.className = grip ? "handle" : "region";
        node.style.setProperty("--tint", TINTS[index % TINTS.length]);
        setText(node, grip ? "" : region.name);
        const at = picture.placeOf(...place);
        const [left, top] = grip ? at : this.#placeName(node, at, taken);
        Object.assign(node.style, { left: `${left}px`, top: `${top}px` });
      },
    );
  }

  /** Puts a name above its region, inside the plot if the region's top is near, and clear of other names. */
  #placeName(node, [x, y], taken) {
    const [{ width, height }, across, down] = [this.picture.plot.box, node.offsetWidth, node.offsetHeight];
    if (!this.picture.viewport.isZoomed) [x, y] = [Math.max(0, Math.min(width, x)), Math.max(0, Math.min(height, y))];
    if (x < 0 || x > width || y < 0 || y > height) return [-2 * width, 0];
    const left = Math.max(0, Math.min(width - across, x - across / 2));
    let top = Math.max(0, y - down - 0.2 * rem());
    const covers = (other) =>
      left < other.right && left + across > other.left && top < other.bottom && top + down > other.top;
    for (let other; (other = taken.find(covers));) top = other.bottom;
    taken.push({ left, top, right: left + across, bottom: top + down });
    return [left, top];
  }

  #drawOutlines(regions) {
    const turns = Array.from({ length: 361 }, (_, degrees) => (degrees * Math.PI) / 180);
    const lines = regions.flatMap((region, index) => {
      const tint = TINTS[index % TINTS.length];
      if (region.rect) {
        const [, [top, left], [bottom, right]] = gripsOf(region);
        return [{ xs: [left, right, right, left, left], ys: [-top, -top, -bottom, -bottom, -top], tint }];
      }
      const {
        center: [row, column],
        inner,
        outer,
      } = region.annulus;
      return [inner, outer].map((radius) => ({
        xs: turns.map((angle) => column + radius * Math.cos(angle)),
        ys: turns.map((angle) => radius * Math.sin(angle) - row),
        tint,
      }));
    });
    this.outlines.glyph.line_width = Math.round(0.14 * rem());
    this.source.data = Object.fromEntries(["xs", "ys", "tint"].map((name) => [name, lines.map((line) => line[name])]));
  }

  #makeGrip() {
    const node = make("div");
    let start = null;
    node.addEventListener("pointerdown", (event) => {
      if (this.#moved) return;
      node.setPointerCapture(event.pointerId);
      start = { ...node.own, at: [event.clientY, event.clientX] };
    });
    node.addEventListener("pointermove", (event) => {
      if (!start) return;
      const shift = [event.clientY, event.clientX].map((place, axis) => (place - start.at[axis]) / this.picture.zoom);
      this.#moved = { ...start.region, ...dragged(start.region, start.grip, shift) };
      this.#draw();
    });
    for (const type of ["pointerup", "pointercancel"]) {
      node.addEventListener(type, async () => {
        if (!start) return;
        const isChanged = this.#moved && JSON.stringify(this.#moved) !== JSON.stringify(start.region);
        start = null;
        if (isChanged && type === "pointerup") await this.#send(this.#moved);
        this.#moved = null;
      });
    }
    return node;
  }

  async #send({ analysis, name, rect, annulus }) {
    const say = (tone, text) => {
      byId("move-outcome").className = `caption ${tone}`;
      setText(byId("move-outcome"), text);
    };
    const address = `${location.hostname}:${this.#control.port}`;
    const token = this.#control.needs_token ? { Authorization: `Bearer ${byId("control-token").value.trim()}` } : {};
    say("", "Applying…");
    try {
      const response = await fetch(`http://${address}/page/regions`, {
        method: "POST",
        headers: { "Content-Type": "application/json", ...token },
        body: JSON.stringify({ analysis, region: name, rect, annulus }),
      });
      const answer = await response.json();
      if (response.ok) say("", `In force until the next reload. To keep it, set ${answer.setting}`);
      else
        say("bad", `Not moved: ${response.status === 401 ? "the token of control is missing or wrong" : answer.error}`);
    } catch {
      say("bad", `No answer from control at ${address}`);
    }
  }
}
