// The dialog that asks for the server's key, or for its token if it has no key, and forgetting either.

import { ask, byId, onClick, setText, show } from "./dom.js";
import { allDrafts } from "./draft.js";
import { refresh, state } from "./state.js";
import { forgetEverything, onChangeElsewhere, recall, remember } from "./storage.js";

const dialog = byId("key-dialog");
let wanted = "key"; // or "token"

export function drawLock() {
  const { isLocked, failure } = state;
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

dialog.addEventListener("cancel", (event) => event.preventDefault());
dialog.addEventListener("submit", (event) => {
  event.preventDefault(); // it closes once the server has taken the key
  remember(wanted, byId("key").value.trim().replace(/^http.*#token=/, ""));
  setText(byId("key-wrong"), "");
  refresh();
});
onClick("forget-key", async () => {
  if (allDrafts().some((draft) => draft.summary) && !(await ask("forget"))) return;
  forgetEverything();
  location.reload();
});
onChangeElsewhere((name) => {
  if (!["key", "token"].includes(name)) return;
  if (recall(name)) refresh();
  else location.reload(); // which clears this tab too, even if the server is away
});
