// The live view of a study.
import { reconnect, reportOf, sendCommand, sharedPlotly } from "./connection.js";
import { download, h } from "./dom.js";
import { tabsView, watchTheme } from "./frame.js";
import { runsFilter, studyFigure, tableButtons } from "./study.js";

const STUDY_TABS = { overview: "Overview", comparisons: "Comparisons", runs: "Runs" };

// Holds a part that the kernel has rendered, with all text escaped. Scrolling and focus survive a new one.
function renderedPart() {
  const element = h("div");
  let shown = null;
  function update(html) {
    if (html === shown) return;
    shown = html;
    const regions = () => [...element.querySelectorAll(".rl-scroll")];
    const controls = () => [...element.querySelectorAll("button, [tabindex]")];
    const nameOf = (control) => control.getAttribute("aria-label") ?? control.textContent;
    const scrolled = regions().map(({ scrollLeft, scrollTop }) => [scrollLeft, scrollTop]);
    const focused = element.contains(document.activeElement) && nameOf(document.activeElement);
    element.innerHTML = html;
    regions().forEach((region, index) => region.scrollTo(...(scrolled[index] ?? [0, 0])));
    if (focused) controls().find((control) => nameOf(control) === focused)?.focus({ preventScroll: true });
  }
  return { element, update };
}

// The dashboard of one run, which is a widget of its own.
function runPanel(model, onClose) {
  const [title, holder] = [h("h3"), h("div")];
  const close = h("button", { onclick: onClose }, "Close");
  const element = h("section", { class: "rl-opened", hidden: true, tabindex: -1 }, h("div", { class: "rl-row" }, title, h("span", { class: "rl-actions" }, close)), holder);
  let [shown, view] = [null, null];

  async function update(wanted) {
    const opened = model.get("_opened");
    const id = wanted != null && opened.label === wanted ? opened.model : null;
    element.hidden = wanted == null;
    title.textContent = id ? wanted : `Opening ${wanted}…`;
    if (id === shown) return;
    shown = id;
    view?.remove();
    view = null;
    if (!id) return;
    const made = await model.widget_manager.create_view(await model.widget_manager.get_model(id));
    if (shown !== id) return made.remove();
    view = made;
    holder.append(view.el);
  }

  return { element, update };
}

function mountStudy(parent, model, Plotly) {
  const sent = new Set();
  const ui = { tab: "overview", run: null, error: "" };
  const page = { ui, choose: (changes) => (Object.assign(ui, changes), update()) };
  let content = JSON.parse(model.get("_content"));

  const send = (command, parameters) => sent.add(sendCommand(model, command, parameters));
  function openRun(label) {
    send("open", { label });
    page.choose({ run: label, error: "", tab: "runs" });
    if (label != null) opened.element.focus();
  }

  const parts = Object.fromEntries(Object.keys(content.html).map((name) => [name, renderedPart()]));
  const figures = Object.fromEntries(Object.keys(content.figures).map((place) => [place, studyFigure(Plotly, place, (number) => openRun(content.labels[number]))]));
  const [tabs, filter, opened] = [tabsView(page, STUDY_TABS), runsFilter(parts.runs.element), runPanel(model, () => openRun(null))];
  const alone = h("p", { class: "rl-empty" }, "A comparison needs two groups with a task in common.");
  const views = {
    overview: [parts.table.element, figures.curves.element, figures.aggregates.element],
    comparisons: [alone, parts.comparisons.element, figures.improvement.element, figures.profiles.element],
    runs: [opened.element, filter.element, parts.runs.element, parts.tasks.element],
  };
  const panels = Object.entries(views).map(([tab, children]) => [tab, h("div", { role: "tabpanel", "aria-label": STUDY_TABS[tab] }, children)]);
  const [title, summary] = [h("h2"), h("span", { class: "rl-state", role: "status" })];
  const exporter = h("button", { onclick: () => send("export") }, "Export report");
  const trouble = h("p", { class: "rl-message rl-failure", role: "alert" });
  const empty = h("div", { class: "rl-empty" }, h("h3", {}, "No runs yet"), h("p", {}, "They appear here once an evaluator has a ", h("code", {}, "run_dir"), " below this folder."));
  const downloads = h("span", { class: "rl-switch" }, h("span", { class: "rl-muted" }, "Table as"), tableButtons(() => content));
  const body = h("div", {}, parts.attention.element, h("div", { class: "rl-bar-of-tabs" }, tabs.element, downloads), panels.map(([, element]) => element));
  const onclick = (event) => {
    const number = event.target.closest("[data-open]")?.dataset.open;
    if (number != null) openRun(content.labels[number]);
  };
  const header = h("header", { class: "rl-header" }, title, summary, h("span", { class: "rl-actions" }, exporter));
  const root = h("div", { class: "rl rl-live rl-study tex2jax_ignore mathjax_ignore", "data-lm-suppress-shortcuts": "true", onclick }, header, trouble, empty, body);
  parent.append(root);

  function update() {
    [title.textContent, summary.textContent] = [content.title, content.summary];
    trouble.textContent = ui.error || model.get("_trouble");
    trouble.hidden = !trouble.textContent;
    [empty.hidden, body.hidden, exporter.hidden] = [!content.isEmpty, content.isEmpty, content.isEmpty];
    alone.hidden = Boolean(content.html.comparisons.trim());
    for (const [tab, element] of panels) element.hidden = tab !== ui.tab;
    for (const [name, part] of Object.entries(parts)) part.update(content.html[name]);
    for (const [place, figure] of Object.entries(figures)) figure.update(content.figures[place]);
    tabs.update();
    filter.apply();
    opened.update(ui.run).catch(console.warn);
  }

  const listeners = {
    "change:_content": () => ((content = JSON.parse(model.get("_content"))), update()),
    "change:_opened": update,
    "change:_trouble": update,
    async "msg:custom"({ reply, error }, buffers) {
      if (!sent.delete(reply)) return; // another page asked
      if (error) page.choose({ error, run: null });
      else if (buffers.length) download(content.title, "-report.html", await reportOf(buffers));
    },
  };
  for (const each of Object.entries(listeners)) model.on(...each);
  const unwatch = watchTheme(root, () => Object.values(figures).forEach((figure) => figure.redraw()));
  update();

  return () => {
    for (const each of Object.entries(listeners)) model.off(...each);
    unwatch();
    opened.update(null);
    for (const figure of Object.values(figures)) figure.dispose();
    root.remove();
  };
}

export default {
  initialize({ model }) {
    // Not awaited, because anywidget holds messages back until this function has returned.
    reconnect(model).then((hadTo) => hadTo && sendCommand(model, "resync")).catch(console.warn);
  },

  async render({ model, el }) {
    return mountStudy(el, model, await sharedPlotly(model));
  },
};
