// Renders a chat model's Markdown as DOM nodes. Embedded HTML stays text, and nothing is fetched.

import { codeBlock } from "./code.js";
import { element, update } from "./dom.js";
import { parse } from "./syntax.js";

// More text can still change the last two blocks: "2" is a paragraph, but "2." joins the list above it.
const OPEN_BLOCKS = 2;

const BUILDERS = {
  text: ({ content }) => content,
  inline: ({ children }) => build(children),
  formula: ({ content }) => element("p", {}, content),
  code_inline: ({ content }) => element("code", {}, content),
  code_block: ({ content }) => codeBlock(content),
  fence: ({ content, info }) => codeBlock(content, info.trim()),
  heading_open: ({ markup }) => element(`h${Math.min(markup.length + 1, 6)}`), // h1 is the page's title.
  list_item_open: ({ info }) => element("li", info ? { value: Number(info) } : {}),
  table_open: () => element("table", { tabIndex: 0 }),
  th_open: cell,
  td_open: cell,
  link_open: (token) => anchor(token.attrGet("href")),
  // An image is shown as a link, because loading it could leak data that the model put in its URL.
  image: (token) => anchor(token.attrGet("src"), token.content || token.attrGet("src")),
};

export function markdown(text) {
  return build(parse(text));
}

/** Shows a text that grows. Finished blocks are not parsed again, so a draw costs only the last ones. */
export class MarkdownView {
  #text = "";
  #finished = { characters: 0, blocks: 0 };

  constructor(className) {
    this.node = element("div", { className });
  }

  draw(text) {
    if (text === this.#text) return;
    if (!text.startsWith(this.#text)) this.#finished = { characters: 0, blocks: 0 };
    this.#text = text;
    const rest = text.slice(this.#finished.characters);
    const tokens = parse(rest);
    update(this.node, build(tokens), this.#finished.blocks);

    const blocks = tokens.filter(({ level, nesting }) => level === 0 && nesting >= 0);
    if (blocks.length <= OPEN_BLOCKS) return;
    const [firstOpenLine] = blocks.at(-OPEN_BLOCKS).map;
    this.#finished.characters += rest.split(/(?<=\n|\r(?!\n))/, firstOpenLine).join("").length;
    this.#finished.blocks += blocks.length - OPEN_BLOCKS;
  }
}

/** A token's tag comes from the parser's own rules, never from the text. */
function build(tokens) {
  const open = [new DocumentFragment()];
  for (const token of tokens) {
    if (token.nesting < 0) {
      open.pop();
      continue;
    }
    const built = BUILDERS[token.type]?.(token) ?? element(token.tag);
    for (const node of [built].flat()) open.at(-1).append(node);
    if (token.nesting > 0) open.push(built);
  }
  return [...open[0].childNodes];
}

function cell(token) {
  const alignment = token.attrGet("style")?.replace("text-align:", "");
  return element(token.tag, alignment ? { className: alignment } : {});
}

function anchor(href, text) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, text);
}
