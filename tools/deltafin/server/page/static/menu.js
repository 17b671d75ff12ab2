// The open conversation's title, and its menu: rename, export and delete.

import { call, fetchFile } from "./api.js";
import { ask } from "./dialogs.js";
import { byId, setText, show } from "./dom.js";
import { Draft } from "./draft.js";
import { stepAmong } from "./keys.js";

const EXPORT_MS = 600_000; // it may hold many photos

export class Menu {
  #thread = null;

  // `attempt` runs a change and reports its failure. `onDeleted` takes the conversation's id.
  constructor(attempt, onDeleted) {
    const actions = {
      rename,
      "export-md": (thread) => download(thread, "md"),
      "export-json": (thread) => download(thread, "json"),
      delete: (thread) => remove(thread, onDeleted),
    };
    for (const [id, action] of Object.entries(actions)) {
      byId(id).addEventListener("click", () => {
        close();
        attempt(() => action(this.#thread));
      });
    }
    const holder = byId("menu-holder");
    byId("open-menu").addEventListener("click", () => setOpen(byId("menu").hidden));
    holder.addEventListener("keydown", (event) => {
      if (byId("menu").hidden) return;
      stepAmong([...byId("menu").children], event.target, event)?.focus();
      if (event.key !== "Escape") return;
      event.preventDefault();
      close();
    });
    for (const name of ["pointerdown", "focusin"]) {
      addEventListener(name, ({ target }) => holder.contains(target) || setOpen(false));
    }
  }

  update({ thread, openId, conversations, isLocked }) {
    this.#thread = thread;
    const listed = conversations.find(({ id }) => id === openId);
    setText(byId("title"), openId === null ? "New conversation" : (listed?.title ?? (isLocked ? "" : "Opening…")));
    show(byId("menu-holder"), thread);
  }
}

function setOpen(open) {
  show(byId("menu"), open);
  byId("open-menu").setAttribute("aria-expanded", String(open));
}

function close() {
  setOpen(false);
  byId("open-menu").focus();
}

async function rename({ id, title }) {
  const field = byId("new-title");
  if (field.dataset.unsavedFor !== id || !field.value) field.value = title;
  const confirmed = ask("rename-dialog");
  field.select();
  const isConfirmed = await confirmed;
  field.dataset.unsavedFor = field.value === title ? "" : id; // so that Escape or a lost connection loses no title
  if (!isConfirmed) return;
  await call("POST", `conversations/${id}/title`, { title: field.value });
  field.dataset.unsavedFor = "";
}

async function remove({ id, title }, onDeleted) {
  const draft = new Draft(id).summary ? " So will what you have typed in it and not sent." : "";
  const sentence = `“${title}” and all its answers will be deleted from the server, for every device.`;
  setText(byId("delete-text"), sentence + draft);
  if (!(await ask("delete-dialog"))) return;
  await call("DELETE", `conversations/${id}`);
  onDeleted(id);
}

// A plain link could not carry the key.
async function download({ id, title }, suffix) {
  const file = await fetchFile(`conversations/${id}/export.${suffix}`, EXPORT_MS);
  const name =
    title
      .replace(/[^\p{L}\p{N}]+/gu, " ")
      .trim()
      .slice(0, 60) || "conversation";
  const href = URL.createObjectURL(file);
  Object.assign(document.createElement("a"), { href, download: `${name}.${suffix}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
