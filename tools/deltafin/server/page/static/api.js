// Requests to the server. Each one ends quickly; none stays open.

import { recall } from "./storage.js";

const TIMEOUT_MS = 30_000;

export class RequestFailed extends Error {
  // `status` is 0 if no answer came.
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  // The server is away, loading or stopping, so the same request will work later. A proxy says 502 or 504.
  get isPassing() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

export async function call(method, path, body) {
  return JSON.parse(await request(method, path, body));
}

export async function request(method, path, body) {
  const key = recall("key");
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  let response, text;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    response = await fetch(`page/${path}`, { method, headers, signal, body: body && JSON.stringify(body) });
    text = await response.text();
  } catch {
    throw new RequestFailed(0, "The server cannot be reached; try again when it is back.");
  }
  if (!response.ok) throw new RequestFailed(response.status, reason(response, text));
  return text;
}

function reason(response, text) {
  try {
    return JSON.parse(text).error.message;
  } catch {
    return `The server answered with status ${response.status}; see its log.`;
  }
}

// A turn's id is made here, so that sending it again after a lost reply cannot ask twice.
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
