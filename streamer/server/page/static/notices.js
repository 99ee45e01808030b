// Short messages: to a screen reader, and above the box to type in.

import { $ } from "./dom.js";

const TOAST_MS = 2500;
const UNDO_MS = 15000;
let timer;

export function announce(text) {
  $("#announcer").textContent = text;
}

export function hideToast() {
  $("#toast").hidden = true;
}

export function toast(text, undo) {
  const box = $("#toast");
  $("span", box).textContent = text;
  $("button", box).hidden = !undo;
  $("button", box).onclick = () => {
    hideToast();
    undo();
  };
  box.hidden = false;
  announce(text);
  clearTimeout(timer);
  timer = setTimeout(hideToast, undo ? UNDO_MS : TOAST_MS + 50 * text.length);
}

/** Copy to the clipboard. `navigator.clipboard` is missing over plain HTTP, so it is not used. */
export function copy(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  // Safari copies only while something is selected.
  getSelection().selectAllChildren($("#model"));
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  getSelection().removeAllRanges();
  toast(copied ? "Copied." : "The browser did not allow copying.");
}
