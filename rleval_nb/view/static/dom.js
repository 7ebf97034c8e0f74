// Small helpers. Text only ever enters the page as text nodes.

export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  if (tag === "button") element.type = "button";
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter((child) => child != null && child !== false));
  return element;
}

const drawnFrom = new WeakMap();

// Rebuilds the children only when `inputs` have changed, so that focus and open details survive updates.
export function refill(element, inputs, build) {
  const key = JSON.stringify(inputs);
  if (drawnFrom.get(element) === key) return;
  drawnFrom.set(element, key);
  const focused = element.contains(document.activeElement) && document.activeElement.dataset.key;
  element.replaceChildren(...[build()].flat(2).filter(Boolean));
  if (focused) element.querySelector(`[data-key="${focused}"]`)?.focus({ preventScroll: true });
}

// Leaves the same text alone, which may be selected.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Like replaceChildren, but those that stay are not moved, which would cost them their focus.
export function arrange(parent, children) {
  for (const child of [...parent.children]) if (!children.includes(child)) child.remove();
  children.forEach((child, index) => parent.children[index] !== child && parent.insertBefore(child, parent.children[index] ?? null));
}

export function formatNumber(value) {
  if (value == null) return "–";
  if (value && Math.abs(value) < 1e-3) return value.toExponential(2);
  return value.toLocaleString("en-US", Math.abs(value) >= 1e4 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 5 });
}

// A mean, with the digits that words.number gives it.
export function formatScore(value) {
  const size = Math.abs(value);
  if (value == null || (value && size < 1e-3)) return formatNumber(value);
  const decimals = size >= 1e4 ? 0 : size >= 10 ? 1 : size >= 1 || !value ? 2 : 3;
  return value.toLocaleString("en-US", { minimumFractionDigits: decimals, maximumFractionDigits: decimals, roundingMode: "halfEven" });
}

// Long names tend to differ at their ends.
export function shorten(text, length) {
  return text.length <= length ? text : `${text.slice(0, Math.floor(length / 4))}…${text.slice(Math.floor(length / 4) + 1 - length)}`;
}

// Cuts `before` and `after` as far as the room demands, and `kept` only then.
export function clipped(before, kept = "", after = "") {
  const parts = [before, kept, after].map((text, index) => text && h("span", { class: index === 1 && "rl-kept" }, text));
  return h("span", { class: "rl-clipped", title: before + kept + after }, parts);
}

// Three parts of a name, of which the second has the words that tell it from the others.
export function distinguish(name, names) {
  const wordsOf = (text) => text.split(/(?<=[\s/_,-])/);
  const [own, all] = [wordsOf(name), names.map(wordsOf)];
  const shared = (at) => own.findIndex((_, count) => all.some((words) => words.at(at(count)) !== own.at(at(count))));
  const start = Math.max(0, shared((count) => count) - 1); // with the word before, as in "gravity 9"
  const end = Math.max(start + 1, own.length - Math.max(0, shared((count) => -1 - count)));
  const [before, kept, after] = [own.slice(0, start), own.slice(start, end), own.slice(end)].map((words) => words.join(""));
  return after.length > 4 ? [before, kept, after] : [before, kept + after, ""]; // an ellipsis would save nothing
}

export function gunzip(bytes) {
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

export function fromBase64(text) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(text);
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes;
}

export function download(name, extension, blob) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: `${name.replace(/[^\p{L}\p{N}_-]+/gu, "-").replace(/^-|-$/g, "") || "run"}${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
