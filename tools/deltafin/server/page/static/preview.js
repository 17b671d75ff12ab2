// A picture on screen. An <img> could not send the key, and the policy allows it no other source than the server. So
// the preview is fetched when it comes near the view, and painted on a canvas.

import { fetchFile } from "./api.js";

const RETRY_MS = 3000;
const SHARPNESS = 2; // a canvas's pixels along one of CSS

const watcher = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) if (isIntersecting) paint(target);
  },
  { scrollMargin: "400px" },
);

// The canvas's `data-state` becomes "shown".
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
    const bitmap = await createImageBitmap(await fetchFile(`files/${canvas.dataset.id}`));
    const cover = Math.max(canvas.clientWidth / bitmap.width, canvas.clientHeight / bitmap.height);
    const scale = Math.min(1, cover * SHARPNESS || 1); // a phone's browser has little memory for canvases
    Object.assign(canvas, { width: Math.ceil(bitmap.width * scale), height: Math.ceil(bitmap.height * scale) });
    const context = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
    context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
    bitmap.close();
    canvas.dataset.state = "shown";
  } catch {
    setTimeout(() => canvas.isConnected && watcher.observe(canvas), RETRY_MS);
  }
}
