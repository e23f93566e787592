// The dialog that asks for an API key. Keys are kept in sessionStorage, which ends with the tab.
// A gateway without a key of its own may have models that each need theirs.

import { checkKey } from "./api.js";
import { byId, preventingDefault, setText } from "./dom.js";
import { clearFailure, explain } from "./notices.js";
import { attempt } from "./storage.js";

const entered = new Map(); // The storage may be blocked.
let lockedModel; // Whose key the dialog asks for, if not the server's.

const itemOf = (model) => (model ? `cake.key.${model}` : "cake.key");
const kept = (model) => entered.get(itemOf(model)) ?? attempt(() => sessionStorage.getItem(itemOf(model)));

export const keyFor = (model) => kept() || kept(model) || "";

export async function askForKeyIfRefused(error, model) {
  if (error.code !== "invalid_api_key") return;
  const isServerOpen = model && (await checkKey("").then(() => true, () => false));
  lockedModel = isServerOpen ? model : undefined;
  setText(byId("lock-title"), `${lockedModel ?? "This server"} needs an API key`);
  setText(byId("key-error"), lockedModel && kept(lockedModel) && explain(error));
  byId("lock").showModal();
}

/** A model's key is checked only by the next message, since a check would wake the model. */
async function unlock() {
  const key = byId("key").value.trim();
  try {
    await checkKey(key);
  } catch (error) {
    return setText(byId("key-error"), explain(error));
  }
  keep(undefined, ""); // A server that needs no key must not pass an old one on to its models.
  keep(lockedModel, key);
  byId("unlock").reset();
  setText(byId("key-error"), "");
  clearFailure();
  byId("lock").close();
  byId("message").focus();
}

function keep(model, key) {
  entered.set(itemOf(model), key);
  attempt(() => sessionStorage.setItem(itemOf(model), key));
}

byId("unlock").onsubmit = preventingDefault(unlock);
checkKey(keyFor()).catch(askForKeyIfRefused);
