// The message box. Its text and its files stay there until the server has the message.

import { call } from "./api.js";
import { Attachments } from "./attachments.js";
import { byId, hasTouchKeyboard, isComposing, isUsable, setText, setUsable, show } from "./dom.js";
import { Draft, idsOf } from "./draft.js";
import { Estimate } from "./estimate.js";
import { setUpSettings, showSettings, usualSettings } from "./settings.js";
import { onChangeElsewhere } from "./storage.js";

const RETRY_MS = 1500;
const REST_MS = 600; // longer than a double click
const LOCKED = "new-locked"; // the key of an empty draft, which stands in while the server refuses this browser

export class Composer {
  draft = new Draft(LOCKED);
  attachments;
  #key = LOCKED;
  #box = byId("message");
  #estimate = new Estimate();
  #sync;
  #hooks;
  #isSending = false;
  #restsUntil = 0; // Send and Stop share a place, so the one that has just come takes no press meant for the other
  #retries = new Map(); // timers, by the key of the draft that waits for the server

  // The hooks are onChange(), onSent(conversation's id, draft's key), onStop() and onProblem(sentence or null).
  constructor(sync, hooks) {
    [this.#sync, this.#hooks] = [sync, hooks];
    this.attachments = new Attachments(this, hooks);
    this.#box.addEventListener("input", () => this.change({ text: this.#box.value }));
    this.#box.addEventListener("keydown", (event) => this.#onKey(event));
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      this.send();
    });
    byId("stop").addEventListener("click", () => isUsable(byId("stop")) && hooks.onStop());
    const changes = {
      "cancel-edit": () => this.draft.withoutEdit(sync.turns),
      "cancel-send": () => ({}),
      "discard-edit": () => ({ paused: this.draft.paused.slice(0, -1) }),
    };
    for (const [id, fields] of Object.entries(changes)) {
      byId(id).addEventListener("click", () => {
        this.change(fields());
        this.focus();
      });
    }
    byId("resume-edit").addEventListener("click", () => this.edit(this.draft.paused.at(-1)));
    setUpSettings(
      () => this.settings,
      (choice) => this.change({ choices: { ...this.draft.choices, ...choice } }),
    );
    onChangeElsewhere((name) => (name === this.draft.name ? this.open() : hooks.onChange()));
    addEventListener("resize", () => this.#fit());
  }

