// The parts of a study's page that need a script, in the live view and in the report alike.
import { download, h, refill } from "./dom.js";
import { axesOf, Plot } from "./plot.js";

const TABLE_FILES = { markdown: ["Markdown", "md"], csv: ["CSV", "csv"], latex: ["LaTeX", "tex"] };

// For print, whatever the page's theme: dark on white, with its title and caption, and the groups that are showing.
async function downloadSvg(Plotly, figure, plot) {
  const layout = structuredClone({ ...figure.layout, ...figure.paper });
  Object.assign(layout, { paper_bgcolor: "#fff", plot_bgcolor: "#fff", font: { family: "Helvetica, Arial, sans-serif", size: 12, color: "#1c1f24" } });
  for (const name of axesOf(layout)) Object.assign(layout[name], { gridcolor: "#e6e8eb", zerolinecolor: "#c4c7cc" }, plot.zoom[name] && { range: plot.zoom[name] });
  const data = figure.traces.filter((_, index) => plot.area.data?.[index]?.visible !== "legendonly");
  const url = await Plotly.toImage({ data: structuredClone(data), layout, config: { typesetMath: false } }, { format: "svg" });
  download(figure.title, ".svg", new Blob([decodeURIComponent(url.slice(url.indexOf(",") + 1))], { type: "image/svg+xml" }));
}

// One place on the page, with a choice among its figures. A click on a single run's line gives `onRun` its number.
export function studyFigure(Plotly, place, onRun) {
  const plot = new Plot(Plotly, { name: place, onClick: ({ data }) => data.meta && onRun(data.meta.run) });
  const select = h("select", { "aria-label": `Which ${place} to show`, onchange: () => choose(select.value) });
  const save = h("button", { "aria-label": `Download the ${place} as SVG`, onclick: () => downloadSvg(Plotly, plot.figure, plot) }, "SVG");
  const caption = h("p", { class: "rl-caption" });
  const element = h("div", { class: "rl-study-figure" }, h("span", { class: "rl-switch" }, select, save), plot.element, caption);
  let [choices, chosen] = [{}, null];

  function choose(label) {
    chosen = label;
    for (const axis of Object.keys(plot.zoom)) delete plot.zoom[axis];
    update(choices);
  }

  function update(given) {
    choices = given;
    const labels = Object.keys(choices);
    const label = labels.includes(chosen) ? chosen : labels[0];
    [element.hidden, select.hidden] = [!labels.length, labels.length < 2];
    if (!labels.length) return;
    refill(select, labels, () => labels.map((each) => h("option", { value: each }, each)));
    select.value = label;
    const figure = choices[label];
    caption.textContent = figure.caption;
    plot.area.style.height = `${figure.height}px`;
    // plotly writes into the traces that it is given.
    plot.show(structuredClone(figure), null, {}, JSON.stringify(figure));
  }

  return { element, update, redraw: () => plot.draw(), dispose: () => plot.dispose() };
}

// `current` gives the title and the tables' texts at the moment of a click.
export function tableButtons(current) {
  return Object.entries(TABLE_FILES).map(([format, [label, extension]]) => {
    const onclick = () => download(current().title, `-table.${extension}`, new Blob([current().tables[format]], { type: "text/plain" }));
    return h("button", { "aria-label": `Download the table as ${label}`, onclick }, label);
  });
}

// Hides the rows below `scope` that lack any of the words that were typed.
export function runsFilter(scope) {
  const element = h("input", { type: "search", class: "rl-filter", placeholder: "Filter runs", "aria-label": "Filter runs", oninput: apply });
  function apply() {
    const words = element.value.toLowerCase().split(/\s+/);
    for (const row of scope.querySelectorAll("tbody tr")) {
      const text = [...row.cells].slice(0, 3).map((cell) => cell.textContent).join(" ").toLowerCase();
      row.hidden = !words.every((word) => text.includes(word));
    }
  }
  return { element, apply };
}
