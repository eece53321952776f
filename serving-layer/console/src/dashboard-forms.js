// The forms that create and change dashboards.

/** @import { Submission } from "./dialog.js" */
/** @import { ChartKind, Dashboard, DashboardName, Panel, Saved } from "./types.js" */
import { get } from "./api.js";
import { CHART_KINDS } from "./chart.js";
import { addition, change, creation, merging, remove } from "./dashboard-edits.js";
import { ask } from "./dialog.js";
import { el, field, fill, select } from "./dom.js";
import { Editor } from "./editor.js";
import { Freshness } from "./freshness.js";
import { persist } from "./poll.js";

/** @type {[string, string][]} */
const WIDTHS = [
  ["1", "A quarter"],
  ["2", "Half"],
  ["3", "Three quarters"],
  ["4", "Full"],
];

/** @param {string} value */
const titleInput = (value) => el("input", { value, required: true, maxLength: 200 });

export async function newDashboard() {
  const title = titleInput("");
  let id = "";
  const create = creation();
  /** @param {Submission} submission */
  const submit = async (submission) => (id = await create(submission, title.value));
  if (await ask({ title: "New dashboard", content: [field("Title", title)], action: "Create", submit })) {
    location.hash = `#/dashboards/${id}`;
  }
}

/** @param {Saved} saved */
export function editDashboard({ id, dashboard }) {
  const title = titleInput(dashboard.title);
  const value = String(dashboard.refresh_seconds);
  const refresh = el("input", { type: "number", min: "1", max: "86400", required: true, value });
  const merge = merging({ ...dashboard, title: title.value });
  const read = () => ({ title: title.value, refresh_seconds: refresh.valueAsNumber });
  return ask({
    title: "Dashboard settings",
    content: [field("Title", title), field("Seconds between refreshes", refresh)],
    action: "Save",
    submit: (submission) => change(submission, id, (newest) => merge(newest, read())),
  });
}

/** @param {Saved} saved */
export async function deleteDashboard(saved) {
  const { title } = saved.dashboard;
  const content = [
    el("p", {}, `“${title}” and its panels will be gone for everyone. No events are deleted.`),
  ];
  /** @param {Submission} submission */
  const submit = (submission) => remove(submission, saved);
  if (await ask({ title: "Delete this dashboard?", content, action: "Delete", danger: true, submit })) {
    location.hash = "#/";
  }
}

/** @param {Omit<Panel, "id">} panel */
function panelFields(panel) {
  const title = titleInput(panel.title);
  const editor = new Editor(panel.sql, () => editor.input.form?.requestSubmit());
  const [chart, width] = [select(CHART_KINDS, panel.chart), select(WIDTHS, String(panel.width))];
  const row = el("div", "fields", field("Chart", chart), field("Width", width));
  return {
    row,
    content: [field("Title", title), editor.element, row],
    /** @returns {Omit<Panel, "id">} */
    read: () => ({
      title: title.value,
      sql: editor.input.value,
      chart: /** @type {ChartKind} */ (chart.value),
      width: Number(width.value),
    }),
  };
}

/** @param {Saved} saved */
export function addPanel({ id }) {
  const { content, read } = panelFields({ title: "", sql: "", chart: "auto", width: 2 });
  const add = addition();
  /** @param {Submission} submission */
  const submit = (submission) => change(submission, id, (newest) => add(newest, read()));
  return ask({ title: "Add a panel", content, action: "Add", submit });
}

/**
 * @param {Saved} saved
 * @param {number} index
 */
export function editPanel({ id, dashboard: { panels } }, index) {
  const { content, row, read } = panelFields(panels[index]);
  const order = select(
    panels.map((_, at) => [String(at), `${at + 1} of ${panels.length}`]),
    String(index),
  );
  row.append(field("Order", order));
  const merge = merging({ ...panels[index] });
  let moved = false;
  /** @param {Dashboard} newest */
  const edit = (newest) => {
    const at = newest.panels.findIndex((panel) => panel.id === panels[index].id);
    if (at < 0) throw new Error("Someone else has removed or replaced this panel.");
    merge(newest.panels[at], read());
    moved ||= Number(order.value) !== index;
    if (moved) newest.panels.splice(Number(order.value), 0, ...newest.panels.splice(at, 1));
  };
  /** @param {Submission} submission */
  const submit = (submission) => change(submission, id, edit);
  return ask({ title: "Edit the panel", content, action: "Save", submit });
}

/**
 * @param {Saved} saved
 * @param {number} index
 */
export function removePanel({ id, dashboard: { panels } }, index) {
  const panel = panels[index];
  /** @param {Dashboard} newest */
  const edit = (newest) => {
    const found = newest.panels.find((other) => other.id === panel.id);
    if (found && (found.title !== panel.title || found.sql !== panel.sql)) {
      throw new Error("Someone else has changed this panel. Cancel, and look again.");
    }
    newest.panels = newest.panels.filter((other) => other !== found);
  };
  return ask({
    title: "Remove this panel?",
    content: [el("p", {}, `“${panel.title}” and its query will be gone for everyone.`)],
    action: "Remove",
    danger: true,
    submit: (submission) => change(submission, id, edit),
  });
}

/**
 * Adds a query to a dashboard of the user's choice, and opens that.
 * @param {string} sql
 * @param {ChartKind} chart
 */
export async function saveToDashboard(sql, chart) {
  const [target, newTitle] = [select([]), titleInput("")];
  const newField = field("Title of the new dashboard", newTitle);
  const adapt = () => (newField.hidden = newTitle.disabled = target.length === 0 || target.value !== "");
  target.onchange = adapt;
  adapt();
  /** @param {AbortSignal} signal */
  async function list(signal) {
    /** @type {DashboardName[]} */
    const names = await get("dashboards", signal);
    const choices = [...names, { id: "", title: "A new dashboard" }];
    fill(target, ...choices.map(({ id, title }) => el("option", { value: id }, title)));
    adapt();
  }
  const [listing, closed] = [new Freshness(), new AbortController()];
  persist(list, closed.signal, listing.report);

  const { content, read } = panelFields({ title: "", sql, chart, width: 2 });
  const [add, create] = [addition(), creation()];
  /** @param {Dashboard} dashboard */
  const edit = (dashboard) => add(dashboard, read());
  let id = "";
  /** @param {Submission} submission */
  const submit = async (submission) => {
    if (target.length === 0) throw new Error("The list of dashboards has not come yet.");
    id = target.value;
    if (id) await change(submission, id, edit);
    else id = await create(submission, newTitle.value, edit);
  };
  const fields = [...content, field("Dashboard", target), newField, listing.element];
  const saved = await ask({ title: "Save to a dashboard", content: fields, action: "Save", submit });
  closed.abort();
  if (saved) location.hash = `#/dashboards/${id}`;
}
