// The text that names a row in a chart.

/** @import { Fit } from "./fit.js" */
/** @import { Result } from "./types.js" */
import { literal } from "./plot.js";
import { grouped, textOf } from "./values.js";

const LONGEST_LABEL = 28;

/**
 * @param {unknown[]} row
 * @param {number[]} columns
 */
export function label(row, columns) {
  return columns.map((at) => textOf(row[at])).join(" · ");
}

/**
 * Ends in an ellipsis if anything is left out.
 * @param {string} text
 * @param {(text: string) => boolean} [fits]
 */
export function shortened(text, fits = () => true) {
  const characters = [...text];
  if (characters.length <= LONGEST_LABEL && fits(text)) return text;
  const kept = characters.slice(0, LONGEST_LABEL - 1);
  while (kept.length > 0 && !fits(`${kept.join("")}…`)) kept.pop();
  return `${kept.join("")}…`;
}

/**
 * The exact value, where the drawing has only a rounded one.
 * @param {Result} result
 * @param {Fit} found
 * @param {unknown[]} row
 * @param {number} measure
 */
export function hover({ columns }, { labels }, row, measure) {
  const value = `${literal(columns[measure].name)}: ${literal(grouped(row[measure]))}`;
  return `${literal(label(row, labels))}<br>${value}`;
}
