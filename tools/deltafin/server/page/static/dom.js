// The document, the keyboard and the dialogs. A change does nothing if nothing would change, so that a selection
// survives an update and a screen reader does not repeat itself.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (name) => byId(`${name}-template`).content.firstElementChild.cloneNode(true);
export const onClick = (id, listener) => byId(id).addEventListener("click", listener);
export const distanceToEnd = (element) => element.scrollHeight - element.scrollTop - element.clientHeight;
export const hasTouchKeyboard = () => matchMedia("(pointer: coarse)").matches;
export const isInDialog = () => document.querySelector("dialog[open]") !== null;

export function setText(element, text) {
  const node = element.firstChild;
  if (node && element.childNodes.length === 1 && node.nodeType === Node.TEXT_NODE && text.startsWith(node.data)) {
    if (text.length > node.length) node.appendData(text.slice(node.length));
  } else if (element.textContent !== text) {
    element.textContent = text;
  }
}

export function show(element, visible) {
  if (element.hidden === Boolean(visible)) element.hidden = !visible;
}

// Sets the text, and hides the `holder` if there is none.
export function showText(element, text, holder = element) {
  setText(element, text ?? "");
  show(holder, text);
}

// Unlike `disabled`, this leaves the button in the order of Tab, so the focus is never lost.
export const setUsable = (button, usable) => button.setAttribute("aria-disabled", String(!usable));
export const isUsable = (button) => button.getAttribute("aria-disabled") !== "true";

// Gives `parent` one child for each item, and returns the children that it removed. A child comes from make(item), and
// lasts as long as the item's id does. It holds its item as `item`; fill(child, item) is called before that changes.
export function showList(parent, items, make, fill = () => {}) {
  const old = new Map(Array.from(parent.children, (child) => [child.item?.id, child]));
  const children = items.map((item) => {
    const child = old.get(item.id) ?? make(item);
    if (child.item !== item) fill(child, item);
    return Object.assign(child, { item });
  });
  const kept = new Set(children);
  const removed = [...parent.children].filter((child) => !kept.has(child));
  for (const child of removed) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling; // moving it would take the focus from it
    else parent.insertBefore(child, next);
  }
  return removed;
}

export function announce(sentence) {
  byId("announcer").textContent = sentence;
}

// On a phone, the focus would bring up the keyboard over what the user wants to read.
export function offerBox() {
  if (!hasTouchKeyboard()) byId("message").focus();
}

// Opens a dialog, and resolves to whether it was confirmed.
export function ask(name) {
  const dialog = Object.assign(byId(`${name}-dialog`), { returnValue: "" });
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

// The key belongs to an input method. The code 229 is Safari's only sign that an Enter confirmed its text.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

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
