// Building blocks. Text from the server reaches the page only as text nodes, never as markup.

export const $ = (selector) => document.querySelector(selector);

export function el(tag, { data, style, ...properties }, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  Object.assign(element.dataset, data);
  Object.assign(element.style, style);
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const div = (className, ...children) => el("div", { className }, ...children);
export const code = (text) => el("code", {}, breakable(text));
export const detail = (...parts) => div("detail", parts.filter(Boolean).flatMap((part, at) => [at && " · ", part]));
export const empty = (title, ...text) => el("p", { className: "empty" }, el("strong", {}, title), ...text);
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** A name that wraps after its dots and underscores, rather than inside a word. */
export function breakable(text) {
  return el("span", {}, text.split(/(?<=[._/])/).flatMap((part, at) => [at && el("wbr", {}), part]));
}

/** Replace an element's children. If one had the focus, the new one with the same `data-key` gets it. */
export function redraw(parent, ...children) {
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...children.filter(Boolean));
  if (key) parent.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}
