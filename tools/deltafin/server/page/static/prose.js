// The one place where HTML enters the page. It is the server's rendering of an answer; all other text stays text.

import { fromTemplate } from "./dom.js";

const unchanged = { createHTML: (html) => html };
const policy = window.trustedTypes?.createPolicy("answer", unchanged) ?? unchanged;

// Blocks that are as they were stay in place, with their selection and their scroll position.
export function showProse(container, html) {
  const template = document.createElement("template");
  template.innerHTML = policy.createHTML(html);
  for (const head of template.content.querySelectorAll(".code-head")) head.append(fromTemplate("copy-code-template"));
  const [before, after] = [[...container.children], [...template.content.children]];
  after.forEach((block, index) => {
    if (!before[index]) container.append(block);
    else if (!before[index].isEqualNode(block)) before[index].replaceWith(block);
  });
  for (const block of before.slice(after.length)) block.remove();
}
