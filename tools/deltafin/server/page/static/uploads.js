// Files on their way to the server, one at a time. Until one is there, only this tab has it.

import { call } from "./api.js";

const RETRY_MS = 1500;
const READING_MS = 120_000; // what the server may take for a long document
const SLOWEST_BYTES_PER_MS = 50;

export class Uploads {
  #waiting = new Map(); // {name, file, onRefused} by the file's id
  #running = null;
  #onChange;
  #timer;

  constructor(onChange) {
    this.#onChange = onChange;
    addEventListener("beforeunload", (event) => this.#waiting.size && event.preventDefault());
  }

  has(id) {
    return this.#waiting.has(id);
  }

  // `onRefused` takes a sentence.
  add({ id, name }, file, onRefused) {
    this.#waiting.set(id, { name, file, onRefused });
    this.#keepTrying();
  }

  // The server keeps a file that a message has, and in time deletes one that this request did not reach.
  discard(id) {
    if (!this.#waiting.delete(id)) call("DELETE", `files/${id}`).catch(() => {});
  }

  // Resolves when each has been stored or refused, and fails if the server is away.
  flush() {
    this.#running ??= this.#sendAll().finally(() => (this.#running = null));
    return this.#running;
  }

  #keepTrying() {
    clearTimeout(this.#timer);
    this.flush().catch(() => (this.#timer = setTimeout(() => this.#keepTrying(), RETRY_MS)));
  }

  async #sendAll() {
    for (const [id, { name, file, onRefused }] of this.#waiting) {
      try {
        const body = { id, name, file: await base64(name, file) };
        await call("POST", "files", body, READING_MS + file.size / SLOWEST_BYTES_PER_MS);
        if (!this.#waiting.delete(id)) this.discard(id); // it was removed on its way
      } catch (error) {
        if (error.isPassing) throw error;
        if (this.#waiting.delete(id)) onRefused(error.message);
      }
      this.#onChange();
    }
  }
}

function base64(name, file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split("base64,")[1] ?? "");
    reader.onerror = () => reject(new Error(`${name} cannot be read; add a file, and not a folder.`));
    reader.readAsDataURL(file);
  });
}
