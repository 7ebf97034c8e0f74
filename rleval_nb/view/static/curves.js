// The return, and every other curve against the step.
import { valueAt } from "./bind.js";
import { arrange, formatNumber, formatScore, h, refill } from "./dom.js";

const FIRST_SCALARS = 12;

function namesIn(store, section) {
  const has = (figure) => figure.section === section && (!figure.tasks || figure.tasks.includes(store.taskName));
  return Object.keys(store.figures).filter((name) => has(store.figures[name]));
}

const trainingVersion = (store, name) => store.figures[name].traces.map(({ bind }) => bind.kind === "training" && store.training.get(bind.name)?.version);

function runningEpisodes(store) {
  const { progress } = store.status;
  const isShown = progress?.returns.length && (store.task == null ? progress.taskOf[0] === 0 : progress.task === store.task);
  return isShown && store.isLive ? progress : null;
}

// The last value of a figure's own line, if it has just one.
function lastValue(store, name) {
  const { traces, layout } = store.figures[name];
  const values = traces.filter(({ bind }) => bind.kind === "line" && (bind.rows ?? "curve") === "curve").map(({ bind }) => valueAt(store.curve.at(-1), bind.path));
  const value = name === "agents" ? null : values.find((each) => each != null);
  return value == null ? null : layout.yaxis.tickformat ? `${Math.round(100 * value)}%` : formatScore(value);
}

function curve(store, plots, name, onChoose, size) {
  const progress = store.figures[name].traces.some((trace) => trace.bind.kind === "live") ? runningEpisodes(store) : null;
  const onClick = ({ customdata }) => customdata?.[0] != null && onChoose(customdata[0]);
  const context = { progress, latest: name === "returns" ? null : lastValue(store, name) };
  return plots.element(name, { size, onClick, context, version: [progress?.step, progress?.done, trainingVersion(store, name)] });
}

// The return and the length. Their place is there before they are.
export function mainView(store, plots, onChoose) {
  const element = h("div", { class: "rl-main" });
  const hint = h("p");
  const empty = h("div", { class: "rl-empty" }, h("h3", {}, "No evaluations yet"), hint);

  function update() {
    const hasScores = store.rows.length > 0 || runningEpisodes(store) != null;
    const hasReturns = hasScores || store.training.has("return");
    refill(hint, [store.canEvaluate, store.isLive], () =>
      store.canEvaluate
        ? ["Press “Evaluate now”, even while a cell is training. For a curve, pass ", h("code", {}, "every="), " and call ", h("code", {}, "evaluator.tick(step)"), " in your loop, or give ", h("code", {}, "evaluator.callback()"), " to ", h("code", {}, "learn"), "."]
        : store.isLive && "Results appear here as they are written.",
    );
    arrange(element, [hasReturns && curve(store, plots, "returns", onChoose), hasScores ? curve(store, plots, "lengths", onChoose) : empty].filter(Boolean));
  }

  return { element, update };
}

export function curvesView(store, plots, onChoose) {
  const element = h("div", { class: "rl-grid rl-curves" });
  const update = () => arrange(element, namesIn(store, "curves").filter((name) => name !== "lengths" && store.rows.length).map((name) => curve(store, plots, name, onChoose)));
  return { element, update };
}

// A small plot for each scalar that tick was given.
export function scalarsView(store, plots, heading) {
  const [grid, more] = [h("div", { class: "rl-grid rl-scalars" }), h("div", { class: "rl-row" })];
  const element = h("section", { class: "rl-training" }, heading && h("div", { class: "rl-row" }, h("h3", {}, heading)), grid, more);

  function update() {
    const names = namesIn(store, "training");
    const { allScalars } = store.ui;
    element.hidden = !names.length;
    const shown = allScalars ? names : names.slice(0, FIRST_SCALARS);
    const latest = (name) => store.training.get(store.figures[name].title)?.lines.at(-1).at(-1)?.[1];
    const context = (name) => ({ latest: latest(name) == null ? null : formatNumber(latest(name)) });
    arrange(grid, shown.map((name) => plots.element(name, { size: "rl-short", context: context(name), version: trainingVersion(store, name) })));
    const toggle = () => h("button", { "data-key": "scalars", onclick: () => store.choose({ allScalars: !allScalars }) }, allScalars ? "Show fewer" : `Show all ${names.length}`);
    refill(more, [names.length, allScalars], () => names.length > FIRST_SCALARS && toggle());
  }

  return { element, update };
}
