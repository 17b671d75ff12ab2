// What has been typed or chosen in one conversation and not yet sent. It survives a reload, and the tabs that show
// that conversation share it. Its key is the conversation's id, or starts with "new" if the server has none yet.

import { newId } from "./api.js";
import { recall, remember, rememberedNames } from "./storage.js";

const PREFIX = "draft.";
const EMPTY = {
  text: "",
  files: [], // {id, name} of each picture and document; the server has their bytes
  choices: {}, // those of `system`, `effort` and `temperature` that were changed since the last turn
  editing: null, // the edited turn's {id, parent}, with the draft it replaced as `before` and `filesBefore`
  paused: [], // {id, parent, text, files} of each edit that was changed and then left
  turnId: null, // once Send was pressed. It stays while the text does, so that a second try asks nothing twice
};

export const newKey = (id = newId()) => `new-${id}`;
export const allDrafts = () => rememberedNames(PREFIX).map((key) => new Draft(key));

export class Draft {
  constructor(key) {
    Object.assign(this, { key, name: PREFIX + key, conversationId: key.startsWith("new") ? null : key });
    Object.assign(this, EMPTY, recall(this.name));
  }

  // Including those that are put aside.
  get allFiles() {
    return [...(this.editing?.filesBefore ?? []), ...this.files, ...this.paused.flatMap(({ files }) => files)];
  }

  get allText() {
    return paragraphs(this.editing?.before, this.text, ...this.paused.map(({ text }) => text));
  }

  // Its start, to name it by. Empty if it has nothing that anybody would miss.
  get summary() {
    return (this.allText.trim() || this.allFiles[0]?.name || this.choices.system?.trim() || "").slice(0, 80);
  }

  // Returns whether the browser stored it.
  change(fields) {
    const { text, files, choices, editing, paused, turnId } = Object.assign(this, { turnId: null }, fields);
    const isEmpty = !text && !files.length && !editing && !paused.length && Object.keys(choices).length === 0;
    return remember(this.name, isEmpty ? null : { text, files, choices, editing, paused, turnId });
  }

  // Returns the id that it is sent with, which is made at the first try.
  ensureTurnId() {
    if (this.turnId === null) this.change({ turnId: newId() });
    return this.turnId;
  }

  // Its fields once no message is being edited. The edit is paused, unless it still equals its turn in `turns`.
  withoutEdit(turns) {
    const { editing, text, files, paused } = this;
    if (!editing) return { text, files, paused };
    const { id, parent, before, filesBefore = [] } = editing;
    const original = turns.get(id);
    const isSame = text === original?.text && String(idsOf(files)) === String(idsOf(original.files));
    const more = isSame || (!text.trim() && !files.length) ? [] : [{ id, parent, text, files }];
    return { text: before, files: filesBefore, paused: [...paused, ...more], editing: null };
  }

  drop(fileId) {
    if (!idsOf(this.allFiles).includes(fileId)) return;
    const without = (files) => files?.filter(({ id }) => id !== fileId);
    const editing = this.editing && { ...this.editing, filesBefore: without(this.editing.filesBefore) };
    const paused = this.paused.map((edit) => ({ ...edit, files: without(edit.files) }));
    this.change({ files: without(this.files), editing, paused });
  }

  // The server has this message. Whatever was added while it was on its way stays.
  sent({ text, files: ids, settings }) {
    const files = [...(this.editing?.filesBefore ?? []), ...this.files.filter(({ id }) => !ids.includes(id))];
    const typedSince = this.text.startsWith(text) ? this.text.slice(text.length) : this.text;
    this.change({ text: paragraphs(this.editing?.before, typedSince), files, editing: null });
    this.settle(settings);
  }

  // These are now the conversation's settings.
  settle(settings) {
    const pending = Object.entries(this.choices).filter(([name, value]) => value !== settings[name]);
    this.change({ choices: Object.fromEntries(pending) });
  }

  moveTo(key) {
    const other = new Draft(key);
    const files = [...new Map([...other.files, ...this.allFiles].map((file) => [file.id, file])).values()];
    other.change({ text: paragraphs(other.text, this.allText), files, choices: { ...other.choices, ...this.choices } });
    this.discard();
  }

  discard() {
    this.change(EMPTY);
  }
}

export const idsOf = (files) => files.map(({ id }) => id);
const paragraphs = (...texts) => texts.filter(Boolean).join("\n\n");
