// What the page knows about one run. All views of a widget share it.

export class Store {
  constructor() {
    this.listeners = new Set();
    this.status = { state: "idle", notices: [], missed: [], received: [] };
    this.ui = { tab: "overview", selected: null, episode: null, features: {}, sort: ["episode", 1], zoom: {} };
    this.replays = new Map();
    this.dataVersion = 0;
    this.clear();
  }

  clear() {
    this.rows = [];
    this.places = { curve: [], earlier: [], aside: [] };
    this.curve = this.places.curve;
    this.byId = new Map();
    this.failures = [];
  }

  apply(update) {
    if (update.reset) this.clear();
    for (const row of update.rows ?? []) {
      row.about ??= this.rows.at(-1)?.about;
      this.rows.push(row);
      this.byId.set(row.id, row);
      if (row.confirms == null) this.places[row.place].push(row);
    }
    if (update.reset) this.curve.sort((a, b) => a.step - b.step);
    this.failures = [...this.failures, ...(update.failures ?? [])].slice(-20);
    for (const replay of update.replays ?? []) this.addReplay(replay);
    for (const name of ["run", "figures", "normalizers", "palette", "status"]) this[name] = update[name] ?? this[name];
    if (update.run) this.dataVersion++;
    this.changed();
  }

  addReplay(replay) {
    this.replays.set(`${replay.result}/${replay.episode}`, replay);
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
    this.changed();
  }

  changed() {
    for (const listener of this.listeners) listener();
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
  }));
}
