// What the page says unasked: what is loaded, why it cannot answer yet, the welcome, and that an answer is done.

import { changeDraft, send } from "./composer.js";
import { announce, byId, fromTemplate, offerBox, setText, show, showText } from "./dom.js";
import { state } from "./state.js";
import { addFiles } from "./tray.js";
import { describeTrouble, isWorking, stateName, tabTitle, welcome } from "./words.js";

const SAMPLE_COLOURS = ["#f08a1c", "#2f9e44", "#8a3ec2", "#2563d9", "#e02b2b", "#f5dc2a"];
let wasWorking = new Map(); // by the conversation's id

export function drawModel() {
  const { model, failure } = state;
  showText(byId("banner"), describeTrouble(model, failure));
  document.body.classList.toggle("offline", failure !== null);
  show(byId("welcome"), model && state.openId === null);
  if (!model) return;
  setText(byId("model-name"), model.name);
  setText(byId("model-setup"), model.setup);
  showText(byId("badge"), model.toy ? "Toy model" : model.ready ? model.name : null);
  byId("badge").classList.toggle("toy", model.toy);
  setText(byId("welcome-title"), model.toy ? "This is a toy, not Kimi K3" : "Ask, and come back later");
  setText(byId("welcome-text"), welcome(model));
  if (model.toy && !byId("questions").childElementCount) {
    byId("questions").append(...model.questions.map(questionButton), pictureButton(model.picture_question));
  }
  show(byId("questions"), model.toy);
}

// Says that an answer is done: in the tab's title, to a screen reader, and in a notification if nobody has seen it.
export function drawNews() {
  const { conversations, openId, isLocked } = state;
  if (isLocked) announce("");
  for (const conversation of conversations) {
    const { id, status, title, unread } = conversation;
    if (!wasWorking.has(id) || wasWorking.get(id) === isWorking(status)) continue;
    announce(`${stateName(status)}: ${title}`);
    if (unread) notify(conversation);
  }
  wasWorking = new Map(conversations.map(({ id, status }) => [id, isWorking(status)]));
  const title = tabTitle(conversations, openId);
  if (document.title !== title) document.title = title;
}

// The tag makes one notification of those that several tabs show.
function notify({ id, title, status, updated_at }) {
  if (window.Notification?.permission !== "granted") return;
  try {
    const heading = status === "failed" ? "The answer failed" : "Your answer is ready";
    const notification = new Notification(heading, { body: title, tag: `${id}-${updated_at}` });
    notification.addEventListener("click", () => {
      window.focus();
      location.hash = id;
    });
  } catch {
    // Chrome on Android lets only a service worker notify. The tab's title still says it.
  }
}

function askToy(text, files) {
  addFiles(files);
  changeDraft({ text });
  send();
  offerBox();
}

function questionButton(question) {
  const onclick = () => askToy(question, []);
  return Object.assign(document.createElement("button"), { textContent: question, onclick });
}

// It sends the plain picture that it shows, and then takes the next colour.
function pictureButton(question) {
  const button = fromTemplate("try-picture");
  const canvas = button.querySelector("canvas");
  let turn = 0;
  const repaint = () => {
    const fillStyle = SAMPLE_COLOURS[turn++ % SAMPLE_COLOURS.length];
    Object.assign(canvas.getContext("2d"), { fillStyle }).fillRect(0, 0, canvas.width, canvas.height);
  };
  repaint();
  button.append(question);
  button.addEventListener("click", () => {
    const bytes = Uint8Array.from(atob(canvas.toDataURL().split(",")[1]), (char) => char.charCodeAt(0));
    askToy(question, [new File([bytes], "sample.png")]);
    repaint();
  });
  return button;
}
