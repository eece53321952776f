// What needs a person, above every page: the server's own problems, and loads that have failed.

/** @import { Load, Status } from "./types.js" */
import { get } from "./api.js";
import { button, el, fill } from "./dom.js";
import { poll } from "./poll.js";
import { clock } from "./times.js";

const DISMISSED = "dovetail.dismissed";
const WATCHED_LOADS = 50;
/** More than this are folded away. */
const SHOWN = 3;

/** @returns {string[]} The ids of the failed loads that the user has seen. */
const dismissed = () => JSON.parse(localStorage.getItem(DISMISSED) ?? "[]");

/**
 * @param {HTMLElement} element
 * @param {AbortSignal} signal
 */
export function watchNotices(element, signal) {
  /** @type {[Status["problems"], Load[]]} */
  let [problems, loads] = [[], []];
  let shown = "";

  function show() {
    const seen = dismissed();
    const failed = loads.filter(({ id, state }) => state === "failed" && !seen.includes(id));
    const messages = [
      ...problems.map(({ message }) => message),
      ...failed.map(
        ({ stream, created_at, error }) =>
          `the load into ${stream} of ${clock(created_at)} has failed: ${error}`,
      ),
    ];
    // Drawing again would take the focus, and repeat the announcement.
    const content = JSON.stringify([messages, failed.map(({ id }) => id)]);
    if (content === shown) return;
    shown = content;
    const dismiss = () => {
      const ids = [...failed.map(({ id }) => id), ...dismissed()];
      localStorage.setItem(DISMISSED, JSON.stringify(ids.slice(0, WATCHED_LOADS)));
      show();
    };
    const lines = messages.map((message) => el("p", {}, message));
    const more = lines.splice(SHOWN);
    const folded = more.length > 0 && el("details", {}, el("summary", {}, `${more.length} more`), ...more);
    const actions = el(
      "div",
      "actions",
      el("a", { className: "button small", href: "#/layers" }, "Details"),
      failed.length > 0 && button("Dismiss failed loads", dismiss, "small"),
    );
    fill(element, lines.length > 0 && el("div", "problem", el("div", {}, ...lines, folded), actions));
  }

  /** @param {AbortSignal} signal */
  async function refresh(signal) {
    [{ problems }, loads] = await Promise.all([
      get("status", signal),
      get(`loads?limit=${WATCHED_LOADS}`, signal),
    ]);
    show();
  }

  signal.addEventListener("abort", () => fill(element));
  // The page below says why the server does not answer.
  poll(refresh, {
    every: 3000,
    signal,
    report: (error) => element.classList.toggle("stale", Boolean(error)),
  });
}
