// The effort beside the message box, and the dialog with the system prompt and the temperature. A choice is taken as it
// is typed, so closing the dialog in any way loses nothing.

import { changeDraft } from "./composer.js";
import { ask, byId, isUsable, onClick, setText, setUsable, show } from "./dom.js";
import { state } from "./state.js";
import { remember } from "./storage.js";
import { effortCost, temperatureHelp } from "./words.js";

const [effort, system, temperature] = ["effort", "system", "temperature"].map(byId);
const choose = (choice) => changeDraft({ choices: { ...state.draft.choices, ...choice } });
let temperatureBefore = null; // it holds while the field is wrong, and not the 2 that was typed on the way to 2.5

export function drawSettings() {
  const { settings, model } = state;
  const areKnown = state.openId === null || state.thread; // or a change would replace what the user has not seen
  setUsable(byId("open-settings"), areKnown);
  effort.disabled = !areKnown;
  if (effort.value !== settings.effort) effort.value = settings.effort;
  setText(byId("effort-cost"), effortCost(settings.effort, model));
  show(byId("settings-changed"), settings.system || settings.temperature !== null);
  if (!model) return;
  Object.assign(temperature, { placeholder: model.temperature, disabled: model.greedy });
  setText(byId("temperature-help"), temperatureHelp(model));
}

effort.addEventListener("change", () => {
  remember("effort", effort.value);
  choose({ effort: effort.value });
});
system.addEventListener("input", () => choose({ system: system.value }));
temperature.addEventListener("input", () => {
  const typed = temperature.value ? temperature.valueAsNumber : null;
  choose({ temperature: temperature.validity.valid ? typed : temperatureBefore });
});
onClick("open-settings", () => {
  if (!isUsable(byId("open-settings"))) return;
  temperatureBefore = state.settings.temperature;
  temperature.value = temperatureBefore ?? "";
  system.value = state.settings.system;
  ask("settings");
});
