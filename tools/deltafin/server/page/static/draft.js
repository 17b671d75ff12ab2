// What has been typed or chosen in one conversation and not yet sent. It survives a reload, and tabs share it.

import { newId } from "./api.js";
import { recall, remember } from "./storage.js";

export class Draft {
  text = "";
  choices = {}; // those of `system`, `effort` and `temperature` that were changed since the last turn
  editing = null; // {id, parent} of the turn that this would be a version of, and the text `before` in the box
  turnId = null; // once Send was pressed. It stays while the text does, so that a second try asks nothing twice

  constructor(conversationId) {
    this.conversationId = conversationId;
    this.name = `draft.${conversationId ?? "new"}`;
    const { text = "", choices = {}, editing = null, turnId = null } = recall(this.name) ?? {};
    Object.assign(this, { text, choices, editing, turnId });
  }

  // Returns whether the browser stored it.
  change(fields) {
    const { text, choices, editing, turnId } = Object.assign(this, { turnId: null }, fields);
    const isEmpty = !text && !editing && Object.keys(choices).length === 0;
    return remember(this.name, isEmpty ? null : { text, choices, editing, turnId });
  }

  seal() {
    if (this.turnId === null) this.change({ turnId: newId() });
    return this.turnId;
  }

  // The server has this text. Whatever was typed while it was on its way stays.
  sent(text) {
    const typedSince = this.text.startsWith(text) ? this.text.slice(text.length) : this.text;
    this.change({ text: (this.editing?.before ?? "") + typedSince, choices: {}, editing: null });
  }

  moveTo(conversationId) {
    const other = new Draft(conversationId);
    if (this.text) other.change({ text: [other.text, this.text].filter(Boolean).join("\n\n") });
    this.discard();
  }

  discard() {
    this.change({ text: "", choices: {}, editing: null });
  }
}
