// The schema browser: streams and views, with their columns fetched when one is opened.

import { query } from "./api.js";
import { button, el, empty, fill, messageOf, problemBox } from "./dom.js";
import { isPlainName } from "./editor.js";
import { quoted, textOf } from "./values.js";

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
   * @param {AbortSignal} signal
   * @param {{insert: (text: string) => void, preview: (sql: string) => void}} editor
   */
  constructor(signal, editor) {
    this.signal = signal;
    this.editor = editor;
    this.problem = problemBox();
    this.lists = el("div");
    this.element = el("aside", { className: "card schema", ariaLabel: "Schema" }, this.problem, this.lists);
  }

  async refresh() {
    try {
      const shown = ["STREAMS", "VIEWS"].map((kind) => query(`SHOW ${kind}`, this.signal));
      const [streams, views] = await Promise.all(shown);
      this.problem.textContent = "";
      /** @type {(name: unknown, tag?: string, definition?: string) => HTMLElement} */
      const entry = (name, tag, definition) =>
        this.#entry(textOf(name), sqlName(textOf(name)), tag, definition);
      fill(
        this.lists,
        el("h2", {}, "Streams"),
        ...streams.rows.map(([name, , key]) => entry(name, key ? "keyed" : "")),
        streams.rows.length === 0 && empty("None yet."),
        el("h2", {}, "Views"),
        ...views.rows.map(([name, mode, sql]) => entry(name, textOf(mode ?? "plain"), textOf(sql))),
        views.rows.length === 0 && empty("None yet."),
        el("h2", {}, "System"),
        this.#entry("rejects", "system.rejects"),
      );
    } catch (error) {
      this.problem.textContent = messageOf(error);
    }
  }

  /**
   * @param {string} name
   * @param {string} table As it is written in SQL.
   * @param {string} [tag]
   * @param {string} [definition]
   */
  #entry(name, table, tag, definition) {
    const list = el("div", "columns");
    const actions = el(
      "div",
      "actions",
      button("Preview", () => this.editor.preview(`SELECT * FROM ${table} LIMIT 100`), "small"),
      definition && button("Definition", () => this.editor.insert(definition), "small"),
    );
    const summary = el("summary", {}, el("span", {}, name), tag && el("small", {}, tag));
    const details = el("details", {}, summary, list, actions);
    details.ontoggle = async () => {
      if (!details.open) return;
      try {
        const items = (await columnsOf(table, this.signal)).map((column) => {
          const onclick = () => this.editor.insert(sqlName(column.name));
          const parts = [el("span", {}, column.name), el("small", {}, column.type)];
          return el("button", { type: "button", title: "Insert into the editor", onclick }, ...parts);
        });
        fill(list, ...items);
      } catch (error) {
        fill(list, el("p", "problem", messageOf(error)));
      }
    };
    return details;
  }
}
