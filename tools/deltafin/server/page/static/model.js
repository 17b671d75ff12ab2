// What the page says about the server: what is loaded, why it cannot answer yet, and the welcome.

import { byId, setText, show } from "./dom.js";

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
  if (byId("questions").childElementCount !== model.questions.length) {
    byId("questions").replaceChildren(...model.questions.map((question) => questionButton(question, onQuestion)));
  }
  show(byId("questions"), model.questions.length);
}

function describeTrouble(model, failure) {
  if (failure?.isPassing) return "The connection to the server is lost. Your text is safe, and this page keeps trying.";
  if (failure) return failure.status === 401 ? "" : failure.message;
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
  button.addEventListener("click", () => onQuestion(question));
  return button;
}
