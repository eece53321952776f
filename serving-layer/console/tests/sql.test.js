import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { test } from "node:test";
import { click, editor, open, PHONE, run, shows, startServer, tabTo } from "./harness.js";

const MARKUP = '<a href="/x">a</a><img src=x>&amp;';

async function download(page, name = "Download CSV") {
  const [file] = await Promise.all([page.waitForEvent("download"), click(page, name)]);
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
  await click(page, "Run selection");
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

test("text is never a formula in the download, which says so, and the exact one changes nothing", async (t) => {
  const page = await open(t, await startServer(t), "#/sql");
  const values = ["=1+1", "+1", "-1", "@A1", " =1", "\t1", 'a";=1'].map((text) => `('${text}')`);
  await run(page, `SELECT column1 AS "=name" FROM (VALUES ${values.join(", ")})`);
  const expected = ["'=name", "'=1+1", "'+1", "'-1", "'@A1", "' =1", "'\t1", 'a"";=1'];
  assert.equal(await download(page), `\ufeff${expected.map((text) => `"${text}"\r\n`).join("")}`);
  await page.getByText("The file has a ' before the text of 7 cells").waitFor();

  await run(page, `SELECT '=1+1' AS "-a", '' AS b, NULL AS c, -1.5 AS d, '+49 "x"' AS e`);
  assert.equal(await download(page, "Exact CSV"), '"-a","b","c","d","e"\r\n"=1+1","",,-1.5,"+49 ""x"""\r\n');
  assert.equal(await page.getByText("The file has a").count(), 0);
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

/** A stream `s` of three events, and the SQL page. `sent` lists the deletions and drops that leave it. */
async function withEvents(t, options) {
  const server = await startServer(t);
  await server.sql("CREATE STREAM s (k TEXT, n BIGINT)");
  await server.send(
    "s",
    [1, 2, 3].map((n) => ({ k: "a", n })),
  );
  const page = await open(t, server, "#/sql", options);
  const sent = [];
  page.on(
    "request",
    (request) => /delete|drop/i.test(request.postData()) && sent.push(request.postDataJSON().sql),
  );
  return { server, page, sent, dialog: page.getByRole("dialog") };
}

test("a selection is announced, and a DELETE is shown as it would run before it does", async (t) => {
  const { server, page, sent, dialog } = await withEvents(t);
  await editor(page).fill("DELETE FROM s\nWHERE n = 1");
  await editor(page).press("Control+Home");
  await editor(page).press("Shift+End");
  await shows(page, "Only the selection will run, in line 1 of 2.");
  await click(page, "Run selection");
  assert.equal(await dialog.locator("pre").textContent(), "DELETE FROM s");
  await dialog.getByText("erases every event of the stream").waitFor();
  await dialog.getByText("This is only the selection").waitFor();
  // Enter is on Cancel.
  await page.keyboard.press("Enter");
  await dialog.waitFor({ state: "detached" });

  await editor(page).press("Control+End");
  await click(page, "Run");
  await click(dialog, "Delete the events");
  await page.locator(".result").waitFor();
  assert.deepEqual(sent, ["DELETE FROM s\nWHERE n = 1"]);
  assert.deepEqual((await server.sql("SELECT n FROM s ORDER BY n")).rows, [[2], [3]]);
});

test("a comment hides no DROP or DELETE, and a query is not asked about", async (t) => {
  const { server, page, sent, dialog } = await withEvents(t);
  for (const [sql, action] of [
    ["-- select\n drop stream s", "Drop"],
    ["/* a /* b */ it's */ DELETE FROM s -- WHERE n = 1", "Delete all events"],
  ]) {
    await editor(page).fill(sql);
    await editor(page).press("Control+Enter");
    await dialog.getByRole("button", { name: action }).waitFor();
    await page.keyboard.press("Escape");
    await dialog.waitFor({ state: "detached" });
  }
  await run(page, "/* drop */ SELECT 'delete'");
  assert.deepEqual(sent, ["/* drop */ SELECT 'delete'"]);

  await editor(page).fill("DROP STREAM s");
  await click(page, "Run");
  await click(dialog, "Drop");
  await page.locator(".result").getByText("stream", { exact: true }).waitFor();
  assert.deepEqual((await server.sql("SHOW STREAMS")).rows, []);
});

test("a double click runs a statement once, and confirms nothing", async (t) => {
  const { page, sent, dialog } = await withEvents(t);
  const secondClick = async (target) => {
    await target.hover();
    await page.mouse.down({ clickCount: 2 });
    await page.mouse.up({ clickCount: 2 });
  };
  await editor(page).fill("SELECT 'drop'");
  await click(page, "Run");
  await page.locator(".result").waitFor();
  await secondClick(page.getByRole("button", { name: "Run", exact: true }));

  await editor(page).fill("DELETE FROM s");
  await click(page, "Run");
  await secondClick(dialog.getByRole("button", { name: "Delete all events" }));
  await click(dialog, "Cancel");
  await run(page, "SELECT count(*) FROM s");
  assert.deepEqual(await page.locator(".result td").allTextContents(), ["3"]);
  assert.deepEqual(sent, ["SELECT 'drop'"]);
});

test("the history outlasts a reload, recalls without running, and can be cleared", async (t) => {
  const page = await open(t, await startServer(t), "#/sql");
  const history = page.getByRole("region", { name: "History" });
  for (const sql of ["SELECT 1", "SELECT '<b>',\n  nope", "SELECT 3", "SELECT 1"]) await run(page, sql);
  await page.reload();
  await click(page, "History");
  assert.deepEqual(await history.locator("code").allTextContents(), [
    "SELECT 1",
    "SELECT 3",
    "SELECT '<b>',\n  nope",
  ]);
  await history.getByText("nope").click();
  assert.equal(await editor(page).inputValue(), "SELECT '<b>',\n  nope");
  await page.getByText("Run a query, or open").waitFor();
  await click(page, "History");
  await click(history, "Clear the history");
  await shows(history, "Nothing has been run.");
});

test("what was run with a token is gone on signing out", async (t) => {
  const server = await startServer(t, { tokens: { admin: "aaa", read: "rrr" } });
  const page = await open(t, server, "#/sql");
  const signIn = async (token) => {
    await page.getByLabel("Token", { exact: true }).fill(token);
    await page.keyboard.press("Enter");
  };
  await signIn("aaa");
  await run(page, "SELECT 'secret'");
  await click(page, "History");
  await shows(page.locator(".history"), "SELECT 'secret'");
  await click(page, "Sign out (admin)");
  await signIn("rrr");
  await click(page, "History");
  await shows(page, "Nothing has been run.");
});

test("the schema follows changes made elsewhere, and keeps what is open", async (t) => {
  const { server, page } = await withEvents(t);
  const schema = page.getByRole("complementary", { name: "Schema" });
  await schema.getByText("s", { exact: true }).click();
  const column = schema.getByRole("button", { name: "k TEXT", exact: true });
  await column.focus();
  await server.sql("CREATE VIEW later AS SELECT k FROM s");
  await shows(schema, "later");
  assert(await column.evaluate((element) => element === document.activeElement));
  await server.sql("ALTER STREAM s ADD COLUMN added BOOLEAN");
  await shows(schema, "added");
  await server.sql("DROP VIEW later");
  await schema.getByText("later").waitFor({ state: "detached" });
});

test("the schema's buttons set their words apart", async (t) => {
  const { server, page } = await withEvents(t);
  await server.sql("CREATE VIEW v AS SELECT n FROM s");
  await editor(page).fill("SELECTFROM s");
  await editor(page).evaluate((input) => input.setSelectionRange(6, 6));
  await page.locator("summary").getByText("s", { exact: true }).click();
  await click(page, "k TEXT");
  await click(page, "n BIGINT");
  assert.equal(await editor(page).inputValue(), "SELECT k, n FROM s");

  await page.locator("summary").getByText("v", { exact: true }).click();
  await click(page, "Definition");
  assert.equal(await editor(page).inputValue(), "SELECT k, n FROM s\n\nSELECT n FROM s");
  await shows(page, "Only the selection will run, in line 3 of 3.");
});

test("on a phone, Preview brings its result onto the screen", async (t) => {
  const { server, page } = await withEvents(t, { ...PHONE, viewport: { width: 360, height: 420 } });
  await server.sql("CREATE VIEW v AS SELECT k FROM s");
  await page.locator("summary").getByText("v", { exact: true }).tap();
  await page.getByRole("button", { name: "Preview" }).tap();
  await page.waitForFunction(() => {
    const box = document.querySelector(".result td")?.getBoundingClientRect();
    return box && box.top >= 0 && box.bottom <= innerHeight;
  });
  // Or else the keyboard would cover it.
  assert(await editor(page).evaluate((input) => input !== document.activeElement));
});
