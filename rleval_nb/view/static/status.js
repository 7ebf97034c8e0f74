// The line that says what is going on, and what to do next.
import { formatNumber, h, setText, shorten } from "./dom.js";

const MAX_CAUSE = 180; // characters
const ACTIVITIES = { evaluating: "Evaluating", confirming: "Confirming", replaying: "Replaying" };

// What any view says when its kernel is out of reach. `again` tells how to get it back.
export function linkStatus(link, again) {
  if (link === "gone") return { state: "No longer live", tone: "warning", text: `The kernel was restarted or shut down, so this is the last that it sent. ${again}` };
  if (link === "broken") return { state: "Disconnected", tone: "warning", text: "The page has lost its connection to the kernel. It catches up once that is back." };
  return null;
}

function progressText({ done, total, task, taskOf, checkpointOf }) {
  const parts = [checkpointOf && `checkpoint ${checkpointOf[0] + 1} of ${checkpointOf[1]}`, `${done} / ${total} episodes`, taskOf[1] > 1 && shorten(task, 28)];
  return parts.filter(Boolean).join(", ");
}

function progressShare({ done, total, taskOf, checkpointOf }) {
  return [taskOf, checkpointOf ?? [0, 1]].reduce((share, [index, count]) => (index + share) / count, done / total);
}

function noticeWith(store, code) {
  return store.status.notices.find(({ message }) => message.endsWith(`[${code}]`))?.message.replace(/ \[[a-z-]+\]$/, "");
}

// What the user has just asked for.
function answerTo({ status, run }, commands) {
  const waits = commands.isUnanswered() || status.clickWaits;
  const why = status.clickWaits
    ? "Your click is waiting for the cell to reach a safe point, such as tick(), or to end."
    : "The kernel has not answered yet. Your click may be waiting for the cell.";
  if (commands.isOnItsWay("cancel")) return { state: "Cancelling", tone: "busy", text: waits ? why : "Asking the kernel to drop what is running or waiting." };
  if (commands.lastError) return { state: "Refused", tone: "warning", text: commands.lastError.message };
  if (waits) return { state: "Waiting", tone: "busy", text: why };
  if (status.stopping === "asked") return { state: "Stopping", tone: "busy", text: "Training ends when its loop next calls should_stop()." };
  if (!status.cancelled) return null;
  const next = status.progress ? "" : "Earlier results are kept, and “Evaluate now” starts another.";
  return { state: "Cancelled", tone: "none", text: `Cancelled ${status.cancelled}. ${run.stop ? `Training stopped. ${run.stop}` : next}` };
}

function trouble(store) {
  const [{ failure }, hang, stale] = [store.run, noticeWith(store, "hanging"), noticeWith(store, "stale-policy")];
  if (hang) return { state: "Hanging", tone: "warning", text: hang, hasDetails: true };
  if (stale) return { state: "Earlier policy", tone: "warning", text: stale, hasDetails: true };
  if (!failure) return null;
  const cause = failure.message.length > MAX_CAUSE ? `${failure.message.slice(0, MAX_CAUSE)}…` : failure.message.replace(/\.?$/, ".");
  const text = `Failed at step ${formatNumber(failure.step)}${failure.isAside ? ", off the curve" : ""}: ${cause}${store.canEvaluate ? " Mend the cause, and evaluate again." : ""}`;
  return { state: "Failed", tone: "failure", text, hasDetails: true };
}

function routine({ status, run }) {
  const next = run.isConfirmed || !status.canEvaluate ? "“Export report” saves it all in one file." : "“Confirm best” scores the best snapshot on fresh seeds, and “Export report” saves it all.";
  const missed = status.missed.length ? ` Not evaluated: ${status.missed.join(", ")}.` : "";
  if (status.progress) return { tone: "busy", text: (run.advice ?? "It runs in the background, so you can keep working. “Cancel” drops it.") + missed };
  if (run.stop) return { state: "Training stopped", tone: "good", text: `${run.stop} ${next}` };
  if (status.state === "following") return { state: "Stored run", tone: "none", text: "New results appear as they are written. Evaluating needs an Evaluator with this run_dir." };
  if (!status.canEvaluate) return { state: "View only", tone: "none", text: `Display its evaluator to evaluate. ${next}` };
  if (run.best == null) return { state: "Idle", tone: "none", text: "Press “Evaluate now” for a first score, or start training." };
  return { state: "Idle", tone: "none", text: next + missed };
}

export function runStatus(store, commands) {
  const { status } = store;
  const again = `Run the cells again${status.folder ? `, or display load_run(${JSON.stringify(status.folder)})` : ""}.`;
  const lost = linkStatus(store.link, again);
  if (lost) return lost;
  const hang = status.state === "hanging" && !commands.isOnItsWay("cancel") ? trouble(store) : null;
  const found = hang ?? answerTo(store, commands) ?? trouble(store) ?? routine(store);
  if (!status.progress) return found;
  // Trouble stays in view while the next evaluation runs.
  const state = found.tone === "busy" && found.state ? found.state : (ACTIVITIES[status.state] ?? found.state ?? "Hanging");
  const progress = progressText(status.progress) + (status.queued ? `, ${status.queued} waiting` : "");
  return { ...found, state, progress, share: progressShare(status.progress) };
}

// It keeps its height, whatever it says.
export function statusView(onDetails) {
  const [state, progress, text] = [h("span", { class: "rl-state", role: "status" }), h("b"), h("span")];
  const words = h("p", {}, progress, text);
  const details = h("button", { class: "rl-link", onclick: () => onDetails() }, "Details");
  const bar = h("progress", { max: 1, value: 0, "aria-label": "Episodes finished" });
  const element = h("div", { class: "rl-status" }, state, words, details, bar);

  function update(shown) {
    element.dataset.tone = shown.tone;
    setText(state, shown.state);
    setText(progress, shown.progress ? `${shown.progress}. ` : "");
    setText(text, shown.text);
    words.title = shown.text;
    details.hidden = !shown.hasDetails;
    bar.value = shown.share ?? 0;
  }

  return { element, update };
}
