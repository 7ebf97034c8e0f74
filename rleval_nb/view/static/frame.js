// What the live views have around their content: tabs, and an eye on the theme.
import { h } from "./dom.js";

// `store` has the chosen one in `ui.tab`.
export function tabsView(store, labels) {
  const names = Object.keys(labels);
  const tabs = names.map((tab) => h("button", { role: "tab", onclick: () => store.choose({ tab }) }, labels[tab]));

  function onkeydown(event) {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    const index = (names.indexOf(store.ui.tab) + move + names.length) % names.length;
    tabs[index].focus();
    store.choose({ tab: names[index] });
  }

  function update() {
    tabs.forEach((tab, index) => {
      tab.setAttribute("aria-selected", String(names[index] === store.ui.tab));
      tab.tabIndex = names[index] === store.ui.tab ? 0 : -1;
    });
  }

  return { element: h("div", { class: "rl-tabs", role: "tablist", onkeydown }, tabs), update };
}

// Returns the function that ends it.
export function watchTheme(root, onChange) {
  const observer = new MutationObserver(onChange);
  observer.observe(document.body, { attributes: true });
  // JupyterLab swaps the stylesheet some time after it changes the attribute.
  root.addEventListener("transitionend", (event) => event.target === root && onChange());
  return () => observer.disconnect();
}
