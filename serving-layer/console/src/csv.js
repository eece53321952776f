// A result as a CSV file: either safe for a spreadsheet, or exact.

/** @import { Result } from "./types.js" */
import { el } from "./dom.js";
import { isNumeric, textOf } from "./values.js";

/** What a spreadsheet may take for the start of a formula, even in quotes. Some take wide forms too. */
const FORMULA = /^(\s*[=+\-@＝＋－＠]|[\t\r\n])/;
const NUMBER = /^-?\d+(\.\d+)?(e[+-]?\d+)?$/i;

/**
 * Text is always quoted: NULL then differs from empty text, and a spreadsheet that splits on semicolons finds
 * no new cell in it.
 * @param {Result} result
 * @param {"spreadsheet" | "exact"} variant For a spreadsheet, text that could be a formula gets a leading `'`.
 * @returns {number} How many cells were changed so.
 */
export function downloadCsv({ columns, rows }, variant) {
  let changed = 0;
  /** @type {(value: unknown, numeric: boolean) => string} */
  const cell = (value, numeric) => {
    if (value === null) return "";
    const text = textOf(value);
    if (numeric && NUMBER.test(text)) return text;
    const guarded = variant === "spreadsheet" && FORMULA.test(text);
    if (guarded) changed++;
    return `"${guarded ? "'" : ""}${text.replaceAll('"', '""')}"`;
  };
  const numeric = columns.map(({ type }) => isNumeric(type));
  const header = columns.map(({ name }) => cell(name, false));
  const lines = [header, ...rows.map((row) => row.map((value, index) => cell(value, numeric[index])))];
  // Without the byte order mark, Excel does not read UTF-8.
  const [mark, download] = variant === "spreadsheet" ? ["\ufeff", "result.csv"] : ["", "result-exact.csv"];
  const file = new Blob([mark, ...lines.map((line) => `${line.join(",")}\r\n`)], { type: "text/csv" });
  const href = URL.createObjectURL(file);
  el("a", { href, download }).click();
  // Nothing tells when the browser has read it.
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return changed;
}
