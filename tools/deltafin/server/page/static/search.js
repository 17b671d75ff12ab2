// The search field, and its results, which take the list's place while it has any text.

import { call } from "./api.js";
import { arrange, byId, fromTemplate, setText, show } from "./dom.js";
import { searchOutcome, when } from "./words.js";

const PAUSE_MS = 200;

export class Search {
  #field = byId("search");
  #items = new Map();
  #results = new WeakMap(); // by link
  #seen = [];
  #latest = 0;
  #timer;
  #onShown;

  constructor(onShown) {
    this.#onShown = onShown;
    this.#field.addEventListener("input", () => {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.run(), this.#field.value ? PAUSE_MS : 0);
    });
  }

  // Of the conversations that the results are in.
  get foundIds() {
    return Array.from(this.#items.values(), (item) => this.resultOf(item.firstElementChild).conversation);
  }

  resultOf(link) {
    return this.#results.get(link);
  }

  // It searches again when a conversation has changed or one that it found has gone, or the server is back.
  update({ conversations, gone, failure, isLocked }) {
    const seen = [conversations, !failure, this.foundIds.filter((id) => gone.includes(id)).join()];
    if (seen.every((each, index) => each === this.#seen[index])) return;
    this.#seen = seen;
    if (isLocked) this.clear();
    else if (this.#field.value && !failure) this.run();
  }

  clear() {
    this.#field.value = "";
    this.run();
  }

  async run() {
    clearTimeout(this.#timer);
    const [query, number] = [this.#field.value.trim(), ++this.#latest];
    const failed = (error) => ({ results: [], problem: error.message });
    const found = query ? await call("POST", "search", { query }).catch(failed) : { results: [] };
    if (number !== this.#latest) return;
    this.#items = new Map(found.results.map((result) => this.#entry(result)));
    arrange(byId("results"), [...this.#items.values()]);
    setText(byId("search-outcome"), query && (found.problem ?? searchOutcome(found)));
    show(byId("results"), query);
    show(byId("conversations"), !query);
    this.#onShown();
  }

  // An item stays for as long as its result does, so that it keeps the focus.
  #entry(result) {
    const { conversation, turn, part, title, snippet, updated_at } = result;
    const key = `${turn} ${part}`;
    const item = this.#items.get(key) ?? fromTemplate("result-template");
    const link = Object.assign(item.firstElementChild, { href: `#${conversation}`, title });
    this.#results.set(link, result);
    setText(link.querySelector(".name"), title);
    show(link.querySelector(".name"), part !== "title");
    setText(link.querySelector(".state"), when(updated_at));
    const [before, ...rest] = snippet; // little of what comes before, so that the match is within the two lines
    const pieces = [before.replace(/^.+(.{16})$/su, "…$1"), ...rest];
    link.querySelectorAll(".snippet > *").forEach((element, index) => setText(element, pieces[index]));
    return [key, item];
  }
}
