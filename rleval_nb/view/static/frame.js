// What the live views have around their content: tabs, and their ties to the page.
import { actOnce, shareKeys } from "./controls.js";
import { h, setText } from "./dom.js";

// `store` has the chosen one in `ui.tab`.
export function tabsView(store, labels) {
  const names = Object.keys(labels);
  const badges = names.map(() => h("span", { class: "rl-badge" }));
  const tabs = names.map((tab, index) => h("button", { role: "tab", onclick: () => store.choose({ tab }) }, labels[tab], badges[index]));

  function show(tab) {
    tabs[names.indexOf(tab)].focus();
    store.choose({ tab });
  }

  function onkeydown(event) {
    const index = names.indexOf(store.ui.tab);
    const next = { ArrowLeft: index - 1, ArrowRight: (index + 1) % names.length, Home: 0, End: -1 }[event.key];
    if (next == null) return;
    event.preventDefault();
    show(names.at(next));
  }

  function update(counts = {}) {
    names.forEach((name, index) => {
      tabs[index].ariaSelected = String(name === store.ui.tab);
      tabs[index].tabIndex = name === store.ui.tab ? 0 : -1;
      setText(badges[index], String(counts[name] || ""));
    });
  }

  return { element: h("div", { class: "rl-tabs", role: "tablist", onkeydown }, tabs), update, show };
}

// Returns the function that takes `root` out again.
export function mountFrame(parent, root, onTheme) {
  root.classList.add("tex2jax_ignore", "mathjax_ignore");
  parent.append(root);
  actOnce(root);
  const stopSharing = shareKeys(root);
  const observer = new MutationObserver(onTheme);
  observer.observe(document.body, { attributes: true });
  // JupyterLab swaps the stylesheet some time after it changes the attribute.
  root.addEventListener("transitionend", (event) => event.target === root && onTheme());
  return () => {
    observer.disconnect();
    stopSharing();
    root.remove();
  };
}
