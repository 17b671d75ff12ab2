// The list of conversations, which on a phone is a drawer.

import { arrange, byId, fromTemplate, setText, show } from "./dom.js";
import { isWorking, stateName, when } from "./words.js";

export class Sidebar {
  #items = new Map();
  #shown = {};

  constructor() {
    byId("open-sidebar").addEventListener("click", () => this.#setOpen(true));
    for (const id of ["close-sidebar", "scrim"]) byId(id).addEventListener("click", () => this.#setOpen(false));
    byId("sidebar").addEventListener("click", ({ target }) => target.closest("a") && this.#setOpen(false));
    addEventListener("keydown", ({ key }) => key === "Escape" && this.#setOpen(false));
    matchMedia("(max-width: 50rem)").addEventListener("change", () => this.#setOpen(false));
  }

  update({ conversations, openId, model }) {
    show(byId("no-conversations"), model && conversations.length === 0);
    if (conversations === this.#shown.conversations && openId === this.#shown.openId) return;
    this.#shown = { conversations, openId };
    this.#items = new Map(
      conversations.map(({ id }) => [id, this.#items.get(id) ?? fromTemplate("conversation-template")]),
    );
    for (const conversation of conversations) fill(this.#items.get(conversation.id), conversation, openId);
    arrange(byId("conversations"), [...this.#items.values()]);
    byId("open-sidebar").classList.toggle(
      "unread",
      conversations.some(({ id, unread }) => unread && id !== openId),
    );
  }

  #setOpen(open) {
    if (open === byId("sidebar").classList.contains("open")) return;
    byId("sidebar").classList.toggle("open", open);
    byId("open-sidebar").setAttribute("aria-expanded", String(open));
    byId("main").inert = byId("skip").inert = open;
    show(byId("scrim"), open);
    byId(open ? "close-sidebar" : "open-sidebar").focus();
  }
}

function fill(item, { id, title, status, unread, updated_at }, openId) {
  const link = item.firstElementChild;
  Object.assign(link, { href: `#${id}`, title });
  link.className = isWorking(status) ? "working" : status;
  link.classList.toggle("unread", unread);
  if (id === openId) link.setAttribute("aria-current", "page");
  else link.removeAttribute("aria-current");
  setText(link.querySelector(".name"), title);
  const state = unread && status === "completed" ? "New answer" : stateName(status);
  setText(link.querySelector(".state"), `${state} · ${when(updated_at)}`);
}
