// This tab's copy of what the server holds. It asks what has changed: often while an answer is being written, and
// seldom otherwise.

import { call } from "./api.js";
import { draftKeys, isNew } from "./draft.js";
import { isWorking } from "./words.js";

const DELAYS_MS = { following: 400, visible: 1500, hidden: 4000 };
const LISTED_AT_ONCE = 100;

export class Sync {
  model = null; // what is loaded; null until the server has answered once
  conversations = []; // the newest, and the open one
  hasMore = false;
  gone = []; // the ids that were last asked about, and that the server no longer has
  openId = null; // null: a new conversation
  thread = null; // the open conversation, once it is known: its title, its turns' order, and its answer's progress
  turns = new Map(); // by id; the newest arrive first, or those around the wanted one
  wantedTurn = null;
  isLocked = false; // the server wants its key or token, so nothing of the user's may be shown
  failure = null; // of the last request

  #onChange;
  #onGone;
  #otherIds;
  #listed = LISTED_AT_ONCE;
  #listTag = null;
  #timer;
  #latest = 0;

  // `onGone` takes the ids of conversations that are open or have a draft, and that the server no longer has.
  // `otherIds` gives more conversations to ask about.
  constructor(onChange, onGone, otherIds) {
    [this.#onChange, this.#onGone, this.#otherIds] = [onChange, onGone, otherIds];
    for (const name of ["visibilitychange", "focus", "online"]) addEventListener(name, () => this.refresh());
  }

  get lastTurn() {
    return this.turns.get(this.thread?.order.at(-1)) ?? null;
  }

  get isBusy() {
    return isWorking(this.lastTurn?.status);
  }

  open(id) {
    Object.assign(this, { openId: id, thread: null, turns: new Map(), wantedTurn: null });
    return this.refresh();
  }

  listMore() {
    this.#listed += LISTED_AT_ONCE;
    this.refresh();
  }

  // The answer to an earlier request is dropped, since it may be older than a change that this tab has just made.
  async refresh() {
    clearTimeout(this.#timer);
    const number = ++this.#latest;
    const drafts = draftKeys().filter((key) => !isNew(key));
    const question = {
      open: this.openId,
      around: this.wantedTurn,
      known: [...drafts, ...this.#otherIds()],
      listed: this.#listed,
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
    this.isLocked = failure?.status === 401 || (this.isLocked && Boolean(failure?.isPassing));
    if (this.isLocked) this.#take({ model: this.model, list_tag: null, conversations: [], thread: null });
    if (news) this.#take(news);
    this.#timer = setTimeout(() => this.refresh(), this.#delayMs());
    this.gone = news?.gone ?? [];
    const lost = this.gone.filter((id) => id === question.open || drafts.includes(id));
    if (lost.length) this.#onGone(lost);
    this.#onChange();
  }

  #take({ model, list_tag, conversations, has_more = false, thread }) {
    this.model = model;
    this.#listTag = list_tag;
    this.conversations = conversations ?? this.conversations;
    this.thread = thread;
    this.hasMore = has_more;
    const known = new Map([...this.turns, ...(thread?.turns ?? []).map((turn) => [turn.id, turn])]);
    this.turns = new Map((thread?.order ?? []).filter((id) => known.has(id)).map((id) => [id, known.get(id)]));
  }

  #delayMs() {
    if (!this.failure && this.thread?.more) return 0;
    if (document.hidden) return DELAYS_MS.hidden;
    return this.isBusy && !this.failure ? DELAYS_MS.following : DELAYS_MS.visible;
  }
}
