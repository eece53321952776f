// Chooses the chart that fits a result, and the part that each column plays in it.

/** @import { ChartKind, Column, Result } from "./types.js" */
import { isNumeric, isTime, textOf } from "./values.js";

/** More than this cannot be told apart, or drawn quickly. A table is shown instead, never a part. */
const MOST = { numbers: 8, bars: 50, series: 8, barMeasures: 3, points: 20_000 };

/**
 * @typedef {object} Fit
 * @property {Exclude<ChartKind, "auto">} kind
 * @property {number[]} labels The columns that name a row: the x axis first.
 * @property {number[]} measures The columns that are drawn.
 */

/**
 * Whether adding up or comparing the column's values means anything.
 * @param {Column} column
 */
export function isMeasure({ name, type }) {
  return isNumeric(type) && !/(^|_)id$/i.test(name);
}

/**
 * The wanted kind if the result can be drawn so, else a table.
 * @param {Result} result
 * @param {ChartKind} wanted
 * @returns {Fit}
 */
export function fit(result, wanted) {
  const fits = candidates(result);
  const found = wanted === "auto" ? fits[0] : fits.find(({ kind }) => kind === wanted);
  return found ?? { kind: "table", labels: [], measures: [] };
}

/**
 * The charts that can show all of the result, best first.
 * @param {Result} result
 */
function candidates({ columns, rows }) {
  const all = [...columns.keys()];
  let measures = all.filter((at) => isMeasure(columns[at]));
  /** @type {Fit[]} */
  const fits = [];
  if (measures.length === 0 || rows.length === 0 || rows.length > MOST.points) return fits;
  if (rows.length === 1 && measures.length === all.length && all.length <= MOST.numbers) {
    return [{ kind: /** @type {const} */ ("number"), labels: [], measures }];
  }
  // With nothing but numbers, the first is the axis.
  if (measures.length === all.length) measures = measures.slice(1);
  if (measures.length === 0) return fits;
  const others = all.filter((at) => !measures.includes(at));
  const x = others.find((at) => isTime(columns[at].type)) ?? others[0];
  const labels = [x, ...others.filter((at) => at !== x)];

  /** @param {number[]} part */
  const distinct = (part) =>
    new Set(rows.map((row) => JSON.stringify(part.map((at) => textOf(row[at]))))).size;
  const unique = distinct(labels) === rows.length;
  const continuous = isTime(columns[x].type) || isMeasure(columns[x]);
  const placed = continuous && rows.every((row) => row[x] !== null);
  const series = placed && distinct(labels.slice(1)) * measures.length <= MOST.series;
  if (series && unique && distinct([x]) > 1) fits.push({ kind: "line", labels, measures });
  if (unique && rows.length <= MOST.bars && measures.length <= MOST.barMeasures) {
    fits.push({ kind: "bar", labels, measures });
  }
  if (series) fits.push({ kind: "scatter", labels, measures });
  if (rows.length === 1) fits.push({ kind: "number", labels, measures });
  return fits;
}
