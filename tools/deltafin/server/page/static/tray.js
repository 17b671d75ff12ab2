// The pictures in the message box, and the three ways to put one there: choosing, pasting and dropping.

import { announce, arrange, byId, fromTemplate, setText, show } from "./dom.js";
import { forgetPreviews, showPreview } from "./preview.js";

export class Tray {
  #tiles = new Map();
  #onRemove;

  // `onFiles` takes a list of files, and `onRemove` a picture's id.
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

  update(pictures, uploads) {
    const before = this.#tiles;
    this.#tiles = new Map(pictures.map((each) => [each.id, before.get(each.id) ?? this.#tile(each)]));
    for (const [id, tile] of before) if (!this.#tiles.has(id)) forgetPreviews(tile);
    arrange(byId("tray"), [...this.#tiles.values()]);
    show(byId("tray"), pictures.length);
    for (const [id, tile] of this.#tiles) {
      const canvas = tile.querySelector("canvas");
      show(tile.querySelector(".adding"), uploads.has(id));
      if (!uploads.has(id) && !canvas.dataset.id) showPreview(canvas, id);
    }
  }

  #tile({ id, name }) {
    const tile = fromTemplate("tile-template");
    tile.title = name;
    tile.querySelector("canvas").setAttribute("aria-label", name);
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

const isInDialog = () => document.querySelector("dialog[open]") !== null;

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
