// The forms that create and change dashboards. Each change starts from the server's newest copy, so that it
// does not undo what someone else has saved since the page was opened.

/** @import { ChartKind, Dashboard, DashboardName, Panel } from "./types.js" */
import { call, get } from "./api.js";
import { CHART_KINDS } from "./chart.js";
import { ask } from "./dialog.js";
import { el, field, select } from "./dom.js";
import { Editor } from "./editor.js";

/** @type {[string, string][]} */
const WIDTHS = [
  ["1", "A quarter"],
  ["2", "Half"],
  ["3", "Three quarters"],
  ["4", "Full"],
];

/** @param {string} value */
const titleInput = (value) => el("input", { value, required: true, maxLength: 200 });

/**
 * @param {string} id
 * @param {(dashboard: Dashboard) => unknown} edit
 */
async function change(id, edit) {
  const dashboard = await get(`dashboards/${id}`);
  edit(dashboard);
  await call("PUT", `dashboards/${id}`, { body: dashboard });
}

/**
 * @param {Dashboard} dashboard
 * @param {Panel} panel
 * @param {number} index Where it was. It tells two equal panels apart.
 */
function indexOf({ panels }, panel, index) {
  /** @param {Panel | undefined} other */
  const same = (other) => JSON.stringify(other) === JSON.stringify(panel);
  const found = same(panels[index]) ? index : panels.findIndex(same);
  if (found < 0) throw new Error("Someone else has changed or removed this panel. Cancel, and look again.");
  return found;
}

/**
 * @param {string} title
 * @param {Panel[]} panels
 * @returns {Promise<string>} The id, which is made from the title.
 */
async function create(title, panels) {
  /** @type {DashboardName[]} */
  const taken = await get("dashboards");
  const words = title.toLowerCase().match(/[a-z0-9]+/g) ?? ["dashboard"];
  const stem = words.join("-").slice(0, 50);
  let id = stem;
  for (let n = 2; taken.some((other) => other.id === id); n++) id = `${stem}-${n}`;
  await call("PUT", `dashboards/${id}`, { body: { title, panels } });
  return id;
}

export async function newDashboard() {
  const title = titleInput("");
  let id = "";
  const submit = async () => (id = await create(title.value, []));
  if (await ask({ title: "New dashboard", content: [field("Title", title)], action: "Create", submit })) {
    location.hash = `#/dashboards/${id}`;
  }
}

/**
 * @param {string} id
 * @param {Dashboard} dashboard
 */
export function editDashboard(id, dashboard) {
  const title = titleInput(dashboard.title);
  const value = String(dashboard.refresh_seconds);
  const refresh = el("input", { type: "number", min: "1", max: "86400", required: true, value });
  return ask({
    title: "Dashboard settings",
    content: [field("Title", title), field("Seconds between refreshes", refresh)],
    action: "Save",
    submit: () =>
      change(id, (saved) =>
        Object.assign(saved, { title: title.value, refresh_seconds: refresh.valueAsNumber }),
      ),
  });
}

/**
 * @param {string} id
 * @param {Dashboard} dashboard
 */
export async function deleteDashboard(id, { title }) {
  const content = [
    el("p", {}, `“${title}” and its panels will be gone for everyone. No events are deleted.`),
  ];
  const submit = () => call("DELETE", `dashboards/${id}`);
  if (await ask({ title: "Delete this dashboard?", content, action: "Delete", danger: true, submit })) {
    location.hash = "#/";
  }
}

/** @param {Panel} panel */
function panelFields(panel) {
  const title = titleInput(panel.title);
  const editor = new Editor(panel.sql, () => editor.input.form?.requestSubmit());
  const [chart, width] = [select(CHART_KINDS, panel.chart), select(WIDTHS, String(panel.width))];
  const row = el("div", "fields", field("Chart", chart), field("Width", width));
  return {
    row,
    content: [field("Title", title), editor.element, row],
    /** @returns {Panel} */
    read: () => ({
      title: title.value,
      sql: editor.input.value,
      chart: /** @type {ChartKind} */ (chart.value),
      width: Number(width.value),
    }),
  };
}

/** @param {string} id */
export function addPanel(id) {
  const { content, read } = panelFields({ title: "", sql: "", chart: "auto", width: 2 });
  const submit = () => change(id, ({ panels }) => panels.push(read()));
  return ask({ title: "Add a panel", content, action: "Add", submit });
}

/**
 * @param {string} id
 * @param {Dashboard} dashboard
 * @param {number} index
 */
export function editPanel(id, { panels }, index) {
  const { content, row, read } = panelFields(panels[index]);
  const order = select(
    panels.map((_, at) => [String(at), `${at + 1} of ${panels.length}`]),
    String(index),
  );
  row.append(field("Order", order));
  const submit = () =>
    change(id, (saved) => {
      saved.panels.splice(indexOf(saved, panels[index], index), 1);
      saved.panels.splice(Number(order.value), 0, read());
    });
  return ask({ title: "Edit the panel", content, action: "Save", submit });
}

/**
 * @param {string} id
 * @param {Dashboard} dashboard
 * @param {number} index
 */
export function removePanel(id, { panels }, index) {
  return ask({
    title: "Remove this panel?",
    content: [el("p", {}, `“${panels[index].title}” and its query will be gone for everyone.`)],
    action: "Remove",
    danger: true,
    submit: () => change(id, (saved) => saved.panels.splice(indexOf(saved, panels[index], index), 1)),
  });
}

/**
 * Adds a query to a dashboard of the user's choice, and opens that.
 * @param {string} sql
 * @param {ChartKind} chart
 */
export async function saveToDashboard(sql, chart) {
  // If the server is out of reach, submitting says so.
  /** @type {DashboardName[]} */
  const names = await get("dashboards").catch(() => []);
  /** @type {[string, string][]} */
  const choices = names.map(({ id, title }) => [id, title]);
  const target = select([...choices, ["", "A new dashboard"]]);
  const newTitle = titleInput("");
  const newField = field("Title of the new dashboard", newTitle);
  const adapt = () => (newField.hidden = newTitle.disabled = target.value !== "");
  target.onchange = adapt;
  adapt();
  const { content, read } = panelFields({ title: "", sql, chart, width: 2 });
  let id = "";
  const submit = async () => {
    id = target.value;
    if (id) await change(id, ({ panels }) => panels.push(read()));
    else id = await create(newTitle.value, [read()]);
  };
  const fields = [...content, field("Dashboard", target), newField];
  if (await ask({ title: "Save to a dashboard", content: fields, action: "Save", submit })) {
    location.hash = `#/dashboards/${id}`;
  }
}
