// One evaluation: its episodes, their distribution, and a replay.
import { arrange, formatNumber, formatScore, h, refill, setText } from "./dom.js";
import { checksView, messageList } from "./findings.js";
import { playerView } from "./player.js";
import { episodesOf } from "./store.js";

const COLUMNS = { episode: "Episode", seed: "Seed", return: "Return", length: "Length", ending: "Ended", success: "Success" };
const TEXT_COLUMNS = ["ending", "success"];
const PLACES = { earlier: "from an earlier attempt", aside: "off the curve" };

function chooser(store, row, commands) {
  const position = store.rows.indexOf(row);
  const go = (label, target, text = label) =>
    h("button", { "aria-label": label, "data-key": label, "data-steps": text !== label, "aria-disabled": String(!target), onclick: () => target && store.choose({ selected: target.id, episode: null }) }, text);
  const [mean, low, high] = row.return.map(formatScore);
  const isBaseline = store.run.baseline === row.id;
  function pin() {
    commands.send("baseline", { result: isBaseline ? null : row.id });
    store.choose({ selected: row.id });
  }
  return [
    go("Previous evaluation", store.rows[position - 1], "‹"),
    go("Next evaluation", store.rows[position + 1], "›"),
    h("h3", {}, row.confirms == null ? `#${row.id}` : `#${row.id}, confirming #${row.confirms},`, ` at ${store.run.axis} ${formatNumber(row.step)}`),
    h("span", { class: "rl-muted" }, `mean ${mean}`, row.returns.length > 1 && ` (95%: ${low} to ${high})`),
    row.confirms == null && row.place in PLACES && h("span", { class: "rl-state" }, PLACES[row.place]),
    h(
      "span",
      { class: "rl-actions" },
      go("Best", store.byId.get(store.run.best)),
      h("button", { "data-key": "latest", "aria-pressed": String(store.ui.selected == null), onclick: () => store.choose({ selected: null, episode: null }) }, "Latest"),
      commands && store.isLive && row.confirms == null && h("button", { "data-key": "baseline", onclick: pin }, isBaseline ? "Unpin baseline" : "Pin as baseline"),
    ),
  ];
}

function thinnedNote(store, row) {
  const nearest = store.nearestKept(row);
  const onclick = () => store.choose({ selected: nearest.id, episode: null });
  const offer = nearest && h("button", { class: "rl-link", "data-key": "nearest", onclick }, `Go to the nearest that is kept: #${nearest.id} at ${store.run.axis} ${formatNumber(nearest.step)}`);
  return h("p", { class: "rl-message rl-note" }, h("b", {}, "No replays"), " This snapshot was thinned out. A higher keep_mb keeps more. ", offer);
}

function episodeTable(store, row, play, canPlay) {
  const [column, direction] = store.ui.sort;
  const episodes = episodesOf(row).sort((a, b) => direction * ((a[column] > b[column]) - (a[column] < b[column])));
  const kind = (name) => TEXT_COLUMNS.includes(name) && "rl-text";
  const columns = { ...COLUMNS, ...Object.fromEntries(Object.keys(row.figures ?? {}).map((name) => [`figure ${name}`, name])) };
  if (!row.successes) delete columns.success;
  const isExact = (name) => name !== "return" && name in COLUMNS;
  const headings = Object.entries(columns).map(([name, label], index) =>
    h(
      "th",
      { class: kind(name), "aria-sort": name === column && (direction > 0 ? "ascending" : "descending") },
      h("button", { "data-key": `sort${index}`, onclick: () => store.choose({ sort: [name, name === column ? -direction : 1] }) }, label),
    ),
  );
  const lines = episodes.map((each) =>
    h(
      "tr",
      { class: each.episode === store.ui.episode && "rl-chosen", onclick: () => canPlay(each.episode) && play(each.episode) },
      Object.keys(columns).map((name) => h("td", { class: kind(name) }, isExact(name) ? String(each[name]) : formatNumber(each[name]))),
      h("td", {}, canPlay(each.episode) && h("button", { class: "rl-link", "data-key": `play${each.episode}`, "aria-label": `Replay episode ${each.episode}` }, "Replay")),
    ),
  );
  return h("table", { class: "rl-table" }, h("thead", {}, h("tr", {}, headings, h("td"))), h("tbody", {}, lines));
}

