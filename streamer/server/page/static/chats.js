// The conversations, and which one is open. The address ends in its id, so a reload comes back to it.

import * as store from "./store.js";

const blank = () => ({ version: store.VERSION, id: store.newId(), revision: 0, updated: 0, turns: [] });

export const chats = Object.assign(new EventTarget(), {
  all: new Set(), // those with a turn
  current: blank(),
  running: new Map(), // for each one that is being answered: { controller, progress }
  unsaved: new Set(), // those that the browser would not store
});

export const changed = () => chats.dispatchEvent(new Event("change"));

export const titleOf = (chat) => chat.turns[0]?.question.trim().slice(0, 80) || "An image";

const find = (id) => [...chats.all].find((chat) => chat.id === id);
const isReadable = (record) => record?.version === store.VERSION; // a later release's is left alone

// One change to the store at a time, so that each knows the revision of the one before.
let queue = Promise.resolve();
const inTurn = (work) => (queue = queue.then(work).catch(console.warn).then(changed));

export function save(chat) {
  return inTurn(async () => {
    if (!chats.all.has(chat)) return; // it was deleted meanwhile
    const { id } = chat;
    try {
      await store.write(chat);
      chats.unsaved.delete(chat);
    } catch {
      chats.unsaved.add(chat);
    }
    if (chat.id !== id) await reload(id); // the other tab's version
    if (chat === chats.current && location.hash === `#${id}`) showAddress();
  });
}

/** Put a conversation at the top of the list, and save it. */
export function keep(chat) {
  chat.updated = Date.now();
  chats.all.add(chat);
  if (chat === chats.current) showAddress();
  changed();
  return save(chat);
}

export function remove(chat) {
  chats.running.get(chat)?.controller.abort();
  forget(chat);
  inTurn(() => store.remove(chat.id));
  for (const waiting of chats.unsaved) save(waiting); // there may be room now
}

function forget(chat) {
  chats.all.delete(chat);
  chats.unsaved.delete(chat);
  if (chat === chats.current) {
    chats.current = blank();
    showAddress();
  }
  changed();
}

function showAddress() {
  const { current } = chats;
  history.replaceState(null, "", current.turns.length ? `#${current.id}` : location.pathname);
}

/** Take over what another tab stored, unless this tab has changes of its own. */
async function reload(id) {
  const record = await store.read(id);
  const chat = find(id);
  if (chats.running.has(chat) || chats.unsaved.has(chat)) return;
  if (!isReadable(record)) forget(chat);
  else if (chat) Object.assign(chat, record);
  else chats.all.add(record);
}

function openFromAddress() {
  chats.current = find(location.hash.slice(1)) ?? blank();
  changed();
}

export function openNew() {
  if (location.hash) history.pushState(null, "", location.pathname);
  openFromAddress();
}

export function loadChats() {
  inTurn(async () => {
    for (const record of await store.readAll()) if (isReadable(record)) chats.all.add(record);
    if (!chats.current.turns.length) openFromAddress();
  });
}

store.tabs.onmessage = ({ data: id }) => inTurn(() => reload(id));
addEventListener("hashchange", openFromAddress);
addEventListener("beforeunload", (event) => chats.unsaved.size && event.preventDefault());
document.addEventListener("visibilitychange", () => [...chats.running.keys()].forEach(save));
