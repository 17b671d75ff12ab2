// The open conversation's turns, where they are scrolled to, and the keys that move between them.

import { arrange, byId, distanceToEnd, isUsable, show } from "./dom.js";
import { chordOf, stepAmong } from "./keys.js";
import { forgetPreviews } from "./preview.js";
import { TurnView } from "./turn.js";

const NEAR_END_PX = 60;
const TAB_STOPS = 'button, a[href], summary, [tabindex="0"]';

export class Thread {
  #scroller = byId("scroller");
  #list = byId("turns");
  #views = new Map();
  #height = 0;
  #blankPx = 0; // below the last turn, so that the view can stay where it is on a shorter branch
  #lastId = null;
  #awaited = null; // {id, onArrival(view)} of the turn that the view is to go to

  // `actions` has a function for each `data-action`, which takes the turn, the button and the turn's view.
  constructor(actions) {
    this.#list.addEventListener("click", ({ target }) => {
      const button = target.closest("[data-action]");
      if (!button || !isUsable(button)) return;
      const view = this.#views.get(button.closest(".turn").dataset.id);
      actions[button.dataset.action](view.turn, button, view);
    });
    this.#scroller.addEventListener("keydown", (event) => this.#onKey(event));
    this.#scroller.addEventListener("scroll", () => this.#offerEnd());
    new ResizeObserver(() => this.#keepEndInView()).observe(this.#scroller);
    byId("to-end").addEventListener("click", () => {
      this.scrollToEnd();
      this.#scroller.focus();
    });
  }

  // The view follows a growing answer only if the reader is at its end. Otherwise what is in it stays where it is.
  update(sync, editedId) {
    const [wasEmpty, lengthBefore] = [this.#views.size === 0, this.#scroller.scrollHeight];
    const followed = distanceToEnd(this.#scroller) < NEAR_END_PX && sync.turns.has(this.#lastId);
    const anchor = this.#firstInView();
    const anchorTop = anchor && top(anchor);
    for (const [id, view] of this.#views) if (!sync.turns.has(id)) forgetPreviews(view.element);
    this.#views = new Map(Array.from(sync.turns.keys(), (id) => [id, this.#views.get(id) ?? new TurnView(id)]));
    for (const [id, view] of this.#views) {
      view.update(sync.turns.get(id));
      view.element.classList.toggle("being-edited", id === editedId);
    }
    const last = this.#views.get((this.#lastId = sync.lastTurn?.id));
    if (sync.isBusy) last.showProgress(sync.thread.progress, sync.model);
    this.#list.classList.toggle("busy", sync.isBusy);
    arrange(
      this.#list,
      Array.from(this.#views.values(), (view) => view.element),
    );

    const grew = this.#scroller.scrollHeight !== lengthBefore;
    if (this.#views.has(this.#awaited?.id)) {
      const { id, onArrival } = this.#awaited;
      this.#awaited = null;
      onArrival(this.#views.get(id));
    } else if (last && wasEmpty && !sync.isBusy) {
      this.#scroller.scrollTop = last.element.offsetTop; // to read from its start
    } else if (last && (wasEmpty || (followed && grew))) {
      this.scrollToEnd();
    } else if (grew && anchor?.isConnected) {
      this.#scroller.scrollTop += top(anchor) - anchorTop;
    }
    if (this.#blankPx) this.#scrollTo(this.#scroller.scrollTop);
    this.#offerEnd();
  }

  // For another conversation.
  reset() {
    this.#awaited = null;
    this.#setBlank(0);
  }

  scrollToEnd() {
    this.#setBlank(0);
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  // When that version comes, its arrow takes the place of this one, under the pointer, and the focus stays as it was.
  awaitVersion(id, arrow) {
    const [arrowTop, hadArrow] = [top(arrow), !document.activeElement.matches(".turn")];
    const onArrival = (view) => {
      const successor = view.action(arrow.dataset.action);
      const isInView = hadArrow || arrowTop < this.#scroller.getBoundingClientRect().bottom;
      const shift = isInView ? top(successor) - arrowTop : top(view.element) - top(this.#scroller);
      this.#scrollTo(this.#scroller.scrollTop + shift);
      if (hadArrow) successor.focus({ preventScroll: true });
      else view.focus();
    };
    this.#awaited = { id, onArrival };
  }

  // When that turn comes, the view goes to it, and to the words that a search has found in its `part`.
  awaitMatch(id, part, words) {
    const onArrival = (view) => {
      this.#scroller.scrollTop = view.element.offsetTop;
      const match = view.select(part, words);
      for (const box of [view.part(".question"), this.#scroller]) {
        const below = match.getBoundingClientRect().top - top(box);
        const isHidden = box.contains(match.startContainer) && below > box.clientHeight - NEAR_END_PX;
        if (isHidden) box.scrollTop += below - box.clientHeight / 3;
      }
    };
    this.#awaited = { id, onArrival };
  }

  focusLast() {
    this.#goTo(this.#list.lastElementChild);
  }

  #goTo(turn) {
    if (!turn) return;
    this.#views.get(turn.dataset.id).focus();
    const { top: start, bottom } = turn.getBoundingClientRect();
    const frame = this.#scroller.getBoundingClientRect();
    if (start < frame.top || bottom > frame.bottom) this.#scroller.scrollTop = turn.offsetTop;
  }

  // Tab passes through one turn alone, however many there are, and the arrow keys choose which.
  #onKey(event) {
    const [{ target }, chord] = [event, chordOf(event)];
    const turn = target.closest(".turn");
    const instead = (step) => {
      event.preventDefault();
      step();
    };
    if (!turn) {
      if (target === this.#scroller && chord === "tab" && this.#views.size)
        instead(() => this.#views.get((this.#firstInView() ?? this.#list.lastElementChild).dataset.id).focus());
      return;
    }
    const stops = [...turn.querySelectorAll(TAB_STOPS)].filter((element) => element.checkVisibility());
    const version = { arrowleft: "earlier", arrowright: "later" }[chord];
    if (chord === "tab" && target === (stops.at(-1) ?? turn)) instead(() => byId("message").focus());
    else if (chord === "Shift+tab" && [turn, stops[0]].includes(target)) instead(() => this.#scroller.focus());
    else if (!target.matches(".turn, button, summary")) return; // the arrows scroll code, a table or the reasoning
    else if (version) instead(() => stops.find(({ dataset }) => dataset.action === version)?.click());
    else if (chord === "arrowdown" && !turn.nextElementSibling) instead(() => byId("message").focus());
    else this.#goTo(stepAmong([...this.#list.children], turn, event));
  }

  #firstInView() {
    const edge = top(this.#scroller);
    return [...this.#list.children].findLast((turn, index) => index === 0 || top(turn) <= edge + NEAR_END_PX);
  }

  // With as much blank space as it takes to get there, and no more.
  #scrollTo(scrollTop) {
    const length = this.#list.offsetHeight - this.#blankPx;
    this.#setBlank(scrollTop > 0 ? Math.max(0, Math.ceil(scrollTop + this.#scroller.clientHeight - length)) : 0);
    if (this.#scroller.scrollTop !== scrollTop) this.#scroller.scrollTop = scrollTop;
  }

  #setBlank(blankPx) {
    this.#blankPx = blankPx;
    this.#list.style.paddingBottom = `${blankPx}px`;
  }

  // A growing message box, a banner and a phone's keyboard all take their room from the turns.
  #keepEndInView() {
    const lost = this.#height - this.#scroller.clientHeight;
    this.#height = this.#scroller.clientHeight;
    const wasAtEnd = this.#views.size && !this.#blankPx && distanceToEnd(this.#scroller) < lost + NEAR_END_PX;
    if (lost > 0 && wasAtEnd) this.scrollToEnd();
  }

  #offerEnd() {
    show(byId("to-end"), this.#views.size && distanceToEnd(this.#scroller) > this.#scroller.clientHeight / 2);
  }
}

const top = (element) => element.getBoundingClientRect().top;
