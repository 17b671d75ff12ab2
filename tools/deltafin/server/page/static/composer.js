// The message box. Its text and its files stay there until the server has the message.

import { post, RESEND_MS, sleep } from "./api.js";
import { byId, hasTouchKeyboard, isComposing, isUsable, offerBox, onClick, setText, setUsable, show } from "./dom.js";
import { Draft, idsOf } from "./draft.js";
import { discardFile, isUploading } from "./files.js";
import { attempt, go, redraw, refresh, reloadDraft, showProblem, state } from "./state.js";
import { scrollToEnd } from "./thread.js";
import { expectedWait } from "./words.js";

const UPLOAD_CHECK_MS = 100;
const REST_MS = 600; // longer than a double click
const TYPING_PAUSE_MS = 400;
const STALE_MS = 15_000; // for an estimate, since the queue and the measured speed change

const box = byId("message");
const outbox = new Map(); // by a message's id: "sending" at the first try, and then "waiting"
const isSending = () => [...outbox.values()].includes("sending");
let restsUntil = 0; // Send and Stop share a place, so the one that has just come takes no press meant for the other
let estimate = { asked: null, at: 0 };

export function drawComposer() {
  const { draft, isBusy, model, failure } = state;
  const isStored = state.turns.has(draft.turnId) || state.conversations.some(({ id }) => id === draft.turnId);
  if (isStored && !outbox.has(draft.turnId)) draft.sent(message()); // the page was reloaded before the reply came
  if (box.value !== draft.text) {
    box.value = draft.text;
    fit();
  }
  const [hasContent, paused] = [draft.text !== "" || draft.files.length > 0, draft.paused.at(-1)];
  drawButtons(isBusy);
  show(byId("editing"), draft.editing);
  show(byId("paused"), paused);
  setText(byId("paused-text"), paused ? `Unsent edit: ${paused.text.slice(0, 200)}` : "");
  show(byId("outbox"), outbox.get(draft.turnId) === "waiting");
  show(byId("not-yet"), isBusy && !isSending() && hasContent);
  byId("questions").inert = hasContent; // one of them would replace it
  drawEstimate(canSend() && model?.ready && !failure && !idsOf(draft.files).some(isUploading) ? message() : null);
}

// Any change clears the draft's `turnId`, which calls off a send that was waiting for the server.
export function changeDraft(fields) {
  const before = idsOf(state.draft.allFiles);
  if (!state.isBusy) restsUntil = 0;
  if (!state.draft.change(fields)) showProblem("This browser will not store the draft, so a reload would lose it.");
  const kept = idsOf(state.draft.allFiles);
  before.filter((id) => !kept.includes(id)).forEach(discardFile);
  redraw();
  fit();
}

// Puts a turn's message in the box, or the paused edit of it if there is one.
export function edit(turn) {
  if (isSending()) return;
  const rest = state.draft.withoutEdit(state.turns);
  const { id, parent, text, files } = rest.paused.find(({ id }) => id === turn.id) ?? turn;
  changeDraft({
    text,
    files: files.map(({ id, name }) => ({ id, name })),
    editing: { id, parent, before: rest.text, filesBefore: rest.files },
    paused: rest.paused.filter((edit) => edit.id !== id),
  });
  box.focus();
}

// Tries again for as long as the draft is unchanged, also after the user has opened another conversation.
export async function send() {
  if (!canSend() || outbox.has(state.draft.turnId)) return;
  showProblem(null);
  const { key } = state.draft;
  const sent = { id: state.draft.ensureTurnId(), ...message() };
  let hasTried = false;
  outbox.set(sent.id, "sending");
  while (new Draft(key).turnId === sent.id) {
    const lacksFiles = sent.files.some(isUploading);
    if (!lacksFiles && !hasTried) {
      hasTried = true;
      outbox.set(sent.id, "sending"); // which blocks a second Send, also after a wait for uploads
      redraw();
    }
    if (!lacksFiles && (await deliver(key, sent))) break;
    if (outbox.get(sent.id) === "sending") {
      outbox.set(sent.id, "waiting");
      redraw();
    }
    await sleep(lacksFiles ? UPLOAD_CHECK_MS : RESEND_MS);
  }
  outbox.delete(sent.id);
  redraw();
}

