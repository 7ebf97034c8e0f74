// The tasks side by side, and the switch that shows one of them in every view.
import { arrange, clipped, distinguish, h, refill, setText, shorten } from "./dom.js";

function showTask(store, task) {
  for (const zoom of Object.values(store.ui.zoom)) delete zoom.yaxis; // another task has other values
  store.choose({ task, episode: null });
}

function brief(name, names) {
  if (name.length <= 24) return name;
  const [before, kept, after] = distinguish(name, names.filter(Boolean));
  return `${before && "…"}${shorten(kept.trim(), 40)}${after && "…"}`;
}

export function taskSwitch(store) {
  const select = h("select", { onchange: () => showTask(store, select.value) });
  const element = h("label", { class: "rl-switch" }, h("span", { class: "rl-muted" }, "Task"), select);

  function update() {
    const names = [store.run.headline, ...store.run.tasks];
    element.hidden = names.length < 2;
    refill(select, names, () => names.map((name, index) => h("option", { value: name ?? "" }, brief(name ?? "the env", names), !index && " (headline)")));
    select.value = select.title = store.taskName ?? "";
  }

  return { element, update };
}

function bar([low, high, mean]) {
  const style = `left: ${100 * low}%; width: ${100 * (high - low)}%`;
  return h("div", { class: "rl-bar", "aria-hidden": "true" }, h("span", { style }), h("i", { style: `left: ${100 * mean}%` }));
}

// The table is the legend of the figure beside it.
function swatch(store, task) {
  const line = store.figures.tasks?.traces.find(({ bind }) => bind.task === task && bind.kind === "line")?.line;
  const style = { dash: "dashed", dot: "dotted" }[line?.dash] ?? "solid";
  return h("i", { style: `border-top: 3px ${style} ${line?.color ?? "transparent"}` });
}

function table(store, [, headings, rows]) {
  const known = [store.run.headline, ...store.run.tasks];
  const line = ([name, cells, range, failure, warnings], index) => {
    const text = clipped(...distinguish(name, rows.map(([each]) => each)));
    const badge = warnings > 0 && h("span", { class: "rl-badge", role: "img", title: `Warnings: ${warnings}` }, "!");
    const isChosen = name === store.taskName;
    const label = known.includes(name) ? h("button", { class: "rl-link", "data-key": `task${index}`, "aria-pressed": String(isChosen) }, text) : text;
    const figures = cells.map(([value, detail]) => h("td", {}, h("b", {}, value), h("small", {}, detail)));
    const rest = range ? [h("td", {}, bar(range)), ...figures] : h("td", { colspan: headings.length, class: "rl-text rl-failed", title: failure }, failure);
    return h("tr", { class: isChosen && "rl-chosen", onclick: () => known.includes(name) && showTask(store, name) }, h("td", { class: "rl-text" }, h("span", { class: "rl-name" }, swatch(store, name), label, badge)), rest);
  };
  const [first, ...others] = headings;
  const head = h("tr", {}, h("th", { class: "rl-text", colspan: 2 }, first), others.map((text) => h("th", {}, text)));
  return h("table", { class: "rl-table" }, h("thead", {}, head), h("tbody", {}, rows.map(line)));
}

export function tasksView(store, plots) {
  const [caption, scroll] = [h("figcaption"), h("div", { class: "rl-scroll", tabindex: 0, role: "region", "aria-label": "Tasks side by side" })];
  const figure = h("figure", { class: "rl-figure" }, caption, scroll);
  const element = h("div", { class: "rl-tasks" });

  function update() {
    const { taskTable } = store.run;
    element.hidden = !taskTable || taskTable[2].length < 2;
    if (element.hidden) return;
    const [title, headings, rows] = taskTable;
    setText(caption, title);
    element.classList.toggle("rl-many", rows.length > 5 || headings.length > 5 || rows.some(([name]) => name.length > 18));
    element.classList.toggle("rl-crowded", headings.length > 6);
    element.style.setProperty("--rl-name", `${Math.min(50, Math.max(...rows.map(([name]) => name.length))) + 7}ch`);
    refill(scroll, [taskTable, store.taskName, store.figures.tasks?.traces.length], () => table(store, taskTable));
    arrange(element, [figure, store.figures.tasks && plots.element("tasks", { context: { layout: { showlegend: false } } })].filter(Boolean));
  }

  return { element, update };
}
