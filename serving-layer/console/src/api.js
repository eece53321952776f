// Calls to the server. The token is kept for this tab only, and travels only in a header.

/** @import { Place, Result } from "./types.js" */
import { parseJson } from "./values.js";

const TOKEN = "dovetail.token";

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if no reply came.
   * @param {Place} [place]
   */
  constructor(message, status, place) {
    super(message);
    this.status = status;
    this.place = place;
  }
}

/** Fires `refused` when the server does not know the token in use. */
export const session = new EventTarget();

export function savedToken() {
  return sessionStorage.getItem(TOKEN);
}

/** @param {string | null} token */
export function saveToken(token) {
  if (token === null) sessionStorage.removeItem(TOKEN);
  else sessionStorage.setItem(TOKEN, token);
}

/**
 * @param {string} method
 * @param {string} path After `v1/`. It is relative, so that a proxy may serve the console under a prefix.
 * @param {{body?: unknown, signal?: AbortSignal, token?: string}} [options] `token` is one to try out.
 * @returns {Promise<any>}
 */
export async function call(method, path, { body, signal, token } = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  const bearer = token ?? savedToken();
  // A header takes bytes, each written as one character.
  const bytes = new TextEncoder().encode(bearer ?? "");
  if (bearer) headers.set("Authorization", `Bearer ${String.fromCharCode(...bytes)}`);
  let response, text;
  try {
    response = await fetch(`v1/${path}`, { method, headers, signal, body: JSON.stringify(body) });
    text = await response.text();
  } catch {
    signal?.throwIfAborted();
    throw new ApiError("The server cannot be reached.", 0);
  }
  signal?.throwIfAborted();
  if (response.ok) return text ? parseJson(text) : null;
  if (response.status === 401 && token === undefined) session.dispatchEvent(new Event("refused"));
  throw failure(response, text);
}

/**
 * @param {Response} response
 * @param {string} text
 */
function failure(response, text) {
  try {
    const { message, sql_line: line, sql_column: column } = JSON.parse(text).error;
    return new ApiError(message, response.status, line ? { line, column } : undefined);
  } catch {
    // A proxy's error page, for one.
    return new ApiError(`The server answered with status ${response.status}.`, response.status);
  }
}

/**
 * @param {string} path
 * @param {AbortSignal} [signal]
 */
export function get(path, signal) {
  return call("GET", path, { signal });
}

/**
 * @param {string} sql
 * @param {AbortSignal} signal
 * @param {"merged" | "batch"} [layer]
 * @returns {Promise<Result>}
 */
export function query(sql, signal, layer = "merged") {
  return call("POST", "sql", { body: { sql, layer }, signal });
}
