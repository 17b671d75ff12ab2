// Small changes to the document. Each does nothing if nothing would change, so that a selection survives an update
// and a screen reader does not repeat itself.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
export const hasTouchKeyboard = () => matchMedia("(pointer: coarse)").matches;
export const isInDialog = () => document.querySelector("dialog[open]") !== null;

// The key belongs to an input method. The code 229 is Safari's only sign that an Enter confirmed its text.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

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

// Unlike `disabled`, this leaves the button in the order of Tab, so the focus is never lost.
export function setUsable(button, usable) {
  button.setAttribute("aria-disabled", String(!usable));
}

export const isUsable = (button) => button.getAttribute("aria-disabled") !== "true";

// Moves only those that are out of place: moving an element takes the focus from it.
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

export const distanceToEnd = (element) => element.scrollHeight - element.scrollTop - element.clientHeight;

export function announce(sentence) {
  byId("announcer").textContent = sentence;
}
