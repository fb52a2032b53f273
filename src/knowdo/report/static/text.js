"use strict";
// Turns logged text into elements. All of it passes through `element`, and so is never read as markup.

// Control characters, and those that are invisible or reorder the text around them.
const HIDDEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\u{e0000}-\u{e007f}]/gu;
const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s"{}[\],:]+/g;
const LONG_TEXT = { characters: 900, lines: 8 };
const LONG_VALUE = 30; // characters; on a narrow screen a longer value goes under its key
const LONGEST_FORMATTED = 200_000;
const MOST_HIGHLIGHTS = 200;

/** The text, with each hidden character spelled out as its code. */
function visible(text) {
  const spelled = (character) => `[U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}]`;
  return text.replaceAll("\r\n", "\n").replace(HIDDEN, spelled);
}

/** A new element. `name` is a tag with classes, as in "p.quiet". Children may be nested in lists, or blank. */
function element(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = document.createElement(tag);
  if (classes.length) made.className = classes.join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") made.addEventListener(key, value);
    else if (value !== undefined) made.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child) made.append(typeof child === "string" ? visible(child) : child);
  }
  return made;
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** The value of a JSON text, if that is an object. */
function parseObject(text) {
  try {
    const value = JSON.parse(text);
    return value && typeof value === "object" && !Array.isArray(value) ? value : null;
  } catch {
    return null;
  }
}

/** The keys and values of a JSON object, as texts. Numbers stay as they were written, however long. */
function fieldsOf(text) {
  if (text.length > LONGEST_FORMATTED || !parseObject(text)) return [];
  const fields = [];
  let [tokens, depth] = [[], 0];
  for (const token of [...text.match(JSON_TOKEN).slice(1, -1), ","]) {
    if (token === "," && !depth) {
      if (tokens.length) fields.push([JSON.parse(tokens[0]), valueText(tokens.slice(2))]);
      tokens = [];
      continue;
    }
    depth += "{[".includes(token) - "}]".includes(token);
    tokens.push(token);
  }
  return fields;
}

/** A JSON value on one line, or a list of objects with a line for each. A text of several lines is unquoted. */
function valueText(tokens) {
  if (tokens.length === 1 && tokens[0].startsWith('"') && JSON.parse(tokens[0]).includes("\n")) {
    return JSON.parse(tokens[0]);
  }
  let depth = 0;
  const spaced = (token, at) => {
    if (token.startsWith('"')) return JSON.stringify(JSON.parse(token));
    depth += "{[".includes(token) - "}]".includes(token);
    if (token === "," && depth === 1 && tokens[at - 1] === "}") return ",\n ";
    return token === "," || token === ":" ? `${token} ` : token;
  };
  return tokens.map(spaced).join("");
}

/** The text as nodes, with each of the words in a mark. */
function highlighted(text, words) {
  if (!words.length) return text;
  const pattern = new RegExp(`(${words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|")})`, "i");
  const parts = text.split(pattern);
  const marked = parts.slice(0, 2 * MOST_HIGHLIGHTS).map((part, at) => (at % 2 ? element("mark", {}, part) : part));
  return [marked, parts.slice(2 * MOST_HIGHLIGHTS).join("")];
}

/** Prose, or with `isCode` a call's arguments or result. With `mayClamp`, a long one shows only its start. */
function textBlock(text, words, { isCode = false, mayClamp = true } = {}) {
  if (!text) return null;
  const fields = isCode ? fieldsOf(text) : [];
  const rows = fields.map(([key, value]) => [
    element("dt", {}, highlighted(key, words)),
    element(value.length > LONG_VALUE ? "dd.text.long" : "dd.text", {}, highlighted(value, words)),
  ]);
  const block = fields.length
    ? element("dl.fields", {}, rows)
    : element(isCode ? "div.text.code" : "div.text", {}, highlighted(text, words));
  const lines = (fields.length ? fields.map(([, value]) => value).join("\n") : text).split("\n").length;
  const isLong = isCode
    ? text.length > LONG_TEXT.characters || lines > LONG_TEXT.lines
    : text.length > 3 * LONG_TEXT.characters || lines > 4 * LONG_TEXT.lines;
  if (!mayClamp || !isLong || block.querySelector("mark")) return block;
  block.classList.add("clamped");
  const toggle = ({ target }) => {
    const isClamped = block.classList.toggle("clamped");
    target.textContent = isClamped ? "Show all" : "Show less";
    target.setAttribute("aria-expanded", !isClamped);
  };
  return [block, element("button.expand", { type: "button", "aria-expanded": false, click: toggle }, "Show all")];
}

/** The JSON that the page holds under this name, or null if it holds none. */
async function unpack(name) {
  const holder = document.getElementById(`data-${name}`);
  if (!holder) return null;
  const binary = atob(holder.textContent);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
}
