// One message and its answer, on screen.

import { canAskToNotify } from "./attention.js";
import { distanceToEnd, fromTemplate, setText, setUsable, show } from "./dom.js";
import { showProse } from "./prose.js";
import { describeProgress, ending, figures, isWorking } from "./words.js";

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
    const { headline, detail, share } = describeProgress(this.turn, progress, model);
    setText(this.#part(".headline"), headline);
    setText(this.#part(".detail"), detail);
    show(this.#part("progress"), share !== undefined);
    this.#part("progress").value = share ?? 0;
    show(this.#action("notify"), canAskToNotify());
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
