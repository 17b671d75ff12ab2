// What this tab knows: its copy of what the server holds, which conversation is open, and that one's draft. It asks the
// server what has changed: often while an answer is being written, and seldom otherwise. The parts draw from it.

import { post } from "./api.js";
import { byId, offerBox, showText } from "./dom.js";
import { allDrafts, Draft, newKey } from "./draft.js";
import { recall, remember } from "./storage.js";
import { isWorking } from "./words.js";

const DELAYS_MS = { following: 400, visible: 1500, hidden: 4000 };
const LISTED_AT_ONCE = 100;
const READING_MS = 3000; // a problem stays at least so long, even if its cause has passed
const LOCKED = "new-locked"; // the key of an empty draft, which stands in while the server refuses this browser

export const state = {
  model: null, // what is loaded; null until the server has answered once
  conversations: [], // the newest, and the open one
  hasMore: false,
  foundIds: [], // of the conversations that the search shows
  gone: [], // the ids that were last asked about, and that the server no longer has
  openId: null, // null: a new conversation
  draft: null,
  thread: null, // the open conversation, once it is known: its title, its turns' order, and its answer's progress
  turns: new Map(), // by id; the newest arrive first, or those around the wanted one
  wanted: null, // {id, onArrival(view)} of the turn that the view is to go to
  isLocked: false, // the server wants its key or token, so nothing of the user's may be shown
  failure: null, // of the last request

  get lastTurn() {
    return this.turns.get(this.thread?.order.at(-1)) ?? null;
  },

  get isBusy() {
    return isWorking(this.lastTurn?.status);
  },

  // For the next message. A null temperature is the server's usual one for the model that it has loaded.
  get settings() {
    const usual = { system: "", effort: recall("effort") ?? this.model?.effort ?? "low", temperature: null };
    return { ...(this.thread?.settings ?? usual), ...this.draft.choices };
  },
};

let openKey;
let listed = LISTED_AT_ONCE;
let listTag = null;
let timer;
let latest = 0;
let problemPassesAt = Infinity; // if the problem is only that the server is away, it goes once that is back

export function redraw() {
  if (state.isLocked || (!state.failure && state.model?.ready && Date.now() > problemPassesAt)) showProblem(null);
  dispatchEvent(new Event("redraw"));
}

// After the stored draft has changed other than through `state.draft`.
export function reloadDraft() {
  state.draft = new Draft(state.isLocked ? LOCKED : openKey);
  redraw();
}

export function showProblem(sentence, isPassing = false) {
  problemPassesAt = isPassing ? Date.now() + READING_MS : Infinity;
  showText(byId("problem-text"), sentence, byId("problem"));
}

// Runs a change on the server, and shows its outcome.
export async function attempt(change) {
  showProblem(null);
  try {
    await change();
  } catch (error) {
    showProblem(error.message, error.isPassing);
  }
  await refresh();
}

// `key` is a draft's, or "" for a new conversation.
export function go(key, keepsFocus = false) {
  if (key !== state.openId) history.pushState(null, "", `#${key}`);
  return followAddress(keepsFocus);
}

// The address's fragment is the open conversation's id. A new conversation's key is only in the tab's history, since a
// bookmark would give it to every tab. The address that the server prints has the token there, which stays in neither.
export function followAddress(keepsFocus = false) {
  const token = location.hash.match(/^#token=(\w+)$/)?.[1];
  if (token) remember("token", token);
  openKey = token ? newKey() : location.hash.slice(1) || history.state || newKey();
  const openId = new Draft(openKey).conversationId;
  if (openId === null) history.replaceState(openKey, "", "#");
  Object.assign(state, { openId, thread: null, turns: new Map(), wanted: null });
  showProblem(null);
  reloadDraft();
  if (!keepsFocus) offerBox();
  return refresh();
}

export function listMore() {
  listed += LISTED_AT_ONCE;
  refresh();
}

// The answer to an earlier request is dropped, since it may be older than a change that this tab has just made.
export async function refresh() {
  clearTimeout(timer);
  const [number, wasLocked] = [++latest, state.isLocked];
  const withDrafts = allDrafts().flatMap((draft) => draft.conversationId ?? []);
  const news = await post("sync", {
    open: state.openId,
    around: state.wanted?.id,
    known: [...withDrafts, ...state.foundIds],
    listed,
    list_tag: listTag,
    have: Object.fromEntries(Array.from(state.turns.values(), (turn) => [turn.id, turn.stamp])),
    watching: !document.hidden && document.hasFocus(),
  }).catch((failure) => ({ failure }));
  if (number !== latest) return;
  const { failure = null, gone = [] } = news;
  const isLocked = failure?.status === 401 || (wasLocked && Boolean(failure?.isPassing));
  Object.assign(state, { failure, gone, isLocked });
  if (isLocked) take({ model: state.model, list_tag: null, conversations: [], has_more: false, thread: null });
  if (!failure) take(news);
  timer = setTimeout(refresh, delayMs());
  rescueDrafts(gone.filter((id) => id === state.openId || withDrafts.includes(id)));
  if (isLocked === wasLocked) redraw();
  else reloadDraft();
}

function take({ model, list_tag, conversations, has_more, thread }) {
  const known = new Map([...state.turns, ...(thread?.turns ?? []).map((turn) => [turn.id, turn])]);
  const turns = new Map((thread?.order ?? []).filter((id) => known.has(id)).map((id) => [id, known.get(id)]));
  Object.assign(state, { model, thread, turns, hasMore: has_more });
  if (conversations) state.conversations = conversations;
  listTag = list_tag;
}

function delayMs() {
  if (!state.failure && state.thread?.more) return 0;
  if (document.hidden) return DELAYS_MS.hidden;
  return state.isBusy && !state.failure ? DELAYS_MS.following : DELAYS_MS.visible;
}

// These conversations have been deleted. What was being written in each becomes a new one.
function rescueDrafts(ids) {
  const hadText = ids.some((id) => new Draft(id).summary);
  for (const id of ids) new Draft(id).moveTo(newKey(id));
  if (ids.includes(state.openId)) {
    history.replaceState(newKey(state.openId), "", "#");
    followAddress();
    showProblem("That conversation is no longer on the server.");
  } else if (hadText) {
    showProblem("A conversation is no longer on the server. What you had typed in it is now a draft in the list.");
  }
}
