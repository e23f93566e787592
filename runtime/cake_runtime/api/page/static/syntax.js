// markdown-it, configured for a chat model's text. A model writes formulas, paths and code in the
// middle of prose without escaping them, and plain CommonMark would take their characters for markup.

import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

// Formulas have a maximum length, so that many unclosed ones still parse in linear time.
const FORMULA = /\\\([^`]{1,500}?\\\)|\\\[[^`]{1,500}?\\\]|\$\$[^`]{1,500}?\$\$|\$(?!\s)[^$`\n]{1,500}(?<![\s\\*])\$(?!\w)/y;
const FORMULA_ENDS = new Map([["\\[", "\\]"], ["$$", "$$"]]);
// An escape, unless it is part of a path or a pattern, as in C:\*.txt, dir\sub\_build and \d+\*.
const ESCAPE = /(?<![:.%\\]|\\[^\s*_`#|~$]\S{0,200})\\([*_`#|~$])/y;
// Chinese, Japanese and Korean put no space around emphasis, so their letters are not operands.
const OPERAND = String.raw`(?![\p{scx=Han}\p{scx=Hira}\p{scx=Kana}\p{scx=Hang}\p{sc=Thai}])[\p{L}\p{N}]`;
const NOT_OPENING = new RegExp(
  String.raw`(?<=${OPERAND}|[)\]}^\\])\*|(?<=[./])\*(?!\*+\p{L})|\*(?=[.,/)])|__[a-z\d_]{1,50}__`, "uy");
const NOT_CLOSING = new RegExp(String.raw`\*(?=${OPERAND}|\()|(?<=/)\*+[./]`, "uy");
const EMPTY_LINK = /(?<=(?<!!)\[)\]|\]\(\s*\)/y; // At the label's end. An image needs no text.

const parser = new MarkdownIt({ linkify: true });
// These would drop or change "&amp;", the indentation of a line, a line of "=", and "[1]: source".
parser.disable(["entity", "newline", "lheading", "reference"]);
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // setup.py is a file, not a site.
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.normalizeLinkText = (url) => url;
parser.block.ruler.before("table", "formula", formulaBlock, { alt: ["paragraph"] });
parser.core.ruler.after("block", "indentation", keepIndentation);
parser.core.ruler.after("block", "cells", keepExtraCells);
parser.inline.ruler.before("escape", "formula", formula);
parser.inline.ruler.at("escape", escape);

/** Keeps the marks in (a+b)*c*(d), x**2 + y**2, globs and __init__ from being emphasis. */
parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    run.can_open &&= !matchAt(NOT_OPENING, this.src, start);
    run.can_close &&= !matchAt(NOT_CLOSING, this.src, start);
    return run;
  }
};

/** A link needs a text and an address, or it would eat characters, as in handlers[name](). */
const { parseLinkLabel } = parser.helpers;
parser.helpers.parseLinkLabel = (state, start, ...rest) => {
  const end = parseLinkLabel(state, start, ...rest);
  return end < 0 || matchAt(EMPTY_LINK, state.src, end) ? -1 : end;
};

/** Returns markdown-it's flat list of tokens. */
export const parse = (text) => parser.parse(text, {});

function matchAt(pattern, text, position) {
  pattern.lastIndex = position;
  return pattern.exec(text);
}

/** Reads `source` at the parser's position as plain text. */
function literal(state, silent, source, text = source) {
  if (!source || state.pos + source.length > state.posMax) return false;
  if (!silent) state.pending += text;
  state.pos += source.length;
  return true;
}

function formula(state, silent) {
  return literal(state, silent, matchAt(FORMULA, state.src, state.pos)?.[0]);
}

function escape(state, silent) {
  if (state.src[state.pos] !== "\\") return false;
  const [source, character] = matchAt(ESCAPE, state.src, state.pos) ?? [];
  return literal(state, silent, source, character);
}

/** A formula on lines of its own, where a line that starts with "-" or "+" is not a list. */
function formulaBlock(state, first, end, silent) {
  const lineAt = (line) => state.getLines(line, line + 1, 0, false).trim();
  const closing = FORMULA_ENDS.get(lineAt(first));
  if (!closing || silent) return Boolean(closing);
  state.line = first + 1;
  while (state.line < end && !state.isEmpty(state.line)) {
    if (lineAt(state.line++).includes(closing)) break;
  }
  const content = state.getLines(first, state.line, state.blkIndent, false);
  Object.assign(state.push("formula", "p", 0), { content, map: [first, state.line] });
  return true;
}

/** Code without a fence is parsed as paragraphs and indented blocks, which each lose their indentation. */
function keepIndentation({ src, tokens }) {
  const lines = src.split("\n");
  for (let index = 0; index < tokens.length; index++) {
    const [{ type, level, map }, inline, , next] = tokens.slice(index, index + 4);
    if (type !== "paragraph_open" || level > 0) continue;
    inline.content = lines[map[0]].match(/^ */)[0] + inline.content;
    if (next?.type === "code_block" && /\n( {4}|\t)/.test(inline.content)) {
      next.map[0] = map[0];
      next.content = lines.slice(...next.map).join("\n");
      tokens.splice(index, 3);
    }
  }
}

/** A "|" in a cell, as in `a || b`, gives its row more cells than the table has. The last takes the rest. */
function keepExtraCells({ src, tokens }) {
  const lines = src.split("\n");
  let written = [];
  tokens.forEach(({ type, map }, index) => {
    if (type === "tr_open") written = lines[map[0]].replace(/^[\s>]*\|?|(?<!\\)\|\s*$/g, "").split(/(?<!\\)\|/);
    if (type !== "td_open") return;
    const isLast = tokens[index + 3].type === "tr_close";
    if (isLast && written.length > 1) tokens[index + 1].content = written.join("|").trim();
    written.shift();
  });
}
