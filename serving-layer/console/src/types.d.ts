// What the API sends and takes, as far as the console uses it. `/openapi.json` has all of it.

export type Role = "admin" | "write" | "read";
export type Place = { line: number; column: number };

export type Column = { name: string; type: string };
export type Result = {
  columns: Column[];
  rows: unknown[][];
  position: string;
  views: string[];
  notices?: string[];
};

export type ChartKind = "auto" | "number" | "line" | "bar" | "scatter" | "table";
export type Panel = { id: string; title: string; sql: string; chart: ChartKind; width: number };
export type Dashboard = { title: string; refresh_seconds: number; panels: Panel[] };
export type Saved = { id: string; dashboard: Dashboard; etag: string };
export type DashboardName = { id: string; title: string };

export type Progress = { done: number; total: number };
export type Job = {
  id: string;
  state: "queued" | "running" | "landed" | "failed";
  created_at: string;
  started_at: string | null;
  finished_at: string | null;
  error: string | null;
  progress: Progress;
};
export type ViewReport = {
  name: string;
  rows: number;
  /** Null in a record that an earlier release wrote. */
  recomputed: boolean | null;
  drifted_rows: number | null;
  error: string | null;
};
export type Run = Job & { incremental: boolean; trigger: string; views: ViewReport[] };
export type Load = Job & { stream: string; accepted: number; rejected: number };

export type StreamStatus = {
  name: string;
  events: number;
  archived_events: number;
  lag_events: number;
  error: string | null;
};
export type ViewStatus = {
  name: string;
  mode: string;
  state: "live" | "recovering" | "failed" | "backfilling";
  batch_rows: number;
  speed_rows: number;
  drifted_rows: number | null;
  error: string | null;
  progress: Progress | null;
};
export type SourceStatus = {
  stream: string;
  table: string;
  state: "copying" | "following" | "failing";
  lag_bytes: number | null;
  error: string | null;
};
export type SinkStatus = {
  name: string;
  view: string;
  kind: string;
  lag_events: number;
  error: string | null;
};
export type Status = {
  sources: SourceStatus[];
  sinks: SinkStatus[];
  streams: StreamStatus[];
  views: ViewStatus[];
  batch: { schedule: string; next_run: string | null; last_run: Run | null };
  backends: Record<string, string>;
  problems: { kind: string; message: string }[];
};

/** What a page is given. `signal` aborts when the user leaves it, and `opening` if it takes too long to open. */
export type Visit = { signal: AbortSignal; opening: AbortSignal; admin: boolean; argument: string };

declare global {
  interface Window {
    Plotly: typeof import("plotly.js");
  }
  interface JSON {
    rawJSON(text: string): unknown;
  }
}
