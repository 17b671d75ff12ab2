// One message and its answer, on screen.

import { canAskToNotify } from "./attention.js";
import { distanceToEnd, fromTemplate, setText, setUsable, show } from "./dom.js";
import { showPreview } from "./preview.js";
import { showProse } from "./prose.js";
import { describeProgress, documentFacts, ending, figures, isWorking, shrinking } from "./words.js";

export class TurnView {
  element = fromTemplate("turn-template");
  turn = null;
  #wasThinking = false;

  constructor(id) {
    this.element.dataset.id = id;
    this.element.addEventListener("blur", () => document.hasFocus() && this.element.removeAttribute("tabindex"));
    show(this.part(".progress"), false);
  }

  update(turn) {
    if (turn === this.turn) return;
    const working = isWorking(turn.status);
    setText(this.part(".question"), turn.text);
    show(this.part(".question"), turn.text.trim());
    show(this.action("copy-question"), turn.text.trim());
    if (!this.turn) this.#showFiles(turn.files);
    this.#showReasoning(turn, working && !turn.content);
    if (turn.html !== this.turn?.html) showProse(this.part(".prose"), turn.html);
    if (!this.part(".raw").hidden) setText(this.part(".raw"), turn.content);
    this.#showEnding(turn);
    this.#showVersions(turn.versions);
    show(this.part(".progress"), working);
    show(this.part(".of-answer"), !working || turn.content);
    for (const name of ["copy-answer", "raw"]) show(this.action(name), turn.content);
    setText(this.part(".figures"), working ? "" : figures(turn));
    this.turn = turn;
  }

  // Between the answer as the model wrote it, and as it is rendered.
  toggleRaw() {
    const isRaw = this.part(".raw").hidden;
    setText(this.part(".raw"), isRaw ? this.turn.content : "");
    show(this.part(".raw"), isRaw);
    show(this.part(".prose"), !isRaw);
    this.action("raw").setAttribute("aria-pressed", String(isRaw));
    this.action("raw").scrollIntoView({ block: "nearest" });
  }

  // It can have the focus only by the keyboard, so that after a click in it the arrow keys still scroll.
  focus() {
    this.element.tabIndex = -1;
    this.element.focus({ preventScroll: true });
  }

  // Selects the first place in the message or the answer that has these words, or else marks its start.
  select(part, words) {
    const [range, element] = [new Range(), this.part(part === "text" ? ".question" : ".prose")];
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      const node = walker.currentNode;
      if (!node.data.includes(words) || !node.parentElement.checkVisibility()) continue;
      range.setStart(node, node.data.indexOf(words));
      range.setEnd(node, range.startOffset + words.length);
      getSelection().setBaseAndExtent(node, range.startOffset, node, range.endOffset);
      return range;
    }
    range.selectNodeContents(element);
    return range;
  }

  showProgress(progress, model) {
    const { headline, detail, share, task } = describeProgress(this.turn, progress, model);
    setText(this.part(".headline"), headline);
    setText(this.part(".detail"), detail);
    show(this.part("progress"), share !== undefined);
    this.part("progress").value = share ?? 0;
    if (task) this.part("progress").setAttribute("aria-label", task);
    show(this.action("notify"), canAskToNotify());
  }

  #showFiles(files) {
    show(this.part(".files"), files.length);
    this.part(".files").append(...files.map((file) => (file.document ? documentCard(file) : pictureFigure(file))));
  }

  // It opens when thinking starts and folds when the answer does. In between, it is as the reader left it.
  #showReasoning({ reasoning }, thinking) {
    const [fold, text] = [this.part(".reasoning"), this.part(".reasoning div")];
    const followed = thinking && (!this.turn || distanceToEnd(text) < 30);
    show(fold, reasoning);
    if (thinking !== this.#wasThinking) fold.open = this.#wasThinking = thinking;
    setText(text, reasoning);
    if (followed) requestAnimationFrame(() => (text.scrollTop = text.scrollHeight));
  }

  #showEnding(turn) {
    const sentence = ending(turn);
    show(this.part(".ending"), sentence);
    this.part(".ending").classList.toggle("bad", turn.status === "failed");
    setText(this.part(".ending span"), sentence ?? "");
    show(this.action("resume"), turn.can_continue);
  }

  #showVersions({ number, count, earlier, later }) {
    show(this.part(".versions"), count > 1);
    setText(this.part(".versions span"), `${number} of ${count}`);
    setUsable(this.action("earlier"), earlier);
    setUsable(this.action("later"), later);
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  action(name) {
    return this.part(`[data-action="${name}"]`);
  }
}

function documentCard(file) {
  const card = Object.assign(fromTemplate("document-template"), { title: file.name });
  setText(card.querySelector(".name"), file.name);
  setText(card.querySelector(".facts"), documentFacts(file));
  return card;
}

// It has its shape before it is fetched, so that nothing moves when it comes.
function pictureFigure(picture) {
  const figure = Object.assign(fromTemplate("picture-template"), { title: picture.name });
  const canvas = figure.querySelector("canvas");
  canvas.setAttribute("aria-label", picture.name);
  canvas.style.setProperty("--ratio", picture.width / picture.height);
  setText(figure.querySelector("figcaption"), shrinking(picture));
  showPreview(canvas, picture.id);
  return figure;
}
