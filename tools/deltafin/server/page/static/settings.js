// The effort beside the message box, and the dialog with the system prompt and the temperature.

import { ask } from "./dialogs.js";
import { byId, isUsable, setText, setUsable, show } from "./dom.js";
import { recall, remember } from "./storage.js";
import { effortCost } from "./words.js";

// A null temperature is the server's usual one for the model that it has loaded.
export function usualSettings(model) {
  return { system: "", effort: recall("effort") ?? model?.effort ?? "low", temperature: null };
}

// `current` gives the settings. `onChoice` takes those that changed, as they are typed, so closing the dialog in any
// way loses nothing.
export function setUpSettings(current, onChoice) {
  let temperatureBefore = null; // it holds while the field is wrong, and not the 2 that was typed on the way to 2.5
  const [effort, system, temperature] = ["effort", "system", "temperature"].map(byId);
  effort.addEventListener("change", () => {
    remember("effort", effort.value);
    onChoice({ effort: effort.value });
  });
  system.addEventListener("input", () => onChoice({ system: system.value }));
  temperature.addEventListener("input", () => {
    const typed = temperature.value ? temperature.valueAsNumber : null;
    onChoice({ temperature: temperature.validity.valid ? typed : temperatureBefore });
  });
  byId("open-settings").addEventListener("click", () => {
    if (!isUsable(byId("open-settings"))) return;
    temperatureBefore = current().temperature;
    temperature.value = temperatureBefore ?? "";
    system.value = current().system;
    ask("settings-dialog");
  });
}

// Until a conversation's own settings are known, a change would replace what the user has not seen.
export function showSettings({ system, effort, temperature }, model, areKnown) {
  setUsable(byId("open-settings"), areKnown);
  byId("effort").disabled = !areKnown;
  if (byId("effort").value !== effort) byId("effort").value = effort;
  setText(byId("effort-cost"), effortCost(effort, model));
  show(byId("settings-changed"), system || temperature !== null);
  if (!model) return;
  Object.assign(byId("temperature"), { placeholder: model.temperature, disabled: model.greedy });
  setText(byId("temperature-help"), temperatureHelp(model));
}

function temperatureHelp({ greedy, toy }) {
  if (greedy) return "The server was started with --greedy, so it always takes the likeliest token.";
  const usual = toy ? "0 for the toy" : "1, which Moonshot recommends, with a top-p of 0.95";
  return `From 0, the same answer every time, to 2. Left empty it is ${usual}.`;
}
