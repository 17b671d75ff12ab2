// Pictures on their way to the server, one at a time. Until one is there, only this tab has its file.

import { call } from "./api.js";

const RETRY_MS = 1500;
const SLOWEST_BYTES_PER_MS = 50;

export class Uploads {
  #waiting = new Map(); // {name, file, onRefused} by the picture's id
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

  // The server keeps a picture that a message has, and in time deletes one that this request did not reach.
  discard(id) {
    if (!this.#waiting.delete(id)) call("DELETE", `pictures/${id}`).catch(() => {});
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
        const image = await base64(name, file);
        await call("POST", "pictures", { id, name, image }, file.size / SLOWEST_BYTES_PER_MS);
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
    reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
    reader.onerror = () => reject(new Error(`${name} cannot be read; choose a picture's file.`));
    reader.readAsDataURL(file);
  });
}
