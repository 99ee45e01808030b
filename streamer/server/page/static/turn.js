// One question with its answer.

import { ask, stop } from "./answering.js";
import { chats, keep } from "./chats.js";
import { $, counted, el, fitHeight, iconButton, number, setText, submitOnEnter } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { copy, toast } from "./notices.js";
import { server } from "./server.js";

const ENDINGS = { stopped: "Stopped", length: "Cut off at the length limit", null: "Not finished" };
const WAITS = { loading: "Waiting for the model to load…", sleeping: "Waking the model…" };

function waitingText(progress) {
  if (!progress) return WAITS[server.state] ?? "Waiting for the model…";
  return `Reading the prompt: ${number(progress.processed)} of ${counted(progress.total, "token")}`;
}

function endingText({ end, tokens, speed }) {
  const figures = tokens ? [counted(tokens, "token"), `${number(speed, 1)} tokens/s`] : [];
  return [ENDINGS[end], ...figures].filter(Boolean).join(" · ");
}

export class TurnView {
  #shown = {}; // the answer and the images that are on the page

  constructor(chat, index) {
    this.chat = chat;
    this.index = index;
    this.images = el("ul", { className: "images" });
    this.question = el("p", { dir: "auto" });
    this.editButton = iconButton("edit", "Edit", () => this.edit());
    const bubble = el("div", { className: "question" }, this.images, this.question);
    this.asked = el("div", { className: "asked" }, this.editButton, bubble);
    this.reasoning = el("details", { className: "reasoning" }, el("summary"), el("p", { dir: "auto" }));
    this.waiting = el("div", { className: "waiting" }, el("span"), el("progress"));
    $("progress", this.waiting).setAttribute("aria-label", "Reading the prompt");
    this.answer = el("div", { className: "answer" });
    this.error = el("p", { className: "error" });
    this.copyButton = iconButton("copy", "Copy the answer", () => copy(this.turn.answer));
    this.retryButton = iconButton("retry", "Retry", () => this.askAgain(this.turn.question));
    this.ending = el("div", { className: "ending" }, this.copyButton, this.retryButton, el("span"));
    const heading = (text) => el("h2", { className: "unseen" }, text);
    this.element = el("article", { className: "turn" }, heading("You"), this.asked, heading("The model"));
    this.element.append(this.reasoning, this.waiting, this.answer, this.error, this.ending);
  }

  get turn() {
    return this.chat.turns[this.index];
  }

  update() {
    const { turn, chat } = this;
    const isLast = this.index === chat.turns.length - 1;
    const run = isLast ? chats.running.get(chat) : undefined;

    setText(this.question, turn.question);
    this.editButton.hidden = chats.running.has(chat);
    if (this.#shown.images !== turn.images) {
      const item = (src) => el("li", {}, el("img", { src, alt: "An image that you sent" }));
      this.images.replaceChildren(...turn.images.map(item));
    }

    this.reasoning.hidden = !turn.reasoning;
    const isThinking = run && !turn.answer;
    const words = isThinking ? counted(turn.reasoning.split(/\s+/).length, "word") : "";
    setText($("summary", this.reasoning), isThinking ? `Reasoning… ${words}` : "Reasoning");
    setText($("p", this.reasoning), turn.reasoning);

    this.waiting.hidden = !run || Boolean(turn.answer || turn.reasoning);
    setText($("span", this.waiting), waitingText(run?.progress));
    $("progress", this.waiting).hidden = !run?.progress;
    if (run?.progress) $("progress", this.waiting).value = run.progress.processed / run.progress.total;

    if (this.#shown.answer !== turn.answer) renderMarkdown(this.answer, turn.answer);
    this.#shown = { answer: turn.answer, images: turn.images };

    this.error.hidden = !turn.error;
    setText(this.error, turn.error ?? "");
    this.ending.hidden = Boolean(run);
    this.copyButton.hidden = !turn.answer;
    this.retryButton.hidden = !isLast;
    setText($("span", this.ending), endingText(turn));
  }

  /** Ask this turn anew. Undo is offered if that drops later turns, or brings no answer. */
  async askAgain(question) {
    const { chat, index } = this;
    const before = chat.turns;
    const undo = () => {
      stop(chat);
      chat.turns = before;
      keep(chat);
    };
    const dropped = before.length - 1 - index;
    const answering = ask(chat, { question, images: this.turn.images }, index);
    if (dropped) toast(`Removed ${counted(dropped, "later turn")}.`, undo);
    await answering;
    if (before[index].answer && !this.turn?.answer) toast("No new answer came.", undo);
  }

  edit() {
    const text = el("textarea", { value: this.turn.question, rows: 1, dir: "auto" });
    text.setAttribute("aria-label", "Edit the message");
    const close = () => {
      form.replaceWith(this.asked);
      this.editButton.focus();
    };
    const later = this.chat.turns.length - 1 - this.index;
    const note = el("small", {}, later ? `This removes ${counted(later, "later turn")}.` : "");
    const cancel = el("button", { type: "button", onclick: close }, "Cancel");
    const send = el("button", { className: "primary" }, "Ask again");
    const buttons = el("div", { className: "buttons" }, note, cancel, send);
    const form = el("form", { className: "editor" }, text, buttons);
    form.onsubmit = (event) => {
      event.preventDefault();
      if (chats.running.has(this.chat) || !(text.value.trim() || this.turn.images.length)) return;
      close();
      this.askAgain(text.value);
    };
    form.addEventListener("keydown", ({ key }) => key === "Escape" && close());
    text.oninput = () => fitHeight(text);
    submitOnEnter(text);
    this.asked.replaceWith(form);
    fitHeight(text);
    text.focus();
  }
}
