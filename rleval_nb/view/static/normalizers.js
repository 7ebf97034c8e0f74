// Each normalised key: its curves, its drift, and what the policy was fed.
import { MAX_LINES } from "./bind.js";
import { arrange, formatNumber, h, refill } from "./dom.js";

function featurePicker(store, normalizer, chosen, pick) {
  const { features } = normalizer;
  if (features.length > MAX_LINES) {
    const onchange = (event) => pick(event.target.value === "" ? null : Number(event.target.value));
    const options = features.map((name, index) => h("option", { value: index, selected: index === chosen }, name));
    const first = h("option", { value: "" }, `the first ${MAX_LINES} of ${features.length}`);
    return h("label", {}, "Feature ", h("select", { onchange, "data-key": "feature" }, first, options));
  }
  return features.map((name, index) =>
    h(
      "button",
      { class: "rl-chip", "data-key": index, "aria-pressed": String(index === chosen), onclick: () => pick(index === chosen ? null : index) },
      h("i", { style: `background: ${store.palette[index]}` }),
      name,
    ),
  );
}

export function normalizerViews(store, plots, withDiagnosis) {
  const element = h("div");
  const blocks = new Map();
  const place = withDiagnosis ? "diagnosis " : "overview ";

  function update() {
    if (!store.normalizers.length) {
      const hint = !store.rows.length ? "The normalisers' statistics appear here with the first result." : "This run has no normalisers. If training has any, pass train_env= and give the evaluation env the same ones.";
      return refill(element, hint, () => withDiagnosis && h("p", { class: "rl-empty" }, hint));
    }
    const sections = store.normalizers.map((normalizer) => {
      const { id } = normalizer;
      if (!blocks.has(id)) {
        const parts = { head: h("div", { class: "rl-row" }), diagnosis: h("div", { class: "rl-grid" }), curves: h("div", { class: "rl-grid rl-three" }) };
        blocks.set(id, { ...parts, section: h("section", { class: "rl-normalizer" }, Object.values(parts)) });
      }
      const { head, diagnosis, curves, section } = blocks.get(id);
      const feature = store.ui.features[id] ?? null;
      const pick = (index) => store.choose({ features: { ...store.ui.features, [id]: index } });
      const row = [store.selected, store.curve.at(-1)].find((each) => each?.normalizers?.[id]);
      refill(head, [normalizer, feature, withDiagnosis && row?.id], () => [
        h("h3", {}, normalizer.key),
        h("span", { class: "rl-muted" }, normalizer.caption, withDiagnosis && row && `; inputs at ${store.run.axis} ${formatNumber(row.step)}`),
        h("span", { class: "rl-actions" }, featurePicker(store, normalizer, feature, pick)),
      ]);
      if (withDiagnosis) {
        const size = normalizer.features.length > 24 ? "rl-tall" : "";
        const figures = [plots.element(`drift: ${id}`, { size, onClick: (point) => pick(point.y) })];
        if (row?.normalizers[id].mean) figures.push(plots.element(`inputs: ${id}`, { size, context: { row }, version: row.id, onClick: (point) => pick(point.x) }));
        arrange(diagnosis, figures);
      }
      const isRunning = store.curve.at(-1)?.normalizers?.[id]?.count !== null;
      const parts = isRunning ? ["mean", "scale", "count"] : ["mean", "scale"];
      arrange(curves, parts.map((part) => plots.element(`${part}: ${id}`, { place, size: "rl-short", context: { feature }, version: feature })));
      return section;
    });
    arrange(element, sections);
  }

  return { element, update };
}
