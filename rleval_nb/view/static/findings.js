// Failures, warnings and notes, each with its explanation, and the checks behind a result.
import { arrange, formatNumber, h, refill, setText } from "./dom.js";

const MARKS = { passed: "✓", corrected: "✓", noted: "i", failed: "!", could: "?" };
const CODED = /^([^]*?) ?(?:\[([a-z0-9-]+)\])?$/;

function explanation(paragraphs) {
  const written = (pieces) => pieces.map((piece, index) => (index % 2 ? h("code", {}, piece) : piece));
  const body = paragraphs.map((pieces, index) => h("p", {}, index > 0 && [h("b", {}, "What to do"), " "], written(pieces)));
  return h("details", {}, h("summary", {}, "What this means"), body);
}

function messageView(kind, code, explanations) {
  const [label, text, span, trace] = [h("b"), h("span"), h("small", { class: "rl-muted" }), h("pre", { tabindex: 0, role: "region", "aria-label": "Traceback" })];
  const traceback = h("details", {}, h("summary", {}, "Traceback"), trace);
  const paragraphs = explanations[code ?? (kind === "failure" ? "evaluation-failed" : "stored-warning")];
  const words = h("p", {}, label, " ", text, " ", code && h("span", { class: "rl-code" }, `[${code}]`), " ", span);
  function update(message) {
    setText(label, message.label);
    setText(text, message.words);
    setText(span, message.span ?? "");
    setText(trace, message.traceback ?? "");
    traceback.hidden = !message.traceback;
  }
  return { element: h("div", { class: `rl-message rl-${kind}` }, words, paragraphs && explanation(paragraphs), traceback), update };
}

// A message keeps its element while its figures change, so that what is open or selected in it stays so.
export function messageList(store) {
  const element = h("div");
  let views = new Map();

  function update(messages) {
    const before = views;
    views = new Map();
    for (const message of messages) {
      const [, words, code] = message.kind === "failure" ? [, message.text] : message.text.match(CODED);
      let key = `${message.kind} ${code} ${message.key}`;
      while (views.has(key)) key += "+";
      views.set(key, before.get(key) ?? messageView(message.kind, code, store.explanations));
      views.get(key).update({ ...message, words });
    }
    arrange(element, [...views.values()].map((view) => view.element));
  }

  return { element, update };
}

export function checksView() {
  const element = h("ul", { class: "rl-checks", "aria-label": "Checks" });
  const line = ([title, verdict, kind]) => h("li", { "data-verdict": kind }, h("i", { "aria-hidden": "true" }, MARKS[kind] ?? "–"), h("span", {}, title, h("small", {}, verdict)));
  return { element, update: (checks) => refill(element, checks, () => checks.map(line)) };
}

// The same element throughout, so that it stays open while its messages change.
function fold(store, noun) {
  const [summary, list] = [h("summary"), messageList(store)];
  const element = h("details", { class: "rl-fold" }, summary, list.element);
  function update(messages, count = messages.length) {
    element.hidden = count < 1;
    setText(summary, `${count} ${noun}${count > 1 ? "s" : ""}`);
    list.update(messages);
  }
  return { element, update };
}

const findingsOf = (kind, label, found) => found.map(([text, span]) => ({ kind, label, text, span }));

// Those that hold now, the gravest first.
export function currentTrouble({ run, status, failures }) {
  const failure = ({ step, message, traceback, number }) => ({ kind: "failure", label: `Failed at step ${formatNumber(step)}`, text: message, traceback, key: number });
  const notices = status.notices.filter(({ message }) => !run.findings.warnings.some(([text]) => text === message));
  const all = failures.map(failure).reverse();
  const current = [
    ...all.splice(0, run.failure ? 1 : 0).map((each) => ({ ...each, key: "current" })),
    ...notices.map(({ message, traceback }) => ({ kind: "warning", label: "Warning", text: message, traceback })),
    ...findingsOf("warning", "Warning", [...run.findings.warnings, ...run.dropped.map((text) => [text])]),
  ];
  return { current, earlier: all };
}

export function findingsView(store) {
  const [list, notes, checks] = [messageList(store), messageList(store), checksView()];
  const [failures, warnings] = [fold(store, "earlier failure"), fold(store, "earlier warning")];
  const calm = h("p", { class: "rl-muted" }, "There are no warnings and no failures. A warning would mean that a number may be wrong, and name the cure.");
  const [heading, cost, missed] = [h("h3"), h("p", { class: "rl-cost" }), h("p", { class: "rl-missed" })];
  const checked = h("section", {}, heading, checks.element);
  const costs = h("section", {}, h("h3", {}, "Cost"), cost, missed);

  function update() {
    const [{ run, status }, { current, earlier }, final] = [store, currentTrouble(store), store.curve.at(-1)];
    calm.hidden = current.length > 0;
    list.update(current);
    notes.update(findingsOf("note", "Note", run.findings.notes));
    failures.update(earlier, run.failures - Boolean(run.failure));
    warnings.update(findingsOf("note", "Warning", run.findings.earlier));
    checked.hidden = !final?.about.checks.length;
    setText(heading, final ? `Checks at ${run.axis} ${formatNumber(final.step)}` : "");
    checks.update(final?.about.checks ?? []);
    costs.hidden = !run.cost && !status.missed.length;
    setText(cost, run.cost ? `The last evaluation took ${run.cost[1]}: ${run.cost[2].join(", ")}. ${run.advice ?? ""}` : "");
    setText(missed, status.missed.length ? `Not evaluated: ${status.missed.join(", ")}.` : "");
  }

  const unfoldFirst = () => list.element.querySelectorAll(":scope > :first-child details").forEach((each) => (each.open = true));
  return { element: h("div", { class: "rl-findings" }, calm, list.element, notes.element, failures.element, warnings.element, checked, costs), update, unfoldFirst };
}
