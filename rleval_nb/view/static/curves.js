// The return, and every other curve against the step.
import { h, refill } from "./dom.js";
import { arrange } from "./plot.js";

const FIRST_SCALARS = 12;

function namesIn(store, ...sections) {
  const has = ({ section, tasks }) => sections.includes(section) && (!tasks || tasks.includes(store.taskName));
  return Object.keys(store.figures).filter((name) => has(store.figures[name]));
}

const trainingVersion = (store, name) => store.figures[name].traces.map(({ bind }) => bind.kind === "training" && store.training.get(bind.name)?.version);

export function curvesView(store, plots, onChoose) {
  const element = h("div", { class: "rl-grid rl-curves" });

  function onClick(point) {
    const [id] = point.customdata ?? [];
    if (id != null) onChoose(id);
  }

  function update() {
    const { progress: running } = store.status;
    const progress = running && (store.task == null ? running.taskOf[0] === 0 : running.task === store.task) ? running : null;
    const figures = namesIn(store, "main", (store.rows.length || progress?.done) && "curves").map((name) => {
      const isLive = store.figures[name].traces.some((trace) => trace.bind.kind === "live");
      const version = [isLive && progress?.done ? [progress.step, progress.done] : null, trainingVersion(store, name)];
      return plots.element(name, { size: name === "returns" ? "rl-main" : "", onClick, context: { progress }, version });
    });
    element.classList.toggle("rl-pair", figures.length === 2);
    arrange(element, figures);
  }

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
    arrange(grid, shown.map((name) => plots.element(name, { size: "rl-short", context: { latest: latest(name) }, version: trainingVersion(store, name) })));
    const toggle = () => h("button", { "data-key": "scalars", onclick: () => store.choose({ allScalars: !allScalars }) }, allScalars ? "Show fewer" : `Show all ${names.length}`);
    refill(more, [names.length, allScalars], () => names.length > FIRST_SCALARS && toggle());
  }

  return { element, update };
}
