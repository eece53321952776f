// Values as the server sent them. A JavaScript number is used to draw a value, never to show it.

/** A JSON number that a JavaScript number would round. */
class Digits {
  /** @param {string} text */
  constructor(text) {
    this.text = text;
  }

  toString() {
    return this.text;
  }

  toJSON() {
    return JSON.rawJSON(this.text);
  }
}

/** A double holds any number of this many digits. */
const SAFE_DIGITS = 15;
const PLAIN_NUMBER = /^(-?)(\d+)(?:\.(\d+))?$/;

/** @param {string} json */
export function parseJson(json) {
  /** @type {(key: string, value: unknown, context?: {source: string}) => unknown} */
  const keepDigits = (_, value, context) => {
    if (typeof value !== "number") return value;
    if (context) {
      const rounded = context.source.length > SAFE_DIGITS && String(value) !== context.source;
      return rounded ? new Digits(context.source) : value;
    }
    if (Math.abs(value) <= Number.MAX_SAFE_INTEGER) return value;
    throw new Error(
      "This browser would round a number in the result. Update it, or cast the number to TEXT.",
    );
  };
  return JSON.parse(json, keepDigits);
}

/** @param {string} type */
export function isNumeric(type) {
  return /^(INT|BIGINT|DOUBLE|DECIMAL(\(.*\))?)$/.test(type);
}

/** @param {string} type */
export function isTime(type) {
  return type === "TIMESTAMP" || type === "DATE";
}

/** @param {unknown} value */
export function textOf(value) {
  if (value === null) return "NULL";
  return typeof value === "object" && !(value instanceof Digits) ? JSON.stringify(value) : String(value);
}

/**
 * For drawing. What is not finite leaves a gap.
 * @param {unknown} value
 */
export function numberOf(value) {
  const number = Number(textOf(value));
  return Number.isFinite(number) ? number : null;
}

/**
 * All the digits, with commas between the thousands.
 * @param {unknown} value
 */
export function grouped(value) {
  const text = textOf(value);
  return PLAIN_NUMBER.test(text) ? text.replace(/\d+/, (whole) => BigInt(whole).toLocaleString("en")) : text;
}

/**
 * `a - b`, exact unless one has an exponent or is not finite.
 * @param {string} a
 * @param {string} b
 */
export function subtract(a, b) {
  const [left, right] = [PLAIN_NUMBER.exec(a), PLAIN_NUMBER.exec(b)];
  if (!left || !right) return String(Number(a) - Number(b));
  const scale = Math.max(left[3]?.length ?? 0, right[3]?.length ?? 0);
  /** @param {RegExpExecArray} parts */
  const units = ([, sign, whole, fraction = ""]) => BigInt(sign + whole + fraction.padEnd(scale, "0"));
  const difference = units(left) - units(right);
  const digits = String(difference < 0n ? -difference : difference).padStart(scale + 1, "0");
  const point = digits.length - scale;
  return (difference < 0n ? "-" : "") + digits.slice(0, point) + (scale ? `.${digits.slice(point)}` : "");
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} milliseconds */
export function duration(milliseconds) {
  const seconds = Math.round(milliseconds / 1000);
  if (milliseconds < 1000) return `${Math.round(milliseconds)} ms`;
  if (seconds < 10) return `${Number((milliseconds / 1000).toFixed(1))} s`;
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
}

/** @param {string} name */
export function quoted(name) {
  return `"${name.replaceAll('"', '""')}"`;
}
