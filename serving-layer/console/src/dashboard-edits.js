// Changes to saved dashboards that neither undo someone else's, nor count twice when they are repeated.
//
// A change reads the newest version, edits that, and writes it back with `If-Match`. If another save came
// between, it starts again. An edit finds its panel by id, so making it twice is the same as making it once.

/** @import { Submission } from "./dialog.js" */
/** @import { Dashboard, DashboardName, Panel, Saved } from "./types.js" */
import { call, exchange, get, hasStatus } from "./api.js";

const MOST_TRIES = 20;
const CROWDED = "Others keep changing this dashboard. Try again.";

/**
 * A panel that was provisioned without an id gets one from its content, the same in every tab.
 * @param {string} id
 * @param {AbortSignal} signal
 * @returns {Promise<Saved>}
 */
export async function readDashboard(id, signal) {
  const { value, headers } = await exchange("GET", `dashboards/${id}`, { signal });
  /** @type {Dashboard} */
  const dashboard = value;
  const taken = new Set(dashboard.panels.map((panel) => panel.id));
  for (const panel of dashboard.panels.filter((panel) => !panel.id)) {
    let hash = 0;
    for (const byte of new TextEncoder().encode(panel.title + panel.sql)) hash = (hash * 31 + byte) >>> 0;
    while (taken.has(hash.toString(36))) hash++;
    taken.add((panel.id = hash.toString(36)));
  }
  // A proxy that compresses replies marks their tags as weak.
  return { id, dashboard, etag: (headers.get("ETag") ?? "").replace(/^W\//, "") };
}

/**
 * @param {Submission} submission
 * @param {string} id
 * @param {Dashboard} body
 * @param {Record<string, string>} headers
 * @returns {Promise<boolean>} Whether the condition in `headers` held.
 */
async function putIf(submission, id, body, headers) {
  try {
    await submission.write((signal) => call("PUT", `dashboards/${id}`, { body, headers, signal }));
    return true;
  } catch (error) {
    if (hasStatus(error, 412)) return false;
    throw error;
  }
}

/**
 * @param {Submission} submission
 * @param {string} id
 * @param {(dashboard: Dashboard) => unknown} edit
 */
export async function change(submission, id, edit) {
  for (let tries = 0; tries < MOST_TRIES; tries++) {
    const { dashboard, etag } = await submission.read((signal) => readDashboard(id, signal));
    edit(dashboard);
    if (await putIf(submission, id, dashboard, { "If-Match": etag })) return;
  }
  throw new Error(CROWDED);
}

/**
 * Deletes the version that the user has seen, and no later one.
 * @param {Submission} submission
 * @param {Saved} saved
 */
export async function remove(submission, { id, etag }) {
  const headers = { "If-Match": etag };
  try {
    await submission.write((signal) => call("DELETE", `dashboards/${id}`, { headers, signal }));
  } catch (error) {
    if (hasStatus(error, 404)) return;
    if (!hasStatus(error, 412)) throw error;
    throw new Error("Someone else has changed this dashboard. Cancel, and look again.", { cause: error });
  }
}

/**
 * Makes a function that creates one dashboard however often it is called, and returns the id.
 * @returns {(submission: Submission, title: string, edit?: (dashboard: Dashboard) => void) => Promise<string>}
 */
export function creation() {
  let id = "";
  const titlesSent = new Set();
  return async (submission, title, edit) => {
    for (let tries = 0; tries < MOST_TRIES; tries++) {
      /** @type {DashboardName[]} */
      const names = await submission.read((signal) => get("dashboards", signal));
      const holder = names.find((name) => name.id === id);
      if (submission.inDoubt && holder && titlesSent.has(holder.title)) {
        await change(submission, id, (dashboard) => {
          dashboard.title = title;
          edit?.(dashboard);
        });
        return id;
      }
      // A write that is in doubt may still arrive, and must find its id taken.
      if (!submission.inDoubt || holder) id = freeId(title, names);
      const dashboard = { title, refresh_seconds: 2, panels: [] };
      edit?.(dashboard);
      titlesSent.add(title);
      if (await putIf(submission, id, dashboard, { "If-None-Match": "*" })) return id;
    }
    throw new Error(CROWDED);
  };
}

/**
 * @param {string} title
 * @param {DashboardName[]} taken
 */
function freeId(title, taken) {
  const words = title.toLowerCase().match(/[a-z0-9]+/g) ?? ["dashboard"];
  const stem = words.join("-").slice(0, 50);
  let id = stem;
  for (let n = 2; taken.some((other) => other.id === id); n++) id = `${stem}-${n}`;
  return id;
}

/** @type {Record<string, string>} */
const FIELD_NAMES = { sql: "SQL", refresh_seconds: "seconds between refreshes" };

/**
 * Makes a function that copies to the saved version only those fields that the user has changed. Where
 * someone else has changed the same field, it refuses once, and shows their value.
 * @template {object} T
 * @param {T} opened The values with which the form opened.
 * @returns {(saved: T, wanted: Partial<T>) => void}
 */
export function merging(opened) {
  /** For each field, the values that the user has seen or sent. */
  const known = new Map(Object.entries(opened).map(([key, value]) => [key, new Set([value])]));
  return (saved, wanted) => {
    for (const [key, value] of Object.entries(wanted)) {
      const values = known.get(key)?.add(value);
      if (!values || values.size === 1) continue;
      const theirs = Reflect.get(saved, key);
      if (!values.has(theirs)) {
        values.add(theirs);
        const what = `the ${FIELD_NAMES[key] ?? key} to “${theirs}”`;
        throw new Error(`Someone else has changed ${what}. Save again to replace it with yours.`);
      }
      Reflect.set(saved, key, value);
    }
  };
}

/**
 * Makes a function that adds one panel however often it is called.
 * @returns {(dashboard: Dashboard, fields: Omit<Panel, "id">) => void}
 */
export function addition() {
  // `randomUUID` is missing on plain HTTP.
  const id = [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");
  /** @type {ReturnType<typeof merging<Omit<Panel, "id">>> | undefined} */
  let merge;
  return ({ panels }, fields) => {
    const added = panels.find((panel) => panel.id === id);
    if (added && merge) return merge(added, fields);
    panels.push({ id, ...fields });
    merge = merging(fields);
  };
}
