// The console's frame: signs the user in, and shows the page that the address names.

/** @import { Role, Visit } from "./types.js" */
import { ApiError, call, get, savedToken, saveToken, session } from "./api.js";
import { dashboardPage } from "./dashboard-page.js";
import { ask } from "./dialog.js";
import { button, el, field, fill, messageOf, problemBox } from "./dom.js";
import { layersPage } from "./layers-page.js";
import { sqlPage } from "./sql-page.js";
import { startTheme } from "./theme.js";

/** @type {Map<string, (visit: Visit) => Node | Promise<Node>>} */
const PAGES = new Map(Object.entries({ dashboards: dashboardPage, sql: sqlPage, layers: layersPage }));

/** @param {string} selector */
const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
const [main, signOut] = [find("main"), find("#sign-out")];
let leave = new AbortController();
let signingIn = false;

async function show() {
  if (signingIn) return;
  leave.abort();
  leave = new AbortController();
  const { signal } = leave;
  try {
    /** @type {{role: Role}} */
    const { role } = await get("access", signal);
    signOut.hidden = savedToken() === null;
    signOut.textContent = `Sign out (${role})`;
    const [, name, argument = ""] = location.hash.split("/");
    const page = PAGES.get(name);
    if (!page) {
      const dashboards = await get("dashboards", signal);
      return location.replace(dashboards.length > 0 ? "#/dashboards" : "#/sql");
    }
    markCurrent(name);
    fill(main, await page({ signal, admin: role === "admin", argument }));
    // Whatever had the focus may have gone with the last page.
    if (document.activeElement === document.body) main.focus({ preventScroll: true });
  } catch (error) {
    if (signal.aborted) return;
    const problem = problemBox();
    problem.textContent = messageOf(error);
    fill(main, el("div", "blank", problem, button("Try again", show)));
  }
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
    submit: async () => {
      const token = input.value.trim();
      const { role } = await call("GET", "access", { token });
      if (role === "write") throw new ApiError("The write token only sends events. Use another.", 403);
      saveToken(token);
    },
  });
  signingIn = false;
  await show();
}

startTheme(find("#theme"));
signOut.onclick = () => {
  sessionStorage.clear();
  signIn();
};
session.addEventListener("refused", signIn);
addEventListener("hashchange", show);
show();
