// Starts the page. Each part listens to its own elements, changes `state` or asks the server, and calls `redraw`, at
// which all parts draw themselves from `state`. What works anywhere on the page is here.

import { pressTurnButton } from "./actions.js";
import { drawComposer } from "./composer.js";
import { byId, chordOf, isComposing, isInDialog, offerBox, onClick } from "./dom.js";
import { drawLock } from "./lock.js";
import { drawMenu } from "./menu.js";
import { drawSettings } from "./settings.js";
import { drawSidebar, focusSearch } from "./sidebar.js";
import { followAddress, redraw, refresh, reloadDraft, showProblem, state } from "./state.js";
import { drawModel, drawNews } from "./status.js";
import { onChangeElsewhere } from "./storage.js";
import { drawThread, goToTurn } from "./thread.js";
import { drawTray } from "./tray.js";

const box = byId("message");
const KEYS = { "Mod+k": focusSearch, "Mod+Shift+o": () => byId("new").click(), escape: () => box.focus() };

// The thread comes late, since it measures the room that the others have left it.
const PARTS = [drawLock, drawModel, drawComposer, drawTray, drawSettings, drawSidebar, drawMenu, drawThread, drawNews];
for (const draw of PARTS) addEventListener("redraw", draw);
for (const name of ["visibilitychange", "focus", "online"]) addEventListener(name, refresh);
addEventListener("popstate", () => followAddress());
onChangeElsewhere((name) => (name === state.draft.name ? reloadDraft() : redraw()));

onClick("turns", pressTurnButton);
onClick("skip", () => box.focus());
onClick("dismiss", () => {
  showProblem(null);
  offerBox();
});
addEventListener("click", ({ target }) => target.matches("[data-close]") && target.closest("dialog").close());

addEventListener("keydown", (event) => {
  if (event.defaultPrevented || isComposing(event) || isInDialog()) return;
  const { key = "", target } = event; // a password manager's event has no key
  const chord = chordOf(event);
  const goesUp = chord === "arrowup" && target === box && box.selectionEnd === 0 && !event.repeat;
  const action = goesUp ? () => goToTurn(byId("turns").lastElementChild) : KEYS[chord];
  if (action) {
    event.preventDefault();
    action();
  } else if (/^\S$/u.test(key) && !chord.startsWith("Mod") && !target.matches("input, textarea, select")) {
    box.focus(); // which then gets the character
  }
});

// The first click of a double one often moves another button under the pointer.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button:not([data-repeats])")) return;
  event.preventDefault();
  event.stopPropagation();
}
addEventListener("click", ignoreSecondClick, { capture: true });

followAddress();