// Posts the message `sent` of the draft with this key. Resolves to false if it must be tried again.
async function deliver(key, sent) {
  try {
    const { conversation } = await post("turns", sent);
    const [draft, isNew] = [new Draft(key), sent.conversation === null];
    draft.sent(sent);
    if (isNew) draft.moveTo(conversation);
    reloadDraft();
    await (isNew && key === state.draft.key ? go(conversation) : refresh());
    if (key === state.openId) scrollToEnd();
  } catch (error) {
    if (error.isPassing) return false;
    if (error.code !== "conversation_not_found") showProblem(error.message);
    refresh(); // which shows what has changed, or rescues the draft of a deleted conversation
  }
  return true;
}

function canSend() {
  const { draft, isBusy, openId, lastTurn } = state;
  const isReady = (openId === null || lastTurn !== null) && performance.now() >= restsUntil;
  return !isBusy && !isSending() && isReady && (draft.text.trim() !== "" || draft.files.length > 0);
}

function message() {
  const { conversationId, editing, text, files } = state.draft;
  const place = { parent: editing ? editing.parent : (state.lastTurn?.id ?? null), at_end: !editing };
  return { conversation: conversationId, ...place, text, files: idsOf(files), settings: state.settings };
}

function drawButtons(isBusy) {
  const [wanted, other] = (isBusy ? ["stop", "send"] : ["send", "stop"]).map(byId);
  if (wanted.hidden) {
    if (other === document.activeElement) offerBox();
    [wanted.hidden, other.hidden] = [false, true];
    restsUntil = performance.now() + REST_MS;
    setTimeout(redraw, REST_MS + 20);
  }
  setUsable(wanted, isBusy ? performance.now() >= restsUntil : canSend());
}

// Shows the expected wait for this message, or why it would be refused. The banner shows other failures.
async function drawEstimate(wanted) {
  const asked = wanted && JSON.stringify(wanted);
  if (asked === estimate.asked && Date.now() - estimate.at < STALE_MS) return;
  const current = (estimate = { asked, at: Date.now() });
  if (!wanted) return setText(byId("estimate"), "");
  await sleep(TYPING_PAUSE_MS);
  if (current !== estimate) return;
  const refusal = (error) => ([400, 404, 413].includes(error.status) ? error.message : "");
  const sentence = await post("estimate", wanted).then(expectedWait, refusal);
  if (asked === estimate.asked) setText(byId("estimate"), sentence);
}

function fit() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

function changeAndType(fields) {
  changeDraft(fields);
  offerBox();
}

addEventListener("resize", fit);
box.addEventListener("input", () => changeDraft({ text: box.value }));
box.addEventListener("keydown", (event) => {
  if (isComposing(event)) return;
  if (event.key === "Escape" && state.draft.editing) changeDraft(state.draft.withoutEdit(state.turns));
  if (event.key !== "Enter" || event.shiftKey || event.altKey) return;
  if (hasTouchKeyboard() && !event.ctrlKey && !event.metaKey) return; // there, Enter is the only way to a new line
  event.preventDefault();
  if (!event.repeat) send(); // or it is still held from the button that gave the box the focus
});
onClick("send", send);
onClick("stop", () => isUsable(byId("stop")) && attempt(() => post(`turns/${state.lastTurn.id}/stop`)));
onClick("cancel-send", () => changeAndType({}));
onClick("cancel-edit", () => changeAndType(state.draft.withoutEdit(state.turns)));
onClick("discard-edit", () => changeAndType({ paused: state.draft.paused.slice(0, -1) }));
onClick("resume-edit", () => edit(state.draft.paused.at(-1)));
