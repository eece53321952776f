// A dashboard: panels that each run their query again and again. It follows changes made by others too.

/** @import { DashboardName, Panel, Saved, Visit } from "./types.js" */
import { get, hasStatus, query } from "./api.js";
import { Chart } from "./chart.js";
import { readDashboard } from "./dashboard-edits.js";
import * as forms from "./dashboard-forms.js";
import { button, card, el, fill, setText } from "./dom.js";
import { Freshness } from "./freshness.js";
import { LATE, poll } from "./poll.js";
import { openInEditor } from "./sql-page.js";
import { clock } from "./times.js";
import { counted, duration } from "./values.js";

/** How often the dashboard's own definition is read again. */
const FOLLOW_MILLISECONDS = 10_000;
/** How often the server is asked for a sign of life, since a panel may not ask for hours. */
const WATCH_MILLISECONDS = 2000;
/** A browser opens six connections to a server. Slow panels must leave some for the rest of the page. */
const MOST_QUERIES = 4;

/** @param {Visit} visit */
export async function dashboardPage({ signal, opening, admin, argument }) {
  /** @type {DashboardName[]} */
  const names = await get("dashboards", opening);
  const id = encodeURIComponent(argument || (names[0]?.id ?? ""));
  if (!id) {
    const advice = el("p", {}, "A dashboard keeps saved queries current, for everyone who uses this server.");
    const start = admin
      ? button("New dashboard", forms.newDashboard, "primary")
      : "The admin token creates one.";
    return el("div", "blank", el("h1", {}, "No dashboards yet"), advice, start);
  }
  let saved = await readDashboard(id, opening);
  /** @type {number | null} */
  let pausedAt = null;
  const isPaused = () => pausedAt !== null;
  let panels = new AbortController();
  /** @type {Freshness[]} */
  let states = [];
  /** @type {unknown} */
  let serverError = null;
  const [title, pace, grid, definition] = [el("h1"), el("span", "live"), el("div"), new Freshness()];

  function showPace() {
    const stale = states.filter(({ isStale }) => isStale).length;
    let [tone, text] = ["good", `Live, every ${duration(saved.dashboard.refresh_seconds * 1000)}`];
    if (stale > 0) [tone, text] = ["bad", `${counted(stale, "panel")} not current`];
    if (serverError) [tone, text] = ["bad", "Not live"];
    if (pausedAt !== null) [tone, text] = ["", `Paused at ${clock(pausedAt)}`];
    pace.className = `live ${tone}`;
    setText(pace, text);
    setText(pause, isPaused() ? "Resume" : "Pause");
  }

  function render() {
    const { dashboard } = saved;
    panels.abort();
    panels = new AbortController();
    const live = {
      signal: AbortSignal.any([signal, panels.signal]),
      every: dashboard.refresh_seconds * 1000,
      isPaused,
      onReport: showPace,
    };
    const cards = dashboard.panels.map((panel, index) => {
      const actions = [button("SQL", () => openInEditor(panel.sql))];
      if (admin) {
        actions.push(button("Edit", edit(forms.editPanel, index)));
        actions.push(button("Remove", edit(forms.removePanel, index)));
      }
      return panelCard(panel, actions, live);
    });
    states = cards.map(({ freshness }) => freshness);
    const hint = "No panels yet. Add one here, or save a result from the SQL page.";
    const elements = cards.map(({ element }) => element);
    fill(grid, cards.length > 0 ? el("div", "grid", ...elements) : el("p", "blank", hint));
    title.textContent = dashboard.title;
    links.find((link) => link.ariaCurrent)?.replaceChildren(dashboard.title);
    showPace();
  }

  /** Counts the reads, so that a slow one cannot undo a later one. */
  let turn = 0;

  /** @param {AbortSignal} signal */
  async function follow(signal) {
    const own = ++turn;
    const newest = await readDashboard(id, signal);
    if (own !== turn || newest.etag === saved.etag) return;
    saved = newest;
    const hadFocus = grid.contains(document.activeElement);
    render();
    if (hadFocus) grid.closest("main")?.focus({ preventScroll: true });
  }

  /**
   * @param {(saved: Saved, index: number) => Promise<unknown>} form
   * @param {number} [index]
   */
  function edit(form, index = 0) {
    return async () => {
      await form(saved, index);
      await follow(signal).catch((error) => hasStatus(error, 404) || definition.report(error));
    };
  }

  /** @param {unknown} error */
  function reportServer(error) {
    serverError = error;
    for (const state of states) state.reportServer(error);
    showPace();
  }

  const pause = button("", () => {
    pausedAt = isPaused() ? null : Date.now();
    showPace();
  });
  const actions = el("div", "actions", pause);
  if (admin) {
    actions.append(
      button("Settings", edit(forms.editDashboard)),
      button("Delete", edit(forms.deleteDashboard)),
      button("New dashboard", forms.newDashboard),
      button("Add panel", edit(forms.addPanel), "primary"),
    );
  }
  const links = names.map((name) =>
    el("a", { href: `#/dashboards/${name.id}`, ariaCurrent: name.id === id ? "page" : null }, name.title),
  );
  render();
  poll(follow, { every: FOLLOW_MILLISECONDS, signal, report: definition.report });
  poll((signal) => get("access", signal), { every: WATCH_MILLISECONDS, signal, report: reportServer });
  const tabs = names.length > 1 && el("nav", { className: "tabs", ariaLabel: "Dashboards" }, ...links);
  return el("div", "stack", tabs, el("div", "heading", title, pace, actions), definition.element, grid);
}

/** @type {Set<Promise<unknown>>} */
const underWay = new Set();

/**
 * @param {string} sql
 * @param {AbortSignal} signal
 */
async function queryInTurn(sql, signal) {
  while (underWay.size >= MOST_QUERIES) await Promise.race(underWay);
  const result = query(sql, signal);
  const leave = () => underWay.delete(ended);
  /** @type {Promise<unknown>} */
  const ended = result.then(leave, leave);
  underWay.add(ended);
  return result;
}

/**
 * @param {Panel} panel
 * @param {HTMLButtonElement[]} actions
 * @param {{signal: AbortSignal, every: number, isPaused: () => boolean, onReport: () => void}} live
 */
function panelCard(panel, actions, { signal, every, isPaused, onReport }) {
  const chart = new Chart(signal);
  const freshness = new Freshness(chart.element);
  for (const action of actions) {
    Object.assign(action, { className: "quiet small", ariaLabel: `${action.textContent}: ${panel.title}` });
  }
  const element = card(panel.title, el("div", "actions", ...actions), freshness.element, chart.element);
  element.classList.add("panel", `width-${panel.width}`);
  element.ariaBusy = "true";
  let shown = "";

  /** @param {AbortSignal} signal */
  async function refresh(signal) {
    const result = await queryInTurn(panel.sql, signal);
    if (isPaused() && shown) return;
    // Drawing again would end a hover or a selection.
    const content = JSON.stringify([result.columns, result.rows]);
    if (content !== shown) chart.show(result, panel.chart);
    shown = content;
    freshness.renew();
  }

  /** @param {unknown} error */
  function report(error) {
    if (error !== LATE) element.ariaBusy = null;
    freshness.report(error);
    onReport();
  }

  poll(refresh, { every, signal, report, isPaused });
  return { element, freshness };
}
