// The schema browser: streams and views, and the columns of those that are open. It follows the server.

import { hasStatus, query } from "./api.js";
import { button, el, empty, fill, messageOf, setText } from "./dom.js";
import { Freshness } from "./freshness.js";
import { poll } from "./poll.js";
import { isPlainName } from "./sql-text.js";
import { quoted, textOf } from "./values.js";

/**
 * What the browser's buttons do.
 * @typedef {Record<"insertName" | "preview" | "showDefinition", (text: string) => void>} Actions
 */

/** @param {string} name */
const sqlName = (name) => (isPlainName(name) ? name : quoted(name));

/**
 * @param {string} table As it is written in SQL.
 * @param {AbortSignal} signal
 */
export async function columnsOf(table, signal) {
  const { rows } = await query(`DESCRIBE ${table}`, signal);
  return rows.map(([name, type]) => ({ name: textOf(name), type: textOf(type) }));
}

export class SchemaBrowser {
  /**
   * By their names in SQL. An entry stays through a refresh, and with it the focus and whether it is open.
   * @type {Map<string, Entry>}
   */
  #entries = new Map();
  #lists = el("div");
  #freshness = new Freshness(this.#lists);
  /** Counts the refreshes, so that a slow one cannot undo a later one. */
  #turn = 0;

  /**
   * @param {AbortSignal} signal
   * @param {Actions} actions
   */
  constructor(signal, actions) {
    this.signal = signal;
    this.actions = actions;
    const properties = { className: "card schema", ariaLabel: "Schema" };
    this.element = el("aside", properties, this.#freshness.element, this.#lists);
    poll((signal) => this.#load(signal), { every: 3000, signal, report: this.#freshness.report });
  }

  /** Does not wait for the next poll, which will report any error. */
  refresh() {
    this.#load(this.signal).catch(() => {});
  }

  /** @param {AbortSignal} signal */
  async #load(signal) {
    const turn = ++this.#turn;
    const [streams, tables, views] = await Promise.all(
      ["STREAMS", "TABLES", "VIEWS"].map((kind) => query(`SHOW ${kind}`, signal)),
    );
    if (turn !== this.#turn) return;
    const known = this.#entries;
    this.#entries = new Map();
    /** @type {(name: unknown, tag: string, definition?: string, table?: string) => HTMLElement} */
    const entry = (name, tag, definition = "", table = sqlName(textOf(name))) => {
      const found = known.get(table) ?? new Entry(textOf(name), table, this.actions, () => this.refresh());
      found.label(tag, definition);
      this.#entries.set(table, found);
      return found.element;
    };
    /** @type {(title: string, entries: HTMLElement[]) => HTMLElement[]} */
    const list = (title, entries) => [
      el("h2", {}, title),
      ...(entries.length > 0 ? entries : [empty("None yet.")]),
    ];
    const nodes = [
      ...list(
        "Streams",
        streams.rows.map(([name, , key]) => entry(name, key ? "keyed" : "")),
      ),
      ...(tables.rows.length > 0
        ? list(
            "Tables",
            tables.rows.map(([name, , sql]) => entry(name, "", textOf(sql))),
          )
        : []),
      ...list(
        "Views",
        views.rows.map(([name, mode, sql]) => entry(name, textOf(mode ?? "plain"), textOf(sql))),
      ),
      ...list(
        "System",
        ["queries", "rejects", "views"].map((name) => entry(name, "", "", `system.${name}`)),
      ),
    ];
    const shown = this.#lists.children;
    if (nodes.length !== shown.length || nodes.some((node, at) => !node.isEqualNode(shown[at]))) {
      const focused = document.activeElement;
      fill(this.#lists, ...nodes);
      if (focused instanceof HTMLElement) focused.focus({ preventScroll: true });
    }
    for (const found of this.#entries.values()) await found.describe(signal);
    this.#freshness.renew();
  }
}

/** One stream or view. */
class Entry {
  #tag = el("small");
  #columns = el("div", "columns");
  #definition = "";
  #definitionButton = button("Definition", () => this.actions.showDefinition(this.#definition), "small");

  /**
   * @param {string} name
   * @param {string} table As it is written in SQL.
   * @param {Actions} actions
   * @param {() => void} onOpen
   */
  constructor(name, table, actions, onOpen) {
    this.table = table;
    this.actions = actions;
    const preview = button("Preview", () => actions.preview(`SELECT * FROM ${table} LIMIT 100`), "small");
    const summary = el("summary", {}, el("span", {}, name), " ", this.#tag);
    this.element = el(
      "details",
      {},
      summary,
      this.#columns,
      el("div", "actions", preview, " ", this.#definitionButton),
    );
    this.element.ontoggle = () => void (this.element.open && onOpen());
  }

  /**
   * @param {string} tag
   * @param {string} definition Empty unless it is a view.
   */
  label(tag, definition) {
    setText(this.#tag, tag);
    this.#definition = definition;
    this.#definitionButton.hidden = !definition;
  }

  /**
   * Shows the present columns, if it is open.
   * @param {AbortSignal} signal
   */
  async describe(signal) {
    if (!this.element.open) return;
    let items;
    try {
      items = (await columnsOf(this.table, signal)).map(({ name, type }) => {
        const item = button("", () => this.actions.insertName(sqlName(name)));
        item.title = "Insert into the editor";
        fill(item, el("span", {}, name), " ", el("small", {}, type));
        return item;
      });
    } catch (error) {
      // A fault of this one entry, which may just have been dropped, is no reason to doubt the others.
      if (!hasStatus(error, 400)) throw error;
      items = [el("p", "problem", messageOf(error))];
    }
    const next = el("div", {}, ...items);
    if (!next.isEqualNode(this.#columns.firstChild)) fill(this.#columns, next);
  }
}
