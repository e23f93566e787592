// Errors and warnings, with what to do about each. They sit above the input box, so they stay in view.

import { byId, setText } from "./dom.js";

/** `conversation` is as it is after the failure, when a question with no reply is its draft again. */
export function showFailure(error, conversation) {
  const isTooLong = error.code === "context_length_exceeded" || error.status === 413;
  setText(byId("error"), isTooLong ? overflowAdvice(conversation) : explain(error));
  byId("resend").hidden = !(isTooLong && conversation.turns.length);
  byId("failure").hidden = false;
}

export function showUnreadable(file) {
  setText(byId("error"), `The browser cannot read ${file.name} as an image. Attach a JPEG, PNG, WebP or GIF file.`);
  byId("resend").hidden = true;
  byId("failure").hidden = false;
}

/** A model that writes no text has this notice in place of the input box. */
export function showTask({ model, task }) {
  const notices = {
    embed: `${model} makes embeddings, and writes no text. Use it with /v1/embeddings or /api/embed.`,
    rerank: `${model} reranks documents, and writes no text. Use it with /v1/rerank.`,
  };
  setText(byId("task"), notices[task]);
  byId("composer").hidden = task in notices;
}

export function clearFailure() {
  setText(byId("error"), "");
  byId("failure").hidden = true;
}

export function showStorageError(error) {
  const warning = error?.name === "QuotaExceededError"
    ? "The browser's storage is full, so a reload would lose the newest messages. Delete some under Chats."
    : "The browser blocks this page's storage, so a reload would lose your chats. Allow site data to keep them.";
  setText(byId("storage"), error && warning);
}

export function explain(error) {
  if (error.code === "invalid_api_key") return "The server refused the API key. Enter the right one to go on.";
  return `${sentence(error.message)} ${adviceFor(error)}`;
}

function adviceFor({ code, status }) {
  if (code === "unreachable") return "Check that the server is running, then send again.";
  if (code === "model_not_found") return "Choose another model, or wait for one to be added.";
  if (code === "cannot_wake") return "Choose another model meanwhile.";
  if (status === 401 || status === 403) return "Reload the page to log in again.";
  if (status === 429 || status === 503) return "Wait a moment, then send again.";
  if (status === 400) return "Change the message or the settings, or start a new chat.";
  return "Try again. If it keeps failing, see the server's log.";
}

/** Blames the longest part of the prompt, since shortening any other would not help much. */
function overflowAdvice({ draft, images, settings: { system }, turns }) {
  if (images.length || turns.some((turn) => turn.images)) {
    return `This chat and its images are too large for the model's context. ${turns.length ? "Start a new chat" : "Remove an image, or shorten the message"}.`;
  }
  const history = turns.reduce((sum, { question, answer }) => sum + question.length + answer.length, 0);
  if (draft.length >= Math.max(history, system.length)) {
    return `This message is too long for the model's context. Shorten it${history ? ", or try a new chat" : ""}.`;
  }
  if (history >= system.length) return "This chat has filled the model's context. Start a new chat to go on.";
  return "The system prompt leaves too little of the model's context. Shorten it under Settings.";
}

const sentence = (text) => text.replace(/^./, (first) => first.toUpperCase()).replace(/[.\s]*$/, ".");
