// The expected wait for the message in the box, asked for when typing pauses.

import { call } from "./api.js";
import { byId, setText } from "./dom.js";
import { expectedWait } from "./words.js";

const PAUSE_MS = 400;
const STALE_MS = 15_000; // the queue and the measured speed change

export class Estimate {
  #asked = null;
  #askedAt = 0;
  #timer;

  // `message` is what Send would send, or null if there is nothing to estimate.
  update(message) {
    const asked = message && JSON.stringify(message);
    if (asked === this.#asked && Date.now() - this.#askedAt < STALE_MS) return;
    [this.#asked, this.#askedAt] = [asked, Date.now()];
    clearTimeout(this.#timer);
    if (message) this.#timer = setTimeout(() => this.#ask(message, asked), PAUSE_MS);
    else setText(byId("estimate"), "");
  }

  // A message that would be refused, as too long say, is told so before it is sent. Other failures have the banner.
  async #ask(message, asked) {
    const refusal = (error) => ([400, 404, 413].includes(error.status) ? error.message : "");
    const sentence = await call("POST", "estimate", message).then(expectedWait, refusal);
    if (asked === this.#asked) setText(byId("estimate"), sentence);
  }
}
