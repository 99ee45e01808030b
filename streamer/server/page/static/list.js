// The list of conversations.

import { chats, keep, openNew, remove, titleOf } from "./chats.js";
import { $, el, hasKeyboard, iconButton } from "./dom.js";
import { toast } from "./notices.js";
import { closeDrawers } from "./panels.js";

let drawn = "";

function toComposer() {
  closeDrawers();
  if (hasKeyboard()) $("#message").focus();
}

function item(chat) {
  const link = el("a", { href: `#${chat.id}`, dir: "auto" }, titleOf(chat));
  if (chat === chats.current) link.setAttribute("aria-current", "page");
  link.onclick = () => void setTimeout(toComposer); // after the browser has followed it
  const button = iconButton("trash", `Delete “${titleOf(chat)}”`, () => {
    remove(chat);
    closeDrawers();
    toast("Deleted the conversation.", () => {
      keep(chat);
      location.hash = chat.id;
    });
    $("#toast button").focus();
  });
  return el("li", {}, link, button);
}

chats.addEventListener("change", () => {
  const newestFirst = [...chats.all].sort((a, b) => b.updated - a.updated);
  const content = JSON.stringify([chats.current.id, newestFirst.map((chat) => [chat.id, titleOf(chat)])]);
  if (content !== drawn) $("#chat-list").replaceChildren(...newestFirst.map(item));
  drawn = content;
});

$("#new-chat").onclick = () => {
  openNew();
  toComposer();
};
