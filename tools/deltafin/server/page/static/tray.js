// The pictures and documents in the message box, and the three ways to put one there: choosing, pasting and dropping.

import { newId, REFETCH_MS, request } from "./api.js";
import { changeDraft } from "./composer.js";
import { announce, byId, isInDialog, offerBox, onClick, setText, show, showList } from "./dom.js";
import { allDrafts } from "./draft.js";
import { fileElement, forgetPreviews, isUploading, showPreview, upload } from "./files.js";
import { reloadDraft, showProblem, state } from "./state.js";
import { documentFacts, tooLarge } from "./words.js";

const [tray, chooser] = ["tray", "chooser"].map(byId);
const refusals = new Set(); // the sentences about the files that were last added

export function drawTray() {
  showList(tray, state.draft.files, makeTile).forEach(forgetPreviews);
  show(tray, state.draft.files.length);
  for (const tile of tray.querySelectorAll(".adding")) if (!isUploading(tile.item.id)) describe(tile);
}

export function addFiles(files) {
  refusals.clear();
  showProblem(null);
  for (const file of files) {
    const [entry, mostBytes] = [{ id: newId(), name: file.name || "The file" }, state.model?.most_file_bytes];
    if (mostBytes && file.size > mostBytes) refuse(tooLarge(entry.name, mostBytes));
    else add(entry, file);
  }
  offerBox();
}

function add(entry, file) {
  upload(entry, file, (sentence) => {
    for (const draft of allDrafts()) draft.drop(entry.id); // the user may have left, or the draft moved
    reloadDraft();
    refuse(sentence);
  });
  changeDraft({ files: [...state.draft.files, entry] });
  announce(`Added ${entry.name}`);
}

function refuse(sentence) {
  refusals.add(sentence);
  showProblem([...refusals].join(" "));
}

function makeTile({ id, name }) {
  const tile = fileElement("tile", name);
  setText(tile.querySelector("button span"), `Remove ${name}`);
  tile.querySelector("button").addEventListener("click", () => {
    const neighbour = tile.nextElementSibling ?? tile.previousElementSibling;
    (neighbour?.querySelector("button") ?? byId("attach")).focus();
    changeDraft({ files: state.draft.files.filter((file) => file.id !== id) });
    announce(`Removed ${name}`);
  });
  return tile;
}

// Only the server can tell a picture from a document, and it needs the model for a document's tokens.
async function describe(tile) {
  const [canvas, facts] = [tile.querySelector("canvas"), tile.querySelector(".facts")];
  tile.classList.remove("adding");
  try {
    const file = await request("GET", `files/${tile.item.id}/about`);
    if (file.document) return setText(facts, documentFacts(file));
    show(tile.querySelector(".document"), false);
    show(canvas, true);
    showPreview(canvas, tile.item.id);
  } catch (error) {
    setText(facts, { 400: "Cannot be sent", 404: "Missing" }[error.status] ?? "Not counted yet");
    if (error.status !== 400) setTimeout(() => tile.isConnected && describe(tile), REFETCH_MS);
  }
}

onClick("attach", () => chooser.click());
chooser.addEventListener("change", () => {
  addFiles([...chooser.files]);
  chooser.value = ""; // so that the same file can be chosen again
});

addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  const isRichText = types.includes("text/plain") && types.includes("text/html"); // Office adds a picture of the text
  if (isInDialog() || !files.length || isRichText) return;
  event.preventDefault();
  addFiles([...files]);
});

// A file that is dropped anywhere is taken, since the browser would otherwise leave the page to show it.
let depth = 0; // each element under the pointer is entered before the one before it is left
for (const name of ["dragenter", "dragleave", "dragover", "drop"]) {
  addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (name === "dragover") event.dataTransfer.dropEffect = isInDialog() ? "none" : "copy";
    if (name === "dragenter") depth++;
    if (name === "dragleave") depth = Math.max(0, depth - 1);
    if (name === "drop") depth = 0;
    if (name === "drop" && !isInDialog()) addFiles([...event.dataTransfer.files]);
    show(byId("drop"), depth > 0 && !isInDialog());
  });
}
