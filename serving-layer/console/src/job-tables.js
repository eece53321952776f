// The tables of the layers page: streams, connectors, batch runs and loads.

/** @import { Job, Load, Progress, Run, Status, StreamStatus, ViewReport } from "./types.js" */
/** @import { Table } from "./table.js" */
import { el } from "./dom.js";
import { clock } from "./times.js";
import { counted, duration, grouped } from "./values.js";

const TONES = new Map([
  ["live", "good"],
  ["landed", "good"],
  ["following", "good"],
  ["delivering", "good"],
  ["failed", "bad"],
  ["failing", "bad"],
]);

/**
 * @param {string[]} text The labels of the columns of text, which come first.
 * @param {string[]} numbers
 */
export function headings(text, numbers) {
  return [...text.map((label) => ({ label })), ...numbers.map((label) => ({ label, numeric: true }))];
}

/** @param {{state: string, progress: Progress | null, error: string | null}} subject */
export function condition({ state, progress, error }) {
  const tone = TONES.get(state);
  const share = !tone && progress?.total ? ` ${Math.floor((100 * progress.done) / progress.total)}%` : "";
  return el(
    "div",
    {},
    el("span", `badge ${tone ?? "busy"}`, state + share),
    error && el("p", "reason", error),
  );
}

/** @param {number | null} rows Null if the layers were not compared. */
export function drift(rows) {
  if (rows === null) return el("span", { className: "muted", title: "Not measured" }, "–");
  return rows === 0 ? "none" : el("span", "badge bad", counted(rows, "row"));
}

/**
 * What a run did to a view. Extending builds on the last batch view, so it cannot show that there is no drift.
 * @param {ViewReport} report
 */
export function treatment({ error, recomputed }) {
  if (error) return "failed";
  if (recomputed === null) return "computed";
  return recomputed ? "recomputed" : "extended";
}

/** @param {Job} job */
function took({ started_at, finished_at }) {
  return started_at && finished_at ? duration(Date.parse(finished_at) - Date.parse(started_at)) : "";
}

/**
 * @param {Table} table
 * @param {StreamStatus[]} streams
 */
export function showStreams(table, streams) {
  const rows = streams.map(({ name, events, archived_events, lag_events, error }) => [
    el("div", {}, el("b", {}, name), error && el("p", "reason", error)),
    ...[events, archived_events, events - archived_events, lag_events].map(grouped),
  ]);
  table.show(headings(["Stream"], ["Events", "Archived", "In the log", "Lag"]), rows, "No streams yet.");
}

/**
 * @param {Table} table
 * @param {Status} status
 */
export function showConnectors(table, { sources, sinks }) {
  const inward = sources.map(({ stream, table, state, lag_bytes, error }) => [
    el("b", {}, stream),
    `From ${table}`,
    condition({ state, error, progress: null }),
    lag_bytes === null ? "" : counted(lag_bytes, "byte"),
  ]);
  const outward = sinks.map(({ name, view, kind, lag_events, error }) => [
    el("b", {}, name),
    `${view} to ${kind}`,
    condition({ state: error ? "failing" : "delivering", error, progress: null }),
    counted(lag_events, "event"),
  ]);
  table.show(headings(["Name", "Way", "State"], ["Lag"]), [...inward, ...outward], "No source or sink.");
}

/**
 * @param {Table} table
 * @param {Run[]} runs
 */
export function showRuns(table, runs) {
  /** @param {number[]} numbers */
  const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
  const rows = runs.map((run) => {
    const compared = run.views.flatMap(({ drifted_rows }) => drifted_rows ?? []);
    const drifted = run.views.filter(({ drifted_rows }) => drifted_rows).map(({ name }) => name);
    const treated = [...Map.groupBy(run.views, treatment)].map(([what, { length }]) => `${length} ${what}`);
    return [
      clock(run.started_at ?? run.created_at),
      el(
        "div",
        {},
        el("div", {}, `${run.incremental ? "Incremental" : "Full"}, by ${run.trigger}`),
        el("small", {}, treated.sort().join(", ")),
      ),
      condition(run),
      took(run),
      run.finished_at && grouped(sum(run.views.map(({ rows }) => rows))),
      el(
        "span",
        {},
        drift(compared.length > 0 ? sum(compared) : null),
        drifted.length > 0 && ` in ${drifted.join(", ")}`,
      ),
    ];
  });
  table.show(headings(["Started", "Kind", "State"], ["Took", "Rows", "Drift"]), rows, "No run yet.");
}

/**
 * @param {Table} table
 * @param {Load[]} loads
 */
export function showLoads(table, loads) {
  const rows = loads.map((load) => [
    clock(load.created_at),
    load.stream,
    condition(load),
    grouped(load.accepted),
    grouped(load.rejected),
  ]);
  table.show(
    headings(["Sent", "Stream", "State"], ["Accepted", "Rejected"]),
    rows,
    "No file has been loaded.",
  );
}
