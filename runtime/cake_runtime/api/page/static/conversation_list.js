// The list of kept conversations.

import { Conversation } from "./conversation.js";
import { byId, element } from "./dom.js";

const dialog = byId("chats");
const list = byId("chat-list");

/** `onDelete` is called with the conversation that the user wants deleted. */
export function showChats(currentId, onDelete) {
  list.replaceChildren(...Conversation.all().map((conversation) => row(conversation, currentId, onDelete)));
  dialog.showModal();
}

function row(conversation, currentId, onDelete) {
  const { id, readable, turns, updated } = conversation;
  const title = readable ? conversation.title || "Empty chat" : "Unreadable chat";
  const time = new Date(updated).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const note = readable ? `${turns.length ? "" : "Draft · "}${time}` : "Damaged, or from a newer release";
  const link = { href: `#${id}`, ariaCurrent: id === currentId ? "page" : null, onclick: () => dialog.close() };

  const remove = () => {
    if (!confirm(`Delete “${title}”?`)) return;
    const neighbour = node.nextSibling ?? node.previousSibling ?? dialog;
    node.remove();
    onDelete(conversation);
    neighbour.querySelector("button").focus();
  };
  const node = element("li", {},
    element("a", readable ? link : {}, element("span", {}, title), element("span", { className: "note" }, note)),
    element("button", { type: "button", className: "quiet", ariaLabel: `Delete ${title}`, onclick: remove }, "Delete"));
  return node;
}
