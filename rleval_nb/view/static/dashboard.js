// The live view: the header, and the tabs below it.
import { compareView } from "./compare.js";
import { watchPresses } from "./controls.js";
import { curvesView, mainView, scalarsView } from "./curves.js";
import { h } from "./dom.js";
import { episodesView } from "./episodes.js";
import { currentTrouble, findingsView } from "./findings.js";
import { mountFrame, tabsView } from "./frame.js";
import { headerView } from "./header.js";
import { normalizerViews } from "./normalizers.js";
import { Plots } from "./plot.js";
import { tasksView } from "./tasks.js";

const TABS = { overview: "Overview", episodes: "Episodes", compare: "Compare", normalizers: "Normalisers", findings: "Findings" };
const REST = 3; // times as long as drawing took, so that a page that gets many results still takes clicks
const MAX_REST_MILLISECONDS = 1000;

// Returns the function that takes the view down again.
export function mountDashboard(parent, store, commands, Plotly) {
  const plots = new Plots(Plotly, store);
  const tabs = tabsView(store, TABS);
  const findings = findingsView(store);
  const header = headerView(store, commands, tabs.show, () => (tabs.show("findings"), findings.unfoldFirst()));
  const showEpisodes = (selected) => store.choose({ selected, episode: null, tab: "episodes" });
  const views = {
    // What may turn up later comes after what is there from the start, so that nothing is pushed aside.
    overview: [mainView(store, plots, showEpisodes), tasksView(store, plots), curvesView(store, plots, showEpisodes), scalarsView(store, plots, "Training"), normalizerViews(store, plots, false)],
    episodes: [episodesView(store, plots, commands)],
    compare: [compareView(store, plots, commands)],
    normalizers: [normalizerViews(store, plots, true)],
    findings: [findings],
  };
  const panels = Object.entries(views).map(([tab, parts]) => ({ tab, parts, element: h("div", { role: "tabpanel", "aria-label": TABS[tab] }, parts.map((part) => part.element)) }));
  const root = h("div", { class: "rl rl-live" }, header.element, h("div", { class: "rl-bar-of-tabs" }, tabs.element), panels.map((panel) => panel.element));

  let [frame, restsUntil] = [null, 0];
  function update() {
    const start = performance.now();
    cancelAnimationFrame(frame);
    frame = null;
    header.update();
    tabs.update({ findings: currentTrouble(store).current.length });
    for (const { tab, parts, element } of panels) {
      element.hidden = tab !== store.ui.tab;
      // The findings are cheap to keep current, unlike plots.
      if (!element.hidden || tab === "findings") for (const part of parts) part.update();
    }
    plots.redraw();
    restsUntil = performance.now() + Math.min(MAX_REST_MILLISECONDS, REST * (performance.now() - start));
  }

  const isPressed = watchPresses(root, "button, summary, tr", () => schedule());
  const schedule = () => (frame ??= requestAnimationFrame(onFrame));
  function onFrame() {
    frame = null;
    if (performance.now() < restsUntil) schedule();
    else if (!isPressed()) update();
  }

  const unmount = mountFrame(parent, root, schedule);
  // A choice is drawn at once, because the next click acts on what is drawn and may come before the next frame.
  const onChange = ({ isChoice }) => (isChoice ? update() : schedule());
  store.listeners.add(onChange);
  update();

  return () => {
    cancelAnimationFrame(frame);
    store.listeners.delete(onChange);
    plots.dispose();
    unmount();
  };
}
