// Shows a conversation's turns: each question, and its reply's reasoning, answer and speed.

import { byId, element, setText } from "./dom.js";
import { drawImages } from "./images.js";
import { MarkdownView } from "./markdown.js";

const views = [];

/** `streaming` is the turn whose reply is arriving, if any. `isWaking` says that it waits for its model. */
export function drawTurns(turns, streaming, isWaking) {
  views.splice(turns.length).forEach((view) => view.node.remove());
  turns.forEach((turn, index) => {
    if (!views[index]) byId("turns").append((views[index] = new TurnView()).node);
    views[index].draw(turn, turn === streaming, isWaking);
  });
}

class TurnView {
  #wasThinking = false;
  #images = element("ul", { className: "images", ariaLabel: "Your images" });
  #question = element("article", { className: "question", ariaLabel: "You" });
  #reasoning = new MarkdownView("thoughts");
  #panel = element("details", { className: "reasoning" }, element("summary", {}, "Reasoning"), this.#reasoning.node);
  #answer = new MarkdownView("answer");
  #footer = element("p", { className: "note speed" });
  #reply = element("article", { className: "reply", ariaLabel: "Reply" }, this.#panel, this.#answer.node, this.#footer);
  node = element("div", {}, this.#images, this.#question, this.#reply);

  draw({ question, images, reasoning, answer, speed, ending }, isStreaming, isWaking) {
    drawImages(this.#images, images);
    setText(this.#question, question);
    this.#reasoning.draw(reasoning);
    this.#answer.draw(answer);
    const waiting = isWaking ? "Waking the model…" : "Waiting for the first token…";
    setText(this.#footer, isStreaming ? speed || waiting : [speed, ending].filter(Boolean).join(" · "));
    this.#reply.ariaBusy = String(isStreaming);

    // The panel opens and closes only when this changes, so that the user's own choice stays.
    const isThinking = Boolean(reasoning) && !answer;
    if (isThinking !== this.#wasThinking) this.#panel.open = this.#wasThinking = isThinking;
    this.#panel.hidden = !reasoning;
  }
}
