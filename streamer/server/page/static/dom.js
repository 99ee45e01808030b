// Small helpers for building the page.

export const $ = (selector, root = document) => root.querySelector(selector);

/** A new element. Children that are strings become text, never markup. */
export function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function icon(name) {
  const svg = $("#send svg").cloneNode(true);
  svg.firstChild.setAttribute("href", `#icon-${name}`);
  return svg;
}

export function iconButton(name, label, onclick) {
  const properties = { type: "button", className: "icon", title: label, onclick };
  const button = el("button", properties, icon(name));
  button.setAttribute("aria-label", label);
  return button;
}

/** Change only what differs, so that a selection survives while text streams in. */
export function setText(element, text) {
  const node = element.firstChild;
  if (node && text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else element.textContent = text;
}

/** Make a textarea as tall as its text. */
export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

export const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

/** Enter sends, and Shift-Enter starts a new line. On a touch screen, only the button sends. */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    const isComposing = event.isComposing || event.keyCode === 229; // Safari gives only the code
    if (event.key !== "Enter" || event.shiftKey || isComposing || !hasKeyboard()) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

export const number = (value, digits = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
