// What the console needs to know of SQL text: its tokens, and whether it destroys something.

const KEYWORDS = new Set(
  `all alter analyze and as asc between by case cast create cross delete desc describe distinct drop else end
  except exists explain false filter from full group having if ilike in inner intersect interval is join left
  like limit materialized not null offset on or order outer over partition replace right select show stream
  table then true union user using values view when where with`.split(/\s+/),
);

const TOKEN =
  /(?<comment>--[^\n]*|\/\*)|(?<string>'[^']*'?)|"[^"]*"?|(?<digits>\d+\.?\d*)|(?<word>[\p{L}_][\p{L}\d_]*)|\s+|[^]/uy;

/** @typedef {{text: string, index: number, kind: string | undefined}} Token */

/**
 * Splits all of `sql`. The kinds are `comment`, `string`, `digits`, `keyword` and `word`.
 * @param {string} sql
 */
export function tokens(sql) {
  /** @type {Token[]} */
  const found = [];
  for (let index = 0; index < sql.length; index += found[found.length - 1].text.length) {
    TOKEN.lastIndex = index;
    const { 0: start, groups = {} } = /** @type {RegExpExecArray} */ (TOKEN.exec(sql));
    const text = start === "/*" ? blockComment(sql.slice(index)) : start;
    const kind = Object.keys(groups).find((name) => groups[name]);
    found.push({ text, index, kind: kind === "word" && KEYWORDS.has(text.toLowerCase()) ? "keyword" : kind });
  }
  return found;
}

/**
 * The comment with which `sql` starts. Comments nest.
 * @param {string} sql
 */
function blockComment(sql) {
  let depth = 0;
  for (const { 0: mark, index } of sql.matchAll(/\/\*|\*\//g)) {
    depth += mark === "/*" ? 1 : -1;
    if (depth === 0) return sql.slice(0, index + mark.length);
  }
  return sql;
}

/**
 * Whether a name can stand in SQL without quotes.
 * @param {string} name
 */
export function isPlainName(name) {
  return /^[a-z_][a-z0-9_]*$/.test(name) && !KEYWORDS.has(name);
}

/**
 * What a statement destroys for good, if anything.
 * @param {string} sql
 * @returns {"all events" | "some events" | "a definition" | null}
 */
export function destroys(sql) {
  const words = tokens(sql)
    .filter(({ kind }) => kind === "keyword" || kind === "word")
    .map(({ text }) => text.toLowerCase());
  if (words[0] === "delete") return words.includes("where") ? "some events" : "all events";
  return words[0] === "drop" || (words[0] === "alter" && words.includes("drop")) ? "a definition" : null;
}
