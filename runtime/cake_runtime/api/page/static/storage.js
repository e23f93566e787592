// Versioned records in the browser's localStorage, which may be full, blocked, or hold anything.

const VERSION = 1;
const PREFIX = "cake.";

export const encode = (record) => JSON.stringify({ version: VERSION, ...record });

/** Returns null for what is not a record of this version with these types of field. */
export function decode(text, types) {
  const { version, ...record } = attempt(() => JSON.parse(text)) ?? {};
  return version === VERSION && hasTypes(record, types) ? record : null;
}

export const hasTypes = (record, types) =>
  Object.entries(types).every(([field, type]) => typeof record?.[field] === type);

/** One stored text, which other tabs may write too. Null stands for none. */
export class Record {
  seen = null; // The text as this tab last read or wrote it.
  #key;

  constructor(name) {
    this.#key = PREFIX + name;
  }

  /** Whether a write would destroy a text that this tab has not seen. */
  get isChanged() {
    return ![null, this.seen].includes(this.peek());
  }

  peek() {
    return attempt(() => localStorage.getItem(this.#key));
  }

  read() {
    return (this.seen = this.peek());
  }

  /** Throws if the storage is too full for the text, or blocked. */
  write(text) {
    if (text === null) attempt(() => localStorage.removeItem(this.#key));
    else localStorage.setItem(this.#key, text);
    this.seen = text;
  }
}

/** The rest of each name that has this start. */
export function namesAfter(start) {
  const keys = attempt(() => Object.keys(localStorage)) ?? [];
  return keys.filter((key) => key.startsWith(PREFIX + start)).map((key) => key.slice((PREFIX + start).length));
}

/** Returns null if the action throws. */
export function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}
