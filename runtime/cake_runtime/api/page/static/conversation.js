// A conversation, and how it is kept. Each has a record of its own, so that tabs do not write over
// each other's. Its draft has another, so that typing in one tab does not conflict with a reply in another.

import { areImages } from "./images.js";
import { Record, attempt, decode, encode, hasTypes, namesAfter } from "./storage.js";

const SETTINGS = { system: "string", temperature: "string" };
const TURN = { question: "string", reasoning: "string", answer: "string", speed: "string", ending: "string" };
const TITLE_LENGTH = 80;

/** The conversations that the browser refused to store, by id, with its error. They last as long as the page. */
const unsaved = new Map();
const settingsRecord = new Record("settings");
let lastSettings = decode(settingsRecord.read(), SETTINGS) ?? { system: "", temperature: "" };

export class Conversation {
  turns = [];
  draft = "";
  /** Those attached to the draft. The list is replaced, and never changed. */
  images = [];
  settings = lastSettings;
  /** The name of a gateway's model. A conversation with a master has none. */
  model;
  updated = Date.now();
  readable = true;
  #record;
  #draftRecord;

  constructor(id = newId()) {
    this.#useId(id);
  }

  /** An id that is not stored gives an empty conversation. */
  static open(id) {
    if (unsaved.has(id)) return unsaved.get(id).conversation;
    const conversation = new Conversation(id);
    conversation.refresh();
    const draft = decode(conversation.#draftRecord.read(), { text: "string" });
    conversation.draft = draft?.text ?? "";
    if (areImages(draft?.images)) conversation.images = draft.images;
    return conversation;
  }

  /** The newest comes first. */
  static all() {
    const ids = new Set([...namesAfter("conversation."), ...unsaved.keys()]);
    return [...ids].map(Conversation.open).sort((a, b) => b.updated - a.updated);
  }

  /** Why a conversation is not stored, if one is not. */
  static get storageError() {
    return [...unsaved.values()].at(0)?.error;
  }

  get isEmpty() {
    return !this.turns.length && !this.draft.trim() && !this.images.length;
  }

  get title() {
    const { question, images } = this.turns[0] ?? { question: this.draft, images: this.images };
    return question.trim().slice(0, TITLE_LENGTH) || (images?.length ? "An image" : "");
  }

  /** The request for the reply to the last turn. */
  request() {
    const { system, temperature } = this.settings;
    const messages = system.trim() ? [{ role: "system", content: system }] : [];
    for (const { question, images, answer } of this.turns) {
      // Chat templates want alternating turns, so a question with no answer joins the next.
      const content = images ? [...images.map(imagePart), ...partsOf(question)] : question;
      if (messages.at(-1)?.role === "user") messages.at(-1).content = joined(messages.at(-1).content, content);
      else messages.push({ role: "user", content });
      if (answer) messages.push({ role: "assistant", content: answer });
    }
    return { messages, ...(temperature && { temperature: Number(temperature) }) };
  }

  /** New conversations start with these settings too. */
  configure(settings) {
    this.settings = lastSettings = settings;
    attempt(() => settingsRecord.write(encode(settings)));
  }

  /** Takes over what another tab has stored, unless that would lose something. */
  refresh() {
    if (!this.#record.isChanged || unsaved.has(this.id)) return;
    const text = this.#record.peek();
    const { turns, settings, updated, model } = decode(text, { updated: "number" }) ?? {};
    this.readable = hasTypes(settings, SETTINGS) && Array.isArray(turns) && turns.every(isTurn);
    if (!this.readable) return;
    Object.assign(this, { turns, settings, updated, model: model && typeof model === "string" ? model : undefined });
    this.#record.seen = text;
  }

  /** If another tab has changed the same record, both versions are kept: this one gets a new id. */
  save() {
    unsaved.delete(this.id);
    try {
      this.#write();
    } catch (error) {
      unsaved.set(this.id, { conversation: this, error });
    }
  }

  #write() {
    const { updated, settings, turns, model, draft, images } = this;
    const wanted = [
      [this.#record, this.isEmpty ? null : encode({ updated, settings, turns, model })],
      [this.#draftRecord, draft.trim() || images.length ? encode({ text: draft, ...(images.length && { images }) }) : null],
    ];
    // Without a change, this must not bring back what another tab has deleted, nor remove what it has begun.
    if (wanted.every(([record, text]) => text === record.seen)) return;
    if (this.isEmpty && wanted.some(([record]) => record.isChanged)) return;
    if (wanted.some(([record, text]) => text && text !== record.seen && record.isChanged)) {
      this.#useId(newId());
      return this.#write();
    }
    for (const [record, text] of wanted) if (!record.isChanged) record.write(text);
  }

  #useId(id) {
    this.id = id;
    this.#record = new Record(`conversation.${id}`);
    this.#draftRecord = new Record(`draft.${id}`);
  }

  /** The room that this frees may be enough for the unsaved ones. */
  delete() {
    unsaved.delete(this.id);
    this.#record.write(null);
    this.#draftRecord.write(null);
    for (const { conversation } of [...unsaved.values()]) conversation.save();
  }
}

const isTurn = (turn) => hasTypes(turn, TURN) && areImages(turn.images ?? []);
const imagePart = (url) => ({ type: "image_url", image_url: { url } });
const partsOf = (content) => (Array.isArray(content) ? content : content ? [{ type: "text", text: content }] : []);
const joined = (...contents) => (contents.some(Array.isArray) ? contents.flatMap(partsOf) : contents.join("\n\n"));

// crypto.randomUUID is missing over plain HTTP.
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
