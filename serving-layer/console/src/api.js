// Calls to the server. The token is kept for this tab only, and travels only in a header.

/** @import { Place, Result } from "./types.js" */
import { parseJson } from "./values.js";

const TOKEN = "dovetail.token";
/** In milliseconds: how long a user's action waits for its reply. */
const PATIENCE = 15_000;

let repliedAt = -Infinity;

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

/**
 * @param {unknown} error
 * @param {number} status
 */
export function hasStatus(error, status) {
  return error instanceof ApiError && error.status === status;
}

/**
 * Whether a request that failed so may have taken effect all the same.
 * @param {unknown} error
 */
export function isInDoubt(error) {
  return error instanceof ApiError && (error.status === 0 || error.status >= 500);
}

/**
 * Whether the same request may well succeed in a moment.
 * @param {unknown} error
 */
export function isPassing(error) {
  return isInDoubt(error) || hasStatus(error, 429);
}

/** When the server last answered anything, by `performance.now()`. */
export function lastReply() {
  return repliedAt;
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
 * @typedef {object} Options
 * @property {unknown} [body]
 * @property {Record<string, string>} [headers]
 * @property {AbortSignal} [signal]
 * @property {string} [token] One to try out.
 */

/**
 * @param {string} method
 * @param {string} path After `v1/`. It is relative, so that a proxy may serve the console under a prefix.
 * @param {Options} options
 * @returns {Promise<{value: any, headers: Headers}>}
 */
export async function exchange(method, path, { body, headers: extra, signal, token }) {
  const headers = new Headers({ "Content-Type": "application/json", ...extra });
  const bearer = token ?? savedToken();
  // A header takes bytes, each written as one character.
  const bytes = new TextEncoder().encode(bearer ?? "");
  if (bearer) headers.set("Authorization", `Bearer ${String.fromCharCode(...bytes)}`);
  let response, text;
  try {
    // With its cache, the browser would queue a request behind a hung one for the same address.
    response = await fetch(`v1/${path}`, {
      method,
      headers,
      signal,
      cache: "no-store",
      body: JSON.stringify(body),
    });
    text = await response.text();
  } catch {
    signal?.throwIfAborted();
    throw new ApiError("The server cannot be reached.", 0);
  }
  signal?.throwIfAborted();
  repliedAt = performance.now();
  if (response.ok) return { value: text ? parseJson(text) : null, headers: response.headers };
  if (response.status === 401 && token === undefined) session.dispatchEvent(new Event("refused"));
  throw failure(response, text);
}

/**
 * @param {string} method
 * @param {string} path
 * @param {Options} options
 */
export async function call(method, path, options) {
  return (await exchange(method, path, options)).value;
}

/**
 * Gives up on a request that a user waits for, if the server hangs.
 * @template T
 * @param {(signal: AbortSignal) => Promise<T>} request
 * @param {AbortSignal} [signal]
 */
export async function within(request, signal) {
  const deadline = AbortSignal.timeout(PATIENCE);
  try {
    return await request(signal ? AbortSignal.any([signal, deadline]) : deadline);
  } catch (error) {
    throw deadline.aborted ? new ApiError("The server did not answer.", 0) : error;
  }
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
 * @param {AbortSignal} signal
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
