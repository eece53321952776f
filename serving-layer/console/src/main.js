// The console's frame: signs the user in, and shows the page that the address names.

/** @import { Role, Visit } from "./types.js" */
import { ApiError, call, get, savedToken, saveToken, session } from "./api.js";
import { dashboardPage } from "./dashboard-page.js";
import { ask } from "./dialog.js";
import { el, field, fill } from "./dom.js";
import { Freshness } from "./freshness.js";
import { layersPage } from "./layers-page.js";
import { watchNotices } from "./notices.js";
import { persist } from "./poll.js";
import { sqlPage } from "./sql-page.js";
import { startTheme } from "./theme.js";

/** @type {Map<string, (visit: Visit) => Node | Promise<Node>>} */
const PAGES = new Map(Object.entries({ dashboards: dashboardPage, sql: sqlPage, layers: layersPage }));

/** @param {string} selector */
const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
const [main, signOut] = [find("main"), find("#sign-out")];
let leave = new AbortController();
/**
 * Ends the notices, which last from page to page.
 * @type {AbortController | null}
 */
let watching = null;
let signingIn = false;

function show() {
  if (signingIn) return;
  leave.abort();
  leave = new AbortController();
  const { signal } = leave;
  // The last page goes at once, since nothing keeps its figures current any more.
  const waiting = new Freshness();
  fill(main, el("div", "blank", waiting.element));
  persist((opening) => open(signal, opening), signal, waiting.report);
}

/**
 * @param {AbortSignal} signal
 * @param {AbortSignal} opening
 */
async function open(signal, opening) {
  const [, name, argument = ""] = location.hash.split("/");
  markCurrent(name);
  /** @type {{role: Role}} */
  const { role } = await get("access", opening);
  signOut.hidden = savedToken() === null;
  signOut.textContent = `Sign out (${role})`;
  if (!watching) watchNotices(find("#notices"), (watching = new AbortController()).signal);
  const page = PAGES.get(name);
  if (!page) {
    const dashboards = await get("dashboards", opening);
    return location.replace(dashboards.length > 0 ? "#/dashboards" : "#/sql");
  }
  fill(main, await page({ signal, opening, admin: role === "admin", argument }));
  // Whatever had the focus may have gone with the last page.
  if (document.activeElement === document.body) main.focus({ preventScroll: true });
}

/** @param {string} name */
function markCurrent(name) {
  for (const link of find("nav").querySelectorAll("a")) {
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · Dovetail`;
  }
}

async function signIn() {
  if (signingIn) return;
  signingIn = true;
  leave.abort();
  watching?.abort();
  watching = null;
  saveToken(null);
  signOut.hidden = true;
  fill(main);
  const input = el("input", { type: "password", required: true, autocomplete: "current-password" });
  const advice = "The read token shows everything. The admin token also saves dashboards and starts runs.";
  await ask({
    title: "This server needs a token",
    content: [el("p", "muted", advice), field("Token", input)],
    action: "Sign in",
    required: true,
    submit: async ({ read }) => {
      const token = input.value.trim();
      const { role } = await read((signal) => call("GET", "access", { token, signal }));
      if (role === "write") throw new ApiError("The write token only sends events. Use another.", 403);
      saveToken(token);
    },
  });
  signingIn = false;
  show();
}

startTheme(find("#theme"));
signOut.onclick = () => {
  sessionStorage.clear();
  signIn();
};
session.addEventListener("refused", signIn);
addEventListener("hashchange", show);
show();
