// The live view of a study.
import { answersView } from "./answers.js";
import { connect, renderLive, reportOf, sendCommand } from "./connection.js";
import { download, h, setText } from "./dom.js";
import { mountFrame, tabsView } from "./frame.js";
import { linkStatus, statusView } from "./status.js";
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
    const controls = () => [...element.querySelectorAll("button, summary, [tabindex]")];
    const nameOf = (control) => control.getAttribute("aria-label") ?? control.parentElement.dataset.code ?? control.textContent;
    const scrolled = regions().map(({ scrollLeft, scrollTop }) => [scrollLeft, scrollTop]);
    const focused = element.contains(document.activeElement) && nameOf(document.activeElement);
    const folds = () => [...element.querySelectorAll("details")];
    const opened = folds().filter((each) => each.open).map((each) => each.dataset.code);
    element.innerHTML = html;
    for (const each of folds()) each.open = opened.includes(each.dataset.code);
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

function studyStatus(link, trouble, content) {
  const text = content.isEmpty ? "Waiting for the first run." : "New runs and results appear as they are written. “Export report” saves it all in one file.";
  const usual = trouble ? { state: "Failed", tone: "failure", text: trouble } : { state: "Following", tone: "none", progress: content.summary, text };
  return linkStatus(link, "Run its cell again.") ?? usual;
}

// `kernel` has the `link`, and the `listeners` to its changes.
function mountStudy(parent, model, Plotly, kernel) {
  const sent = new Set();
  const ui = { tab: "overview", run: null, error: "" };
  const page = { ui, choose: (changes) => (Object.assign(ui, changes), update()) };
  let content = JSON.parse(model.get("_content"));

  const send = (command, parameters) => sent.add(sendCommand(model, command, parameters));
  function openRun(label) {
    if (kernel.link !== "live" && label != null) return;
    if (kernel.link === "live") send("open", { label });
    page.choose({ run: label, error: "", tab: "runs" });
    if (label != null) opened.element.focus();
  }

  const parts = Object.fromEntries(Object.keys(content.html).map((name) => [name, renderedPart()]));
  const figures = Object.fromEntries(Object.keys(content.figures).map((place) => [place, studyFigure(Plotly, place, (number) => openRun(content.labels[number]))]));
  const [tabs, filter, opened] = [tabsView(page, STUDY_TABS), runsFilter(parts.runs.element), runPanel(model, () => openRun(null))];
  const alone = h("p", { class: "rl-empty" }, "A comparison needs two groups with a task in common.");
  const attention = h("section", { class: "rl-attention", tabindex: -1 }, h("h3", {}, "Findings"), parts.attention.element);
  const views = {
    overview: [parts.table.element, figures.curves.element, figures.aggregates.element, attention],
    comparisons: [alone, parts.comparisons.element, figures.improvement.element, figures.profiles.element],
    runs: [opened.element, filter.element, parts.runs.element, parts.tasks.element],
  };
  const panels = Object.entries(views).map(([tab, children]) => [tab, h("div", { role: "tabpanel", "aria-label": STUDY_TABS[tab] }, children)]);
  const [title, status] = [h("h2"), statusView()];
  const showFindings = () => (page.choose({ tab: "overview" }), attention.focus());
  const answers = answersView([["Runs ›", () => tabs.show("runs")], ["Comparisons ›", () => tabs.show("comparisons")], ["Findings ›", showFindings]]);
  const exporter = h("button", { onclick: () => send("export") }, "Export report");
  const empty = h("div", { class: "rl-empty" }, h("h3", {}, "No runs yet"), h("p", {}, "They appear here once an evaluator has a ", h("code", {}, "run_dir"), " below this folder."));
  const downloads = h("span", { class: "rl-switch" }, h("span", { class: "rl-muted" }, "Table as"), tableButtons(() => content));
  const body = h("div", {}, h("div", { class: "rl-bar-of-tabs" }, tabs.element, downloads), panels.map(([, element]) => element));
  const onclick = (event) => {
    const number = event.target.closest("[data-open]")?.dataset.open;
    if (number != null) openRun(content.labels[number]);
  };
  const header = h("header", { class: "rl-header", role: "group", "aria-label": "Summary" }, h("div", { class: "rl-title" }, h("div", {}, title), h("span", { class: "rl-actions" }, exporter)), status.element, answers.element);
  const root = h("div", { class: "rl rl-live rl-study", onclick }, header, empty, body);
  const unmount = mountFrame(parent, root, () => Object.values(figures).forEach((figure) => figure.redraw()));

  function update() {
    setText(title, (title.title = content.title));
    status.update(studyStatus(kernel.link, ui.error || model.get("_trouble"), content));
    answers.update(content.answers);
    [empty.hidden, body.hidden, exporter.hidden] = [!content.isEmpty, content.isEmpty, content.isEmpty || kernel.link !== "live"];
    alone.hidden = Boolean(content.html.comparisons.trim());
    for (const [tab, element] of panels) element.hidden = tab !== ui.tab;
    for (const [name, part] of Object.entries(parts)) part.update(content.html[name]);
    for (const [place, figure] of Object.entries(figures)) figure.update(content.figures[place]);
    for (const link of root.querySelectorAll("[data-open]")) link.disabled = kernel.link !== "live";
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
  kernel.listeners.add(update);
  update();

  return () => {
    for (const each of Object.entries(listeners)) model.off(...each);
    kernel.listeners.delete(update);
    opened.update(null);
    for (const figure of Object.values(figures)) figure.dispose();
    unmount();
  };
}

export default () => {
  const kernel = { link: "live", listeners: new Set() };
  let connecting;

  function onLink(link) {
    kernel.link = link;
    for (const listener of kernel.listeners) listener();
  }

  return {
    initialize({ model }) {
      // Not awaited, because anywidget holds messages back until this function has returned.
      connecting = connect(model, () => sendCommand(model, "resync"), onLink);
    },

    render: ({ model, el }) => renderLive(model, el, connecting, (Plotly) => mountStudy(el, model, Plotly, kernel)),
  };
};
