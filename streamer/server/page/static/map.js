// The map of the expert cache: a column for each layer, and a row for each expert.

import { $, number } from "./dom.js";
import { server } from "./server.js";

const HEIGHT_PX = 300; // or one pixel for each expert, if that is more
const HOTTEST = 9;
const canvas = $("#map canvas");
let layers = []; // a string for each layer, with a digit for each expert: 0 is on disk
let before = [];
let painted = []; // each cell's colour, so that only changes are drawn

function colours() {
  const of = (name) => getComputedStyle($(`.legend .${name}`)).backgroundColor;
  const [cold, hot] = [of("cold"), of("hot")].map((colour) => colour.match(/[\d.]+/g).map(Number));
  const ramp = Array.from({ length: HOTTEST }, (_, level) => {
    const share = (level / (HOTTEST - 1)) ** 1.5;
    return `rgb(${cold.map((value, i) => Math.round(value + share * (hot[i] - value)))})`;
  });
  return { levels: [of("on-disk"), ...ramp], fresh: of("fresh") };
}

function draw() {
  if (!layers.length || !canvas.clientWidth) return;
  const { levels, fresh } = colours();
  const width = Math.round(canvas.clientWidth * devicePixelRatio);
  const experts = layers[0].length;
  const column = width / layers.length;
  const tallest = Math.min(column, (HEIGHT_PX * devicePixelRatio) / experts);
  const row = Math.max(Math.floor(tallest), Math.round(devicePixelRatio), 1);
  const gap = (size) => (size >= 5 * devicePixelRatio ? Math.round(devicePixelRatio) : 0);
  const isSameShape = canvas.width === width && painted.length === layers.length * experts;
  if (!isSameShape || canvas.height !== row * experts) {
    Object.assign(canvas, { width, height: row * experts });
    painted = [];
  }
  const context = canvas.getContext("2d");
  layers.forEach((digits, layer) => {
    const left = Math.round(layer * column);
    const cell = Math.round((layer + 1) * column) - left - gap(column);
    [...digits].forEach((digit, expert) => {
      const isFresh = digit !== "0" && before[layer]?.[expert] === "0";
      const colour = isFresh ? fresh : levels[digit];
      if (painted[layer * experts + expert] === colour) return;
      context.fillStyle = painted[layer * experts + expert] = colour;
      context.fillRect(left, expert * row, cell, row - gap(row));
    });
  });
}

function showAxes() {
  $("#map .axis").textContent = `${layers.length} layers across, ${layers[0].length} experts down`;
}

canvas.onpointerleave = showAxes;
canvas.onpointermove = ({ offsetX, offsetY }) => {
  const layer = Math.floor((offsetX / canvas.clientWidth) * layers.length);
  const expert = Math.floor((offsetY / canvas.clientHeight) * layers[0].length);
  const digit = layers[layer]?.[expert];
  if (!digit) return;
  const place = digit === "0" ? "on disk" : `heat ${digit} of ${HOTTEST}`;
  $("#map .axis").textContent = `Layer ${layer}, expert ${expert}: ${place}`;
};

server.addEventListener("change", () => {
  if (!server.live) return;
  before = layers;
  layers = server.live.cache_map ?? layers.map((digits) => "0".repeat(digits.length)); // asleep
  $("#map").hidden = !layers.length;
  if (!layers.length) return;
  const all = layers.join("");
  const resident = all.replaceAll("0", "").length;
  $("#map figcaption").textContent = `${number(resident)} of ${number(all.length)} experts in memory`;
  if (!canvas.matches(":hover")) showAxes();
  draw();
});
new ResizeObserver(draw).observe($("#engine"));
