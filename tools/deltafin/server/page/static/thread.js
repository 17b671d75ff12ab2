// The open conversation's turns, and where they are scrolled to.

import { arrange, byId, distanceToEnd, isUsable, show } from "./dom.js";
import { forgetPreviews } from "./preview.js";
import { TurnView } from "./turn.js";

const NEAR_END_PX = 60;

export class Thread {
  #scroller = byId("scroller");
  #list = byId("turns");
  #views = new Map();
  #height = 0;

  // `actions` has a function for each `data-action`, which takes the turn and the button.
  constructor(actions) {
    this.#list.addEventListener("click", ({ target }) => {
      const button = target.closest("[data-action]");
      if (!button || !isUsable(button)) return;
      actions[button.dataset.action](this.#views.get(button.closest(".turn").dataset.id).turn, button);
    });
    this.#scroller.addEventListener("scroll", () => this.#offerEnd());
    new ResizeObserver(() => this.#keepEndInView()).observe(this.#scroller);
    byId("to-end").addEventListener("click", () => {
      this.scrollToEnd();
      this.#scroller.focus();
    });
  }

  // The view follows a growing answer only if the reader is at its end.
  update(sync, editedId) {
    const [wasEmpty, followed] = [this.#views.size === 0, distanceToEnd(this.#scroller) < NEAR_END_PX];
    const lengthBefore = this.#scroller.scrollHeight;
    const anchor = this.#list.firstElementChild;
    const anchorTop = anchor?.getBoundingClientRect().top;
    for (const [id, view] of this.#views) if (!sync.turns.has(id)) forgetPreviews(view.element);
    this.#views = new Map(Array.from(sync.turns.keys(), (id) => [id, this.#views.get(id) ?? new TurnView(id)]));
    for (const [id, view] of this.#views) {
      view.update(sync.turns.get(id));
      view.element.classList.toggle("being-edited", id === editedId);
    }
    const last = this.#views.get(sync.lastTurn?.id);
    if (sync.isBusy) last.showProgress(sync.thread.progress, sync.model);
    this.#list.classList.toggle("busy", sync.isBusy);
    arrange(
      this.#list,
      Array.from(this.#views.values(), (view) => view.element),
    );

    const grew = this.#scroller.scrollHeight !== lengthBefore;
    if (last && wasEmpty && !sync.isBusy)
      this.#scroller.scrollTop = last.element.offsetTop; // to read from its start
    else if (last && (wasEmpty || (followed && grew))) this.scrollToEnd();
    else if (grew && anchor?.isConnected) this.#scroller.scrollTop += anchor.getBoundingClientRect().top - anchorTop;
    this.#offerEnd();
  }

  scrollToEnd() {
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  focusButton(turnId, action) {
    this.#views.get(turnId)?.element.querySelector(`[data-action="${action}"]`).focus();
  }

  // A growing message box, a banner and a phone's keyboard all take their room from the turns.
  #keepEndInView() {
    const lost = this.#height - this.#scroller.clientHeight;
    this.#height = this.#scroller.clientHeight;
    if (this.#views.size && lost > 0 && distanceToEnd(this.#scroller) < lost + NEAR_END_PX) this.scrollToEnd();
  }

  #offerEnd() {
    show(byId("to-end"), this.#views.size && distanceToEnd(this.#scroller) > this.#scroller.clientHeight / 2);
  }
}
