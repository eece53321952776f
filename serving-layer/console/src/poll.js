// Keeps a part of the page current, without piling requests on a slow server.

/**
 * Runs `work` again and again until `signal` aborts, but not while the tab is hidden. A pause is never
 * shorter than the work before it, so one viewer keeps a query busy for half of the time at most.
 * @param {() => Promise<void>} work
 * @param {object} options
 * @param {number} options.every In milliseconds.
 * @param {AbortSignal} options.signal
 * @param {(error: unknown) => void} options.report Gets each error, and null after each success.
 * @param {() => boolean} [options.isPaused] Holds back all runs but the first.
 */
export async function poll(work, { every, signal, report, isPaused }) {
  for (let first = true; !signal.aborted; first = false) {
    const started = performance.now();
    try {
      if (first || !(document.hidden || isPaused?.())) {
        await work();
        report(null);
      }
    } catch (error) {
      if (!signal.aborted) report(error);
    }
    await pause(Math.max(every, performance.now() - started));
  }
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
