// The live view: header, buttons, tabs and messages.
import { curvesView, scalarsView } from "./curves.js";
import { formatNumber, h, refill } from "./dom.js";
import { episodesView } from "./episodes.js";
import { tabsView, watchTheme } from "./frame.js";
import { normalizerViews } from "./normalizers.js";
import { Plots } from "./plot.js";
import { taskSwitch, tasksView } from "./tasks.js";

const TABS = { overview: "Overview", episodes: "Episodes", normalizers: "Normalisers" };
const STATES = { idle: "Idle", evaluating: "Evaluating", confirming: "Confirming", replaying: "Replaying", hanging: "Hanging", following: "Stored run", ended: "View only" };

function message(kind, label, text, { traceback, span } = {}) {
  const [words, code] = text.split(/(?=\[[a-z0-9-]+\]$)/);
  const content = [h("b", {}, label), " ", words, code && h("span", { class: "rl-code" }, code), " ", span && h("small", { class: "rl-muted" }, span)];
  if (!traceback) return h("p", { class: `rl-message rl-${kind}` }, content);
  return h("details", { class: `rl-message rl-${kind}` }, h("summary", {}, content), h("pre", {}, traceback));
}

// The same element throughout, so that it stays open while its messages change.
function fold(noun) {
  const [summary, body] = [h("summary"), h("div")];
  const element = h("details", { class: "rl-fold" }, summary, body);
  function update(items, draw, count = items.length) {
    element.hidden = count < 1;
    summary.textContent = `${count} ${noun}${count > 1 ? "s" : ""}`;
    refill(body, items, () => items.map(draw));
  }
  return { element, update };
}

function messagesView(store, commands) {
  const [trouble, current] = [h("div", { role: "log" }), h("div")];
  const [older, earlier, quiet] = ["earlier failure", "earlier warning", "note"].map(fold);
  const failure = (each) => message("failure", `Failed at step ${formatNumber(each.step)}`, each.message, each);
  const finding = (kind, label) => ([text, span]) => message(kind, label, text, { span });

  function update() {
    const { run, failures, ui } = store;
    const notices = [...store.status.notices, ...run.dropped.map((text) => ({ message: text })), commands.lastError].filter(Boolean);
    refill(trouble, [run.failures, notices], () => [notices.map((each) => message("warning", "Warning", each.message, each)), failures.slice(-1).map(failure)]);
    older.update(failures.slice(0, -1).reverse(), failure, run.failures - 1);
    const own = (kind) => (store.selected?.about[kind] ?? []).map((text) => [text]);
    const shown = ui.selected == null ? run.findings : { warnings: own("warnings"), notes: own("notes"), earlier: [] };
    const label = ui.selected == null ? "Warning" : `Warning for #${ui.selected}`;
    refill(current, [shown.warnings, label, run.advice], () => [shown.warnings.map(finding("warning", label)), run.advice && message("note", "Tip", run.advice)]);
    earlier.update(shown.earlier, finding("note", "Warning"));
    quiet.update(shown.notes, finding("note", "Note"));
  }

  return { element: h("div", { class: "rl-messages" }, trouble, older.element, current, earlier.element, quiet.element), update };
}

function progressText({ done, total, task, taskOf, checkpointOf }) {
  const parts = [checkpointOf && `checkpoint ${checkpointOf[0] + 1} of ${checkpointOf[1]}`, taskOf[1] > 1 && task, `${done} / ${total} episodes`];
  return parts.filter(Boolean).join(", ");
}

function progressShare({ done, total, taskOf, checkpointOf }) {
  return [taskOf, checkpointOf ?? [0, 1]].reduce((share, [index, count]) => (index + share) / count, done / total);
}

