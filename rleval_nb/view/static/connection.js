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
  const wrapped = ["const define = undefined, module = { exports: {} }, exports = module.exports;\n", source, "\nexport function sharedPlotly(model) {
  const loading = (globalThis.rlevalPlotly ??= loadPlotly(model));
  loading.catch(() => delete globalThis.rlevalPlotly);
  return loading;
}
