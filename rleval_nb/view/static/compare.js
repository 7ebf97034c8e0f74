// What has changed between two snapshots: one seed, played side by side.
import { formatNumber, formatScore, h, refill, setText } from "./dom.js";
import { playerView } from "./player.js";
import { episodesOf } from "./store.js";

const SIDES = ["first", "second"];

// The seeds that both have played and can show, the largest change first.
function sharedSeeds(store, rows) {
  const [before, after] = rows.map((row) => episodesOf(row).filter(({ episode }) => store.canReplay(row, episode)));
  const bySeed = new Map(before.map((each) => [each.seed, each]));
  const pairs = after.filter(({ seed }) => bySeed.has(seed)).map((each) => [bySeed.get(each.seed), each]);
  const change = ([a, b]) => Math.abs(b.return - a.return);
  return pairs.sort((a, b) => change(b) - change(a));
}

function candidates(store) {
  const replayed = new Set([...store.replays.values()].filter(({ task }) => task === store.task).map(({ result }) => result));
  return store.rows.filter((row) => row.confirms == null && (replayed.has(row.id) || store.canMakeReplay(row)));
}

// Where no new replay can be made, the last two of one seed.
export function storedPair(store) {
  const rows = store.canEvaluate ? [] : candidates(store);
  return rows.flatMap((second, index) => rows.slice(0, index).map((first) => [first, second])).findLast((pair) => sharedSeeds(store, pair).length);
}

function usualPair(store, rows) {
  const second = rows.findLast((row) => row.place === "curve") ?? rows.at(-1);
  const others = rows.filter((row) => row !== second);
  const first = others.find((row) => row.id === store.run.baseline) ?? others.find((row) => row.place === "curve") ?? others[0];
  return storedPair(store) ?? [first, second];
}

function nameOf({ run, curve }, row) {
  const marks = [row.id === run.baseline && "baseline", row.id === run.best && "best", row === curve.at(-1) && "latest", row.place === "earlier" && "earlier attempt", row.place === "aside" && "off the curve"];
  return [`#${row.id} at ${run.axis.replace("training ", "")} ${formatNumber(row.step)}`, ...marks.filter(Boolean)].join(", ");
}

export function compareView(store, plots, commands) {
  const selects = [...SIDES, "seed"].map((name) => h("select", { onchange: () => store.choose({ pair: { ...shown, [name]: selects[[...SIDES, "seed"].indexOf(name)].value } }) }));
  const fields = ["First snapshot", "Second snapshot", "Seed, and its two returns"].map((label, index) => h("label", {}, h("span", { class: "rl-muted" }, label), selects[index]));
  const start = h("button", { class: "rl-primary", onclick: () => onStart() }, "Play side by side");
  const [choices, hint] = [h("div", { class: "rl-choices" }, fields, start), h("p", { class: "rl-empty" })];
  const player = playerView(store, plots, ["both rewards", "both returns"], 2);
  let [shown, onStart] = [{}, () => {}];

  function offer(select, options, value) {
    // An open list would move under the pointer.
    if (document.activeElement !== select || ![...select.options].some((option) => option.value === value)) {
      refill(select, options, () => options.map(([each, label]) => h("option", { value: each }, label)));
    }
    select.value = value;
  }

  function explain(text) {
    setText(hint, text);
    [hint.hidden, player.element.hidden, start.hidden] = [!text, Boolean(text), Boolean(text) || !store.canEvaluate];
  }

  function update() {
    const [rows, chosen] = [candidates(store), store.ui.pair ?? {}];
    choices.hidden = rows.length < 2;
    if (choices.hidden) return explain(store.canEvaluate ? "Once two snapshots are kept, you can watch them play the same seed side by side." : "This takes replays of two snapshots, and making those needs a live evaluator.");
    const pair = usualPair(store, rows).map((usual, index) => rows.find((row) => String(row.id) === chosen[SIDES[index]]) ?? usual);
    const seeds = sharedSeeds(store, pair);
    const episodes = seeds.find(([{ seed }]) => String(seed) === chosen.seed) ?? seeds[0];
    shown = { first: String(pair[0].id), second: String(pair[1].id), seed: String(episodes?.[0].seed) };
    SIDES.forEach((side, index) => offer(selects[index], rows.map((row) => [row.id, `${nameOf(store, row)}: ${formatScore(row.return[0])}`]), shown[side]));
    offer(selects[2], seeds.map(([a, b]) => [a.seed, `${a.seed}: ${formatScore(a.return)} → ${formatScore(b.return)}`]), shown.seed);
    if (!episodes) return explain(`These two have no ${store.canEvaluate ? "seed" : "replay of a seed"} in common. Choose another pair.`);
    explain("");
    const clips = pair.map((row, index) => [row, episodes[index].episode]);
    onStart = () => {
      for (const clip of clips) commands.askForReplay(...clip);
      store.choose({ pair: shown });
    };
    const excuse = (clip) => commands?.replayExcuse(...clip) ?? "Press “Play side by side”.";
    player.update(clips.map((clip, index) => ({ replay: store.replayOf(...clip), excuse: excuse(clip), name: nameOf(store, clip[0]), colour: store.palette[1 - index] })));
  }

  return { element: h("div", { class: "rl-compare" }, choices, hint, player.element), update };
}
