// Asks the model, and fills in a turn as its answer streams.

import { ApiError, chatChunks } from "./api.js";
import { changed, chats, keep, save } from "./chats.js";
import { announce, hideToast } from "./notices.js";
import { preference } from "./preferences.js";
import { poll, server } from "./server.js";

const DRAW_MS = 80; // the browser may share its cores with the engine
const SAVE_MS = 2000;

/** The turns as messages of Chat Completions, after any system prompt. */
export function messagesOf(turns) {
  const system = preference("system").trim();
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const { question, images, answer, reasoning } of turns) {
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    const content = parts.length ? [...parts, { type: "text", text: question }] : question;
    messages.push({ role: "user", content });
    messages.push({ role: "assistant", content: answer, reasoning_content: reasoning || undefined });
  }
  return messages;
}

function requestFor(chat) {
  const turns = chat.turns.filter((turn) => turn.answer || !turn.error); // it would fail again
  const temperature = preference("temperature");
  return {
    messages: messagesOf(turns).slice(0, -1),
    reasoning_effort: preference("think") || undefined,
    temperature: temperature ? Number(temperature) : undefined,
  };
}

function addChunk(turn, run, chunk) {
  const { delta, finish_reason: reason } = chunk.choices?.[0] ?? {};
  turn.answer += delta?.content ?? "";
  turn.reasoning += delta?.reasoning_content ?? "";
  run.progress = chunk.prompt_progress ?? run.progress;
  if (reason) turn.end = reason;
  if (chunk.timings) {
    turn.tokens = chunk.timings.predicted_n;
    turn.speed = chunk.timings.predicted_per_second;
  }
}

/** Ask a question as the turn at `index`. It replaces that turn and those after it. */
export async function ask(chat, { question, images }, index = chat.turns.length) {
  if (chats.running.has(chat)) return;
  const turn = { question, images, answer: "", reasoning: "", end: null };
  const run = { controller: new AbortController(), progress: null };
  chat.turns = [...chat.turns.slice(0, index), turn];
  chats.running.set(chat, run);
  hideToast(); // its Undo would take this question away too
  keep(chat);
  announce("Answering.");

  let drawing = null;
  let savedAt = performance.now();
  const draw = () => {
    drawing = null;
    changed();
    if (performance.now() - savedAt < SAVE_MS) return;
    savedAt = performance.now();
    save(chat);
  };
  try {
    for await (const chunk of chatChunks(requestFor(chat), run.controller.signal)) {
      if (server.state !== "ok" && !run.progress && !turn.answer && !turn.reasoning) poll();
      addChunk(turn, run, chunk);
      drawing ??= setTimeout(draw, DRAW_MS);
    }
  } catch (error) {
    turn.end = run.controller.signal.aborted ? "stopped" : "error";
    if (turn.end === "error") {
      turn.error = error instanceof ApiError ? error.message : "The connection to the server failed.";
    }
  }
  clearTimeout(drawing);
  await save(chat); // while it still counts as running, so that no other tab's version replaces it
  chats.running.delete(chat);
  changed();
  chats.dispatchEvent(new CustomEvent("answered", { detail: chat }));
}

export const stop = (chat) => chats.running.get(chat)?.controller.abort();
