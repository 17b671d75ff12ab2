// The list of conversations and of unsent new ones, which on a phone is a drawer. While the search field has any text,
// its results take the list's place. Tab stops once in either, and the arrow keys move within it.

import { post } from "./api.js";
import { byId, chordOf, fromTemplate, isComposing, onClick, setText, show, showList, stepAmong } from "./dom.js";
import { allDrafts } from "./draft.js";
import { go, listMore, state } from "./state.js";
import { showMatch } from "./thread.js";
import { isWorking, searchOutcome, stateName, when } from "./words.js";

const DRAWER = matchMedia("(max-width: 50rem), (max-height: 30rem)"); // as in layout.css
const TYPING_PAUSE_MS = 200;
const MORE = { id: "more" }; // the list's last item, if there are older conversations

const [sidebar, list, field] = ["sidebar", "conversations", "search"].map(byId);
const moreItem = byId("more").parentElement;
const links = () => [...sidebar.querySelectorAll("ul:not([hidden]) :is(a, button)")];
let searchDependencies = []; // as they were at the last search
let latestSearch = 0;
let timer;

export function drawSidebar() {
  const { conversations, draft, isLocked } = state;
  const unsent = isLocked ? [] : allDrafts().filter((each) => !each.conversationId && each.key !== draft.key);
  const drafts = unsent.map((each) => ({ id: each.key, title: each.summary, status: "draft" }));
  const entries = [...drafts.filter(({ title }) => title), ...conversations, ...(state.hasMore ? [MORE] : [])];
  showList(list, entries, (entry) => (entry === MORE ? moreItem : fromTemplate("conversation")), fillEntry);
  for (const each of list.children) each.firstElementChild.ariaCurrent = each.item.id === draft.key ? "page" : null;
  show(byId("no-conversations"), state.model && !isLocked && entries.length === 0);
  const hasNews = conversations.some(({ id, unread }) => unread && id !== draft.key);
  byId("open-sidebar").classList.toggle("unread", hasNews);
  chooseTabStop();

  // The search runs again when a conversation has changed or one that it found has gone, or the server is back.
  const dependencies = [conversations, !state.failure, state.foundIds.filter((id) => state.gone.includes(id)).join()];
  if (dependencies.every((each, index) => each === searchDependencies[index])) return;
  searchDependencies = dependencies;
  if (isLocked) field.value = "";
  if (isLocked || (field.value && !state.failure)) search();
}

export function focusSearch() {
  setOpen(DRAWER.matches);
  field.focus();
  field.select();
}

function fillEntry({ firstElementChild: link }, entry) {
  if (entry === MORE) return;
  const { id, title, status, unread = false, updated_at } = entry;
  Object.assign(link, { href: `#${id}`, title, className: isWorking(status) ? "working" : status });
  link.classList.toggle("unread", unread);
  setText(link.querySelector(".name"), title);
  const name = unread && status === "completed" ? "New answer" : stateName(status);
  setText(link.querySelector(".state"), updated_at ? `${name} · ${when(updated_at)}` : name);
}

async function search() {
  clearTimeout(timer);
  const [query, number] = [field.value.trim(), ++latestSearch];
  const failed = (error) => ({ results: [], problem: error.message });
  const found = query ? await post("search", { query }).catch(failed) : { results: [] };
  if (number !== latestSearch) return;
  state.foundIds = found.results.map(({ conversation }) => conversation);
  const results = found.results.map((result) => ({ id: `${result.turn} ${result.part}`, ...result }));
  showList(byId("results"), results, () => fromTemplate("result"), fillResult);
  setText(byId("search-outcome"), query && (found.problem ?? searchOutcome(found)));
  show(byId("results"), query);
  show(list, !query);
  chooseTabStop();
}

function fillResult({ firstElementChild: link }, { conversation, part, title, snippet, updated_at }) {
  Object.assign(link, { href: `#${conversation}`, title });
  setText(link.querySelector(".name"), title);
  show(link.querySelector(".name"), part !== "title"); // or the snippet would repeat it
  setText(link.querySelector(".state"), when(updated_at));
  const [before, ...rest] = snippet; // little of what comes before, so that the match is within the two lines
  const pieces = [before.replace(/^.+(.{16})$/su, "…$1"), ...rest];
  link.querySelectorAll(".snippet > *").forEach((element, index) => setText(element, pieces[index]));
}

function chooseTabStop() {
  const all = links();
  const stop = all.find((link) => link === document.activeElement) ?? all.find((link) => link.ariaCurrent) ?? all[0];
  for (const link of all) if (link.tabIndex !== (link === stop ? 0 : -1)) link.tabIndex = link === stop ? 0 : -1;
  return stop;
}

function setOpen(open) {
  if (open === sidebar.classList.contains("open")) return;
  sidebar.classList.toggle("open", open);
  byId("open-sidebar").setAttribute("aria-expanded", String(open));
  byId("main").inert = byId("skip").inert = open;
  show(byId("scrim"), open);
  if (!open) byId("open-sidebar").focus();
  else if (document.activeElement !== field) byId("close-sidebar").focus();
}

onClick("open-sidebar", () => setOpen(true));
for (const id of ["close-sidebar", "scrim"]) onClick(id, () => setOpen(false));
// A tablet's keyboard leaves so little height that the sidebar becomes a drawer while its field has the focus.
DRAWER.addEventListener("change", () => setOpen(DRAWER.matches && document.activeElement === field));
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.defaultPrevented || isComposing(event)) return;
  if (byId("main").inert) event.preventDefault();
  setOpen(false);
});
onClick("more", () => {
  moreItem.previousElementSibling.firstElementChild.focus();
  listMore();
});
onClick("sidebar", (event) => {
  const [link, isByKey] = [event.target.closest("a"), event.detail === 0];
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  setOpen(false);
  if (link.closest("#results")) showMatch(link.parentElement.item);
  else go(link.hash.slice(1), isByKey && link.id !== "new" && !DRAWER.matches);
});
field.addEventListener("input", () => {
  clearTimeout(timer);
  timer = setTimeout(search, field.value ? TYPING_PAUSE_MS : 0);
});
sidebar.addEventListener("focusin", chooseTabStop);
sidebar.addEventListener("keydown", async (event) => {
  const chord = chordOf(event);
  if (event.target.closest("li")) stepAmong([field, ...links()], event.target, event)?.focus();
  if (event.target !== field || isComposing(event)) return;
  if (chord === "escape" && field.value) {
    event.preventDefault();
    field.value = "";
    search();
  } else if (chord === "arrowdown" || chord === "enter") {
    event.preventDefault();
    await search(); // typing may not have paused yet
    const link = chooseTabStop();
    link?.focus();
    if (chord === "enter" && field.value) link?.click();
  }
});
