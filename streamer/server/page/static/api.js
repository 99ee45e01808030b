// Requests to the server. Addresses are relative, so the page works under any prefix.

import { askForKey } from "./key.js";
import { preference } from "./preferences.js";

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** `fetch` with the API key. It leaves `Authorization` to any proxy that wants a password. */
export function fetchWithKey(path, options = {}) {
  const key = preference("key");
  return fetch(path, { ...options, headers: { ...options.headers, ...(key && { "x-api-key": key }) } });
}

async function post(path, body, signal) {
  const headers = { "content-type": "application/json" };
  for (;;) {
    const response = await fetchWithKey(path, { method: "POST", headers, body, signal });
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey())) continue;
    const reply = await response.json().catch(() => null); // a proxy's error is not JSON
    const message = reply?.error?.message ?? `The server answered with status ${response.status}.`;
    throw new ApiError(message, response.status);
  }
}

/** Yield the chunks of a streamed chat completion. */
export async function* chatChunks(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, return_progress: true });
  const response = await post("chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new ApiError("The server closed the connection before the answer ended.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}
