// The SQL page: the schema browser, the editor, and the last result as a chart and a table.

/** @import { ChartKind, Result, Visit } from "./types.js" */
import { ApiError, query } from "./api.js";
import { Chart, CHART_KINDS } from "./chart.js";
import { downloadCsv } from "./csv.js";
import { saveToDashboard } from "./dashboard-forms.js";
import { button, el, fill, messageOf, problemBox, select } from "./dom.js";
import { Editor } from "./editor.js";
import { fit } from "./fit.js";
import { SchemaBrowser } from "./schema.js";
import { Table } from "./table.js";
import { counted, duration } from "./values.js";

const DRAFT = "dovetail.draft";
const WELCOME = "Run a query, or open a stream or a view in the schema to preview it.";

/** Whether the draft was handed over to be run. It is not in the address, so that no link can run SQL. */
let handedOver = false;

/** @param {string} sql */
export function openInEditor(sql) {
  sessionStorage.setItem(DRAFT, sql);
  handedOver = true;
  location.hash = "#/sql";
}

/** @param {Visit} visit */
export function sqlPage({ signal, admin }) {
  const editor = new Editor(sessionStorage.getItem(DRAFT) ?? "", run);
  editor.input.addEventListener("input", () => sessionStorage.setItem(DRAFT, editor.input.value));
  const schema = new SchemaBrowser(signal, {
    insert: (text) => editor.insert(text),
    preview: (sql) => {
      editor.input.select();
      editor.insert(sql);
      run();
    },
  });
  const problem = problemBox();
  const summary = el("span", { className: "muted summary", role: "status" });
  const output = el("div", {}, el("p", "blank", WELCOME));
  const cancel = el("button", { type: "button", hidden: true, onclick: () => latest.abort() }, "Cancel");
  /** Ends the last query, and frees its chart. */
  let latest = new AbortController();

  async function run() {
    const statement = editor.statement();
    if (!statement.sql.trim()) return;
    latest.abort();
    const own = (latest = new AbortController());
    const ended = AbortSignal.any([signal, own.signal]);
    editor.paint();
    fill(output);
    [problem.textContent, summary.textContent, cancel.hidden] = ["", "Running…", false];
    const started = performance.now();
    try {
      const result = await query(statement.sql, ended);
      const source = result.views.length > 0 ? ` · from ${result.views.join(", ")}` : "";
      summary.textContent = `${counted(result.rows.length, "row")} in ${duration(performance.now() - started)}${source}`;
      fill(output, resultCard(statement.sql, result, admin, ended));
      if (/\b(create|alter|drop)\b/i.test(statement.sql)) schema.refresh();
    } catch (error) {
      if (own !== latest) return;
      summary.textContent = ended.aborted ? "Cancelled. A change of definitions or a deletion goes on." : "";
      if (ended.aborted) return;
      const place = error instanceof ApiError && error.place && editor.point(statement, error.place);
      // The parser's own location counts from the start of the selection.
      const message = place ? error.message.replace(/ at line:? \d+, column:? \d+$/i, "") : messageOf(error);
      fill(problem, place && el("b", {}, `Line ${place.line}, column ${place.column}: `), message);
    } finally {
      if (own === latest) {
        if (document.activeElement === cancel) editor.input.focus();
        cancel.hidden = true;
      }
    }
  }

  schema.refresh();
  if (handedOver) run();
  handedOver = false;
  const keys = el("kbd", {}, navigator.userAgent.includes("Mac") ? "⌘ Enter" : "Ctrl Enter");
  const bar = el("div", "actions run", button("Run", run, "primary"), cancel, keys, summary);
  const workbench = el("div", "stack", el("section", "card query", editor.element, problem, bar), output);
  return el("div", "sql-page", el("h1", "unseen", "SQL"), workbench, schema.element);
}

/**
 * @param {string} sql
 * @param {Result} result
 * @param {boolean} admin
 * @param {AbortSignal} signal
 */
function resultCard(sql, result, admin, signal) {
  const table = new Table("Result");
  table.showResult(result, true);
  const chart = new Chart(signal);
  const kinds = select(
    CHART_KINDS.filter(([kind]) => kind === "table" || fit(result, kind).kind !== "table"),
  );
  const kind = () => /** @type {ChartKind} */ (kinds.value);
  const draw = () => {
    chart.element.hidden = kind() === "table";
    if (!chart.element.hidden) chart.show(result, kind());
  };
  Object.assign(kinds, { ariaLabel: "Chart", onchange: draw, hidden: kinds.length === 1 });
  draw();
  const actions = el(
    "div",
    "actions",
    kinds,
    button("Download CSV", () => downloadCsv(result)),
    admin && button("Save to dashboard", () => saveToDashboard(sql, kinds.hidden ? "auto" : kind())),
  );
  return el(
    "section",
    "card result",
    el("header", {}, el("h2", {}, "Result"), actions),
    chart.element,
    table.element,
  );
}
