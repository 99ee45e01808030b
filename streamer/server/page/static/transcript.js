// The open conversation.

import { messagesOf } from "./answering.js";
import { chats, titleOf } from "./chats.js";
import { $, el } from "./dom.js";
import { announce, copy } from "./notices.js";
import { server } from "./server.js";
import { TurnView } from "./turn.js";

const NEAR_END_PX = 40;
const scroller = $("#scroller");
let views = [];
let follows = true; // the view follows the answer, until the reader scrolls up
let lastTop = 0;

function draw() {
  const chat = chats.current;
  const kept = views[0]?.chat === chat ? chat.turns.length : 0;
  for (const view of views.splice(kept)) view.element.remove();
  while (views.length < chat.turns.length) {
    views.push(new TurnView(chat, views.length));
    $("#turns").append(views.at(-1).element);
    follows = true;
  }
  for (const view of views) view.update();
  $("#welcome").hidden = views.length > 0;
  $("#download").hidden = !views.length;
  $("#unsaved").hidden = !chats.unsaved.has(chat);
  document.title = views.length ? `${titleOf(chat)} · dsv41-stream` : "dsv41-stream";
  follow();
}

function follow() {
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}

scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  const below = scrollHeight - scrollTop - clientHeight;
  if (scrollTop < lastTop && below > 1) follows = false;
  else if (below < NEAR_END_PX) follows = true;
  lastTop = scrollTop;
};
new ResizeObserver(follow).observe(scroller); // a phone's keyboard has opened

$("#turns").onclick = ({ target }) => {
  const button = target.closest(".copy-code");
  if (button) copy($("code", button.closest(".code")).textContent);
};

/** The file is one that `/load` reads, in the terminal's chat. */
$("#download").onclick = () => {
  const messages = messagesOf(chats.current.turns);
  const saved = { format: "dsv41-stream chat", version: 2, hidden_turns: 0, messages };
  const href = URL.createObjectURL(new Blob([JSON.stringify(saved, null, 1)]));
  el("a", { href, download: `chat-${chats.current.id}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
};

chats.addEventListener("change", draw);
server.addEventListener("change", () => chats.running.has(chats.current) && draw());
// A screen reader gets the answer once it is whole, and not token by token.
chats.addEventListener("answered", ({ detail: chat }) => {
  if (chat !== chats.current) return;
  const { turn, answer } = views.at(-1);
  announce(turn.error ?? (turn.end === "stopped" ? "Stopped." : answer.innerText));
});
