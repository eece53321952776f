// A dashboard: panels that each run their query again and again. It follows changes made by others too.

/** @import { Dashboard, DashboardName, Panel, Visit } from "./types.js" */
import { get, query } from "./api.js";
import { Chart } from "./chart.js";
import * as forms from "./dashboard-forms.js";
import { button, card, el, fill, messageOf, problemBox, setText } from "./dom.js";
import { poll } from "./poll.js";
import { openInEditor } from "./sql-page.js";
import { clock, duration } from "./values.js";

/** How often the dashboard's own definition is read again. */
const FOLLOW_MILLISECONDS = 10_000;

/** @param {Visit} visit */
export async function dashboardPage({ signal, admin, argument }) {
  /** @type {DashboardName[]} */
  const names = await get("dashboards", signal);
  const id = encodeURIComponent(argument || (names[0]?.id ?? ""));
  if (!id) {
    const advice = el("p", {}, "A dashboard keeps saved queries current, for everyone who uses this server.");
    const start = admin
      ? button("New dashboard", forms.newDashboard, "primary")
      : "The admin token creates one.";
    return el("div", "blank", el("h1", {}, "No dashboards yet"), advice, start);
  }
  /** @type {Dashboard} */
  let dashboard = await get(`dashboards/${id}`, signal);
  let paused = false;
  let panels = new AbortController();
  const [title, pace, grid, problem] = [el("h1"), el("span", "live"), el("div"), problemBox()];

  function showPace() {
    pace.textContent = paused ? "Paused" : `Live, every ${duration(dashboard.refresh_seconds * 1000)}`;
    pace.classList.toggle("off", paused);
    pause.textContent = paused ? "Resume" : "Pause";
  }

  function render() {
    panels.abort();
    panels = new AbortController();
    const ended = AbortSignal.any([signal, panels.signal]);
    const live = { signal: ended, every: dashboard.refresh_seconds * 1000, isPaused: () => paused };
    const cards = dashboard.panels.map((panel, index) => {
      const actions = [button("SQL", () => openInEditor(panel.sql))];
      if (admin) {
        actions.push(button("Edit", edit(forms.editPanel, index)));
        actions.push(button("Remove", edit(forms.removePanel, index)));
      }
      return panelCard(panel, actions, live);
    });
    const hint = "No panels yet. Add one here, or save a result from the SQL page.";
    fill(grid, cards.length > 0 ? el("div", "grid", ...cards) : el("p", "blank", hint));
    title.textContent = dashboard.title;
    links.find((link) => link.ariaCurrent)?.replaceChildren(dashboard.title);
    showPace();
  }

  async function follow() {
    const saved = await get(`dashboards/${id}`, signal);
    if (JSON.stringify(saved) === JSON.stringify(dashboard)) return;
    dashboard = saved;
    const hadFocus = grid.contains(document.activeElement);
    render();
    if (hadFocus) grid.closest("main")?.focus({ preventScroll: true });
  }

  /** @param {unknown} error */
  const report = (error) => setText(problem, error ? messageOf(error) : "");

  /**
   * @param {(id: string, dashboard: Dashboard, index: number) => Promise<unknown>} form
   * @param {number} [index]
   */
  function edit(form, index = 0) {
    return () => form(id, dashboard, index).then(follow).catch(report);
  }

  const pause = button("", () => {
    paused = !paused;
    showPace();
  });
  const actions = el("div", "actions", pause);
  if (admin) {
    actions.append(
      button("Settings", edit(forms.editDashboard)),
      button("Delete", () => forms.deleteDashboard(id, dashboard)),
      button("New dashboard", forms.newDashboard),
      button("Add panel", edit(forms.addPanel), "primary"),
    );
  }
  const links = names.map((name) =>
    el("a", { href: `#/dashboards/${name.id}`, ariaCurrent: name.id === id ? "page" : null }, name.title),
  );
  render();
  poll(follow, { every: FOLLOW_MILLISECONDS, signal, report });
  const tabs = names.length > 1 && el("nav", { className: "tabs", ariaLabel: "Dashboards" }, ...links);
  return el("div", "stack", tabs, el("div", "heading", title, pace, actions), problem, grid);
}

/**
 * @param {Panel} panel
 * @param {HTMLButtonElement[]} actions
 * @param {{signal: AbortSignal, every: number, isPaused: () => boolean}} live
 */
function panelCard(panel, actions, { signal, every, isPaused }) {
  const chart = new Chart(signal);
  const problem = problemBox();
  for (const action of actions) {
    Object.assign(action, { className: "quiet small", ariaLabel: `${action.textContent}: ${panel.title}` });
  }
  const element = card(panel.title, el("div", "actions", ...actions), problem, chart.element);
  element.classList.add("panel", `width-${panel.width}`);
  element.ariaBusy = "true";
  let [shown, shownAt] = ["", 0];

  async function refresh() {
    const result = await query(panel.sql, signal);
    if (isPaused() && shown) return;
    // Drawing again would end a hover or a selection.
    const content = JSON.stringify([result.columns, result.rows]);
    if (content !== shown) chart.show(result, panel.chart);
    [shown, shownAt] = [content, Date.now()];
  }

  /** @param {unknown} error */
  function report(error) {
    element.ariaBusy = null;
    // Old figures must not pass for current ones.
    element.classList.toggle("stale", Boolean(error));
    setText(
      problem,
      error ? messageOf(error) + (shown && ` (Showing the result of ${clock(shownAt)}.)`) : "",
    );
  }

  poll(refresh, { every, signal, report, isPaused });
  return element;
}
