// The dialog that asks for the API key.

import { $ } from "./dom.js";
import { preference, setPreference } from "./preferences.js";

const dialog = $("#key-dialog");
const form = $("form", dialog);
let asking = null; // requests that are refused together share one question

form.cancel.onclick = () => dialog.close("");
form.onsubmit = (event) => {
  event.preventDefault();
  setPreference("key", form.key.value.trim());
  dialog.close("given");
};

/** Resolves to whether a key was given. */
export function askForKey() {
  asking ??= new Promise((resolve) => {
    $("#key-wrong").hidden = !preference("key");
    form.reset();
    dialog.returnValue = "";
    dialog.onclose = () => {
      asking = null;
      resolve(dialog.returnValue === "given");
    };
    dialog.showModal();
  });
  return asking;
}