  get settings() {
    return { ...(this.#sync.thread?.settings ?? usualSettings(this.#sync.model)), ...this.draft.choices };
  }

  // With no key, it reads the open draft again.
  open(key = this.#key) {
    this.#key = key;
    this.draft = new Draft(key);
    this.#hooks.onChange();
  }

  // On a phone, the focus would bring up the keyboard over what the user wants to read.
  focus() {
    if (!hasTouchKeyboard()) this.#box.focus();
  }

  // Any change calls off a send that was waiting for the server.
  change(fields) {
    const before = idsOf(this.draft.allFiles);
    this.#stopRetrying(this.draft.key);
    if (!this.#sync.isBusy) this.#restsUntil = 0;
    if (!this.draft.change(fields))
      this.#hooks.onProblem("This browser will not store the draft, so a reload would lose it.");
    const kept = idsOf(this.draft.allFiles);
    this.attachments.discard(before.filter((id) => !kept.includes(id)));
    this.#hooks.onChange();
    this.#fit();
  }

  // An edit of this turn that was paused goes on.
  edit(turn) {
    if (this.#isSending) return;
    const rest = this.draft.withoutEdit(this.#sync.turns);
    const { id, parent, text, files } = rest.paused.find(({ id }) => id === turn.id) ?? turn;
    this.change({
      text,
      files: files.map(({ id, name }) => ({ id, name })),
      editing: { id, parent, before: rest.text, filesBefore: rest.files },
      paused: rest.paused.filter((edit) => edit.id !== id),
    });
    this.#box.focus();
  }

  update() {
    const { isBusy, isLocked, model, failure } = this.#sync;
    if (isLocked !== (this.draft.key === LOCKED)) this.draft = new Draft(isLocked ? LOCKED : this.#key);
    if (this.#hasArrivedUnnoticed()) this.draft.sent(this.#message());
    if (this.#box.value !== this.draft.text) {
      this.#box.value = this.draft.text;
      this.#fit();
    }
    this.attachments.update(model);
    const message = this.#message();
    const isUploading = this.attachments.areOnTheirWay(message.files);
    const hasContent = message.text !== "" || message.files.length > 0;
    const paused = this.draft.paused.at(-1);
    this.#showButtons(isBusy);
    show(byId("editing"), this.draft.editing);
    show(byId("paused"), paused);
    setText(byId("paused-text"), paused ? `Unsent edit: ${paused.text.slice(0, 200)}` : "");
    show(byId("outbox"), this.#retries.has(this.draft.key) || (isUploading && this.draft.turnId));
    show(byId("not-yet"), isBusy && !this.#isSending && hasContent);
    byId("questions").inert = hasContent; // one of them would replace it
    showSettings(this.settings, model, this.#sync.openId === null || Boolean(this.#sync.thread));
    this.#estimate.update(this.#canSend() && model?.ready && !failure && !isUploading ? message : null);
  }

  async send() {
    if (!this.#canSend()) return;
    this.#hooks.onProblem(null);
    this.#isSending = true;
    await this.#deliver(this.draft.key, { id: this.draft.ensureTurnId(), ...this.#message() });
    this.#isSending = false;
    this.#hooks.onChange();
  }

  #showButtons(isBusy) {
    const [wanted, other] = (isBusy ? ["stop", "send"] : ["send", "stop"]).map(byId);
    if (wanted.hidden) {
      if (other === document.activeElement) this.focus();
      [wanted.hidden, other.hidden] = [false, true];
      this.#restsUntil = performance.now() + REST_MS;
      setTimeout(this.#hooks.onChange, REST_MS + 20);
    }
    setUsable(wanted, isBusy ? performance.now() >= this.#restsUntil : this.#canSend());
  }

  // Tries again for as long as the draft is unchanged, also after the user has opened another conversation.
  async #deliver(key, message) {
    let retry = false;
    try {
      await this.attachments.arrival(message.files);
      if (new Draft(key).turnId === message.id) {
        const { conversation } = await call("POST", "turns", message);
        new Draft(key).sent(message);
        this.open();
        await this.#hooks.onSent(conversation, key);
      }
    } catch (error) {
      retry = error.isPassing;
      if (!retry && error.code !== "conversation_not_found") this.#hooks.onProblem(error.message);
      if (!retry) this.#sync.refresh(); // which shows what has changed, or rescues the draft of a deleted conversation
    }
    this.#stopRetrying(key);
    if (retry)
      this.#retries.set(
        key,
        setTimeout(() => this.#deliver(key, message), RETRY_MS),
      );
    this.#hooks.onChange();
  }

  #stopRetrying(key) {
    clearTimeout(this.#retries.get(key));
    this.#retries.delete(key);
  }

  // The page was reloaded between a send and its reply.
  #hasArrivedUnnoticed() {
    const { key, turnId } = this.draft;
    if (turnId === null || this.#isSending || this.#retries.has(key)) return false;
    return this.#sync.turns.has(turnId) || this.#sync.conversations.some(({ id }) => id === turnId);
  }

  #canSend() {
    const { isBusy, openId, lastTurn } = this.#sync;
    const hasContent = this.draft.text.trim() !== "" || this.draft.files.length > 0;
    const isReady = (openId === null || lastTurn !== null) && performance.now() >= this.#restsUntil;
    return !isBusy && !this.#isSending && isReady && hasContent;
  }

  #message() {
    const { conversationId, editing, text, files } = this.draft;
    const place = { parent: editing ? editing.parent : (this.#sync.lastTurn?.id ?? null), at_end: !editing };
    return { conversation: conversationId, ...place, text, files: idsOf(files), settings: this.settings };
  }

  #onKey(event) {
    if (isComposing(event)) return;
    if (event.key === "Escape" && this.draft.editing) this.change(this.draft.withoutEdit(this.#sync.turns));
    if (event.key !== "Enter" || event.shiftKey || event.altKey) return;
    if (hasTouchKeyboard() && !event.ctrlKey && !event.metaKey) return; // there, Enter is the only way to a new line
    event.preventDefault();
    if (!event.repeat) this.send(); // or it is still held from the button that gave the box the focus
  }

  #fit() {
    this.#box.style.height = "auto";
    this.#box.style.height = `${this.#box.scrollHeight}px`;
  }
}
