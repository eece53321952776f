// The picture of the layers: where events are, what each view holds in which layer, and the batch layer's work.

/** @import { Load, Run, Status, ViewStatus, Visit } from "./types.js" */
import { call, get, query, within } from "./api.js";
import { costCards } from "./costs.js";
import { button, card, el, fill, messageOf, problemBox } from "./dom.js";
import { Freshness } from "./freshness.js";
import {
  condition,
  drift,
  headings,
  showConnectors,
  showLoads,
  showRuns,
  showStreams,
  treatment,
} from "./job-tables.js";
import { poll } from "./poll.js";
import { openInEditor } from "./sql-page.js";
import { Table } from "./table.js";
import { clock } from "./times.js";
import { Total } from "./total.js";
import { counted, duration, grouped, textOf } from "./values.js";

const LISTED = 6;
const REJECTS = `SELECT _ingested_at, stream, line, "column", message, event
FROM system.rejects
ORDER BY _ingested_at DESC, line`;

/** @param {Visit} visit */
export function layersPage({ signal, admin }) {
  const refusal = problemBox();
  const flow = el("div", { className: "flow", role: "group", ariaLabel: "The flow of events" });
  const total = new Total(signal);
  const labels = ["Views", "Streams", "Batch runs", "Loads", "Rejects", "Sources and sinks"];
  const [views, streams, runs, loads, rejects, connectors] = labels.map((label) => new Table(label));
  const freshness = new Freshness(
    flow,
    ...[views, streams, runs, loads, connectors].map(({ element }) => element),
  );
  freshness.element.classList.add("pinned");
  const rejectsFreshness = new Freshness(rejects.element);

  /** @param {AbortSignal} signal */
  async function refresh(signal) {
    /** @type {[Status, Run[], Load[]]} */
    const [status, lastRuns, lastLoads] = await Promise.all([
      get("status", signal),
      get(`batch-runs?limit=${LISTED}`, signal),
      get(`loads?limit=${LISTED}`, signal),
    ]);
    showFlow(flow, status, lastRuns);
    total.update(status.views, status.batch.last_run);
    showViews(views, status.views, lastRuns);
    showStreams(streams, status.streams);
    showConnectors(connectors, status);
    showRuns(runs, lastRuns);
    showLoads(loads, lastLoads);
    freshness.renew();
  }

  /** @param {AbortSignal} signal */
  async function refreshRejects(signal) {
    const found = await query(`${REJECTS} LIMIT ${LISTED}`, signal);
    const rows = found.rows.map(([time, stream, , , message]) => [
      clock(textOf(time)),
      textOf(stream),
      textOf(message),
    ]);
    rejects.show(headings(["Sent", "Stream", "Reason"], []), rows, "No event has been rejected.");
    rejectsFreshness.renew();
  }

  /** @param {boolean} incremental */
  async function startRun(incremental) {
    refusal.textContent = "";
    try {
      await within((signal) => call("POST", "batch-runs", { body: { incremental }, signal }));
    } catch (error) {
      refusal.textContent = messageOf(error);
    }
  }

  /** @param {unknown} error */
  function report(error) {
    freshness.report(error);
    rejectsFreshness.reportServer(error);
  }

  poll(refresh, { every: 1000, signal, report });
  poll(refreshRejects, { every: 5000, signal, report: rejectsFreshness.report });

  const starters = [
    button("Incremental run", () => startRun(true)),
    button("Start a full run", () => startRun(false), "primary"),
  ];
  if (!admin) {
    for (const starter of starters)
      Object.assign(starter, { disabled: true, title: "This needs the admin token" });
  }
  const legend = el(
    "div",
    "actions",
    el("span", "key batch", "Batch view"),
    el("span", "key delta", "Delta"),
  );
  const allRejects = button("Open in SQL", () => openInEditor(`${REJECTS}\nLIMIT 1000`), "quiet small");
  return el(
    "div",
    "stack",
    el("div", "heading", el("h1", {}, "Layers"), el("div", "actions", ...starters)),
    freshness.element,
    refusal,
    flow,
    total.element,
    card("Views", legend, views.element),
    el(
      "div",
      "pairs",
      card("Batch runs", null, runs.element),
      card("Streams", el("span", "muted", "Lag: stored, but not yet visible"), streams.element),
      card("Loads", null, loads.element),
      card("Rejects", allRejects, rejectsFreshness.element, rejects.element),
      card("Sources and sinks", null, connectors.element),
      ...costCards({ signal, admin }),
    ),
  );
}

