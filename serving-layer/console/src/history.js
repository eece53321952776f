// The statements that were run, newest first. They stay in the browser.

import { savedToken } from "./api.js";
import { button, el, empty, fill } from "./dom.js";
import { clock } from "./times.js";

/** @typedef {{sql: string, time: number}} Entry */

const KEY = "dovetail.history";
const MOST = { entries: 100, characters: 500_000 };

/** What was run with a token is kept only as long as the token, so the browser's next user cannot read it. */
const storage = () => (savedToken() === null ? localStorage : sessionStorage);

/** @returns {Entry[]} */
const entries = () => JSON.parse(storage().getItem(KEY) ?? "[]");

export class QueryHistory {
  element = el("section", { className: "history", ariaLabel: "History", hidden: true });
  toggle = button("History", () => this.#show(Boolean(this.element.hidden)), "quiet");

  /** @param {(sql: string) => void} recall */
  constructor(recall) {
    this.recall = recall;
    this.#show(false);
  }

  /** @param {string} sql */
  add(sql) {
    if (sql.length > MOST.characters) return;
    const all = [{ sql, time: Date.now() }, ...entries().filter((entry) => entry.sql !== sql)];
    let room = MOST.characters;
    const kept = all.slice(0, MOST.entries).filter((entry) => (room -= entry.sql.length) >= 0);
    storage().setItem(KEY, JSON.stringify(kept));
    this.#show(false);
  }

  /** @param {boolean} open */
  #show(open) {
    this.element.hidden = !open;
    this.toggle.ariaExpanded = String(open);
    if (!open) return fill(this.element);
    const items = entries().map(({ sql, time }) => {
      const item = button("", () => {
        this.#show(false);
        this.recall(sql);
      });
      fill(item, el("code", {}, sql), " ", el("small", {}, clock(time)));
      return item;
    });
    const clear = () => {
      storage().removeItem(KEY);
      this.toggle.focus();
      this.#show(true);
    };
    const last =
      items.length > 0 ? button("Clear the history", clear, "small") : empty("Nothing has been run.");
    fill(this.element, el("div", {}, ...items), last);
  }
}
