// The list of conversations and of unsent new ones, which on a phone is a drawer. Tab stops once in it, and the arrow
// keys move within it.

import { arrange, byId, fromTemplate, isComposing, setText, show } from "./dom.js";
import { Draft, draftKeys, isNew } from "./draft.js";
import { chordOf, stepAmong } from "./keys.js";
import { Search } from "./search.js";
import { isWorking, stateName, when } from "./words.js";

const DRAWER = matchMedia("(max-width: 50rem), (max-height: 30rem)"); // as in layout.css

export class Sidebar {
  #search = new Search(() => this.#chooseTabStop());
  #more = byId("more").parentElement;
  #items = new Map();
  #shown = [];

  // The hooks are onOpen(key, or "" for a new conversation; whether the focus stays), onFound(result) and onMore().
  constructor({ onOpen, onFound, onMore }) {
    byId("open-sidebar").addEventListener("click", () => this.#setOpen(true));
    for (const id of ["close-sidebar", "scrim"]) byId(id).addEventListener("click", () => this.#setOpen(false));
    // A tablet's keyboard leaves so little height that the sidebar becomes a drawer while its field has the focus.
    DRAWER.addEventListener("change", () => this.#setOpen(DRAWER.matches && document.activeElement === byId("search")));
    byId("more").addEventListener("click", () => {
      this.#more.previousElementSibling.firstElementChild.focus();
      onMore();
    });
    byId("sidebar").addEventListener("click", (event) => {
      const link = event.target.closest("a");
      if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      this.#setOpen(false);
      const [result, isByKey] = [this.#search.resultOf(link), event.detail === 0];
      if (result) onFound(result);
      else onOpen(link.hash.slice(1), isByKey && link.id !== "new" && !DRAWER.matches);
    });
    byId("sidebar").addEventListener("focusin", () => this.#chooseTabStop());
    byId("sidebar").addEventListener("keydown", (event) => this.#onKey(event));
    document.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || event.defaultPrevented || isComposing(event)) return;
      if (byId("main").inert) event.preventDefault();
      this.#setOpen(false);
    });
  }

  get foundIds() {
    return this.#search.foundIds;
  }

  focusSearch() {
    this.#setOpen(DRAWER.matches);
    byId("search").focus();
    byId("search").select();
  }

  update(sync, openKey) {
    const { conversations, hasMore, model, isLocked } = sync;
    const others = isLocked ? [] : draftKeys().filter((key) => isNew(key) && key !== openKey);
    const drafts = others.map((id) => ({ id, title: new Draft(id).summary, status: "draft" })).filter((d) => d.title);
    this.#search.update(sync);
    show(byId("no-conversations"), model && !isLocked && conversations.length + drafts.length === 0);
    const shown = [conversations, hasMore, openKey, JSON.stringify(drafts)];
    if (shown.every((each, index) => each === this.#shown[index])) return;
    this.#shown = shown;
    const entries = [...drafts, ...conversations];
    this.#items = new Map(entries.map(({ id }) => [id, this.#items.get(id) ?? fromTemplate("conversation-template")]));
    for (const entry of entries) fill(this.#items.get(entry.id), entry, openKey);
    arrange(byId("conversations"), [...this.#items.values(), ...(hasMore ? [this.#more] : [])]);
    this.#chooseTabStop();
    const hasNews = conversations.some(({ id, unread }) => unread && id !== openKey);
    byId("open-sidebar").classList.toggle("unread", hasNews);
  }

  get #links() {
    return [...byId("sidebar").querySelectorAll("ul:not([hidden]) :is(a, button)")];
  }

  #chooseTabStop() {
    const links = this.#links;
    const stop = links.find((link) => link === document.activeElement) ?? links.find(isCurrent) ?? links[0];
    for (const link of links) if (link.tabIndex !== (link === stop ? 0 : -1)) link.tabIndex = link === stop ? 0 : -1;
    return stop;
  }

  async #onKey(event) {
    const [field, chord] = [byId("search"), chordOf(event)];
    if (event.target !== field) {
      if (event.target.closest("li")) stepAmong([field, ...this.#links], event.target, event)?.focus();
    } else if (!isComposing(event) && ["arrowdown", "enter", field.value && "escape"].includes(chord)) {
      event.preventDefault();
      if (chord === "escape") return this.#search.clear();
      await this.#search.run(); // typing may not have paused yet
      const link = this.#chooseTabStop();
      link?.focus();
      if (chord === "enter" && field.value) link?.click();
    }
  }

  #setOpen(open) {
    if (open === byId("sidebar").classList.contains("open")) return;
    byId("sidebar").classList.toggle("open", open);
    byId("open-sidebar").setAttribute("aria-expanded", String(open));
    byId("main").inert = byId("skip").inert = open;
    show(byId("scrim"), open);
    if (!open) byId("open-sidebar").focus();
    else if (document.activeElement !== byId("search")) byId("close-sidebar").focus();
  }
}

const isCurrent = (link) => link.hasAttribute("aria-current");

function fill(item, { id, title, status, unread = false, updated_at }, openKey) {
  const link = item.firstElementChild;
  Object.assign(link, { href: `#${id}`, title });
  link.className = isWorking(status) ? "working" : status;
  link.classList.toggle("unread", unread);
  if (id === openKey) link.setAttribute("aria-current", "page");
  else link.removeAttribute("aria-current");
  setText(link.querySelector(".name"), title);
  const state = unread && status === "completed" ? "New answer" : stateName(status);
  setText(link.querySelector(".state"), updated_at ? `${state} · ${when(updated_at)}` : state);
}
