// The dialog that asks for the API key. The key is kept in sessionStorage, which ends with the tab.

import { checkKey, useKey } from "./api.js";
import { byId, preventingDefault, setText } from "./dom.js";
import { clearFailure, explain } from "./notices.js";
import { attempt } from "./storage.js";

export function askForKeyIfRefused(error) {
  if (error.code === "invalid_api_key") byId("lock").showModal();
}

async function unlock() {
  const key = byId("key").value.trim();
  useKey(key);
  try {
    await checkKey();
  } catch (error) {
    return setText(byId("key-error"), explain(error));
  }
  attempt(() => sessionStorage.setItem("cake.key", key));
  byId("unlock").reset();
  setText(byId("key-error"), "");
  clearFailure();
  byId("lock").close();
  byId("message").focus();
}

byId("unlock").onsubmit = preventingDefault(unlock);
useKey(attempt(() => sessionStorage.getItem("cake.key")) ?? "");
checkKey().catch(askForKeyIfRefused);
