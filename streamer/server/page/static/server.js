// Polls the server while the tab is visible. Neither /health nor /live wakes a sleeping engine.

import { fetchWithKey } from "./api.js";
import { askForKey } from "./key.js";

const POLL_MS = 1000;
const SLOW_POLL_MS = 3000; // while nothing is likely to change
const TIMEOUT_MS = 8000;

export const server = Object.assign(new EventTarget(), {
  state: "connecting", // or loading, ok, sleeping, locked, error, offline
  health: null, // the latest reply of /health
  live: null, // and of /live
});

let timer;
let isPolling = false;
let hasDeclinedKey = false;

const get = (path) => fetchWithKey(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });

async function readState() {
  if (server.state !== "ok" && server.state !== "sleeping") {
    // /health reads from the model's drive, so it is left alone while all is well.
    server.health = await (await get("health")).json();
    const { status } = server.health;
    if (status !== "ok" && status !== "sleeping") return status === "loading" ? status : "error";
  }
  const response = await get("live");
  if (response.status === 401) return "locked";
  if (!response.ok) return "connecting";
  server.live = await response.json();
  return server.live.cache_map ? "ok" : "sleeping";
}

/** Ask the server now, and go on asking. */
export async function poll() {
  clearTimeout(timer);
  if (document.hidden || isPolling) return;
  isPolling = true;
  server.state = await readState().catch(() => "offline");
  isPolling = false;
  server.dispatchEvent(new Event("change"));
  if (server.state !== "locked") {
    timer = setTimeout(poll, server.state === "sleeping" ? SLOW_POLL_MS : POLL_MS);
  } else if (!hasDeclinedKey) {
    unlock();
  }
}

export async function unlock() {
  hasDeclinedKey = !(await askForKey());
  if (!hasDeclinedKey) poll();
}

document.addEventListener("visibilitychange", poll);
addEventListener("storage", poll); // another tab may have been given the key
