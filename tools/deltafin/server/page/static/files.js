// Pictures and documents: their upload, one at a time, and how they look. Until one is stored, only this tab has it.

import { REFETCH_MS, request, RESEND_MS, sleep } from "./api.js";
import { fromTemplate, setText } from "./dom.js";
import { redraw } from "./state.js";

const READING_MS = 120_000; // what the server may take for a long document
const SLOWEST_BYTES_PER_MS = 50;
const SHARPNESS = 2; // a canvas's pixels along one of CSS

const uploading = new Set(); // the files' ids
let lastUpload = Promise.resolve();

export const isUploading = (id) => uploading.has(id);
addEventListener("beforeunload", (event) => uploading.size && event.preventDefault());

// It tries again while the server is away. `onRefused` takes a sentence.
export function upload({ id, name }, file, onRefused) {
  uploading.add(id);
  lastUpload = lastUpload.then(async () => {
    while (uploading.has(id)) {
      try {
        const body = { id, name, file: await base64(name, file) };
        await request("POST", "files", { body, extraMs: READING_MS + file.size / SLOWEST_BYTES_PER_MS });
        if (!uploading.delete(id)) discardFile(id); // it was removed on its way
      } catch (error) {
        if (error.isPassing) await sleep(RESEND_MS);
        else if (uploading.delete(id)) onRefused(error.message);
      }
    }
    redraw();
  });
}

// The server keeps a file that a message has, and in time deletes one that this request did not reach.
export function discardFile(id) {
  if (!uploading.delete(id)) request("DELETE", `files/${id}`).catch(() => {});
}

function base64(name, file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split("base64,")[1] ?? "");
    reader.onerror = () => reject(new Error(`${name} cannot be read; add a file, and not a folder.`));
    reader.readAsDataURL(file);
  });
}

// A copy of a template that has a canvas for a picture, a card for a document, or both.
export function fileElement(template, name) {
  const element = Object.assign(fromTemplate(template), { title: name });
  element.querySelector("canvas")?.setAttribute("aria-label", name);
  for (const label of element.querySelectorAll(".name")) setText(label, name);
  return element;
}

// An <img> could not send the key, and the policy allows it no other source than the server. So a preview is fetched
// when it comes near the view, and painted on a canvas, whose `data-state` then becomes "shown".
const paintNearby = (entries) => entries.forEach(({ target, isIntersecting }) => isIntersecting && paint(target));
const watcher = new IntersectionObserver(paintNearby, { scrollMargin: "400px" });

export function showPreview(canvas, id) {
  canvas.dataset.id = id;
  watcher.observe(canvas);
}

// The watcher would otherwise hold on to a canvas that was never seen.
export function forgetPreviews(element) {
  for (const canvas of element.querySelectorAll("canvas")) watcher.unobserve(canvas);
}

async function paint(canvas) {
  watcher.unobserve(canvas);
  try {
    const bitmap = await createImageBitmap(await request("GET", `files/${canvas.dataset.id}`, { form: "blob" }));
    const cover = Math.max(canvas.clientWidth / bitmap.width, canvas.clientHeight / bitmap.height);
    const scale = Math.min(1, cover * SHARPNESS || 1); // a phone's browser has little memory for canvases
    Object.assign(canvas, { width: Math.ceil(bitmap.width * scale), height: Math.ceil(bitmap.height * scale) });
    const context = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
    context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
    bitmap.close();
    canvas.dataset.state = "shown";
  } catch {
    setTimeout(() => canvas.isConnected && watcher.observe(canvas), REFETCH_MS);
  }
}
