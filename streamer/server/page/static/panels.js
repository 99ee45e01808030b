// Opens and closes the two side panels. On a narrow screen they are drawers, over the chat.

import { $ } from "./dom.js";
import { preference, setPreference } from "./preferences.js";

const wide = matchMedia("(min-width: 68rem)"); // as in layout.css
const panels = [...document.querySelectorAll(".panel")];
const toggleOf = (panel) => $(`[aria-controls="${panel.id}"]`);

function show(panel, isOpen) {
  panel.hidden = !isOpen;
  toggleOf(panel).setAttribute("aria-expanded", isOpen);
  const isCovered = !wide.matches && panels.some((each) => !each.hidden);
  $("main").inert = isCovered;
  $("#scrim").hidden = !isCovered;
}

export function closeDrawers() {
  for (const panel of panels) {
    if (wide.matches || panel.hidden) continue;
    show(panel, false);
    toggleOf(panel).focus();
  }
}

function layOut() {
  for (const panel of panels) show(panel, wide.matches && preference(panel.id) !== "closed");
}

for (const panel of panels) {
  $(".close", panel).onclick = closeDrawers;
  toggleOf(panel).onclick = () => {
    show(panel, panel.hidden);
    if (wide.matches) setPreference(panel.id, panel.hidden ? "closed" : "open");
    else $(".close", panel).focus();
  };
}
$("#scrim").onclick = closeDrawers;
addEventListener("keydown", ({ key }) => key === "Escape" && !$("dialog[open]") && closeDrawers());
wide.onchange = layOut;
layOut();
