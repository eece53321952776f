// Old figures must not pass for current ones: while they cannot be renewed, they are dimmed and dated.

import { el, messageOf, problemBox, setText } from "./dom.js";
import { LATE } from "./poll.js";
import { clock } from "./times.js";

export class Freshness {
  #problem = problemBox();
  #delay = el("p", { className: "problem delay", role: "status" });
  /** Says what is wrong. It takes no room while nothing is. */
  element = el("div", "freshness", this.#problem, this.#delay);
  /** @type {number | null} */
  #renewedAt = null;
  /** @type {{own: unknown, server: unknown}} */
  #errors = { own: null, server: null };

  /** @param {HTMLElement[]} figures */
  constructor(...figures) {
    this.figures = figures;
  }

  get isStale() {
    return Boolean(this.#errors.own || this.#errors.server);
  }

  /** Notes that the figures are of this moment. */
  renew() {
    this.#renewedAt = Date.now();
  }

  /** @param {unknown} error From the poll that renews the figures. */
  report = (error) => {
    // That a second try is slow says less than why the first failed.
    if (error !== LATE || !this.#errors.own) this.#errors.own = error;
    this.#show();
  };

  /** @param {unknown} error From a poll that watches the server between two renewals. */
  reportServer(error) {
    this.#errors.server = error;
    this.#show();
  }

  #show() {
    const error = this.#errors.own ?? this.#errors.server;
    const date = this.#renewedAt === null ? "" : ` (Showing the result of ${clock(this.#renewedAt)}.)`;
    const text = error ? messageOf(error) + date : "";
    setText(this.#problem, error === LATE ? "" : text);
    setText(this.#delay, error === LATE ? text : "");
    for (const figure of this.figures) figure.classList.toggle("stale", this.isStale);
  }
}
