// The modal dialogs.

import { byId, setText, show } from "./dom.js";
import { recall, remember } from "./storage.js";

export function setUpDialogs(onKey) {
  for (const button of document.querySelectorAll("[data-close]")) {
    button.addEventListener("click", () => button.closest("dialog").close());
  }
  byId("key-dialog").addEventListener("cancel", (event) => event.preventDefault());
  byId("key-dialog").addEventListener("submit", (event) => {
    event.preventDefault(); // it closes once the server has taken the key
    remember("key", byId("key").value.trim());
    setText(byId("key-wrong"), "");
    onKey();
  });
  byId("forget-key").addEventListener("click", () => {
    remember("key", null);
    location.reload();
  });
}

// Resolves to whether it was confirmed.
export function ask(id) {
  const dialog = byId(id);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true }),
  );
}

export function showLock(isLocked) {
  const dialog = byId("key-dialog");
  if (isLocked && !dialog.open) dialog.showModal();
  if (!isLocked && dialog.open) {
    dialog.close();
    byId("key").value = "";
  }
  setText(byId("key-wrong"), isLocked && recall("key") ? "The server did not accept that key." : "");
  show(byId("forget-key"), recall("key"));
}
