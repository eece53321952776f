// What costs what: the views that take the most time, and the slowest of the recent statements.

/** @import { Visit } from "./types.js" */
import { query } from "./api.js";
import { button, card, el } from "./dom.js";
import { Freshness } from "./freshness.js";
import { headings } from "./job-tables.js";
import { poll } from "./poll.js";
import { openInEditor } from "./sql-page.js";
import { Table } from "./table.js";
import { clock } from "./times.js";
import { duration, textOf } from "./values.js";

const LISTED = 6;
const SQL_SHOWN = 120;
const VIEWS = `SELECT name, bytes, history_bytes, update_seconds, last_run_seconds
FROM system.views
ORDER BY coalesce(update_seconds, 0) + coalesce(last_run_seconds, 0) DESC, name`;
const STATEMENTS = `SELECT started_at, sql, state, seconds
FROM system.queries
WHERE sql NOT LIKE '%FROM system.%'
ORDER BY seconds DESC`;

/** @param {unknown} seconds */
function time(seconds) {
  return seconds === null ? "–" : duration(Number(seconds) * 1000);
}

/** @param {unknown} bytes */
function size(bytes) {
  if (bytes === null) return "–";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, Number(bytes))) / 10));
  return `${Number((Number(bytes) / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {string} sql */
function shortened(sql) {
  const text = sql.length > SQL_SHOWN ? `${sql.slice(0, SQL_SHOWN)}…` : sql;
  return el("span", { className: "statement", title: sql }, text);
}

/**
 * A card with the first rows of a query, which it keeps current.
 * @param {string} title
 * @param {string} sql
 * @param {AbortSignal} signal
 * @param {(table: Table, rows: unknown[][]) => void} show
 */
function liveCard(title, sql, signal, show) {
  const table = new Table(title);
  const freshness = new Freshness(table.element);
  /** @param {AbortSignal} signal */
  async function refresh(signal) {
    show(table, (await query(`${sql} LIMIT ${LISTED}`, signal)).rows);
    freshness.renew();
  }
  poll(refresh, { every: 5000, signal, report: freshness.report });
  const all = button("Open in SQL", () => openInEditor(sql), "quiet small");
  return card(title, all, freshness.element, table.element);
}

/**
 * Statements may quote anything, so only an administrator is shown them.
 * @param {Pick<Visit, "signal" | "admin">} visit
 */
export function costCards({ signal, admin }) {
  const views = liveCard("Costliest views", VIEWS, signal, (table, rows) =>
    table.show(
      headings(["View"], ["Size", "Of that, history", "Updates", "Last run"]),
      rows.map(([name, bytes, history, updates, run]) => [
        el("b", {}, textOf(name)),
        size(bytes),
        size(history),
        time(updates),
        time(run),
      ]),
      "No view costs anything yet.",
    ),
  );
  if (!admin) return [views];
  const statements = liveCard("Slowest statements", STATEMENTS, signal, (table, rows) =>
    table.show(
      headings(["Started", "Statement", "State"], ["Took"]),
      rows.map(([started, sql, state, seconds]) => [
        clock(textOf(started)),
        shortened(textOf(sql)),
        textOf(state),
        time(seconds),
      ]),
      "No statement has run yet.",
    ),
  );
  return [views, statements];
}
