// The dialog for the system prompt and the temperature.

import { byId } from "./dom.js";

const [system, temperature] = [byId("system"), byId("temperature")];

/** Calls `onChange` at each edit, so that nothing is lost however the dialog is left. */
export function editSettings(settings, onChange) {
  system.value = settings.system;
  temperature.value = settings.temperature;
  byId("settings-form").oninput = () =>
    onChange({ system: system.value, temperature: temperature.validity.valid ? temperature.value : settings.temperature });
  byId("settings").showModal();
}

/** Says what is set, because it changes replies while the dialog is closed. */
export function drawSettings({ system, temperature }) {
  const inUse = [system.trim() && "System prompt", temperature && `Temperature ${temperature}`];
  byId("in-use").textContent = inUse.filter(Boolean).join(" · ");
}
