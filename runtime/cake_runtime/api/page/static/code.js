// A block of code, with its language and a button that copies it.

import { element } from "./dom.js";

const FEEDBACK_MS = 2000;

export function codeBlock(text, language) {
  return element("figure", {},
    element("figcaption", {},
      element("span", {}, language),
      element("button", { type: "button", className: "quiet", ariaLive: "polite", onclick: copy }, "Copy")),
    element("pre", { tabIndex: 0 }, element("code", {}, text.replace(/\n$/, ""))));
}

async function copy({ currentTarget: button }) {
  const code = button.closest("figure").querySelector("code");
  button.textContent = (await toClipboard(code)) ? "Copied" : "Selected: press Ctrl+C";
  setTimeout(() => (button.textContent = "Copy"), FEEDBACK_MS);
}

async function toClipboard(node) {
  try {
    await navigator.clipboard.writeText(node.textContent);
    return true;
  } catch {
    // A page that comes over plain HTTP from another machine has no clipboard API.
    getSelection().selectAllChildren(node);
    return document.execCommand("copy");
  }
}
