// Tables: of a query's result, and of records.

/** @import { Child } from "./dom.js" */
/** @import { Result } from "./types.js" */
import { button, el, empty, fill } from "./dom.js";
import { grouped, isNumeric, textOf } from "./values.js";

/** How many rows are added to the page at a time. */
const PAGE_ROWS = 500;

/** A table that scrolls, and that keeps its scroll position and the focus when its rows change. */
export class Table {
  /** @param {string} label */
  constructor(label) {
    this.element = el("div", { className: "table", tabIndex: 0, role: "group", ariaLabel: label });
    this.shown = PAGE_ROWS;
  }

  /**
   * @param {{label: Child, numeric?: boolean}[]} columns
   * @param {Child[][]} rows
   * @param {string} none What to say if there are no rows.
   * @param {Child} [footer]
   */
  show(columns, rows, none, footer) {
    const classes = columns.map(({ numeric }) => (numeric ? "number" : ""));
    const head = columns.map(({ label }, at) => el("th", { scope: "col", className: classes[at] }, label));
    const body = rows.map((row) => el("tr", {}, ...row.map((cell, at) => el("td", classes[at], cell))));
    const table = el("table", {}, el("thead", {}, el("tr", {}, ...head)), el("tbody", {}, ...body));
    const next = el("div", {}, table, rows.length === 0 && empty(none), footer);
    // Unchanged rows stay, and with them whatever the user has selected.
    if (footer || !next.isEqualNode(this.element.firstChild)) fill(this.element, next);
  }

  /**
   * @param {Result} result
   * @param {boolean} [withTypes]
   */
  showResult(result, withTypes = false) {
    const columns = result.columns.map(({ name, type }) => ({
      label: el("span", {}, name, withTypes && el("small", {}, type)),
      numeric: isNumeric(type),
    }));
    const rows = result.rows
      .slice(0, this.shown)
      .map((row) => row.map((value) => (value === null ? el("i", "null", "NULL") : textOf(value))));
    const more = () => {
      this.shown += PAGE_ROWS;
      this.element.focus({ preventScroll: true });
      this.showResult(result, withTypes);
    };
    const note = `The first ${grouped(rows.length)} of ${grouped(result.rows.length)} rows. `;
    const footer = rows.length < result.rows.length && el("p", "empty", note, button("Show more", more));
    this.show(columns, rows, "No rows.", footer);
  }
}
