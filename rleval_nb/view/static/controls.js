// How a view's controls take clicks and keys.

const ARROWS = ["ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown", "Home", "End", "PageUp", "PageDown"];
const PRESSES = ["Enter", " "];

function usesKey(control, { key, shiftKey, ctrlKey, metaKey, altKey }) {
  if (control.matches("input[type=search]")) return key !== "Escape" && !(key === "Enter" && (shiftKey || ctrlKey || metaKey || altKey)) && !((ctrlKey || metaKey) && key === "s");
  if (ctrlKey || metaKey || altKey || (shiftKey && key.length > 1)) return false;
  if (control.matches("select")) return key.length === 1 || [...ARROWS, "Enter"].includes(key);
  if (control.matches("[role=tab]")) return [...PRESSES, "ArrowLeft", "ArrowRight", "Home", "End"].includes(key);
  if (control.matches("input, [role=region]")) return ARROWS.includes(key);
  return control.matches("button, summary") && PRESSES.includes(key);
}

// JupyterLab's shortcuts leave a key alone if its target has this attribute. Returns the function that ends it.
export function shareKeys(root) {
  const onKey = (event) => root.contains(event.target) && event.target.toggleAttribute("data-lm-suppress-shortcuts", usesKey(event.target, event));
  addEventListener("keydown", onKey, true);
  return () => removeEventListener("keydown", onKey, true);
}

// A double click, or a key that is held, is one action. Controls that step through things ask for every click.
export function actOnce(root) {
  function swallow(event) {
    if (!event.target.closest("button, summary, tr") || event.target.closest("[data-steps]")) return;
    event.preventDefault();
    event.stopPropagation();
  }
  root.addEventListener("click", (event) => event.detail > 1 && swallow(event), true);
  root.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && swallow(event), true);
}

// Drawing while a pointer is down would break off a drag, or replace a button and lose its click.
// Returns a function that says whether one is down on something that matches `selector`.
export function watchPresses(root, selector, onRelease) {
  let press = null;
  function onPress({ target }) {
    if (!target.closest(selector)) return;
    const { signal } = (press ??= new AbortController());
    const release = () => (press?.abort(), (press = null), onRelease());
    for (const type of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(type, release, { signal, capture: true });
    addEventListener("blur", release, { signal });
  }
  root.addEventListener("pointerdown", onPress, true);
  return () => press != null;
}
