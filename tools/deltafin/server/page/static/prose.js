// The one place where HTML enters the page. It is the server's rendering of an answer; all other text stays text.

import { fromTemplate } from "./dom.js";

const unchanged = { createHTML: (html) => html };
const policy = window.trustedTypes?.createPolicy("answer", unchanged) ?? unchanged;

// Only what has changed is touched, so a block that is being written keeps its scroll position and the focus.
export function showProse(container, html) {
  const template = document.createElement("template");
  template.innerHTML = policy.createHTML(html);
  for (const head of template.content.querySelectorAll(".code-head")) head.append(fromTemplate("copy-code"));
  // The content policy forbids styles in HTML. These have passed the server's allow-list.
  for (const element of template.content.querySelectorAll("[data-style]")) element.style.cssText = element.dataset.style;
  const selected = selectionIn(container);
  patch(container, template.content);
  if (selected && String(selected) !== String(selectionIn(container))) select(container, selected);
}

// Selects the first visible place that has these words, and returns its range, or else that of the whole container.
export function selectWords(container, words) {
  const [range, texts] = [new Range(), document.createTreeWalker(container, NodeFilter.SHOW_TEXT)];
  while (texts.nextNode()) {
    const [node, start] = [texts.currentNode, texts.currentNode.data.indexOf(words)];
    if (start < 0 || !node.parentElement.checkVisibility()) continue;
    getSelection().setBaseAndExtent(node, start, node, start + words.length);
    return getSelection().getRangeAt(0);
  }
  range.selectNodeContents(container);
  return range;
}

function patch(parent, wanted) {
  const [before, after] = [[...parent.childNodes], [...wanted.childNodes]];
  after.forEach((node, index) => {
    const old = before[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data))
      old.appendData(node.data.slice(old.length));
    else if (old instanceof HTMLElement && old.cloneNode().isEqualNode(node.cloneNode())) patch(old, node);
    else old.replaceWith(node);
  });
  for (const node of before.slice(after.length)) node.remove();
}

// Its two ends, counted in characters. Code gets other elements when it is coloured anew, as when a string closes.
function selectionIn(container) {
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = getSelection();
  if (isCollapsed || !container.contains(anchorNode) || !container.contains(focusNode)) return null;
  const range = new Range();
  range.setStart(container, 0);
  const count = (node, offset) => (range.setEnd(node, offset), range.toString().length);
  return [count(anchorNode, anchorOffset), count(focusNode, focusOffset)];
}

function select(container, ends) {
  const [anchor, focus] = ends.map((offset) => {
    const texts = document.createTreeWalker(container, NodeFilter.SHOW_TEXT);
    while (texts.nextNode() && offset > texts.currentNode.length) offset -= texts.currentNode.length;
    return [texts.currentNode, Math.min(offset, texts.currentNode.length ?? 0)];
  });
  getSelection().setBaseAndExtent(...anchor, ...focus);
}
