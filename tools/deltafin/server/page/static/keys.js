// The keys that work anywhere on the page, and what keeps a double click from being two actions.

import { byId, isComposing, isInDialog } from "./dom.js";

// The hooks are onSearch(), onNew() and onLastTurn().
export function setUpKeys({ onSearch, onNew, onLastTurn }) {
  const box = byId("message");
  byId("skip").addEventListener("click", () => box.focus());
  addEventListener("keydown", (event) => {
    if (event.defaultPrevented || isComposing(event) || isInDialog()) return;
    const { key = "", target } = event; // a password manager's event has no key
    const chord = chordOf(event);
    const action = { "Mod+k": onSearch, "Mod+Shift+o": onNew, escape: () => box.focus() }[chord];
    const goesUp = chord === "arrowup" && target === box && box.selectionEnd === 0 && !event.repeat;
    if (action || goesUp) {
      event.preventDefault();
      (action ?? onLastTurn)();
    } else if (/^\S$/u.test(key) && !chord.startsWith("Mod") && !target.matches("input, textarea, select")) {
      box.focus(); // which then gets the character
    }
  });
  // The first click often moves another button under the pointer.
  const ignoreSecondClick = (event) => {
    if (event.detail < 2 || !event.target.closest("button:not([data-repeats])")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener("click", ignoreSecondClick, { capture: true });
}

// Such as "Mod+Shift+o", where Mod is Cmd on a Mac and Ctrl elsewhere.
export function chordOf({ key = "", ctrlKey, metaKey, altKey, shiftKey }) {
  const [isMod, isOther] = /Mac|iP/.test(navigator.platform) ? [metaKey, ctrlKey] : [ctrlKey, metaKey];
  const held = [isMod && "Mod", isOther && "Mod2", altKey && "Alt", shiftKey && "Shift"];
  return [...held.filter(Boolean), key.toLowerCase()].join("+");
}

// The item to which an arrow, Home or End leads from `current`, if the event is one of those keys.
export function stepAmong(items, current, event) {
  const at = items.indexOf(current);
  const to = { arrowup: at - 1, arrowdown: at + 1, home: 0, end: items.length - 1 }[chordOf(event)];
  if (to === undefined) return undefined;
  event.preventDefault();
  return items[to];
}
