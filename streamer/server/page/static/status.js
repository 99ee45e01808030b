// The model's name and state in the header, and a banner while it cannot answer at once.

import { $ } from "./dom.js";
import { announce } from "./notices.js";
import { server, unlock } from "./server.js";

const WORDS = {
  connecting: ["Connecting", ""],
  ok: ["Ready", ""],
  loading: ["Loading", "The model is loading."],
  sleeping: ["Asleep", "The model is asleep, and has given its memory back. A message wakes it."],
  locked: ["Locked", "This server needs an API key."],
  error: ["Failing", "The server cannot run the model."],
  offline: ["Offline", "The server does not answer. The page keeps trying."],
};
const STAGES = { weights: "Reading the dense weights…", experts: "Reading the experts…" };
const banner = $("#state");
$("button", banner).onclick = unlock;

server.addEventListener("change", () => {
  const { state, health, live } = server;
  const [label, sentence] = WORDS[state];
  if (live && $("#model").textContent !== live.model) $("#model").textContent = live.model;
  if ($("#status").dataset.state !== state) {
    $("#status").dataset.state = state;
    $("#status").textContent = label;
    announce(sentence || label);
  }
  banner.hidden = !sentence;
  const detail = { error: health?.error, loading: STAGES[health?.stage] }[state] ?? "";
  $("span", banner).textContent = `${sentence} ${detail}`;
  $("button", banner).hidden = state !== "locked";
  $("progress", banner).hidden = state !== "loading";
  $("progress", banner).value = health?.progress ?? 0;
});
