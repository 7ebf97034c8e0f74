// What the page knows about one run. All views of a widget share it.
import { MAX_ROWS, survivors } from "./thinning.js";

const MAX_REPLAYS = 16;
const MAX_DETAIL = 200; // rows

export const addressOf = (...parts) => JSON.stringify(parts);

class TaskRows {
  constructor() {
    Object.assign(this, { rows: [], places: { curve: [], earlier: [], aside: [] }, byId: new Map() });
  }

  add(row) {
    this.rows.push(row);
    this.byId.set(row.id, row);
    if (row.confirms == null) this.places[row.place].push(row);
  }
}

// Its rows are those of the task that is shown. The task null is the headline, whatever its name.
export class Store {
  constructor() {
    this.listeners = new Set();
    this.status = { state: "idle", notices: [], missed: [], received: [] };
    this.ui = { tab: "overview", task: null, selected: null, episode: null, features: {}, sort: ["episode", 1], zoom: {} };
    this.replays = new Map();
    this.dataVersion = 0;
    this.link = "live"; // or "broken" for now, or "gone" for good
    this.explanations = {};
    this.fetchDetail = null; // a page that can ask for rows again need not hold them all
    this.clear();
  }

  clear() {
    this.byTask = new Map();
    this.abouts = new Map();
    this.training = new Map();
    this.failures = [];
    this.detail = [];
    this.isThinned = false;
  }

  get isLive() {
    return this.link === "live";
  }

  get canEvaluate() {
    return Boolean(this.status.canEvaluate) && this.isLive;
  }

  rowsOf(task) {
    if (!this.byTask.has(task)) this.byTask.set(task, new TaskRows());
    return this.byTask.get(task);
  }

  get task() {
    return this.run?.tasks.includes(this.ui.task) ? this.ui.task : null;
  }

  get taskName() {
    return this.task ?? this.run.headline ?? null;
  }

  get rows() {
    return this.rowsOf(this.task).rows;
  }

  get byId() {
    return this.rowsOf(this.task).byId;
  }

  get curve() {
    return this.rowsOf(this.task).places.curve;
  }

  // A row leaves out what is as in the one before, and `abouts` has that for each task.
  addRow(row, abouts) {
    this.rowsOf(null).add(row);
    for (const part of [row, ...(row.others ?? [])]) {
      abouts.set(part.task, (part.about ??= abouts.get(part.task)));
      part.laterTask = part === row ? null : part.task;
      if (part.task != null) this.rowsOf(part.task).add(part);
    }
  }

  setRows(rows) {
    const abouts = new Map();
    this.byTask = new Map();
    for (const row of rows) this.addRow(row, abouts);
    for (const each of this.byTask.values()) each.places.curve.sort((a, b) => a.step - b.step);
    this.dataVersion++;
    return abouts;
  }

  thin() {
    const { rows } = this.rowsOf(null);
    if (!this.fetchDetail || rows.length <= MAX_ROWS) return;
    const { kept, best, baseline } = this.run;
    const replayed = [...this.replays.values()].map((replay) => replay.result);
    const inView = rows.filter(({ step }) => this.inView && step >= this.inView[0] && step <= this.inView[1]).map((row) => row.id);
    const zoomed = inView.length <= MAX_DETAIL ? inView : [];
    this.setRows(survivors(rows, new Set([...kept, best, baseline, this.ui.selected, ...replayed, ...zoomed, ...this.detail])));
    if (!this.isThinned && inView.length > MAX_DETAIL) this.fetchDetail(this.inView);
    this.isThinned = true;
  }

  // Brings back what was let go of between two steps.
  lookAt(steps) {
    this.inView = steps;
    if (this.isThinned) this.fetchDetail(steps);
  }

  addDetail(rows) {
    const held = this.rowsOf(null).byId;
    this.setRows(rows); // which completes them
    this.detail = rows.map((row) => row.id);
    this.setRows([...new Map([...held, ...this.rowsOf(null).byId]).values()].sort((a, b) => a.id - b.id));
    this.thin();
  }

