// What the buttons of a turn do.

import { newId, post } from "./api.js";
import { edit } from "./composer.js";
import { announce, byId, isUsable, offerBox, setUsable, show, showText } from "./dom.js";
import { Draft, idsOf } from "./draft.js";
import { attempt, redraw, reloadDraft, state } from "./state.js";
import { scrollToEnd, showVersion } from "./thread.js";

const CONFIRMATION_MS = 1500;

// By the button's `data-action`.
const ACTIONS = {
  "copy-question": (turn, button) => copy(turn.text, button),
  "copy-answer": (turn, button) => copy(turn.content, button),
  "copy-code": (turn, button) => copy(button.closest(".code").querySelector("pre").textContent, button),
  raw: toggleRaw,
  edit,
  regenerate: (turn, button) => askAgain(button, () => regenerate(turn)),
  resume: (turn, button) => askAgain(button, () => post(`turns/${turn.id}/continue`)),
  earlier: (turn, button) => showVersion(turn.versions.earlier, button),
  later: (turn, button) => showVersion(turn.versions.later, button),
  notify: () => Notification.requestPermission().then(redraw),
};

export function pressTurnButton({ target }) {
  const button = target.closest("[data-action]");
  if (button && isUsable(button)) ACTIONS[button.dataset.action](button.closest(".turn").item, button);
}

async function regenerate({ parent, text, files }) {
  const { openId, settings } = state;
  await post("turns", { id: newId(), conversation: openId, parent, text, files: idsOf(files), settings });
  new Draft(openId).settle(settings);
}

async function askAgain(button, change) {
  setUsable(button, false);
  await attempt(change);
  setUsable(button, true);
  reloadDraft();
  if (!byId("problem").hidden) return;
  scrollToEnd();
  offerBox();
}

// Switches between the answer as the model wrote it, and as it is rendered.
function toggleRaw(turn, button) {
  const [prose, raw] = button.closest(".turn").querySelectorAll(".prose, .raw");
  const isRaw = raw.hidden;
  showText(raw, isRaw ? turn.content : "");
  show(prose, !isRaw);
  button.setAttribute("aria-pressed", String(isRaw));
  button.scrollIntoView({ block: "nearest" });
}

async function copy(text, button) {
  const label = button.querySelector("span");
  try {
    await navigator.clipboard.writeText(text);
    label.textContent = "Copied";
  } catch {
    label.textContent = copyBySelecting(text) ? "Copied" : "The browser refused";
  }
  announce(label.textContent);
  setTimeout(() => (label.textContent = "Copy"), CONFIRMATION_MS);
}

// Over plain HTTP from another machine there is no `navigator.clipboard`, so the older command stands in. It needs a
// selection, but the text itself is handed over in the event: a field would change its blanks.
function copyBySelecting(text) {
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
