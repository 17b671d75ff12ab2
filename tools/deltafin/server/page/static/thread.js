// The open conversation's turns, where they are scrolled to, and the keys that move between them.

import { post } from "./api.js";
import { byId, chordOf, distanceToEnd, fromTemplate, onClick, show, showList, stepAmong } from "./dom.js";
import { forgetPreviews } from "./files.js";
import { selectWords } from "./prose.js";
import { attempt, go, refresh, state } from "./state.js";
import { buttonOf, fillProgress, fillTurn } from "./turn.js";

const NEAR_END_PX = 60;
const TAB_STOPS = 'button, a[href], summary, [tabindex="0"]';

const [scroller, list] = ["scroller", "turns"].map(byId);
const views = () => [...list.children];
const viewOf = (id) => views().find((view) => view.item.id === id);
const top = (element) => element.getBoundingClientRect().top;
let height = 0;
let blankPx = 0; // below the last turn, so that the view can stay where it is on a shorter branch
let lastId = null;

// The view follows a growing answer only if the reader is at its end. Otherwise what is in it stays where it is.
export function drawThread() {
  const [wasEmpty, lengthBefore] = [!list.firstChild, scroller.scrollHeight];
  const followed = distanceToEnd(scroller) < NEAR_END_PX && state.turns.has(lastId);
  const anchor = firstInView();
  const anchorTop = anchor && top(anchor);
  showList(list, [...state.turns.values()], () => fromTemplate("turn"), fillTurn).forEach(forgetPreviews);
  for (const view of views()) view.classList.toggle("being-edited", view.item.id === state.draft.editing?.id);
  lastId = state.lastTurn?.id;
  const [last, wanted] = [viewOf(lastId), state.wanted?.onArrival && viewOf(state.wanted.id)];
  if (state.isBusy) fillProgress(last, state.thread.progress, state.model);
  list.classList.toggle("busy", state.isBusy);

  const grew = scroller.scrollHeight !== lengthBefore;
  if (wanted) {
    const { id, onArrival } = state.wanted;
    state.wanted = { id }; // the turns around it still come first
    onArrival(wanted);
  } else if (last && wasEmpty && !state.isBusy) {
    scroller.scrollTop = last.offsetTop; // to read from its start
  } else if (last && (wasEmpty || (followed && grew))) {
    scrollToEnd();
  } else if (grew && anchor?.isConnected) {
    scroller.scrollTop += top(anchor) - anchorTop;
  }
  if (blankPx) scrollWithBlank(list.firstChild ? scroller.scrollTop : 0);
  offerEnd();
}

export function scrollToEnd() {
  setBlank(0);
  scroller.scrollTop = scroller.scrollHeight;
}

// When that version comes, its arrow takes the place of this one, under the pointer, and the focus stays as it was.
export function showVersion(id, arrow) {
  const [arrowTop, hadArrow] = [top(arrow), !document.activeElement.matches(".turn")];
  showTurn(id, (view) => {
    const successor = buttonOf(view, arrow.dataset.action);
    const isInView = hadArrow || arrowTop < scroller.getBoundingClientRect().bottom;
    scrollWithBlank(scroller.scrollTop + (isInView ? top(successor) - arrowTop : top(view) - top(scroller)));
    if (hadArrow) successor.focus({ preventScroll: true });
    else focus(view);
  });
}

// Goes to a result of the search, and to the words that it has found.
export function showMatch({ conversation, turn, part, snippet }) {
  go(conversation, true);
  if (part === "title") return;
  showTurn(turn, (view) => {
    scroller.scrollTop = view.offsetTop;
    const words = snippet[1].split(/\*\*|`/)[0]; // bold text and code are elements of their own
    const match = selectWords(view.querySelector(part === "text" ? ".question" : ".prose"), words);
    for (const box of [view.querySelector(".question"), scroller]) {
      const below = top(match) - top(box);
      const isHidden = box.contains(match.startContainer) && below > box.clientHeight - NEAR_END_PX;
      if (isHidden) box.scrollTop += below - box.clientHeight / 3;
    }
  });
  refresh(); // in place of the one that asks for the conversation's end
}

export function goToTurn(view) {
  if (!view) return;
  focus(view);
  const [own, frame] = [view.getBoundingClientRect(), scroller.getBoundingClientRect()];
  if (own.top < frame.top || own.bottom > frame.bottom) scroller.scrollTop = view.offsetTop;
}

function showTurn(id, onArrival) {
  state.wanted = { id, onArrival };
  attempt(() => post(`turns/${id}/show`));
}

// A turn can have the focus only by the keyboard, so that after a click in it the arrow keys still scroll.
function focus(view) {
  view.tabIndex = -1;
  view.onblur = () => {
    if (document.hasFocus()) view.removeAttribute("tabindex");
  };
  view.focus({ preventScroll: true });
}

function firstInView() {
  const edge = top(scroller);
  return views().findLast((view, index) => index === 0 || top(view) <= edge + NEAR_END_PX);
}

// Scrolls there, with as much blank space below the last turn as that takes.
function scrollWithBlank(scrollTop) {
  const length = list.offsetHeight - blankPx;
  setBlank(scrollTop > 0 ? Math.max(0, Math.ceil(scrollTop + scroller.clientHeight - length)) : 0);
  if (scroller.scrollTop !== scrollTop) scroller.scrollTop = scrollTop;
}

function setBlank(px) {
  blankPx = px;
  list.style.paddingBottom = `${px}px`;
}

function offerEnd() {
  show(byId("to-end"), list.firstChild && distanceToEnd(scroller) > scroller.clientHeight / 2);
}

scroller.addEventListener("scroll", offerEnd);
onClick("to-end", () => {
  scrollToEnd();
  scroller.focus();
});

// A growing message box, a banner and a phone's keyboard all take their room from the turns. Their end stays in view.
new ResizeObserver(() => {
  const lost = height - scroller.clientHeight;
  height = scroller.clientHeight;
  if (lost > 0 && list.firstChild && !blankPx && distanceToEnd(scroller) < lost + NEAR_END_PX) scrollToEnd();
}).observe(scroller);

// Tab passes through one turn alone, however many there are, and the arrow keys choose which.
scroller.addEventListener("keydown", (event) => {
  const [{ target }, chord] = [event, chordOf(event)];
  const view = target.closest(".turn");
  const instead = (step) => {
    event.preventDefault();
    step();
  };
  if (target === scroller && chord === "tab" && list.firstChild) instead(() => focus(firstInView()));
  if (!view) return;
  const stops = [...view.querySelectorAll(TAB_STOPS)].filter((element) => element.checkVisibility());
  const version = { arrowleft: "earlier", arrowright: "later" }[chord];
  if (chord === "tab" && target === (stops.at(-1) ?? view)) instead(() => byId("message").focus());
  else if (chord === "Shift+tab" && [view, stops[0]].includes(target)) instead(() => scroller.focus());
  else if (!target.matches(".turn, button, summary")) return; // the arrows scroll code, a table or the reasoning
  else if (version) instead(() => stops.find(({ dataset }) => dataset.action === version)?.click());
  else if (chord === "arrowdown" && !view.nextElementSibling) instead(() => byId("message").focus());
  else goToTurn(stepAmong(views(), view, event));
});
