// Image files as data: URLs.

import { el } from "./dom.js";

const MAX_BYTES = 1 << 20; // a phone's photos are shrunk, so that several fit in one conversation
const MAX_SIDE = 2048;
const KEPT_TYPES = ["image/png", "image/jpeg", "image/webp"];

/** Rejects if the browser cannot decode the file. */
export async function imageUrl(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= MAX_BYTES && KEPT_TYPES.includes(file.type)) {
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = reject;
      reader.readAsDataURL(file);
    });
  }
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = el("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // JPEG has no transparency
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}
