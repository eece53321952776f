// A result as a file for a spreadsheet. Programs should ask the API for `text/csv`, which alters nothing.

/** @import { Result } from "./types.js" */
import { el } from "./dom.js";
import { isNumeric, textOf } from "./values.js";

/** What a spreadsheet may take for the start of a formula, even in quotes. Some take wide forms too. */
const FORMULA = /^(\s*[=+\-@＝＋－＠]|[\t\r\n])/;
const NUMBER = /^-?\d+(\.\d+)?(e[+-]?\d+)?$/i;

/**
 * Text is always quoted, so that a spreadsheet that splits on semicolons finds no new cell in it.
 * @param {unknown} value
 * @param {boolean} numeric
 */
function cell(value, numeric) {
  if (value === null) return "";
  const text = textOf(value);
  if (numeric && NUMBER.test(text)) return text;
  return `"${FORMULA.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

/** @param {Result} result */
export function downloadCsv({ columns, rows }) {
  const numeric = columns.map(({ type }) => isNumeric(type));
  const header = columns.map(({ name }) => cell(name, false));
  const lines = [header, ...rows.map((row) => row.map((value, index) => cell(value, numeric[index])))];
  // Without the byte order mark, Excel does not read UTF-8.
  const file = new Blob(["\ufeff", ...lines.map((line) => `${line.join(",")}\r\n`)], { type: "text/csv" });
  const href = URL.createObjectURL(file);
  el("a", { href, download: "result.csv" }).click();
  // Nothing tells when the browser has read it.
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
