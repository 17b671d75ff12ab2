// The pictures and documents in the message box, and the three ways to put one there: choosing, pasting and dropping.

import { call } from "./api.js";
import { announce, arrange, byId, fromTemplate, isInDialog, setText, show } from "./dom.js";
import { forgetPreviews, showPreview } from "./preview.js";
import { documentFacts } from "./words.js";

const RETRY_MS = 3000;

export class Tray {
  #tiles = new Map();
  #onRemove;

  // `onFiles` takes a list of files, and `onRemove` a file's id.
  constructor(onFiles, onRemove) {
    this.#onRemove = onRemove;
    const chooser = byId("chooser");
    byId("attach").addEventListener("click", () => chooser.click());
    chooser.addEventListener("change", () => {
      onFiles([...chooser.files]);
      chooser.value = ""; // so that the same file can be chosen again
    });
    addEventListener("paste", (event) => {
      if (isInDialog() || !event.clipboardData.files.length || isRichText(event.clipboardData)) return;
      event.preventDefault();
      onFiles([...event.clipboardData.files]);
    });
    watchDrops(onFiles);
  }

  update(files, uploads) {
    const before = this.#tiles;
    this.#tiles = new Map(files.map((each) => [each.id, before.get(each.id) ?? this.#tile(each)]));
    for (const [id, tile] of before) if (!this.#tiles.has(id)) forgetPreviews(tile);
    arrange(byId("tray"), [...this.#tiles.values()]);
    show(byId("tray"), files.length);
    for (const [id, tile] of this.#tiles) {
      if (uploads.has(id) || !tile.classList.contains("adding")) continue;
      tile.classList.remove("adding");
      describe(tile, id);
    }
  }

  #tile({ id, name }) {
    const tile = fromTemplate("tile-template");
    tile.title = name;
    tile.querySelector("canvas").setAttribute("aria-label", name);
    setText(tile.querySelector(".name"), name);
    setText(tile.querySelector("button span"), `Remove ${name}`);
    tile.querySelector("button").addEventListener("click", () => {
      const neighbour = tile.nextElementSibling ?? tile.previousElementSibling;
      (neighbour?.querySelector("button") ?? byId("attach")).focus();
      this.#onRemove(id);
      announce(`Removed ${name}`);
    });
    return tile;
  }
}

// Only the server can tell a picture from a document, and it needs the model for a document's tokens.
async function describe(tile, id) {
  const [canvas, facts] = [tile.querySelector("canvas"), tile.querySelector(".facts")];
  try {
    const file = await call("GET", `files/${id}/about`);
    if (file.document) return setText(facts, documentFacts(file));
    show(tile.querySelector(".document"), false);
    show(canvas, true);
    showPreview(canvas, id);
  } catch (error) {
    setText(facts, { 400: "Cannot be sent", 404: "Missing" }[error.status] ?? "Not counted yet");
    if (error.status !== 400) setTimeout(() => tile.isConnected && describe(tile, id), RETRY_MS);
  }
}

// Office programs put a picture of the copied text beside that text.
const isRichText = ({ types }) => types.includes("text/plain") && types.includes("text/html");

// A file that is dropped anywhere is taken, since the browser would otherwise leave the page to show it.
function watchDrops(onFiles) {
  let depth = 0; // each element under the pointer is entered before the one before it is left
  const on = (name, handle) =>
    addEventListener(name, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      handle(event.dataTransfer);
      show(byId("drop"), depth > 0 && !isInDialog());
    });
  on("dragenter", () => depth++);
  on("dragleave", () => (depth = Math.max(0, depth - 1)));
  on("dragover", (transfer) => (transfer.dropEffect = isInDialog() ? "none" : "copy"));
  on("drop", ({ files }) => {
    depth = 0;
    if (!isInDialog()) onFiles([...files]);
  });
}
