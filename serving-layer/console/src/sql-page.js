// The SQL page: the schema browser, the editor, and the last result as a chart and a table.

/** @import { Statement } from "./editor.js" */
/** @import { ChartKind, Result, Visit } from "./types.js" */
import { ApiError, isInDoubt, query } from "./api.js";
import { Chart, CHART_KINDS } from "./chart.js";
import { downloadCsv } from "./csv.js";
import { saveToDashboard } from "./dashboard-forms.js";
import { ask } from "./dialog.js";
import { button, el, fill, messageOf, problemBox, select, setText } from "./dom.js";
import { Editor } from "./editor.js";
import { fit } from "./fit.js";
import { QueryHistory } from "./history.js";
import { SchemaBrowser } from "./schema.js";
import { destroys } from "./sql-text.js";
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
    insertName: (name) => editor.insertName(name),
    showDefinition: (sql) => editor.append(sql),
    preview: async (sql) => {
      editor.replace(sql);
      await run();
      // On a phone the schema lies below the result, and the editor's focus keeps a keyboard over it.
      const table = output.querySelector(".table");
      if (table instanceof HTMLElement) table.focus({ preventScroll: true });
      const outcome = table ? output : problem;
      const { top } = outcome.getBoundingClientRect();
      if (top < 0 || top > innerHeight / 2) outcome.scrollIntoView();
    },
  });
  const history = new QueryHistory((sql) => editor.replace(sql));
  const problem = problemBox();
  const summary = el("span", { className: "muted summary", role: "status" });
  const output = el("div", {}, el("p", "blank", WELCOME));
  const cancel = el("button", { type: "button", hidden: true, onclick: () => latest.abort() }, "Cancel");
  /** Ends the last query, and frees its chart. */
  let latest = new AbortController();
  /** The statement under way, if any. */
  let running = "";
  const start = button("Run", run, "primary");
  const scope = el("span", { className: "scope", role: "status" });

  function showScope() {
    const { part } = editor.statement();
    setText(start, part ? "Run selection" : "Run");
    setText(scope, part ? `Only the selection will run, ${part}.` : "");
  }
  document.addEventListener("selectionchange", showScope, { signal });
  editor.input.addEventListener("input", showScope);

  async function run() {
    const statement = editor.statement();
    if (!statement.sql.trim() || statement.sql === running) return;
    if (destroys(statement.sql) && !(await confirmLoss(statement))) return;
    // The user may have left the page while the question was open.
    if (signal.aborted) return;
    running = statement.sql;
    history.add(statement.sql.trim());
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
      fill(
        output,
        ...(result.notices ?? []).map((notice) => el("p", { role: "status" }, notice)),
        resultCard(statement.sql, result, admin, ended),
      );
      if (/\b(create|alter|drop)\b/i.test(statement.sql)) schema.refresh();
    } catch (error) {
      if (own !== latest) return;
      summary.textContent = ended.aborted ? "Cancelled. A change of definitions or a deletion goes on." : "";
      if (ended.aborted) return;
      const place = error instanceof ApiError && error.place && editor.point(statement, error.place);
      // The parser's own location counts from the start of the selection.
      const message = place ? error.message.replace(/ at line:? \d+, column:? \d+$/i, "") : messageOf(error);
      fill(problem, place && el("b", {}, `Line ${place.line}, column ${place.column}: `), message);
      if (isInDoubt(error) && destroys(statement.sql)) problem.append("\nIt may have run all the same.");
    } finally {
      if (own === latest) {
        if (document.activeElement === cancel) editor.input.focus();
        [cancel.hidden, running] = [true, ""];
      }
    }
  }

  if (handedOver) run();
  handedOver = false;
  const keys = el("kbd", {}, navigator.userAgent.includes("Mac") ? "⌘ Enter" : "Ctrl Enter");
  const bar = el("div", "actions run", start, keys, history.toggle, cancel, scope, summary);
  const workbench = el(
    "div",
    "stack",
    el("section", "card query", editor.element, problem, bar, history.element),
    output,
  );
  return el("div", "sql-page", el("h1", "unseen", "SQL"), workbench, schema.element);
}

const LOSSES = {
  "all events": "It has no WHERE, so it erases every event of the stream.",
  "some events": "It erases every event that matches.",
  "a definition": "It removes what it names, and any events that this holds.",
};

/**
 * Asks before a `DELETE` or a `DROP`, and shows the very text that would be sent.
 * @param {Statement} statement
 */
function confirmLoss({ sql, part }) {
  const loss = destroys(sql) ?? "a definition";
  const content = [
    el("pre", {}, sql.trim()),
    part && el("p", "scope", `This is only the selection, ${part}. The rest will not run.`),
    el("p", {}, el("b", {}, LOSSES[loss]), " This cannot be undone."),
  ];
  const action = loss === "a definition" ? "Drop" : `Delete ${loss === "all events" ? "all" : "the"} events`;
  return ask({ title: "Run this statement?", content, action, danger: true });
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
  const note = el("p", { className: "note", role: "status" });
  /** @type {(label: string, title: string, variant: "spreadsheet" | "exact") => HTMLElement} */
  const download = (label, title, variant) => {
    const save = () => {
      const changed = downloadCsv(result, variant);
      const text = `The file has a ' before the text of ${counted(changed, "cell")}, which a spreadsheet would take for a formula. Exact CSV changes nothing.`;
      setText(note, changed > 0 ? text : "");
    };
    return Object.assign(button(label, save), { title });
  };
  const actions = el(
    "div",
    "actions",
    kinds,
    download(
      "Download CSV",
      "For spreadsheets: text that could be a formula gets a leading '",
      "spreadsheet",
    ),
    download("Exact CSV", "For programs: every value as it is", "exact"),
    admin && button("Save to dashboard", () => saveToDashboard(sql, kinds.hidden ? "auto" : kind())),
  );
  return el(
    "section",
    "card result",
    el("header", {}, el("h2", {}, "Result"), actions),
    note,
    chart.element,
    table.element,
  );
}
