// What the page says about the server: what is loaded, why it cannot answer yet, and the welcome.

import { byId, fromTemplate, setText, show } from "./dom.js";

const SAMPLE_COLOURS = ["#f08a1c", "#2f9e44", "#8a3ec2", "#2563d9", "#e02b2b", "#f5dc2a"];

export function showModel({ model, failure, openId }, onQuestion) {
  const trouble = describeTrouble(model, failure);
  setText(byId("banner"), trouble);
  show(byId("banner"), trouble);
  document.body.classList.toggle("offline", failure !== null);
  show(byId("welcome"), model && openId === null);
  if (!model) return;

  setText(byId("model-name"), model.name);
  setText(byId("model-setup"), model.setup);
  setText(byId("badge"), model.toy ? "Toy model" : model.name);
  byId("badge").classList.toggle("toy", model.toy);
  show(byId("badge"), model.toy || model.ready);
  setText(byId("welcome-title"), model.toy ? "This is a toy, not Kimi K3" : "Ask, and come back later");
  setText(byId("welcome-text"), welcome(model));
  if (model.toy && !byId("questions").childElementCount) {
    const buttons = model.questions.map((question) => questionButton(question, onQuestion));
    byId("questions").append(...buttons, pictureButton(model.picture_question, onQuestion));
  }
  show(byId("questions"), model.questions.length);
}

function describeTrouble(model, failure) {
  if (failure?.status === 401) return "";
  if (failure?.isPassing) return "The connection to the server is lost. Your text is safe, and this page keeps trying.";
  if (failure) return failure.message;
  if (model && !model.ready)
    return `The model is still loading (${model.stage}). You can write your message meanwhile.`;
  return model?.in_memory ? "The server runs with K3_STATE_GB=0, so conversations are lost when it stops." : "";
}

function welcome({ toy }) {
  if (toy)
    return "It runs on the same engine and lets you try this page, but it knows only a few things, such as these.";
  return "An answer takes minutes to hours. The server goes on with it after you close this tab, and you can read it here later.";
}

function questionButton(question, onQuestion) {
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: question });
  button.addEventListener("click", () => onQuestion(question, []));
  return button;
}

// It sends the plain picture that it shows, and then takes the next colour.
function pictureButton(question, onQuestion) {
  const button = fromTemplate("try-picture-template");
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
    onQuestion(question, [new File([bytes], "sample.png")]);
    repaint();
  });
  return button;
}
