// Joins the parts. The address's fragment is the open conversation's id, and each part draws itself from `sync`.

import { call, newId } from "./api.js";
import { askToNotify, Attention } from "./attention.js";
import { copy } from "./clipboard.js";
import { Composer } from "./composer.js";
import { setUpDialogs, showLock, takeToken } from "./dialogs.js";
import { byId, setText, setUsable, show } from "./dom.js";
import { Draft, idsOf, isNew, newKey } from "./draft.js";
import { setUpKeys } from "./keys.js";
import { Menu } from "./menu.js";
import { showModel } from "./model.js";
import { Sidebar } from "./sidebar.js";
import { Sync } from "./sync.js";
import { Thread } from "./thread.js";

const READING_MS = 3000;
let problemPassesAt = Infinity; // if the problem is only that the server is away, it goes once that is back

const sync = new Sync(draw, rescueDrafts, () => sidebar.foundIds);
const sidebar = new Sidebar({ onOpen: go, onFound: showMatch, onMore: () => sync.listMore() });
const attention = new Attention();
const menu = new Menu(attempt, (id) => {
  for (const draft of [new Draft(id), new Draft(newKey(id))]) {
    composer.attachments.discard(idsOf(draft.allFiles));
    draft.discard();
  }
  go("");
});
const composer = new Composer(sync, {
  onChange: draw,
  onProblem: showProblem,
  onStop: () => attempt(() => call("POST", `turns/${sync.lastTurn.id}/stop`, {})),
  async onSent(conversationId, key) {
    if (isNew(key)) new Draft(key).moveTo(conversationId);
    if (isNew(key) && key === composer.draft.key) return go(conversationId);
    await sync.refresh();
    if (key === sync.openId) thread.scrollToEnd();
  },
});
const thread = new Thread({
  "copy-question": (turn, button) => copy(turn.text, button),
  "copy-answer": (turn, button) => copy(turn.content, button),
  "copy-code": (turn, button) => copy(button.closest(".code").querySelector("pre").textContent, button),
  raw: (turn, button, view) => view.toggleRaw(),
  edit: (turn) => composer.edit(turn),
  regenerate({ parent, text, files }, button) {
    const [conversation, settings] = [sync.openId, composer.settings];
    askAgain(button, async () => {
      await call("POST", "turns", { id: newId(), conversation, parent, text, files: idsOf(files), settings });
      new Draft(conversation).settle(settings);
    });
  },
  resume: (turn, button) => askAgain(button, () => call("POST", `turns/${turn.id}/continue`, {})),
  earlier: (turn, button) => showVersion(turn.versions.earlier, button),
  later: (turn, button) => showVersion(turn.versions.later, button),
  notify: () => askToNotify().then(draw),
});

function draw() {
  if (sync.isLocked || (!sync.failure && sync.model?.ready && Date.now() > problemPassesAt)) showProblem(null);
  showLock(sync);
  showModel(sync, (question, files) => {
    composer.attachments.add(files);
    composer.change({ text: question });
    composer.send();
    composer.focus();
  });
  composer.update();
  sidebar.update(sync, composer.draft.key);
  menu.update(sync);
  thread.update(sync, composer.draft.editing?.id);
  attention.update(sync);
}

function showProblem(sentence, isPassing = false) {
  problemPassesAt = isPassing ? Date.now() + READING_MS : Infinity;
  setText(byId("problem-text"), sentence ?? "");
  show(byId("problem"), sentence);
}

async function attempt(change) {
  showProblem(null);
  try {
    await change();
  } catch (error) {
    showProblem(error.message, error.isPassing);
  }
  await sync.refresh();
}

async function askAgain(button, change) {
  setUsable(button, false);
  await attempt(change);
  setUsable(button, true);
  composer.open();
  if (!byId("problem").hidden) return;
  thread.scrollToEnd();
  composer.focus();
}

function showTurn(turnId) {
  sync.wantedTurn = turnId;
  attempt(() => call("POST", `turns/${turnId}/show`, {}));
}

function showVersion(turnId, arrow) {
  thread.awaitVersion(turnId, arrow);
  showTurn(turnId);
}

function showMatch({ conversation, turn, part, snippet }) {
  go(conversation, true);
  if (part === "title") return;
  thread.awaitMatch(turn, part, snippet[1].split(/\*\*|`/)[0]); // bold text and code are elements of their own
  showTurn(turn);
  sync.refresh(); // in place of the one that asks for the conversation's end
}

// These conversations have been deleted. What was being written in each becomes a new one.
function rescueDrafts(ids) {
  const hadText = ids.some((id) => new Draft(id).summary);
  for (const id of ids) new Draft(id).moveTo(newKey(id));
  if (ids.includes(sync.openId)) {
    history.replaceState(newKey(sync.openId), "", "#");
    follow();
    showProblem("That conversation is no longer on the server.");
  } else if (hadText) {
    showProblem("A conversation is no longer on the server. What you had typed in it is now a draft in the list.");
  }
}

function go(key, keepsFocus = false) {
  if (key !== sync.openId) history.pushState(null, "", `#${key}`);
  return follow(keepsFocus);
}

// A new conversation's key is in the tab's history and not in its address, which a bookmark would give to every tab.
function follow(keepsFocus = false) {
  takeToken();
  const key = location.hash.slice(1) || history.state || newKey();
  if (isNew(key)) history.replaceState(key, "", "#");
  showProblem(null);
  thread.reset();
  const opened = sync.open(isNew(key) ? null : key);
  composer.open(key);
  if (!keepsFocus) composer.focus();
  return opened;
}

setUpDialogs(() => sync.refresh());
setUpKeys({
  onSearch: () => sidebar.focusSearch(),
  onNew: () => byId("new").click(),
  onLastTurn: () => thread.focusLast(),
});
byId("dismiss").addEventListener("click", () => {
  showProblem(null);
  composer.focus();
});
addEventListener("popstate", () => follow());
follow();