function headerView(store, commands) {
  const name = h("h2");
  const state = h("span", { class: "rl-state", role: "status" });
  const missed = h("span", { class: "rl-muted rl-missed", title: "Skipped or replaced by the busy policy, or dropped at an ending" });
  const tags = h("div", { class: "rl-tags" });
  const bar = h("progress", { max: 1, value: 0, "aria-label": "Episodes finished" });
  const tiles = h("div", { class: "rl-tiles" });
  const buttons = [
    ["evaluate", "Evaluate now", () => true, "rl-primary"],
    ["cancel", "Cancel", () => store.status.state !== "idle" || store.status.clickWaits],
    ["confirm", "Confirm best", () => store.run.best != null],
    ["stop", "Stop training", () => store.status.stopping === "possible"],
    ["export", "Export report", () => true],
  ].map(([command, label, isEnabled, kind]) => {
    // aria-disabled, because a disabled button would drop the keyboard's focus.
    const element = h("button", { class: kind, "data-command": command, onclick: () => isEnabled() && commands.send(command) }, label);
    return { command, label, isEnabled, element };
  });
  buttons[2].element.title = "Score the best snapshot again on fresh seeds";
  buttons[3].element.title = "Make should_stop() true, so that the loop ends by itself";
  const stopped = h("div", { "aria-live": "polite" });

  function update() {
    const { status, run } = store;
    const { progress } = status;
    name.textContent = run.name;
    state.dataset.state = status.state;
    const counts = progress ? ` ${progressText(progress)}` : "";
    state.textContent = STATES[status.state] + counts + (status.queued ? `, ${status.queued} waiting` : "");
    missed.textContent = status.missed.join(", ");
    refill(tags, run.tags, () => run.tags.map(([label, value]) => h("span", {}, h("span", { class: "rl-muted" }, label), " ", value)));
    bar.value = progress ? progressShare(progress) : 0;
    for (const { command, label, isEnabled, element } of buttons) {
      const waits = commands.isUnanswered(command) || (command === "evaluate" && status.clickWaits);
      const isStopping = command === "stop" && status.stopping === "asked";
      element.textContent = isStopping ? "Stopping…" : waits ? `${label}: waiting for the cell…` : label;
      element.hidden = command === "stop" ? !status.stopping : command !== "export" && !status.canEvaluate;
      element.setAttribute("aria-disabled", String(!isEnabled()));
    }
    refill(stopped, run.stop, () => run.stop && message("stopped", "Training stopped", run.stop));
    const shown = run.tasks.find(([task]) => task === store.task)?.[1] ?? run.tiles;
    refill(tiles, shown, () =>
      shown.map(([label, value, details]) => h("div", { class: "rl-tile" }, h("span", {}, label), h("strong", {}, value), details.map((line) => h("small", {}, line)))),
    );
  }

  const actions = h("span", { class: "rl-actions" }, buttons.map((button) => button.element));
  return { element: h("div", {}, h("header", { class: "rl-header" }, name, state, missed, actions), tags, bar, tiles, stopped), update };
}

// Returns the function that takes the view down again.
export function mountDashboard(parent, store, commands, Plotly) {
  const plots = new Plots(Plotly, store);
  const [header, tabs, messages] = [headerView(store, commands), tabsView(store, TABS), messagesView(store, commands)];
  const task = taskSwitch(store);
  const views = {
    overview: [
      tasksView(store, plots),
      curvesView(store, plots, (selected) => store.choose({ selected, episode: null, tab: "episodes" })),
      scalarsView(store, plots, "Training"),
      normalizerViews(store, plots, false),
    ],
    episodes: [episodesView(store, plots, commands)],
    normalizers: [normalizerViews(store, plots, true)],
  };
  const panels = Object.entries(views).map(([tab, parts]) => ({ tab, parts, element: h("div", { role: "tabpanel", "aria-label": TABS[tab] }, parts.map((part) => part.element)) }));
  const hint = h("p");
  const empty = h("div", { class: "rl-empty" }, h("h3", {}, "No evaluations yet"), hint);
  const body = h("div", {}, h("div", { class: "rl-bar-of-tabs" }, tabs.element, task.element), panels.map((panel) => panel.element));
  // The attribute keeps JupyterLab's shortcuts from taking the keys.
  const root = h("div", { class: "rl rl-live", "data-lm-suppress-shortcuts": "true" }, header.element, empty, body, messages.element);
  parent.append(root);

  let frame = null;
  function update() {
    cancelAnimationFrame(frame);
    frame = null;
    const hasScores = store.rowsOf(null).places.curve.length > 0 || store.status.progress?.returns.length > 0;
    const hasData = hasScores || store.training.size > 0;
    [empty.hidden, body.hidden] = [hasScores, !hasData];
    refill(hint, store.status.canEvaluate, () =>
      store.status.canEvaluate
        ? ["Press the button above, even while a cell is training. Or pass ", h("code", {}, "every="), " and call ", h("code", {}, "evaluator.tick(step)"), " in your loop."]
        : "Results appear here as they are written.",
    );
    for (const view of [header, tabs, task, messages]) view.update();
    for (const { tab, parts, element } of panels) {
      element.hidden = tab !== store.ui.tab;
      if (hasData && !element.hidden) for (const part of parts) part.update();
    }
    plots.redraw();
  }

  const schedule = () => (frame ??= requestAnimationFrame(update));
  const unwatch = watchTheme(root, schedule);
  // A choice is drawn at once, because the next click acts on what is drawn and may come before the next frame.
  const onChange = ({ isChoice }) => (isChoice ? update() : schedule());
  store.listeners.add(onChange);
  update();

  return () => {
    cancelAnimationFrame(frame);
    unwatch();
    store.listeners.delete(onChange);
    plots.dispose();
    root.remove();
  };
}
