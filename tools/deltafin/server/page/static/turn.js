// One message and its answer, on screen.

import { canAskToNotify } from "./attention.js";
import { distanceToEnd, fromTemplate, setText, setUsable, show } from "./dom.js";
import { showPreview } from "./preview.js";
import { showProse } from "./prose.js";
import { describeProgress, ending, figures, isWorking, shrinking } from "./words.js";

export class TurnView {
  element = fromTemplate("turn-template");
  turn = null;
  #wasThinking = false;

  constructor(id) {
    this.element.dataset.id = id;
    show(this.#part(".progress"), false);
  }

  update(turn) {
    if (turn === this.turn) return;
    const working = isWorking(turn.status);
    setText(this.#part(".question"), turn.text);
    show(this.#part(".question"), turn.text.trim());
    show(this.#action("copy-question"), turn.text.trim());
    if (!this.turn) this.#showPictures(turn.pictures);
    this.#showReasoning(turn, working && !turn.content);
    if (turn.html !== this.turn?.html) showProse(this.#part(".prose"), turn.html);
    this.#showEnding(turn);
    this.#showVersions(turn.versions);
    show(this.#part(".progress"), working);
    show(this.#part(".of-answer"), !working);
    show(this.#action("copy-answer"), turn.content);
    setText(this.#part(".figures"), figures(turn));
    this.turn = turn;
  }

  showProgress(progress, model) {
    const { headline, detail, share, task } = describeProgress(this.turn, progress, model);
    setText(this.#part(".headline"), headline);
    setText(this.#part(".detail"), detail);
    show(this.#part("progress"), share !== undefined);
    this.#part("progress").value = share ?? 0;
    if (task) this.#part("progress").setAttribute("aria-label", task);
    show(this.#action("notify"), canAskToNotify());
  }

  // Each has its shape before it is fetched, so that nothing moves when it comes.
  #showPictures(pictures) {
    show(this.#part(".pictures"), pictures.length);
    for (const picture of pictures) {
      const figure = fromTemplate("picture-template");
      const canvas = figure.querySelector("canvas");
      canvas.setAttribute("aria-label", picture.name);
      canvas.style.setProperty("--ratio", picture.width / picture.height);
      figure.title = picture.name;
      setText(figure.querySelector("figcaption"), shrinking(picture));
      this.#part(".pictures").append(figure);
      showPreview(canvas, picture.id);
    }
  }

  // It opens when thinking starts and folds when the answer does. In between, it is as the reader left it.
  #showReasoning({ reasoning }, thinking) {
    const [fold, text] = [this.#part(".reasoning"), this.#part(".reasoning div")];
    const followed = thinking && (!this.turn || distanceToEnd(text) < 30);
    show(fold, reasoning);
    if (thinking !== this.#wasThinking) fold.open = this.#wasThinking = thinking;
    setText(text, reasoning);
    if (followed) requestAnimationFrame(() => (text.scrollTop = text.scrollHeight));
  }

  #showEnding(turn) {
    const sentence = ending(turn);
    show(this.#part(".ending"), sentence);
    this.#part(".ending").classList.toggle("bad", turn.status === "failed");
    setText(this.#part(".ending span"), sentence ?? "");
    show(this.#action("resume"), turn.can_continue);
  }

  #showVersions({ number, count, earlier, later }) {
    show(this.#part(".versions"), count > 1);
    setText(this.#part(".versions span"), `${number} of ${count}`);
    setUsable(this.#action("earlier"), earlier);
    setUsable(this.#action("later"), later);
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }

  #action(name) {
    return this.#part(`[data-action="${name}"]`);
  }
}
