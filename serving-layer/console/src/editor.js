// The SQL editor: a plain text area, so that undo, input methods and screen readers work, lying
// transparent on a coloured copy of its text.

/** @import { Place } from "./types.js" */
import { el, fill } from "./dom.js";
import { tokens } from "./sql-text.js";

/**
 * What is to be run.
 * @typedef {object} Statement
 * @property {string} sql
 * @property {number} start Its offset in the editor's text.
 * @property {string | null} part Where it lies, in words, if it is a selection that leaves some text out.
 */

/**
 * The server counts columns in characters, and a string counts in UTF-16 units.
 * @param {string} text
 * @param {Place} place
 */
function offsetOf(text, { line, column }) {
  const lines = text.split("\n");
  const start = lines.slice(0, line - 1).reduce((length, before) => length + before.length + 1, 0);
  return start + [...(lines[line - 1] ?? "")].slice(0, column - 1).join("").length;
}

export class Editor {
  /** The text up to the name that was inserted last. */
  #upToName = "";

  /**
   * @param {string} text
   * @param {() => void} onRun
   */
  constructor(text, onRun) {
    this.input = el("textarea", {
      value: text,
      ariaLabel: "SQL",
      placeholder: "SELECT …",
      spellcheck: false,
      autocapitalize: "off",
    });
    this.copy = el("div", { className: "copy", ariaHidden: "true" });
    this.element = el("div", "editor", el("div", {}, this.copy, this.input));
    this.input.addEventListener("input", () => this.paint());
    this.input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      if (!event.repeat) onRun();
    });
    this.paint();
  }

  /** @returns {Statement} The selection, or else everything. */
  statement() {
    const { value, selectionStart: start, selectionEnd: end } = this.input;
    const sql = value.slice(start, end);
    if (!sql.trim() || sql.trim() === value.trim()) return { sql: value, start: 0, part: null };
    /** @param {number} offset */
    const lineAt = (offset) => value.slice(0, offset).split("\n").length;
    const [first, last] = [end - sql.trimStart().length, start + sql.trimEnd().length].map(lineAt);
    const lines = first === last ? `line ${first}` : `lines ${first} to ${last}`;
    return { sql, start, part: `in ${lines} of ${lineAt(value.trimEnd().length)}` };
  }

  /** @param {string} text Replaces the selection. */
  #insert(text) {
    this.input.focus();
    // Deprecated, but the only way to keep the undo history.
    document.execCommand("insertText", false, text);
  }

  /** @param {string} sql Replaces the whole text. */
  replace(sql) {
    this.input.select();
    this.#insert(sql);
  }

  /** @param {string} name Is set off from the words around it, and by a comma from a name inserted before. */
  insertName(name) {
    const { value, selectionStart, selectionEnd } = this.input;
    const [before, after] = [value.slice(0, selectionStart), value.slice(selectionEnd)];
    let lead = /[^\s(.]$/.test(before) ? " " : "";
    if (lead && before === this.#upToName) lead = ", ";
    this.#insert(lead + name + (/^[^\s),.;]/.test(after) ? " " : ""));
    this.#upToName = before + lead + name;
    this.input.setSelectionRange(this.#upToName.length, this.#upToName.length);
  }

  /** @param {string} sql Is added below the text, and selected, so that it can be run by itself. */
  append(sql) {
    const { value } = this.input;
    this.input.setSelectionRange(value.trimEnd().length, value.length);
    const lead = value.trim() ? "\n\n" : "";
    this.#insert(lead + sql);
    this.input.setSelectionRange(value.trimEnd().length + lead.length, this.input.value.length);
  }

  /**
   * Underlines the token at a place in a statement that was run, and puts the caret there.
   * @param {Statement} statement
   * @param {Place} place
   * @returns {Place | null} The place in the whole text, unless the statement has been edited since.
   */
  point({ sql, start }, place) {
    if (!this.input.value.startsWith(sql, start)) return null;
    const offset = start + offsetOf(sql, place);
    // SQL that breaks off is faulted just after its last token.
    this.paint(Math.min(offset, start + sql.trimEnd().length - 1));
    this.input.focus();
    this.input.setSelectionRange(offset, offset);
    this.copy.querySelector(".fault")?.scrollIntoView({ block: "nearest" });
    const before = this.input.value.slice(0, offset).split("\n");
    return { line: before.length, column: [...before[before.length - 1]].length + 1 };
  }

  /** @param {number} [fault] The offset of a token to underline. */
  paint(fault = -1) {
    const lines = [el("div")];
    for (const { text: token, index, kind } of tokens(this.input.value)) {
      const classes = [kind !== "word" && kind];
      if (index <= fault && fault < index + token.length) classes.push("fault");
      const className = classes.filter(Boolean).join(" ");
      for (const [at, part] of token.split("\n").entries()) {
        if (at > 0) lines.push(el("div"));
        lines[lines.length - 1].append(className ? el("span", className, part) : part);
      }
    }
    fill(this.copy, ...lines);
  }
}
