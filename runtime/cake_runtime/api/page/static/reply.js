// Collects the chunks of a streamed reply into a turn, and measures their speed.

export class Reply {
  #tokens = 0;
  #sentAt = performance.now();
  #first; // The arrival time and token count of the first chunk.

  constructor(question, images) {
    // A reload leaves the turn as it was last stored, so it is "unfinished" until it ends.
    this.turn = { question, reasoning: "", answer: "", speed: "", ending: "unfinished" };
    if (images.length) this.turn.images = images;
  }

  get isEmpty() {
    return !this.turn.answer && !this.turn.reasoning;
  }

  addChunk({ choices: [choice], usage }) {
    this.turn.answer += choice?.delta?.content ?? "";
    this.turn.reasoning += choice?.delta?.reasoning_content ?? "";
    if (choice?.finish_reason) this.turn.ending = choice.finish_reason === "length" ? "cut off at the token limit" : "";
    if (usage?.completion_tokens > this.#tokens) this.#count(usage.completion_tokens);
  }

  /** A chunk may hold several tokens. The rate excludes the time to the first, which is spent on the prefill. */
  #count(tokens) {
    const now = performance.now();
    this.#tokens = tokens;
    this.#first ??= { at: now, tokens };
    const seconds = (now - this.#first.at) / 1000;
    this.turn.speed = [
      seconds > 0 && `${((tokens - this.#first.tokens) / seconds).toFixed(1)} tokens/s`,
      `${tokens} ${tokens === 1 ? "token" : "tokens"}`,
      `first after ${((this.#first.at - this.#sentAt) / 1000).toFixed(2)} s`,
    ].filter(Boolean).join(" · ");
  }
}
