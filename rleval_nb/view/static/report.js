// Draws the report's figures with the dashboard's own views, one below the other.
import { compareView, storedPair } from "./compare.js";
import { actOnce } from "./controls.js";
import { curvesView, mainView, scalarsView } from "./curves.js";
import { download, fromBase64, gunzip, h } from "./dom.js";
import { episodesView } from "./episodes.js";
import { normalizerViews } from "./normalizers.js";
import { Plots } from "./plot.js";
import { episodesOf, Store } from "./store.js";
import { runsFilter, studyFigure, tableButtons } from "./study.js";
import { taskSwitch, tasksView } from "./tasks.js";

// A spreadsheet would run a cell that starts like a formula.
function csvText(text) {
  return `"${(/^\s*[=+\-@]|^[\t\r]/.test(text) ? `'${text}` : text).replaceAll('"', '""')}"`;
}

function episodesCsv(stores) {
  const parts = stores.map((store) => store.rowsOf(null).rows.flatMap((row) => [row, ...(row.others ?? [])]));
  const figures = [...new Set(parts.flat().flatMap((row) => Object.keys(row.figures ?? {})))];
  const hasTasks = parts.flat().some((row) => row.task != null);
  const lines = [["run,run_number,evaluation,step,confirms,episode,seed,return,length,ended,success,on_curve", ...(hasTasks ? ["task"] : []), ...figures.map(csvText)].join(",")];
  stores.forEach((store, index) => {
    const name = csvText(store.run.name);
    for (const row of parts[index]) {
      for (const each of episodesOf(row)) {
        const own = [each.episode, each.seed, each.return, each.length, each.ending, each.success, row.place === "curve"];
        const more = [...(hasTasks ? [csvText(row.task ?? "")] : []), ...figures.map((figure) => each[`figure ${figure}`])];
        lines.push([name, index + 1, row.id, row.step, row.confirms, ...own, ...more].join(","));
      }
    }
  });
  return new Blob([lines.join("\r\n"), "\r\n"], { type: "text/csv" });
}

function mountRun(parent, store) {
  const plots = new Plots(globalThis.Plotly, store);
  const episodes = episodesView(store, plots, null);
  const showEpisodes = (selected) => {
    store.choose({ selected, episode: null });
    episodes.element.scrollIntoView({ behavior: "smooth", block: "center" });
  };
  const hasPair = [...store.run.tasks, null].filter((task) => (store.choose({ task }), storedPair(store))).length > 0;
  const sections = [
    ["Curves", [mainView(store, plots, showEpisodes), curvesView(store, plots, showEpisodes)], taskSwitch(store)],
    store.run.taskTable?.[2].length > 1 && ["Tasks", [tasksView(store, plots)]],
    Object.values(store.figures).some((figure) => figure.section === "training") && ["Training", [scalarsView(store, plots)]],
    store.rows.length > 0 && ["Episodes", [episodes], taskSwitch(store)],
    hasPair && ["Side by side", [compareView(store, plots, null)], taskSwitch(store)],
    store.normalizers.length > 0 && ["Normalisers", [normalizerViews(store, plots, true)], taskSwitch(store)],
  ].filter(Boolean);
  parent.append(...sections.flatMap(([title, views, task]) => [h("div", { class: "rl-heading" }, h("h2", {}, title), task?.element), ...views.map((view) => view.element)]));
  const update = () => {
    for (const [, ...views] of sections) for (const view of views.flat()) view.update();
    plots.redraw();
  };
  store.listeners.add(update);
  const replay = [...store.replays.values()].sort((a, b) => a.result - b.result).findLast((each) => each.task == null);
  store.choose(replay ? { selected: replay.result, episode: replay.episode } : {});
  return plots;
}

const unpack = (id) => gunzip(fromBase64(document.getElementById(id).textContent));
const [reportData, plotlySource] = await Promise.all([unpack("data").json(), unpack("plotly").text()]);
document.head.append(h("script", {}, plotlySource));
const stores = reportData.runs.map((update) => {
  const store = new Store();
  store.explanations = reportData.explanations;
  store.apply(update);
  return store;
});
const drawn = stores.flatMap((store, index) => (store.curve.length || store.training.size ? [mountRun(document.querySelector(`[data-run="${index}"]`), store)] : []));
const title = document.querySelector("h1").textContent;

function mountStudy({ figures, tables }) {
  function showRun(number) {
    const details = document.getElementById(`run-${number}`);
    if (!details) return;
    details.open = true;
    details.querySelector("summary").focus({ preventScroll: true });
    details.scrollIntoView({ block: "start" });
  }
  const root = document.querySelector(".rl-study");
  root.addEventListener("click", (event) => showRun(event.target.closest("[data-open]")?.dataset.open));
  document.getElementById("tables").append(...tableButtons(() => ({ title, tables })));
  const runs = root.querySelector(".rl-runs");
  runs.before(runsFilter(runs).element);
  return Object.entries(figures).map(([place, choices]) => {
    const figure = studyFigure(globalThis.Plotly, place, showRun);
    root.querySelector(`[data-plot="${place}"]`).append(figure.element);
    figure.update(choices);
    return figure;
  });
}

if (reportData.study) drawn.push(...mountStudy(reportData.study));
for (const query of ["(prefers-color-scheme: dark)", "print"]) {
  matchMedia(query).addEventListener("change", () => drawn.forEach((each) => each.redraw()));
}
actOnce(document.body);
document.getElementById("csv").onclick = () => download(title, "-episodes.csv", episodesCsv(stores));
