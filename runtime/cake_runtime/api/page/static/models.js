// The choice among models and adapters. A master without adapters has no choice, and its requests name no model.

import { ApiError, status } from "./api.js";
import { byId, element, update } from "./dom.js";
import { Record, attempt, decode, encode } from "./storage.js";

const select = byId("model-choice");
const lastRecord = new Record("model");
let lastChosen = decode(lastRecord.read(), { name: "string" })?.name;
/** The choices, each with the name of its `base` model, or null if there is no choice. It is undefined until the server has answered. */
let models;

/**
 * The status of the master of `modelFor(wanted)`. `/status` needs no key, lists no aliases, and wakes nothing.
 * On a gateway, `state` may also be "asleep", "waking", "starting" or "unavailable".
 */
export async function statusFor(wanted) {
  const own = await readModels();
  if (!models) return own;
  const name = modelFor(wanted);
  const listed = find(name);
  if (!listed) return { state: "unavailable", message: absence(name), model: name ?? "Cake", stages: [] };
  const master = own.models ? await status(listed.base) : own;
  const state = { Asleep: "asleep", Starting: "starting" }[master.reason];
  return { ...master, model: name, state: state ? (listed.waiting ? "waking" : state) : master.state };
}

/** The name to put in a request. It throws if the model has gone, or another might answer in its place. */
export async function nameToRequest(wanted) {
  if (models === undefined) await readModels();
  const name = modelFor(wanted);
  if (models && !find(name)) throw new ApiError(absence(name), "model_not_found");
  return name;
}

/** A conversation without a model of its own gets the last one chosen, or else the first. */
export function modelFor(wanted) {
  return models ? wanted ?? (find(lastChosen) ?? models[0])?.name : undefined;
}

export function drawChoice(wanted) {
  const name = modelFor(wanted);
  const options = (models ?? []).map((model) => element("option", { value: model.name }, model.name));
  if (name && !find(name)) options.unshift(element("option", { value: name, disabled: true }, name));
  update(select, options);
  if (select.value !== name) select.value = name;
  select.hidden = options.length < 2;
  byId("model").classList.toggle("unseen", !select.hidden);
}

export function onChoice(action) {
  select.onchange = () => {
    lastChosen = select.value;
    attempt(() => lastRecord.write(encode({ name: lastChosen })));
    action(lastChosen);
  };
}

async function readModels() {
  const own = await status();
  const bases = own.models ?? (own.adapters?.length ? [{ name: own.model, adapters: own.adapters }] : null);
  models = bases && bases.flatMap(withAdapters);
  return own;
}

function withAdapters(model) {
  const names = [model.name, ...(model.adapters ?? []).map((adapter) => `${model.name}:${adapter}`)];
  return names.map((name) => ({ ...model, name, base: model.name }));
}

const find = (name) => models.find((model) => model.name === name);
const absence = (name) => (name ? `${name} is no longer served here` : "this server has no model yet");
