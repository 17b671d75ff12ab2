// One message and its answer. Its element is called a view, and holds the turn that it shows as `item`.

import { distanceToEnd, setText, setUsable, show, showText } from "./dom.js";
import { fileElement, showPreview } from "./files.js";
import { showProse } from "./prose.js";
import { describeProgress, documentFacts, ending, figures, isWorking, shrinking } from "./words.js";

export const buttonOf = (view, action) => view.querySelector(`[data-action="${action}"]`);
const isThinking = (turn) => isWorking(turn?.status) && !turn.content;

export function fillTurn(view, turn) {
  const [before, working] = [view.item, isWorking(turn.status)];
  const part = (selector) => view.querySelector(selector);
  if (!before) {
    setText(part(".question"), turn.text);
    for (const each of [part(".question"), buttonOf(view, "copy-question")]) show(each, turn.text.trim());
    show(part(".files"), turn.files.length);
    part(".files").append(...turn.files.map(attachment));
  }

  // The reasoning opens when thinking starts and folds when the answer does. In between, it is as the reader left it.
  const reasoning = part(".reasoning div");
  const isFollowed = isThinking(turn) && (!before || distanceToEnd(reasoning) < 30);
  if (isThinking(turn) !== isThinking(before)) part(".reasoning").open = isThinking(turn);
  showText(reasoning, turn.reasoning, part(".reasoning"));
  if (isFollowed) requestAnimationFrame(() => (reasoning.scrollTop = reasoning.scrollHeight));

  if (turn.html !== before?.html) showProse(part(".prose"), turn.html);
  if (!part(".raw").hidden) setText(part(".raw"), turn.content);
  show(part(".progress"), working);
  showText(part(".ending span"), ending(turn), part(".ending"));
  part(".ending").classList.toggle("bad", turn.status === "failed");
  show(buttonOf(view, "resume"), turn.can_continue);

  show(part(".of-answer"), !working || turn.content);
  show(part(".versions"), turn.versions.count > 1);
  setText(part(".versions span"), `${turn.versions.number} of ${turn.versions.count}`);
  for (const name of ["earlier", "later"]) setUsable(buttonOf(view, name), turn.versions[name]);
  for (const name of ["copy-answer", "raw"]) show(buttonOf(view, name), turn.content);
  setText(part(".figures"), working ? "" : figures(turn));
}

export function fillProgress(view, progress, model) {
  const { headline, detail, share, task } = describeProgress(view.item, progress, model);
  const bar = view.querySelector("progress");
  setText(view.querySelector(".headline"), headline);
  setText(view.querySelector(".detail"), detail);
  show(bar, task);
  if (task) Object.assign(bar, { value: share, ariaLabel: task });
  show(buttonOf(view, "notify"), isSecureContext && window.Notification?.permission === "default");
}

// A picture has its shape before it is fetched, so that nothing moves when it comes.
function attachment(file) {
  const element = fileElement(file.document ? "document" : "picture", file.name);
  const canvas = element.querySelector("canvas");
  showText(element.lastElementChild, file.document ? documentFacts(file) : shrinking(file));
  if (canvas) {
    canvas.style.setProperty("--ratio", file.width / file.height);
    showPreview(canvas, file.id);
  }
  return element;
}
