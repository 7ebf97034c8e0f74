// What each widget needs of anywidget: plotly.js, and a line to the kernel that holds.
import { gunzip } from "./dom.js";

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
export async function reconnect(model) {
  const own = await model.widget_manager.get_model(model.get("_comm_id"));
  try {
    await own._handle_comm_msg?.({ content: { data: {} } });
    return false;
  } catch {
    const inherited = Object.getPrototypeOf(own.constructor.prototype);
    own.comm?.on_msg(inherited._handle_comm_msg.bind(own));
    return true;
  }
}

export function sharedPlotly(model) {
  const loading = (globalThis.rlevalPlotly ??= loadPlotly(model));
  loading.catch(() => delete globalThis.rlevalPlotly);
  return loading;
}
