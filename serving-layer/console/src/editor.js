// The SQL editor: a plain text area, so that undo, input methods and screen readers work, lying
// transparent on a coloured copy of its text.

/** @import { Place } from "./types.js" */
import { el, fill } from "./dom.js";

const KEYWORDS = new Set(
  `all alter analyze and as asc between by case cast create cross delete desc describe distinct drop else end
  except exists explain false filter from full group having if ilike in inner intersect interval is join left
  like limit materialized not null offset on or order outer over partition replace right select show stream
  table then true union user using values view when where with`.split(/\s+/),
);

const TOKEN =
  /(?<comment>--.*|\/\*[^]*?(?:\*\/|$))|(?<string>'[^']*'?)|"[^"]*"?|(?<digits>\d+\.?\d*)|(?<word>[\p{L}_][\p{L}\d_]*)|\s+|[^]/gu;

/**
 * Whether a name can stand in SQL without quotes.
 * @param {string} name
 */
export function isPlainName(name) {
  return /^[a-z_][a-z0-9_]*$/.test(name) && !KEYWORDS.has(name);
}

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
      onRun();
    });
    this.paint();
  }

  /** What is to be run: the selection, or else everything. */
  statement() {
    const { value, selectionStart, selectionEnd } = this.input;
    const selected = value.slice(selectionStart, selectionEnd);
    return selected.trim() ? { sql: selected, start: selectionStart } : { sql: value, start: 0 };
  }

  /** @param {string} text Replaces the selection. */
  insert(text) {
    this.input.focus();
    // Deprecated, but the only way to keep the undo history.
    document.execCommand("insertText", false, text);
  }

  /**
   * Underlines the token at a place in a statement that was run, and puts the caret there.
   * @param {{sql: string, start: number}} statement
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
    for (const { 0: token, index, groups = {} } of this.input.value.matchAll(TOKEN)) {
      const kind = ["comment", "string", "digits"].find((name) => groups[name]);
      const classes = [kind ?? (groups.word && KEYWORDS.has(token.toLowerCase()) && "keyword")];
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