  // A new edition takes the place of the old one once all of it has come. training.py is the other side.
  addTraining({ name, edition, start, lengths, stretches }) {
    if (!this.training.has(name)) this.training.set(name, { lines: [[]], version: 0 });
    const curve = this.training.get(name);
    if (curve.edition !== edition) Object.assign(curve, { edition, stretches: [] });
    curve.stretches.splice(start, stretches.length, ...stretches);
    if (curve.shown !== edition && curve.stretches.length < lengths.reduce((a, b) => a + b)) return;
    const rest = [...curve.stretches];
    Object.assign(curve, { lines: lengths.map((length) => rest.splice(0, length)), shown: edition, version: curve.version + 1 });
  }

  apply(update) {
    const best = this.run?.best;
    if (update.reset) this.clear();
    if (update.reset) this.abouts = this.setRows(update.rows);
    else for (const row of update.rows ?? []) this.addRow(row, this.abouts);
    for (const part of update.training ?? []) this.addTraining(part);
    this.failures = [...this.failures, ...(update.failures ?? [])].slice(-20);
    for (const replay of update.replays ?? []) this.addReplay(replay);
    if (update.order) this.figures = Object.fromEntries(update.order.map((name) => [name, update.figures[name] ?? this.figures[name]]));
    for (const name of ["normalizers", "palette", "status"]) this[name] = update[name] ?? this[name];
    this.run = { ...this.run, ...update.run };
    this.failures.forEach((failure, index, all) => (failure.number = this.run.failures - all.length + index));
    this.thin();
    if (update.reset || update.order || update.rows?.length || this.run.best !== best) this.dataVersion++;
    this.changed();
  }

  addReplay(replay) {
    const address = addressOf(replay.result, replay.episode, replay.task);
    let total = 0;
    if (!this.replays.has(address)) this.replays.set(address, { ...replay, address, totals: replay.rewards.map((reward) => (total += reward)) });
    if (this.replays.size > MAX_REPLAYS) this.replays.delete(this.replays.keys().next().value);
  }

  replayOf(row, episode) {
    return this.replays.get(addressOf(row.id, episode, row.laterTask)) ?? null;
  }

  canMakeReplay(row) {
    return this.canEvaluate && this.run.kept.includes(row.confirms ?? row.id);
  }

  canReplay(row, episode) {
    return this.canMakeReplay(row) || this.replayOf(row, episode) != null;
  }

  get selected() {
    return this.byId.get(this.ui.selected) ?? this.rows.findLast((row) => row.confirms == null);
  }

  // By step, and from the same place if any of those is kept.
  nearestKept(row) {
    const distance = (other) => Math.abs(other.step - row.step);
    const kept = this.run.kept.map((id) => this.byId.get(id)).filter(Boolean);
    return kept.sort((a, b) => (a.place !== row.place) - (b.place !== row.place) || distance(a) - distance(b))[0];
  }

  choose(changes) {
    Object.assign(this.ui, changes);
    this.changed({ isChoice: true });
  }

  changed(cause = {}) {
    for (const listener of this.listeners) listener(cause);
  }
}

const ENDINGS = ["ended", "terminated", "truncated", "terminated at the cap"];
const SUCCESSES = ["no", "on the way", "at the end", "at the end", "not measured", "yes"];

export function episodesOf(row) {
  return row.returns.map((total, episode) => ({
    episode,
    seed: Array.isArray(row.seeds) ? row.seeds[episode] : row.seeds + episode,
    return: total,
    length: row.lengths[episode],
    ending: ENDINGS[row.ends[episode]],
    success: row.successes ? SUCCESSES[row.successes[episode]] : "not measured",
    ...Object.fromEntries(Object.entries(row.figures ?? {}).map(([name, values]) => [`figure ${name}`, values[episode]])),
  }));
}
