// Markdown to elements. markdown-it parses, and its tokens are built here without any HTML string.

import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";
import { el, icon } from "./dom.js";

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // or `setup.py` would be a link
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

// LaTeX is shown as code, since Markdown would take its backslashes and stars for its own.
const MATH = /\\\((.{1,2000}?)\\\)|\\\[(.{1,2000}?)\\\]|\$\$(.{1,2000}?)\$\$/sy;
parser.inline.ruler.before("escape", "math", (state, isLookingAhead) => {
  MATH.lastIndex = state.pos;
  const match = MATH.exec(state.src);
  if (!match || MATH.lastIndex > state.posMax) return false;
  if (!isLookingAhead) state.push("code_inline", "code", 0).content = match.slice(1).join("").trim();
  state.pos = MATH.lastIndex;
  return true;
});

// The page has its own h1 and h2.
const HEADINGS = { h1: "h3", h2: "h4", h3: "h5", h4: "h6", h5: "h6" };

const link = (href) => el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" });

function codeBlock({ info, content }) {
  const language = el("span", {}, info.trim().split(/\s/)[0].slice(0, 30));
  const button = el("button", { type: "button", className: "copy-code" }, icon("copy"), "Copy code");
  const code = el("pre", { tabIndex: 0, dir: "ltr" }, el("code", {}, content.replace(/\n$/, "")));
  return el("div", { className: "code" }, el("div", {}, language, button), code);
}

function container(token) {
  if (token.type === "link_open") return link(token.attrGet("href"));
  const element = el(HEADINGS[token.tag] ?? token.tag);
  if (token.level === 0 && token.block) element.dir = "auto";
  if (token.tag === "ol") element.start = token.attrGet("start") ?? 1;
  const alignment = /^text-align:(\w+)$/.exec(token.attrGet("style") ?? "");
  if (alignment) element.style.textAlign = alignment[1];
  return element;
}

function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "code_inline":
      return el("code", {}, token.content);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return el(token.tag);
    case "image": // loading it would tell another site what the answer holds
      return Object.assign(link(token.attrGet("src")), { text: `Image: ${token.content}` });
    default:
      return token.content;
  }
}

function build(tokens, root) {
  const open = [root];
  for (const token of tokens) {
    const parent = open.at(-1);
    if (token.hidden) continue; // the paragraphs of a tight list
    if (token.type === "inline") build(token.children, parent);
    else if (token.nesting === 0) parent.append(leaf(token));
    else if (token.nesting < 0) open.pop();
    else {
      const element = container(token);
      const scrolls = token.tag === "table";
      parent.append(scrolls ? el("div", { className: "table", tabIndex: 0 }, element) : element);
      open.push(element);
    }
  }
}

/** Show `text` in `target`. Blocks that have not changed stay, with their selection and focus. */
export function renderMarkdown(target, text) {
  const fresh = el("div");
  build(parser.parse(text, {}), fresh);
  const old = [...target.childNodes];
  const blocks = [...fresh.childNodes];
  blocks.forEach((block, i) => {
    if (!old[i]) target.append(block);
    else if (!old[i].isEqualNode(block)) old[i].replaceWith(block);
  });
  for (const extra of old.slice(blocks.length)) extra.remove();
}
