// Says that an answer is done: in the tab's title, to a screen reader, and in a notification unless some device is showing it.

import { announce } from "./dom.js";
import { isWorking, stateName } from "./words.js";

export const canAskToNotify = () => isSecureContext && window.Notification?.permission === "default";
export const askToNotify = () => Notification.requestPermission();

export class Attention {
  #statuses = new Map();

  update({ conversations, openId, isLocked }) {
    if (isLocked) announce("");
    for (const conversation of conversations) {
      const { id, status, title } = conversation;
      if (!this.#statuses.has(id) || isWorking(this.#statuses.get(id)) === isWorking(status)) continue;
      announce(`${stateName(status)}: ${title}`);
      if (conversation.unread) notify(conversation);
    }
    this.#statuses = new Map(conversations.map(({ id, status }) => [id, status]));
    const title = tabTitle(conversations, openId);
    if (document.title !== title) document.title = title;
  }
}

function tabTitle(conversations, openId) {
  const open = conversations.find(({ id }) => id === openId);
  if (open && isWorking(open.status)) return `${stateName(open.status)}… ${open.title}`;
  if (open?.unread) return `${open.status === "failed" ? "✗" : "✓"} ${stateName(open.status)}: ${open.title}`;
  const unread = conversations.filter((conversation) => conversation.unread).length;
  return `${unread ? `(${unread}) ` : ""}${open ? `${open.title} · ` : ""}Deltafin`;
}

// The tag makes one notification of those that several tabs show.
function notify({ id, title, status, updated_at }) {
  if (window.Notification?.permission !== "granted") return;
  try {
    const heading = status === "failed" ? "The answer failed" : "Your answer is ready";
    const notification = new Notification(heading, { body: title, tag: `${id}-${updated_at}` });
    notification.addEventListener("click", () => {
      window.focus();
      location.hash = id;
    });
  } catch {
    // Chrome on Android lets only a service worker notify. The tab's title still says it.
  }
}
