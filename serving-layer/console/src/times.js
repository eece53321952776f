// Times. The console's own are shown in the viewer's zone, by name. Those of a result never move to it.

const OFFSET = /T.*(Z|[+-]\d\d:\d\d)$/;

/**
 * The viewer's local time and its zone, with the date unless it is today.
 * @param {string | number} instant
 */
export function clock(instant) {
  const date = new Date(instant);
  const today = date.toDateString() === new Date().toDateString();
  const time = date.toLocaleTimeString(undefined, { hourCycle: "h23", timeZoneName: "short" });
  return today ? time : `${date.toLocaleDateString(undefined, { dateStyle: "medium" })} ${time}`;
}

/** The name of the viewer's zone, as `clock` gives it. */
export function localZone() {
  const parts = new Intl.DateTimeFormat(undefined, { timeZoneName: "short" }).formatToParts();
  return parts.find(({ type }) => type === "timeZoneName")?.value ?? "";
}

/**
 * Whether a `TIMESTAMP` or a `DATE` is an instant, and not a wall-clock time.
 * @param {string} text
 */
export function isInstant(text) {
  return OFFSET.test(text);
}

/**
 * A result's time on an axis in milliseconds: an instant in UTC, and a wall-clock time as it is written.
 * Left to itself, the browser would read the latter in its own zone, which may lack that very hour.
 * @param {string} text
 */
export function axisTime(text) {
  return Date.parse(text.includes("T") && !isInstant(text) ? `${text}Z` : text);
}
