// What each widget needs of anywidget: plotly.js, and a line to the kernel that holds.
import { gunzip, h } from "./dom.js";

// The kernel may see a command twice, so each has an id, which is returned.
export function sendCommand(model, command, parameters) {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  model.send({ rleval_command: command, id, ...parameters });
  return id;
}

export async function reportOf(buffers) {
  return new Blob([await gunzip(buffers[0]).arrayBuffer()], { type: "text/html" });
}

async function loadPlotly(model) {
  const carrier = await model.widget_manager.get_model(model.get("_plotly_model"));
  const source = await gunzip(carrier.get("gzipped")).text();
  const wrapped = ["const define = undefined, module = { exports: {} }, exports = module.exports;\n", source, "\nexport default module.exports;"];
  const url = URL.createObjectURL(new Blob(wrapped, { type: "text/javascript" }));
  try {
    return (await import(url)).default;
  } finally {
    URL.revokeObjectURL(url);
  }
}

// anywidget drops every message to a model that took over two seconds to load, which happens on a busy page.
// Such a model gets ipywidgets' own handler instead. Returns whether it had to.
async function reconnect(own) {
  try {
    await own._handle_comm_msg?.({ content: { data: {} } });
    return false;
  } catch {
    const inherited = Object.getPrototypeOf(own.constructor.prototype);
    own.comm?.on_msg(inherited._handle_comm_msg.bind(own));
    return true;
  }
}

// Every front end's models say when their comm has died. Jupyter's own also give access to the kernel.
function watchKernel(own, onLink) {
  const { kernel } = own.widget_manager;
  let isGone = false;
  const lose = () => ((isGone = true), onLink("gone"));
  const slots = [
    [kernel?.disposed, lose],
    [kernel?.statusChanged, (_, status) => ["starting", "restarting", "autorestarting", "terminating", "dead"].includes(status) && lose()],
    // Voilà does not ask the server which kernels still run, so it learns of a shutdown only from this.
    [kernel?.iopubMessage, (_, { header }) => header.msg_type === "shutdown_reply" && lose()],
    [kernel?.connectionStatusChanged, (_, status) => isGone || onLink(status === "connected" ? "live" : "broken")],
  ];
  for (const [signal, slot] of slots) signal?.connect(slot);
  own.on("comm_live_update", () => own.comm_live || lose());
  own.once("destroy", () => slots.forEach(([signal, slot]) => signal?.disconnect(slot)));
}

// The class of the static summary that view/saved.py keeps beside each output.
const savedClass = (model) => `rl-saved-${model.get("_comm_id")}`;

// After a reload the kernel can no longer address those outputs, but the notebook's model can.
function updateSaved(model, data) {
  for (const { outputs } of model.widget_manager.context?.model.cells ?? []) {
    for (let index = 0; index < (outputs?.length ?? 0); index++) {
      if (String(outputs.get(index).data["text/html"]).includes(savedClass(model))) outputs.set(index, { output_type: "display_data", data, metadata: {} });
    }
  }
}

// Gives whether there ever was a kernel, which a widget's state that was saved in a file lacks.
export async function connect(model, resync, onLink) {
  model.on("msg:custom", ({ kind, bundle }) => kind === "saved" && updateSaved(model, bundle));
  const own = await model.widget_manager.get_model(model.get("_comm_id"));
  if (own.comm_live === false) return false;
  watchKernel(own, onLink);
  if (await reconnect(own)) resync();
  return true;
}

function sharedPlotly(model) {
  const loading = (globalThis.rlevalPlotly ??= loadPlotly(model));
  loading.catch(() => delete globalThis.rlevalPlotly);
  return loading;
}

// A live view takes the place of the summary. `mount` gets plotly.js, and returns what takes the view down.
export async function renderLive(model, parent, connecting, mount) {
  if (!(await connecting)) return parent.append(h("p", { class: "rl" }, "The live view needs a running kernel."));
  const unmount = mount(await sharedPlotly(model));
  const hiding = h("style", {}, `.${savedClass(model)}, .jp-OutputArea-child:has(.${savedClass(model)}):not(:has(.rl-live)) { display: none; }`);
  parent.append(hiding);
  return () => (hiding.remove(), unmount());
}
