// The open conversation's title, and its menu: rename, export and delete.

import { post, request } from "./api.js";
import { ask, byId, onClick, setText, show, stepAmong } from "./dom.js";
import { Draft, idsOf, newKey } from "./draft.js";
import { discardFile } from "./files.js";
import { attempt, go, state } from "./state.js";

const EXPORT_MS = 600_000; // it may hold many photos
const [holder, menu] = ["menu-holder", "menu"].map(byId);

export function drawMenu() {
  const { thread, openId, conversations, isLocked } = state;
  const listed = conversations.find(({ id }) => id === openId);
  setText(byId("title"), openId === null ? "New conversation" : (listed?.title ?? (isLocked ? "" : "Opening…")));
  show(holder, thread);
}

function setOpen(open) {
  show(menu, open);
  byId("open-menu").setAttribute("aria-expanded", String(open));
}

function close() {
  setOpen(false);
  byId("open-menu").focus();
}

async function rename({ id, title }) {
  const field = byId("new-title");
  if (field.dataset.unsavedFor !== id || !field.value) field.value = title;
  const confirmed = ask("rename");
  field.select();
  const isConfirmed = await confirmed;
  field.dataset.unsavedFor = field.value === title ? "" : id; // so that Escape or a lost connection loses no title
  if (!isConfirmed) return;
  await post(`conversations/${id}/title`, { title: field.value });
  field.dataset.unsavedFor = "";
}

async function remove({ id, title }) {
  const unsent = new Draft(id).summary ? " So will what you have typed in it and not sent." : "";
  const sentence = `“${title}” and all its answers will be deleted from the server, for every device.`;
  setText(byId("delete-text"), sentence + unsent);
  if (!(await ask("delete"))) return;
  await request("DELETE", `conversations/${id}`);
  // A tab may have rescued the draft already, as that of a new conversation.
  for (const draft of [new Draft(id), new Draft(newKey(id))]) {
    idsOf(draft.allFiles).forEach(discardFile);
    draft.discard();
  }
  go("");
}

// A plain link could not carry the key.
async function download({ id, title }, suffix) {
  const file = await request("GET", `conversations/${id}/export.${suffix}`, { form: "blob", extraMs: EXPORT_MS });
  const name = title.replace(/[^\p{L}\p{N}]+/gu, " ").trim() || "conversation";
  const href = URL.createObjectURL(file);
  Object.assign(document.createElement("a"), { href, download: `${name.slice(0, 60)}.${suffix}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

onClick("open-menu", () => setOpen(menu.hidden));
menu.addEventListener("click", ({ target }) => target !== menu && close(), { capture: true });
onClick("rename", () => attempt(() => rename(state.thread)));
onClick("delete", () => attempt(() => remove(state.thread)));
for (const suffix of ["md", "json"]) onClick(`export-${suffix}`, () => attempt(() => download(state.thread, suffix)));
holder.addEventListener("keydown", (event) => {
  if (menu.hidden) return;
  stepAmong([...menu.children], event.target, event)?.focus();
  if (event.key !== "Escape") return;
  event.preventDefault();
  close();
});
for (const name of ["pointerdown", "focusin"]) {
  addEventListener(name, ({ target }) => holder.contains(target) || setOpen(false));
}
