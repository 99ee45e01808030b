// The box to type in, with its images and the buttons to send and stop.

import { ask, stop } from "./answering.js";
import { chats } from "./chats.js";
import { $, el, fitHeight, hasKeyboard, iconButton, submitOnEnter } from "./dom.js";
import { imageUrl } from "./images.js";
import { toast } from "./notices.js";
import { preference, setPreference } from "./preferences.js";
import { server } from "./server.js";

const message = $("#message");
const attached = $("#attached");

function setMessage(text) {
  message.value = text;
  message.oninput();
}

message.oninput = () => {
  fitHeight(message);
  setPreference("draft", message.value, "sessionStorage");
};

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  const images = [...attached.querySelectorAll("img")].map((image) => image.src);
  if (chats.running.has(chats.current) || !(message.value.trim() || images.length)) return;
  ask(chats.current, { question: message.value, images });
  attached.replaceChildren();
  setMessage("");
};

async function attach(files) {
  if (!server.live?.images) return toast("Images need a server that was started with --vision.");
  for (const file of files) {
    try {
      const item = el("li", {}, el("img", { src: await imageUrl(file), alt: file.name }));
      item.append(iconButton("close", `Remove ${file.name}`, () => item.remove()));
      attached.append(item);
    } catch {
      toast(`${file.name} is not an image that this browser can read.`);
    }
  }
}

function attachFrom(event, transfer) {
  if (!transfer.files.length) return;
  event.preventDefault();
  attach([...transfer.files]);
}

$("#attach").onclick = () => $("#files").click();
$("#files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
// Text copied from an office program comes with a picture of itself.
message.addEventListener("paste", (event) => {
  if (!event.clipboardData.getData("text")) attachFrom(event, event.clipboardData);
});
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => attachFrom(event, event.dataTransfer);

$("#stop").onclick = () => stop(chats.current);
$("main").addEventListener("keydown", ({ key, target, isComposing }) => {
  if (key === "Escape" && !isComposing && !target.closest(".editor")) stop(chats.current);
});

server.addEventListener("change", () => ($("#attach").hidden = !server.live?.images));
chats.addEventListener("change", () => {
  const isRunning = chats.running.has(chats.current);
  if ($("#send").hidden === isRunning) return;
  $("#send").hidden = isRunning;
  $("#stop").hidden = !isRunning;
  // Send, Stop, Retry and Edit hide once pressed, which would leave the keyboard nowhere.
  const focused = document.activeElement;
  const isLost = focused === document.body ? getSelection().isCollapsed : !focused.checkVisibility();
  if (isLost && hasKeyboard()) message.focus();
});

submitOnEnter(message);
setMessage(preference("draft", "sessionStorage"));
if (hasKeyboard()) message.focus();
