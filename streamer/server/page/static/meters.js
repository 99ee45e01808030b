// Speed, hit rate, the drive and memory. Rates are differences between two replies of /live.

import { $, number } from "./dom.js";
import { server } from "./server.js";

const POINTS = 60; // of a graph
const graphs = { speed: [], hits: [] };
let previous = null;

function size(bytes) {
  if (bytes >= 2 ** 30) return `${number(bytes / 2 ** 30, 1)} GiB`;
  return `${number(bytes / 2 ** 20)} MiB`;
}

function setBar(name, figure, share, note) {
  $(`#${name} dd`).textContent = figure;
  $(`#${name} progress`).value = share;
  $(`#${name} small`).textContent = note;
}

/** An idle engine keeps its last figure and its graph. */
function addPoint(name, value, figure, top) {
  const points = (graphs[name] = [...graphs[name], value].slice(-POINTS));
  top ??= 1.1 * Math.max(...points);
  const drawn = points.length > 1 ? points : [value, value];
  const coordinates = drawn.map((y, i) => `${(59 * i) / (drawn.length - 1)},${20 - (20 * y) / top}`);
  $(`#${name} polyline`).setAttribute("points", coordinates.join(" "));
  $(`#${name} dd`).textContent = figure;
}

function activity({ running, waiting }) {
  if (server.state !== "ok") return $("#status").textContent;
  if (!running && !waiting) return "Idle";
  return waiting ? `${running} running, ${waiting} waiting` : `${running} running`;
}

server.addEventListener("change", () => {
  const { live } = server;
  $("#activity").textContent = activity(live?.requests ?? {});
  if (!live || live === previous) return;
  // The first reply, and the first after a restart, give the averages since the start.
  const follows = previous && live.stats.bytes_read >= previous.stats.bytes_read;
  const added = (name) => live.stats[name] - (follows ? previous.stats[name] : 0);

  const isDecoding = added("decode_tokens") > 0 && added("decode_seconds") > 0;
  $(".meters").classList.toggle("idle", !live.requests.running);
  if (isDecoding) {
    const speed = added("decode_tokens") / added("decode_seconds");
    addPoint("speed", speed, number(speed, 1));
  }
  const phase = isDecoding ? "decode_" : ""; // prefill reads an expert once for many tokens
  const [hits, misses] = [added(`${phase}expert_hits`), added(`${phase}expert_misses`)];
  if (hits + misses > 0) {
    const rate = hits / (hits + misses);
    addPoint("hits", rate, `${number(100 * rate, 1)}%`, 1);
  }

  const seconds = follows ? live.seconds - previous.seconds : Infinity;
  const waited = Math.min((added("expert_wait_seconds") + added("row_wait_seconds")) / seconds, 1);
  const waits = `The model waits for it ${number(100 * waited)}% of the time`;
  setBar("drive", `${size(added("bytes_read") / seconds)}/s`, waited, waits);
  const share = live.memory_bytes / live.budget_bytes;
  const budget = `${number(100 * share)}% of the budget of ${size(live.budget_bytes)}`;
  setBar("memory", size(live.memory_bytes), share, budget);
  previous = live;
});
