// The settings dialog. Each field is kept as a preference under its name.

import { $ } from "./dom.js";
import { preference, setPreference } from "./preferences.js";

const dialog = $("#settings");
const form = $("form", dialog);
const applyTheme = () => (document.documentElement.dataset.theme = preference("theme"));

$("#open-settings").onclick = () => {
  for (const field of form.querySelectorAll("label [name]")) field.value = preference(field.name);
  form.forget.hidden = !preference("key");
  dialog.showModal();
};
form.oninput = ({ target }) => {
  if (target.validity.valid) setPreference(target.name, target.value);
  applyTheme();
};
form.onsubmit = (event) => {
  event.preventDefault();
  dialog.close();
};
form.forget.onclick = () => {
  setPreference("key", "");
  dialog.close();
};
applyTheme();
