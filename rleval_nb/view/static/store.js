// What the page knows about one run. All views of a widget share it.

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
    this.clear();
  }

  clear() {
    this.byTask = new Map();
    this.abouts = new Map();
    this.training = new Map();
    this.failures = [];
  }

  rowsOf(task) {
    if (!this.byTask.has(task)) this.byTask.set(task, new TaskRows());
    return this.byTask.get(task);
  }

  get task() {
    return this.run?.tasks.some(([name]) => name === this.ui.task) ? this.ui.task : null;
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

  addRow(row) {
    this.rowsOf(null).add(row);
    for (const part of [row, ...(row.others ?? [])]) {
      this.abouts.set(part.task, (part.about ??= this.abouts.get(part.task)));
      part.laterTask = part === row ? null : part.task;
      if (part.task != null) this.rowsOf(part.task).add(part);
    }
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
    for (const row of update.rows ?? []) this.addRow(row);
    if (update.reset) for (const each of this.byTask.values()) each.places.curve.sort((a, b) => a.step - b.step);
    for (const part of update.training ?? []) this.addTraining(part);
    this.failures = [...this.failures, ...(update.failures ?? [])].slice(-20);
    for (const replay of update.replays ?? []) this.addReplay(replay);
    if (update.order) this.figures = Object.fromEntries(update.order.map((name) => [name, update.figures[name] ?? this.figures[name]]));
    for (const name of ["run", "normalizers", "palette", "status"]) this[name] = update[name] ?? this[name];
    if (update.reset || update.order || update.rows?.length || this.run.best !== best) this.dataVersion++;
    this.changed();
  }

  addReplay(replay) {
    this.replays.set(JSON.stringify([replay.result, replay.episode, replay.task]), replay);
  }

  replayOf(row, episode) {
    return this.replays.get(JSON.stringify([row.id, episode, row.laterTask])) ?? null;
  }

  get selected() {
    return this.byId.get(this.ui.selected) ?? this.rows.findLast((row) => row.confirms == null);
  }

  isKept(row) {
    return this.run.kept.includes(row.confirms ?? row.id);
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