function replayView(store, plots, commands) {
  const [title, verdict, player] = [h("h3"), h("span", { class: "rl-muted" }), playerView(store, plots, ["replay"], 1)];
  const element = h("section", { class: "rl-replay" }, h("div", { class: "rl-row" }, title, verdict), player.element);

  function update(row, episode) {
    const replay = store.replayOf(row, episode);
    element.hidden = episode == null;
    setText(title, `Replay of episode ${episode}`);
    setText(verdict, replay && !replay.mismatch ? `The return matches the recorded ${formatNumber(row.returns[episode])}.` : "");
    const excuse = commands?.replayExcuse(row, episode) ?? "There is no replay of this episode here.";
    player.update([{ replay, excuse, name: `Seed ${episodesOf(row)[episode]?.seed}`, colour: store.palette[0] }]);
  }

  return { element, update };
}

function storedReplays(store) {
  const chip = ({ result, episode, task }, index) =>
    h("button", { class: "rl-chip", "data-key": `replay${index}`, onclick: () => store.choose({ selected: result, episode, task }) }, `#${result}, `, task && `${task}, `, `episode ${episode}`);
  return store.replays.size > 0 && [h("span", { class: "rl-muted" }, "Replays:"), [...store.replays.values()].map(chip)];
}

export function episodesView(store, plots, commands) {
  const [head, thinned, stored] = [h("div", { class: "rl-row rl-chooser" }), h("div"), h("div", { class: "rl-row" })];
  const table = h("div", { class: "rl-scroll", tabindex: 0, role: "region", "aria-label": "Episodes of this evaluation" });
  const pair = h("div", { class: "rl-grid rl-episodes" });
  const [details, checks, findings, replay] = [h("dl", { class: "rl-details" }), checksView(), messageList(store), replayView(store, plots, commands)];
  const how = h("details", { class: "rl-fold", open: !commands }, h("summary", {}, "How it was measured"), checks.element, commands && details);
  const body = h("div", {}, head, thinned, pair, replay.element, stored, findings.element, how);
  const empty = h("p", { class: "rl-empty" }, "The episodes of each evaluation appear here.");
  let lookedAt = null;

  function play(row, episode) {
    commands?.askForReplay(row, episode);
    store.choose({ selected: row.id, episode });
  }

  // So that the previous and the next are its real neighbours.
  function fetchNeighbours(row) {
    if (store.ui.selected == null || lookedAt === row.id) return;
    lookedAt = row.id;
    const position = store.rows.indexOf(row);
    const steps = store.rows.slice(Math.max(0, position - 2), position + 3).map((each) => each.step);
    store.lookAt([Math.min(...steps), Math.max(...steps)]);
  }

  function update() {
    const { selected: row, ui, run } = store;
    [body.hidden, empty.hidden] = [!row, Boolean(row)];
    if (!row) return;
    fetchNeighbours(row);
    const position = store.rows.indexOf(row);
    const neighbours = [-1, 1].map((offset) => store.rows[position + offset]?.id);
    refill(head, [row.id, row.task, row.place, ui.selected, neighbours, run.best, run.baseline, store.isLive], () => chooser(store, row, commands));
    const canMake = store.canMakeReplay(row);
    const isThinned = store.canEvaluate && !canMake;
    refill(thinned, isThinned && [row.id, run.kept], () => isThinned && thinnedNote(store, row));
    const replays = [...store.replays.keys()];
    refill(table, [row.id, row.task, ui.sort, ui.episode, replays, canMake], () =>
      episodeTable(store, row, (episode) => play(row, episode), (episode) => store.canReplay(row, episode)),
    );
    arrange(pair, [table, plots.element("distribution", { context: { row }, version: row.id })]);
    replay.update(row, ui.episode);
    refill(stored, replays, () => storedReplays(store));
    const own = (kind, label, texts) => texts.map((text) => ({ kind, label: `${label} for #${row.id}`, text }));
    how.hidden = !commands && !row.about.checks.length;
    // A report lists all findings and details elsewhere on the same page.
    findings.update(ui.selected == null || !commands ? [] : [...own("warning", "Warning", row.about.warnings), ...own("note", "Note", row.about.notes)]);
    refill(details, row.about.details, () => row.about.details.map(([label, text]) => h("div", { class: text.length > 40 && "rl-wide" }, h("dt", {}, label), h("dd", {}, text))));
    checks.update(row.about.checks);
  }

  return { element: h("div", {}, empty, body), update };
}
