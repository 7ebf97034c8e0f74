// The return, and every other curve against the step.
import { h } from "./dom.js";
import { arrange } from "./plot.js";

export function curvesView(store, plots, onChoose) {
  const element = h("div", { class: "rl-grid rl-curves" });

  function onClick(point) {
    const [id] = point.customdata ?? [];
    if (id != null) onChoose(id);
  }

  function update() {
    const { progress } = store.status;
    const names = Object.keys(store.figures).filter((name) => ["main", "curves"].includes(store.figures[name].section));
    const figures = names.map((name) => {
      const isLive = store.figures[name].traces.some((trace) => trace.bind.kind === "live");
      const version = isLive && progress?.done ? [progress.step, progress.done] : null;
      return plots.element(name, { size: name === "returns" ? "rl-main" : "", onClick, context: { progress }, version });
    });
    element.classList.toggle("rl-pair", figures.length === 2);
    arrange(element, figures);
  }

  return { element, update };
}
