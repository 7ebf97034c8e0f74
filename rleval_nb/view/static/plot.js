// One figure on the page. It draws only while it can be seen, and keeps its zoom.
import { bindTraces } from "./bind.js";
import { watchPresses } from "./controls.js";
import { clipped, h, refill } from "./dom.js";

const PLOT_CONFIG = {
  displaylogo: false,
  typesetMath: false,
  showSendToCloud: false,
  modeBarButtonsToRemove: ["select2d", "lasso2d", "autoScale2d", "zoomIn2d", "zoomOut2d"],
};

const SELF_EVIDENT = ["95% interval", "episode"];

export function axesOf(layout) {
  return Object.keys(layout).filter((name) => /^[xy]axis/.test(name));
}

function coloursOf(element) {
  const style = getComputedStyle(element);
  return ["text", "muted", "surface"].map((name) => style.getPropertyValue(`--rl-${name}`).trim());
}

function themed(layout, element, zoom) {
  const [text, muted, surface] = coloursOf(element);
  const axis = (name) => ({
    gridcolor: "rgba(128, 133, 144, 0.18)",
    zerolinecolor: "rgba(128, 133, 144, 0.45)",
    tickangle: 0,
    ticklabelstandoff: 3,
    ...layout[name],
    title: { ...layout[name].title, standoff: 6, font: { size: 11 } },
    ...(zoom[name] && { range: [...zoom[name]], autorange: false }),
  });
  return {
    ...structuredClone(layout),
    width: element.clientWidth,
    height: element.clientHeight,
    // Wide enough as they are, because plotly draws everything again when it has to grow a margin.
    margin: { l: 56, r: 18, t: layout.showlegend ? 44 : 8, b: 45, ...layout.margin },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    font: { family: getComputedStyle(element).fontFamily, size: 11, color: muted },
    hoverlabel: { bgcolor: surface, font: { color: text }, namelength: 40 },
    modebar: { bgcolor: "rgba(0, 0, 0, 0)", color: muted, activecolor: text, uirevision: "kept" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal", uirevision: "kept" },
    hovermode: "closest",
    ...Object.fromEntries(axesOf(layout).map((name) => [name, axis(name)])),
  };
}

// Steps are whole numbers, which plotly's own ticks ignore over a short range.
function wholeTicks(traces) {
  const steps = [...new Set(traces.flatMap((trace) => trace.x ?? []).filter((x) => x != null))];
  const span = steps.reduce((a, b) => Math.max(a, b), -Infinity) - steps.reduce((a, b) => Math.min(a, b), Infinity);
  return steps.length && span < 6 ? { tickvals: steps, tickformat: ",d" } : {};
}

// plotly gives a constant one unit on either side, where a learning rate looks like zero.
function aroundConstant(traces) {
  const [value, ...others] = new Set(traces.flatMap((trace) => trace.y).filter((y) => y != null));
  return value && !others.length ? { range: [Math.min(0, 2 * value), Math.max(0, 2 * value)] } : {};
}

export class Plot {
  // `zoom` outlives the plot, so that a view that is drawn again looks the same.
  constructor(Plotly, { name, size = "", zoom = {}, onClick }) {
    Object.assign(this, { Plotly, zoom, onClick });
    this.caption = h("figcaption");
    this.area = h("div", { class: "rl-plot", tabindex: -1 });
    this.element = h("figure", { class: `rl-figure ${size}`, "data-figure": name }, this.caption, this.area);
    this.isPressed = watchPresses(this.area, "*", () => requestAnimationFrame(() => this.draw()));
    // plotly keeps a click from moving the focus, so keys would still go to the cell that had it.
    this.area.addEventListener("pointerdown", () => this.area.focus({ preventScroll: true }), true);
    this.observer = new ResizeObserver(() => requestAnimationFrame(() => this.draw()));
    this.observer.observe(this.area);
  }

  // `version` says whether anything that the figure shows has changed.
  show(figure, store, context, version) {
    Object.assign(this, { figure, store, context, version });
    const { latest } = context;
    refill(this.caption, [figure.title, latest], () => (latest == null ? clipped(figure.title) : [clipped(...figure.title.split(/(?<=\/)(?=[^/]*$)/)), h("span", { class: "rl-muted" }, latest)]));
    queueMicrotask(() => this.draw()); // once the whole view is laid out, and the widths are final
  }

  draw() {
    const { area, figure } = this;
    if (!figure || !area.clientWidth || this.isPressed()) return;
    const key = JSON.stringify([this.version, area.clientWidth, area.clientHeight, coloursOf(area), this.zoom]);
    if (key === this.drawn) return;
    const isFirst = !this.drawn;
    this.drawn = key;
    const traces = bindTraces(figure, this.store, { ...this.context, range: this.zoom.xaxis });
    const layout = themed({ ...figure.layout, ...this.context.layout }, area, this.zoom);
    if (figure.section === "training" && !this.zoom.yaxis) Object.assign(layout.yaxis, aroundConstant(traces));
    if (figure.section === "episodes") layout.yaxis.dtick = Math.ceil(traces[0].x.length / 8);
    else if (!this.zoom.xaxis && figure.section !== "study") Object.assign(layout.xaxis, wholeTicks(traces));
    if (!layout.xaxis.tickvals && area.clientWidth < 260) layout.xaxis.nticks = figure.section === "training" ? 4 : 3;
    // A legend of several rows would take the room of the curve.
    if (area.clientWidth < 640) for (const trace of traces) if (SELF_EVIDENT.includes(trace.name)) trace.showlegend = false;
    if (figure.target && figure.target.task === this.store.task) layout.shapes = [structuredClone(figure.target.shape)];
    if (this.context.shapes) layout.shapes = [...(layout.shapes ?? []), ...this.context.shapes];
    this.Plotly.react(area, traces, layout, PLOT_CONFIG);
    if (isFirst) {
      area.on("plotly_click", (event) => this.onClick?.(event.points[0]));
      area.on("plotly_relayout", (changes) => this.noteZoom(changes));
    }
  }

  noteZoom(changes) {
    for (const axis of ["xaxis", "yaxis"]) {
      if (changes[`${axis}.autorange`]) delete this.zoom[axis];
      else if (Object.keys(changes).some((name) => name.startsWith(`${axis}.range`))) this.zoom[axis] = [...this.area.layout[axis].range];
    }
    if (this.zoom.xaxis && !["replay", "episodes"].includes(this.figure.section)) this.store?.lookAt(this.zoom.xaxis);
    requestAnimationFrame(() => this.draw());
  }

  dispose() {
    this.observer.disconnect();
    this.figure = null;
    this.Plotly.purge(this.area);
  }
}

// The plots of one view, by name.
export class Plots {
  constructor(Plotly, store) {
    Object.assign(this, { Plotly, store, plots: new Map() });
  }

  // Returns the figure's element, up to date. `place` tells two uses of one figure apart.
  element(name, { place = "", size, onClick, context = {}, version = null } = {}) {
    const { store } = this;
    const key = place + name;
    if (!this.plots.has(key)) {
      const zoom = (store.ui.zoom[key] ??= {});
      this.plots.set(key, new Plot(this.Plotly, { name, size, zoom, onClick }));
    }
    const plot = this.plots.get(key);
    plot.show(store.figures[name], store, context, [store.dataVersion, store.task, version]);
    return plot.element;
  }

  redraw() {
    for (const plot of this.plots.values()) plot.draw();
  }

  dispose() {
    for (const plot of this.plots.values()) plot.dispose();
  }
}
