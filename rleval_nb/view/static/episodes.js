// One evaluation: its episodes, their distribution, and a replay.
import { formatNumber, fromBase64, h, refill } from "./dom.js";
import { arrange } from "./plot.js";
import { episodesOf } from "./store.js";

const COLUMNS = { episode: "Episode", seed: "Seed", return: "Return", length: "Length", ending: "Ended", success: "Success" };
const TEXT_COLUMNS = ["ending", "success"];
const MARKS = { passed: "✓", corrected: "✓", noted: "i", failed: "!", could: "?" };
const PLACES = { earlier: "from an earlier attempt", aside: "off the curve" };

function chooser(store, row, commands) {
  const position = store.rows.indexOf(row);
  const go = (label, target, text = label) =>
    h("button", { "aria-label": label, "data-key": label, "aria-disabled": String(!target), onclick: () => target && store.choose({ selected: target.id, episode: null }) }, text);
  const [mean, low, high] = row.return.map(formatNumber);
  const isBaseline = store.run.baseline === row.id;
  const pin = () => commands.send("baseline", { result: isBaseline ? null : row.id });
  return [
    go("Previous evaluation", store.rows[position - 1], "‹"),
    go("Next evaluation", store.rows[position + 1], "›"),
    h("h3", {}, row.confirms == null ? `#${row.id}` : `#${row.id}, confirming #${row.confirms},`, ` at ${store.run.axis} ${formatNumber(row.step)}`),
    h("span", { class: "rl-muted" }, row.task != null && `${row.task}: `, `mean ${mean}`, row.returns.length > 1 && ` (95%: ${low} to ${high})`),
    row.confirms == null && row.place in PLACES && h("span", { class: "rl-state" }, PLACES[row.place]),
    h(
      "span",
      { class: "rl-actions" },
      go("Best", store.byId.get(store.run.best)),
      h("button", { "data-key": "latest", "aria-pressed": String(store.ui.selected == null), onclick: () => store.choose({ selected: null, episode: null }) }, "Latest"),
      commands && row.confirms == null && h("button", { "data-key": "baseline", onclick: pin }, isBaseline ? "Unpin baseline" : "Pin as baseline"),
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
  return h("table", { class: "rl-table" }, h("thead", {}, h("tr", {}, headings, h("th"))), h("tbody", {}, lines));
}

function replayView(store, plots) {
  const heading = h("div");
  const video = h("video", { controls: true, loop: true, playsinline: true, ontimeupdate: () => drawRewards() });
  video.muted = true;
  const pair = h("div", { class: "rl-grid" });
  let shown = null;

  function drawRewards() {
    if (!shown) return;
    const step = Math.round(video.currentTime * shown.stepsPerSecond);
    const shapes = [{ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: store.palette[1], width: 1.5 } }];
    const seek = (point) => (video.currentTime = point.x / shown.stepsPerSecond);
    arrange(pair, [video, plots.element("replay", { context: { row: shown, shapes }, version: [shown.result, shown.episode, shown.task, step], onClick: seek })]);
  }

  function update(row, episode, trouble) {
    const replay = store.replayOf(row, episode);
    refill(heading, [row.id, row.task, episode, Boolean(replay), trouble], () => {
      if (episode == null) return [];
      let verdict = h("p", { class: "rl-muted" }, "Playing it again from its snapshot and seed…");
      if (replay?.mismatch) verdict = h("p", { class: "rl-message rl-warning" }, h("b", {}, "Warning"), " ", replay.mismatch);
      else if (replay) verdict = h("p", { class: "rl-muted" }, `The return matches the recorded ${formatNumber(row.returns[episode])}.`);
      else if (trouble) verdict = h("p", { class: "rl-message rl-warning" }, h("b", {}, "No replay"), " ", trouble);
      return [h("h3", {}, `Replay of episode ${episode}`), verdict];
    });
    if (replay !== shown) {
      shown = replay;
      URL.revokeObjectURL(video.src);
      if (replay) {
        video.src = URL.createObjectURL(new Blob([fromBase64(replay.video)], { type: "video/webm" }));
        video.play().catch(() => {});
      } else video.pause();
    }
    if (replay) drawRewards();
    else pair.replaceChildren();
  }

  return { element: h("div", { class: "rl-replay" }, heading, pair), update };
}

export function episodesView(store, plots, commands) {
  const head = h("div", { class: "rl-row" });
  const thinned = h("div");
  const table = h("div", { class: "rl-scroll" });
  const pair = h("div", { class: "rl-grid rl-episodes" });
  const stored = h("div", { class: "rl-row" });
  const details = h("dl", { class: "rl-details" });
  const checks = h("ul", { class: "rl-checks", "aria-label": "Checks" });
  const replay = replayView(store, plots);
  let request = null;

  function play(row, episode) {
    if (commands && !store.replayOf(row, episode)) {
      request = commands.send("replay", { result: row.id, episode, task: row.laterTask });
    }
    store.choose({ selected: row.id, episode });
  }

  function update() {
    const row = store.selected;
    if (!row) return;
    const canMake = store.status.canEvaluate && store.isKept(row);
    const canPlay = (episode) => canMake || store.replayOf(row, episode) != null;
    refill(head, [row.id, row.task, row.place, store.ui.selected, row === store.rows.at(-1), store.run.best, store.run.baseline], () => chooser(store, row, commands));
    const isThinned = store.status.canEvaluate && !canMake;
    refill(thinned, isThinned && [row.id, store.run.kept], () => isThinned && thinnedNote(store, row));
    refill(table, [row.id, row.task, store.ui.sort, store.ui.episode, store.replays.size, canMake], () =>
      episodeTable(store, row, (episode) => play(row, episode), canPlay),
    );
    arrange(pair, [table, plots.element("distribution", { context: { row }, version: row.id })]);
    replay.update(row, store.ui.episode, request ? commands.errorOf(request) : "Press Replay to try again.");
    refill(stored, [...store.replays.keys()], () => [
      store.replays.size > 0 && h("span", { class: "rl-muted" }, "Replays:"),
      [...store.replays.values()].map(({ result, episode, task }, index) =>
        h("button", { class: "rl-chip", "data-key": `replay${index}`, onclick: () => store.choose({ selected: result, episode, task }) }, `#${result}, `, task && `${task}, `, `episode ${episode}`),
      ),
    ]);
    refill(details, row.about.details, () => row.about.details.map(([label, text]) => h("div", { class: text.length > 40 && "rl-wide" }, h("dt", {}, label), h("dd", {}, text))));
    refill(checks, row.about.checks, () =>
      row.about.checks.map(([title, verdict, kind]) => h("li", { "data-verdict": kind }, h("i", { "aria-hidden": "true" }, MARKS[kind] ?? "–"), h("span", {}, title, h("small", {}, verdict)))),
    );
  }

  const how = h("details", { class: "rl-fold", open: !commands }, h("summary", {}, "How it was measured"), checks, details);
  return { element: h("div", {}, head, thinned, pair, replay.element, stored, how), update };
}
