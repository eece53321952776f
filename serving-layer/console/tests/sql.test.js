import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { test } from "node:test";
import { click, open, shows, startServer, tabTo } from "./harness.js";

const MARKUP = '<a href="/x">a</a><img src=x>&amp;';

const editor = (page) => page.getByRole("textbox", { name: "SQL" });

/** Returns once the result or the error shows. */
async function run(page, sql) {
  await editor(page).fill(sql);
  await editor(page).press("Control+Enter");
  await page.locator(".result, .query .problem:not(:empty)").waitFor();
}

async function download(page) {
  const [file] = await Promise.all([page.waitForEvent("download"), click(page, "Download CSV")]);
  return readFile(await file.path(), "utf8");
}

test("a stream is created, browsed and previewed by keyboard alone", async (t) => {
  const server = await startServer(t);
  const page = await open(t, server, "");
  await tabTo(page, editor(page));
  await page.keyboard.type('CREATE STREAM "order" (k TEXT, n BIGINT)');
  await page.keyboard.press("Control+Enter");
  await tabTo(page, page.locator("summary", { hasText: "order" }));
  await server.send("order", [{ k: "first", n: null }]);
  await page.keyboard.press("Enter");
  await shows(page.locator(".columns"), "BIGINT");
  await tabTo(page, page.getByRole("button", { name: "Preview" }));
  await page.keyboard.press("Enter");
  await shows(page, "first");
  assert.deepEqual(await page.locator(".result td").allTextContents(), ["first", "NULL"]);
  assert.equal(await editor(page).inputValue(), 'SELECT * FROM "order" LIMIT 100');
});

test("an error points at its place, also in a selection", async (t) => {
  const page = await open(t, await startServer(t), "#/sql");
  await run(page, "SELECT 1,\n  '😀', nope");
  assert.match(await page.getByRole("alert").textContent(), /^Line 2, column 8: .*nope/);
  assert.equal(await page.locator(".fault").textContent(), "nope");
  assert.equal(await editor(page).evaluate((input) => input.value.slice(input.selectionStart)), "nope");

  await editor(page).fill("SELECT 1;\nSELECT 2; SELECT 3 FROM )");
  await editor(page).evaluate((input) => input.setSelectionRange(20, input.value.length));
  await click(page, "Run");
  await shows(page, "Line 2, column 25:");
  assert.equal(await page.locator(".fault").textContent(), ")");
});

test("numbers keep every digit, on the page and in the download", async (t) => {
  const page = await open(t, await startServer(t), "#/sql");
  const decimal = "CAST('-12345678901234567890.10' AS DECIMAL(30, 2))";
  await run(page, `SELECT 9007199254740993 AS a, ${decimal} AS b, [9007199254740993] AS c`);
  const cells = ["9007199254740993", "-12345678901234567890.10", "[9007199254740993]"];
  assert.deepEqual(await page.locator(".result td").allTextContents(), cells);
  assert.equal(await download(page), `\ufeff"a","b","c"\r\n${cells[0]},${cells[1]},"${cells[2]}"\r\n`);
  await run(page, "SELECT 9007199254740993 AS a");
  await shows(page, "9,007,199,254,740,993");
});

test("text is never a formula in the download", async (t) => {
  const page = await open(t, await startServer(t), "#/sql");
  const values = ["=1+1", "+1", "-1", "@A1", " =1", "\t1", 'a";=1'].map((text) => `('${text}')`);
  await run(page, `SELECT column1 AS "=name" FROM (VALUES ${values.join(", ")})`);
  const expected = ["'=name", "'=1+1", "'+1", "'-1", "'@A1", "' =1", "'\t1", 'a"";=1'];
  assert.equal(await download(page), `\ufeff${expected.map((text) => `"${text}"\r\n`).join("")}`);
});

test("text is never markup, in tables, axes, legends or hovers", async (t) => {
  const page = await open(t, await startServer(t), "#/sql");
  const text = "<b>a</b>&amp;%{x}";
  await run(
    page,
    `SELECT column1 AS k, column2 AS "<i>n</i>" FROM (VALUES ('${text}', 2), ('${MARKUP}', 1))`,
  );
  assert.deepEqual(await page.locator(".result td").allTextContents(), [text, "2", MARKUP, "1"]);
  await shows(page.locator(".ytick"), text);
  await shows(page.locator(".legend"), "<i>n</i>");
  await page.locator(".bars .point").last().hover({ force: true });
  assert.equal(await page.locator(".hovertext").textContent(), `${MARKUP}<i>n</i>: 1`);
  assert.equal(await page.locator(".result :is(a, img, b, i)").count(), 0);

  await run(page, `SELECT DATE '2026-01-01' + column1 AS day, '${text}' AS k, 1 AS n FROM (VALUES (1), (2))`);
  await shows(page.locator(".legend"), text);
  await run(page, 'SELECT column1 AS "<i>x</i>", 1 AS n FROM (VALUES (1), (2))');
  await shows(page.locator(".g-xtitle"), "<i>x</i>");
});

test("the chart fits the result, and a long result is shown in parts", async (t) => {
  const page = await open(t, await startServer(t), "#/sql");
  const charts = {
    "A line chart of n by day": "(DATE '2026-01-02', 1), (DATE '2026-01-01', 2)",
    "A bar chart of n by day": "('Monday', 1), ('Tuesday', 2)",
    "A scatter chart of n by day": "(1, 1), (1, 2)",
  };
  for (const [name, rows] of Object.entries(charts)) {
    await run(page, `SELECT column1 AS day, column2 AS n FROM (VALUES ${rows})`);
    await page.getByRole("img", { name }).locator(".trace").first().waitFor({ state: "attached" });
  }
  await run(page, "SELECT * FROM generate_series(1, 600)");
  assert.equal(await page.locator(".plot").count(), 0);
  assert.equal(await page.locator(".result tbody tr").count(), 500);
  await click(page, "Show more");
  assert.equal(await page.locator(".result tbody tr").count(), 600);
});