/**
 * The log, the two layers side by side, and serving.
 * @param {HTMLElement} flow
 * @param {Status} status
 * @param {Run[]} runs
 */
function showFlow(flow, { streams, views, batch, backends }, runs) {
  /** @type {<T>(items: T[], count: (item: T) => number) => number} */
  const sum = (items, count) => items.reduce((total, item) => total + count(item), 0);
  /** @type {(kind: string, title: string, backend: string, figure: string, note: string) => HTMLElement} */
  const stage = (kind, title, backend, figure, note) =>
    el(
      "div",
      `card stage ${kind}`,
      el("h2", {}, title, el("small", {}, backend)),
      el("strong", {}, figure),
      el("span", "muted", note),
    );

  const [events, archived] = [sum(streams, (s) => s.events), sum(streams, (s) => s.archived_events)];
  const [batchRows, deltaRows] = [sum(views, (v) => v.batch_rows), sum(views, (v) => v.speed_rows)];
  const lag = sum(streams, (s) => s.lag_events);
  const live = views.filter(({ state }) => state === "live").length;
  const running = runs.some(({ state }) => state === "running" || state === "queued");
  const lagNote = lag === 0 ? "No lag" : `${counted(lag, "event")} behind`;
  const notLive = ["failed", "recovering", "backfilling"].map((name) => {
    const count = views.filter(({ state }) => state === name).length;
    return count > 0 && `${count} ${name}`;
  });
  const hasFailed = views.some(({ state }) => state === "failed");
  const liveNote = notLive.filter(Boolean).join(", ") || "Merged on every query";
  fill(
    flow,
    stage("log", "Events", backends.log, grouped(events), `${grouped(archived)} archived`),
    el("i", "fork"),
    stage(
      "batch",
      "Batch layer",
      backends.engine,
      counted(batchRows, "row"),
      running ? "A run is under way" : nextRun(batch.next_run),
    ),
    stage("delta", "Speed layer", backends.deltas, counted(deltaRows, "row"), lagNote),
    el("i", "join"),
    stage(hasFailed ? "serving bad" : "serving", "Serving", "", counted(live, "live view"), liveNote),
  );
}

/** @param {string | null} time */
function nextRun(time) {
  if (!time) return "No run is scheduled";
  const seconds = Math.max(1, Math.ceil((Date.parse(time) - Date.now()) / 1000));
  return `Next run in ${duration(seconds * 1000)}, at ${clock(time)}`;
}

/**
 * @param {Table} table
 * @param {ViewStatus[]} views
 * @param {Run[]} runs Newest first.
 */
function showViews(table, views, runs) {
  const reports = runs.flatMap((run) => run.views);
  const rows = views.map((view) => {
    const report = reports.find(({ name }) => name === view.name);
    const parts = Object.entries({ batch: view.batch_rows, delta: view.speed_rows }).map(([layer, count]) => {
      const part = el("i", { className: layer, hidden: count === 0 });
      part.style.flexGrow = String(count);
      return part;
    });
    return [
      el("span", {}, el("b", {}, view.name), el("small", "tag", view.mode)),
      condition(view),
      el("div", "split", ...parts),
      grouped(view.batch_rows),
      `+ ${grouped(view.speed_rows)}`,
      drift(view.drifted_rows),
      report ? treatment(report) : el("span", "muted", "–"),
    ];
  });
  const columns = headings(["View", "State", "Rows by layer"], ["Batch rows", "Delta rows", "Last drift"]);
  table.show([...columns, { label: "Last run" }], rows, "No materialized views yet.");
}
