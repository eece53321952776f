// Keeps a part of the page current, without piling requests on a slow server or waiting for a lost reply.

import { isPassing, lastReply } from "./api.js";

/** What is reported while a reply is overdue. */
export const LATE = new Error("Waiting for the server.");

/** In milliseconds: how much longer than usual a run may take before it is late. */
const GRACE = 3000;
/** The least time after which a run is given up. */
const PATIENCE = 15_000;
/** The longest pause after a failure that may pass. */
const RETRY = 2000;

/**
 * Runs `work` again and again until `signal` aborts, but not while the tab is hidden. A pause is as long as
 * the work usually takes, if that is longer than `every`, so one viewer keeps a query busy half of the time.
 * @param {(signal: AbortSignal) => Promise<unknown>} work Its signal also aborts when the run is given up.
 * @param {object} options
 * @param {number} options.every In milliseconds.
 * @param {AbortSignal} options.signal
 * @param {(error: unknown) => void} options.report Gets each error, `LATE`, and null after each success.
 * @param {() => boolean} [options.isPaused] Holds back all runs but the first.
 */
export async function poll(work, { every, signal, report, isPaused }) {
  let [last, usual, patience] = [0, 0, PATIENCE];

  /** @returns {Promise<number>} The pause before the next run. */
  async function run() {
    const [started, deadline] = [performance.now(), AbortSignal.timeout(Math.ceil(patience))];
    const late = setTimeout(() => signal.aborted || report(LATE), usual + GRACE);
    const error = await work(AbortSignal.any([signal, deadline])).then(
      () => null,
      (error) => (deadline.aborted ? LATE : error),
    );
    clearTimeout(late);
    if (signal.aborted) return 0;
    report(error);
    // If the server answers others meanwhile, this work is slow rather than lost, and needs more time.
    if (error === LATE && lastReply() > started + patience / 2) patience *= 2;
    if (error === LATE || isPassing(error)) return Math.min(every, RETRY);
    const took = performance.now() - started;
    // The lesser of two, since one long run may only have met a stall.
    [last, usual, patience] = [took, Math.min(last, took), Math.max(PATIENCE, 3 * took)];
    return Math.max(every, usual);
  }

  for (let first = true; !signal.aborted; first = false) {
    await pause(first || !(document.hidden || isPaused?.()) ? await run() : Math.min(every, RETRY));
  }
}

/**
 * Polls until `work` has succeeded once.
 * @param {(signal: AbortSignal) => Promise<unknown>} work
 * @param {AbortSignal} signal
 * @param {(error: unknown) => void} report
 */
export function persist(work, signal, report) {
  const done = new AbortController();
  return poll(work, {
    every: RETRY,
    signal: AbortSignal.any([signal, done.signal]),
    report: (error) => {
      report(error);
      if (!error) done.abort();
    },
  });
}

/**
 * Ends early when the tab is shown again.
 * @param {number} milliseconds
 * @returns {Promise<void>}
 */
function pause(milliseconds) {
  return new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      document.removeEventListener("visibilitychange", end);
      resolve();
    };
    const timer = setTimeout(end, milliseconds);
    document.addEventListener("visibilitychange", end);
  });
}
