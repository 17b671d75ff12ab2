// Requests to the server. Each one ends quickly; none stays open.

import { recall } from "./storage.js";

const TIMEOUT_MS = 30_000;

export class RequestFailed extends Error {
  // `status` is 0 if no answer came.
  constructor(status, message, code = null) {
    super(message);
    Object.assign(this, { status, code });
  }

  // The server is away, loading, stopping or waiting for its key, so the same request will work later. A proxy says
  // 502 or 504.
  get isPassing() {
    return [0, 401, 502, 503, 504].includes(this.status);
  }
}

// `extraMs` is the time that a large body may take.
export async function call(method, path, body, extraMs = 0) {
  return JSON.parse(await request(method, path, body, extraMs, (response) => response.text()));
}

export function fetchFile(path, extraMs = 0) {
  return request("GET", path, undefined, extraMs, (response) => response.blob());
}

async function request(method, path, body, extraMs, read) {
  const [key, token] = [recall("key"), recall("token")]; // a server takes either header
  const secrets = { ...(key && { authorization: `Bearer ${key}` }), ...(token && { "x-api-key": token }) };
  const headers = { "content-type": "application/json", ...secrets };
  let response, content;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS + Math.ceil(extraMs));
    response = await fetch(`page/${path}`, { method, headers, signal, body: body && JSON.stringify(body) });
    content = await (response.ok ? read(response) : response.text());
  } catch {
    throw new RequestFailed(0, "The server cannot be reached; try again when it is back.");
  }
  if (!response.ok) throw refusal(response, content);
  return content;
}

function refusal({ status }, text) {
  try {
    const { message, code } = JSON.parse(text).error;
    return new RequestFailed(status, message, code);
  } catch {
    return new RequestFailed(status, `The server answered with status ${status}; see its log.`);
  }
}

// A turn's or a file's id is made here, so that sending it again after a lost reply cannot add it twice.
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
