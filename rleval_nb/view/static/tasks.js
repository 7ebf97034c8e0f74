// The tasks side by side, and the switch that shows one of them in every view.
import { h, refill } from "./dom.js";
import { arrange } from "./plot.js";

function showTask(store, task) {
  for (const zoom of Object.values(store.ui.zoom)) delete zoom.yaxis; // another task has other values
  store.choose({ task, episode: null });
}

export function taskSwitch(store) {
  const select = h("select", { onchange: () => showTask(store, select.value) });
  const element = h("label", { class: "rl-switch" }, h("span", { class: "rl-muted" }, "Task"), select);

  function update() {
    const names = [store.run.headline, ...store.run.tasks.map(([name]) => name)];
    element.hidden = names.length < 2;
    refill(select, names, () => names.map((name, index) => h("option", { value: name ?? "" }, index ? name : `${name ?? "the env"} (headline)`)));
    select.value = store.taskName ?? "";
  }

  return { element, update };
}

function bar([low, high, mean]) {
  const style = `left: ${100 * low}%; width: ${100 * (high - low)}%`;
  return h("div", { class: "rl-bar", "aria-hidden": "true" }, h("span", { style }), h("i", { style: `left: ${100 * mean}%` }));
}

function table(store, [, headings, rows]) {
  const known = [store.run.headline, ...store.run.tasks.map(([name]) => name)];
  const line = ([name, cells, range], index) => {
    const isChosen = name === store.taskName;
    const label = known.includes(name) ? h("button", { class: "rl-link", "data-key": `task${index}`, "aria-pressed": String(isChosen) }, name) : name;
    const figures = cells.map(([value, detail]) => h("td", {}, h("b", {}, value), h("small", {}, detail)));
    const rest = range ? [h("td", {}, bar(range)), ...figures] : h("td", { colspan: headings.length, class: "rl-text rl-muted" }, "No result at this step");
    return h("tr", { class: isChosen && "rl-chosen", onclick: () => known.includes(name) && showTask(store, name) }, h("td", { class: "rl-text" }, label), rest);
  };
  const [first, ...others] = headings;
  const head = h("tr", {}, h("th", { class: "rl-text", colspan: 2 }, first), others.map((text) => h("th", {}, text)));
  return h("table", { class: "rl-table" }, h("thead", {}, head), h("tbody", {}, rows.map(line)));
}

export function tasksView(store, plots) {
  const [caption, scroll] = [h("figcaption"), h("div", { class: "rl-scroll" })];
  const figure = h("figure", { class: "rl-figure" }, caption, scroll);
  const element = h("div", { class: "rl-grid rl-tasks" });

  function update() {
    const { taskTable } = store.run;
    element.hidden = !taskTable || taskTable[2].length < 2;
    if (element.hidden) return;
    caption.textContent = taskTable[0];
    refill(scroll, [taskTable, store.taskName], () => table(store, taskTable));
    arrange(element, [figure, store.figures.tasks && plots.element("tasks")].filter(Boolean));
  }

  return { element, update };
}
