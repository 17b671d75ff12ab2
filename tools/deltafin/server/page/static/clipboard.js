// Copying. Over plain HTTP from another machine there is no `navigator.clipboard`, so the older command stands in.

import { announce } from "./dom.js";

const CONFIRMATION_MS = 1500;

export async function copy(text, button) {
  const label = button.querySelector("span");
  label.textContent = (await write(text)) ? "Copied" : "The browser refused";
  announce(label.textContent);
  setTimeout(() => (label.textContent = "Copy"), CONFIRMATION_MS);
}

async function write(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return writeBySelecting(text);
  }
}

// The command needs a selection, but the text itself is handed over in the event: a field would change its blanks.
function writeBySelecting(text) {
  const focused = document.activeElement;
  const field = Object.assign(document.createElement("textarea"), { value: text, readOnly: true, className: "unseen" });
  field.addEventListener("copy", (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  });
  document.body.append(field);
  field.select();
  field.setSelectionRange(0, text.length);
  const copied = document.execCommand("copy");
  field.remove();
  focused?.focus({ preventScroll: true });
  return copied;
}
