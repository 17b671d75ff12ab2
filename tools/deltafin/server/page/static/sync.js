// This tab's copy of what the server holds. It asks what has changed: often while an answer is being written, and
// seldom otherwise.

import { call } from "./api.js";
import { isWorking } from "./words.js";

const DELAYS_MS = { following: 400, visible: 1500, hidden: 4000 };

export class Sync {
  model = null; // what is loaded; null until the server has answered once
  conversations = [];
  openId = null; // null: a new conversation
  thread = null; // the open conversation, once it is known: its title, its turns' order, and its answer's progress
  turns = new Map(); // by id; the newest arrive first
  isGone = false; // the server has no conversation of the open id
  failure = null; // of the last request

  #onChange;
  #listTag = null;
  #timer;
  #latest = 0;

  constructor(onChange) {
    this.#onChange = onChange;
    for (const name of ["visibilitychange", "focus", "online"]) addEventListener(name, () => this.refresh());
  }

  get lastTurn() {
    return this.turns.get(this.thread?.order.at(-1)) ?? null;
  }

  get isBusy() {
    return isWorking(this.lastTurn?.status);
  }

  open(id) {
    Object.assign(this, { openId: id, thread: null, turns: new Map(), isGone: false });
    this.#onChange();
    return this.refresh();
  }

  // The answer to an earlier request is dropped, since it may be older than a change that this tab has just made.
  async refresh() {
    clearTimeout(this.#timer);
    const number = ++this.#latest;
    const question = {
      open: this.openId,
      list_tag: this.#listTag,
      have: Object.fromEntries(Array.from(this.turns.values(), (turn) => [turn.id, turn.stamp])),
      watching: !document.hidden && document.hasFocus(),
    };
    let news, failure;
    try {
      news = await call("POST", "sync", question);
    } catch (error) {
      failure = error;
    }
    if (number !== this.#latest) return;
    this.failure = failure ?? null;
    if (news) this.#take(news);
    this.#timer = setTimeout(() => this.refresh(), this.#delayMs());
    this.#onChange();
  }

  #take({ model, list_tag, conversations, thread }) {
    this.model = model;
    this.#listTag = list_tag;
    this.conversations = conversations ?? this.conversations;
    this.thread = thread;
    this.isGone = this.openId !== null && thread === null;
    const known = new Map([...this.turns, ...(thread?.turns ?? []).map((turn) => [turn.id, turn])]);
    this.turns = new Map((thread?.order ?? []).filter((id) => known.has(id)).map((id) => [id, known.get(id)]));
  }

  #delayMs() {
    if (!this.failure && this.thread?.more) return 0;
    if (document.hidden) return DELAYS_MS.hidden;
    return this.isBusy && !this.failure ? DELAYS_MS.following : DELAYS_MS.visible;
  }
}
