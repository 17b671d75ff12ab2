// The modal dialogs.

import { byId, setText, show } from "./dom.js";
import { Draft, draftKeys } from "./draft.js";
import { forgetEverything, onChangeElsewhere, recall, remember } from "./storage.js";

let wanted = "key"; // or "token", on a server that has no key

// The address that the server prints has the token as its fragment. It leaves the address bar and the tab's history.
export function takeToken() {
  const token = location.hash.match(/^#token=(\w+)$/)?.[1];
  if (!token) return;
  remember("token", token);
  history.replaceState(null, "", "#");
}

export function setUpDialogs(onKey) {
  for (const button of document.querySelectorAll("[data-close]")) {
    button.addEventListener("click", () => button.closest("dialog").close());
  }
  byId("key-dialog").addEventListener("cancel", (event) => event.preventDefault());
  byId("key-dialog").addEventListener("submit", (event) => {
    event.preventDefault(); // it closes once the server has taken the key
    remember(wanted, byId("key").value.trim().replace(/^http.*#token=/, ""));
    setText(byId("key-wrong"), "");
    onKey();
  });
  byId("forget-key").addEventListener("click", async () => {
    if (draftKeys().some((key) => new Draft(key).summary) && !(await ask("forget-dialog"))) return;
    forgetEverything();
    location.reload();
  });
  onChangeElsewhere((name) => {
    if (!["key", "token"].includes(name)) return;
    if (recall(name)) onKey();
    else location.reload(); // which clears this tab too, even if the server is away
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

export function showLock({ isLocked, failure }) {
  const dialog = byId("key-dialog");
  if (failure?.status === 401) wanted = failure.code === "invalid_token" ? "token" : "key";
  setText(byId("key-title"), wanted === "key" ? "This server needs its API key" : "This page needs the server's token");
  setText(byId("key-label"), wanted === "key" ? "API key" : "Token");
  for (const name of ["key", "token"]) show(byId(`about-${name}`), name === wanted);
  if (isLocked && !dialog.open) {
    for (const each of document.querySelectorAll("dialog")) {
      each.close();
      each.querySelector("form").reset();
    }
    setText(byId("delete-text"), "");
    dialog.showModal();
  }
  if (!isLocked && dialog.open) {
    dialog.close();
    byId("key").value = "";
  }
  setText(byId("key-wrong"), isLocked && recall(wanted) ? `The server did not accept that ${wanted}.` : "");
  setText(byId("forget-key"), `Forget the ${recall("key") ? "key" : "token"} on this device`);
  show(byId("forget-key"), recall("key") || recall("token"));
}
