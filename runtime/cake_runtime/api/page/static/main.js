// The open conversation and its controls. The address's fragment names it, so reload and Back work.

import { complete } from "./api.js";
import { Conversation } from "./conversation.js";
import { showChats } from "./conversation_list.js";
import { byId, preventingDefault } from "./dom.js";
import { drawImages, onFiles, readImage } from "./images.js";
import { askForKeyIfRefused, keyFor } from "./lock.js";
import { drawChoice, modelFor, nameToRequest, onChoice, statusFor } from "./models.js";
import { clearFailure, showFailure, showStorageError, showTask, showUnreadable } from "./notices.js";
import { paced } from "./pace.js";
import { drawOffline, drawPipeline } from "./pipeline.js";
import { Reply } from "./reply.js";
import { follow } from "./scroll.js";
import { drawSettings, editSettings } from "./settings.js";
import { drawTurns } from "./transcript.js";

const DRAW_MS = 30;
const SAVE_MS = 1000;
const POLL_MS = 500;
const box = byId("message");
const drawSoon = paced(draw, DRAW_MS, requestAnimationFrame);
const saveSoon = paced(save, SAVE_MS);

let conversation;
let inFlight = null; // The reply that is streaming, and its AbortController.
let isWaking = false;
let reading = null; // The promise of the files that are being attached.

async function send() {
  while (reading) await reading;
  // The first line's indentation is kept, since it may be code.
  const question = box.value.replace(/^\s*\n/, "").trimEnd();
  box.focus();
  if (!(question || conversation.images.length) || inFlight) return;
  const [reply, controller] = [new Reply(question, conversation.images), new AbortController()];
  inFlight = { reply, controller };
  conversation.turns.push(reply.turn);
  conversation.updated = Date.now();
  setDraft("", []);
  clearFailure();
  draw();
  follow();
  let model;
  try {
    model = await nameToRequest(conversation.model);
    if (controller.signal.aborted) return;
    conversation.model = model ?? conversation.model;
    for await (const chunk of complete({ ...conversation.request(), model }, keyFor(model), controller.signal)) {
      if (controller.signal.aborted) return;
      reply.addChunk(chunk);
      drawSoon();
      saveSoon();
    }
    if (!controller.signal.aborted) end();
  } catch (error) {
    if (controller.signal.aborted) return;
    end("unfinished");
    showFailure(error, conversation);
    askForKeyIfRefused(error, model);
  }
}

/** Ends the reply. If it ends early with nothing to show, its question returns to the input box. */
function end(earlyEnding) {
  if (!inFlight) return;
  const { reply, controller } = inFlight;
  inFlight = null;
  controller.abort();
  if (earlyEnding) reply.turn.ending = earlyEnding;
  if (earlyEnding && reply.isEmpty) {
    const { question, images = [] } = conversation.turns.pop();
    setDraft([question, box.value].filter(Boolean).join("\n\n"), [...images, ...conversation.images]);
  }
  save();
  draw();
}

const stop = () => end("stopped");

function setDraft(text, images) {
  box.value = conversation.draft = text;
  conversation.images = images;
  save();
}

function attach(files) {
  clearFailure();
  const done = Promise.resolve(reading).then(async () => {
    for (const file of files) {
      const image = await readImage(file).catch(() => showUnreadable(file));
      if (image) setImages([...conversation.images, image]);
    }
    if (reading === done) reading = null;
  });
  reading = done;
}

function setImages(images) {
  conversation.images = images;
  save();
  draw();
  box.focus();
}

const removeImage = (index) => setImages(conversation.images.toSpliced(index, 1));

function save() {
  const { id } = conversation;
  conversation.save();
  // A conflict with another tab's version gives the conversation a new id.
  if (conversation.id !== id && location.hash === `#${id}`) replaceAddress();
  showStorageError(Conversation.storageError);
}

function draw() {
  drawTurns(conversation.turns, inFlight?.reply.turn, isWaking);
  drawChoice(conversation.model);
  drawSettings(conversation.settings);
  drawImages(byId("attached"), conversation.images, removeImage);
  if (!inFlight && document.activeElement === byId("stop")) box.focus(); // That button is about to be hidden.
  byId("stop").hidden = !inFlight;
  byId("send").ariaDisabled = String(Boolean(inFlight));
}

function open(next) {
  conversation = next;
  box.value = next.draft;
  clearFailure();
  drawTurns([]);
  draw();
  follow();
  box.focus();
}

function openAddress() {
  const named = location.hash.length > 1 && Conversation.open(location.hash.slice(1));
  open(named?.readable ? named : new Conversation());
  replaceAddress();
}

const replaceAddress = () => history.replaceState(null, "", `#${conversation.id}`);

function newChat() {
  stop();
  if (conversation.isEmpty) return box.focus();
  save();
  open(new Conversation());
  history.pushState(null, "", `#${conversation.id}`);
}

function sendInNewChat() {
  const question = box.value;
  const { model, images } = conversation;
  setDraft("", []);
  newChat();
  conversation.model = model;
  setDraft(question, images);
  send();
}

function deleteChat(chosen) {
  if (chosen.id === conversation.id) {
    stop();
    open(new Conversation());
    replaceAddress();
  }
  chosen.delete();
  save();
}

function configure(settings) {
  conversation.configure(settings);
  save();
  draw();
}

/** A reply that is arriving goes on, but one that has not begun would come from the wrong model. */
function choose(model) {
  if (inFlight?.reply.isEmpty) stop();
  conversation.model = model;
  clearFailure();
  save();
  draw();
}

async function followStatus() {
  for (;;) {
    if (!document.hidden) await statusFor(conversation.model).then(drawStatus, drawFailure);
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
}

function drawStatus(status) {
  const chosen = modelFor(conversation.model);
  if (chosen && chosen !== status.model) return; // The user has chosen another meanwhile.
  drawPipeline(status);
  showTask(status);
  byId("attach").hidden = !status.images;
  drawChoice(conversation.model);
  const wasWaking = isWaking;
  isWaking = status.state === "waking";
  if (isWaking !== wasWaking) draw();
}

/** A model that has just gone is no longer listed at the next poll. */
const drawFailure = (error) => error.code === "model_not_found" || drawOffline();

function showOtherTabsChanges() {
  if (inFlight) return;
  conversation.refresh();
  draw();
}

byId("composer").onsubmit = preventingDefault(send);
byId("stop").onclick = stop;
byId("clear").onclick = newChat;
byId("resend").onclick = sendInNewChat;
byId("show-chats").onclick = () => {
  save();
  showChats(conversation.id, deleteChat);
};
byId("show-settings").onclick = () => editSettings(conversation.settings, configure);
onChoice(choose);
onFiles(attach);
box.oninput = () => {
  conversation.draft = box.value;
  saveSoon();
};
box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) send(); // Enter may still be held from pressing Stop.
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) stop();
};
window.onhashchange = () => {
  stop();
  save();
  openAddress();
};
window.onstorage = window.onpageshow = showOtherTabsChanges;
document.onvisibilitychange = save; // A phone may end a hidden tab without another event.
window.onpagehide = () => {
  end("unfinished");
  save();
};

const wide = matchMedia("(min-width: 50rem)");
(wide.onchange = () => (byId("pipeline").open = wide.matches))();

openAddress();
followStatus();
