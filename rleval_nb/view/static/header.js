// What stays above the tabs: the name, the task, the buttons, the status and the answers.
import { answersView } from "./answers.js";
import { h, refill, setText } from "./dom.js";
import { runStatus, statusView } from "./status.js";
import { taskSwitch } from "./tasks.js";

const BUTTONS = [
  { command: "stop", label: "Stop training", hint: "Make should_stop() true, so that the loop ends by itself", isEnabled: ({ status }) => status.stopping === "possible" },
  { command: "evaluate", label: "Evaluate now", hint: "Score the policy as it is now" },
  { command: "cancel", label: "Cancel", hint: "Drop what is running or waiting", isEnabled: ({ status }) => status.state !== "idle" || status.clickWaits },
  { command: "confirm", label: "Confirm best", hint: "Score the best snapshot again on fresh seeds", isEnabled: ({ run }) => run.best != null },
  { command: "export", label: "Export report", hint: "Download the run as one HTML file" },
];

function commandButton(store, commands, { command, label, hint, isEnabled = () => true }) {
  // aria-disabled, because a disabled button would drop the keyboard's focus.
  const element = h("button", { class: command === "evaluate" && "rl-primary", title: hint, "data-command": command, onclick: () => isEnabled(store) && commands.send(command) });

  function update() {
    const { status } = store;
    const isOffered = { stop: status.stopping, export: true }[command] ?? (command !== "stop" && status.canEvaluate);
    const waits = commands.isUnanswered(command) || (command === "evaluate" && status.clickWaits);
    const doing = { cancel: commands.isOnItsWay(command) && "Cancelling…", stop: (commands.isOnItsWay(command) || status.stopping === "asked") && "Stopping…" }[command];
    element.hidden = !(isOffered && store.isLive);
    setText(element, doing || (waits ? "Waiting…" : label));
    element.ariaLabel = waits ? `${label}: waiting for the cell` : doing ? `${label}: ${doing}` : null;
    element.ariaDisabled = String(!isEnabled(store));
  }

  return { element, update };
}

// `showTab` also moves the focus there.
export function headerView(store, commands, showTab, showDetails) {
  const [name, tags, task] = [h("h2"), h("div", { class: "rl-tags" }), taskSwitch(store)];
  const buttons = BUTTONS.map((each) => commandButton(store, commands, each));
  const status = statusView(showDetails);
  const answers = answersView([["Episodes", "episodes"], ["Compare", "compare"], ["Findings", "findings"]].map(([label, tab]) => [`${label} ›`, () => showTab(tab)]));
  const actions = h("span", { class: "rl-actions" }, buttons.map((button) => button.element));

  function update() {
    const { run } = store;
    setText(name, (name.title = run.name));
    tags.title = run.tags.map((tag) => tag.join(" ")).join(", ");
    refill(tags, run.tags, () => run.tags.map(([label, value]) => h("span", {}, h("span", { class: "rl-muted" }, label), " ", value)));
    for (const control of [task, ...buttons]) control.update();
    status.update(runStatus(store, commands));
    const index = run.tasks.indexOf(store.task) + 1;
    answers.update([run.level, run.trend, run.trust].map((byTask) => byTask[index]));
  }

  const title = h("div", { class: "rl-title" }, h("div", {}, name, tags, task.element), actions);
  return { element: h("header", { class: "rl-header", role: "group", "aria-label": "Summary" }, title, status.element, answers.element), update };
}
