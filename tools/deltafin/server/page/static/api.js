// Requests to the server. Each one ends quickly; none stays open.

import { recall } from "./storage.js";

export const RESEND_MS = 1500; // before a message or a file is sent again
export const REFETCH_MS = 3000; // before a file's preview or description is asked for again
const TIMEOUT_MS = 30_000;
// The server is away, loading, stopping or waiting for its key. A proxy says 502 or 504, and 0 stands for no answer.
const PASSING = [0, 401, 502, 503, 504];

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const post = (path, body = {}) => request("POST", path, { body });

// `form` is "json" or "blob", and `extraMs` is the time that a large body may take. An error has the `status`, the
// server's `code`, and `isPassing` if the same request will work later.
export async function request(method, path, { body, form = "json", extraMs = 0 } = {}) {
  const [key, token] = [recall("key"), recall("token")]; // a server takes either header
  const secrets = { ...(key && { authorization: `Bearer ${key}` }), ...(token && { "x-api-key": token }) };
  const headers = { "content-type": "application/json", ...secrets };
  let response;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS + Math.ceil(extraMs));
    response = await fetch(`page/${path}`, { method, headers, signal, body: body && JSON.stringify(body) });
    if (response.ok) return await response[form]();
  } catch {
    throw failure(0, { message: "The server cannot be reached; try again when it is back." });
  }
  throw failure(response.status, (await response.json().catch(() => null))?.error ?? {});
}

function failure(status, { message = `The server answered with status ${status}; see its log.`, code = null }) {
  return Object.assign(new Error(message), { status, code, isPassing: PASSING.includes(status) });
}

// A turn's or a file's id is made here, so that sending it again after a lost reply cannot add it twice.
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
