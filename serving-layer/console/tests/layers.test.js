import assert from "node:assert/strict";
import { test } from "node:test";
import { card, click, open, shows, startServer } from "./harness.js";

test("a batch lands, takes over from the delta, and the total stays put", async (t) => {
  const server = await startServer(t);
  await server.sql("CREATE STREAM s (k TEXT, amount DECIMAL(20, 2))");
  await server.send("s", [{ k: "a", amount: "90071992547409.93" }]);
  await server.sql("CREATE MATERIALIZED VIEW sums AS SELECT k, sum(amount) AS amount FROM s GROUP BY k");
  await server.send("s", [{ k: "b", amount: "0.08" }]);
  const page = await open(t, server, "#/layers");
  const cells = () => card(page, "Views").locator("td.number").allTextContents();
  const total = "90,071,992,547,410.01";
  await shows(page.locator(".equation > .delta"), "0.08");
  await shows(page.locator(".equation > .total"), total);
  assert.deepEqual((await cells()).slice(0, 2), ["1", "+ 1"]);

  await page.locator(".equation > .total").evaluate((element) => {
    window.totalChanged = false;
    const watched = { subtree: true, childList: true, characterData: true };
    new MutationObserver(() => (window.totalChanged = true)).observe(element, watched);
  });
  await click(page, "Start a full run");
  await shows(page.locator(".equation > .batch"), total);
  await shows(page.locator(".equation > .delta"), "0.00");
  await shows(page.locator(".plot"), "Batch landed");
  await page.getByText("No row changed: the total stayed put.").waitFor();
  await shows(card(page, "Batch runs"), "none");
  assert.deepEqual(await cells(), ["2", "+ 0", "none"]);
  assert.equal(await page.evaluate(() => window.totalChanged), false);
});

test("loads, rejects and a failed view are listed", async (t) => {
  const server = await startServer(t);
  await server.sql("CREATE STREAM s (n BIGINT)");
  await server.sql("CREATE MATERIALIZED VIEW ratios AS SELECT sum(1 / n) AS r FROM s");
  await server.call("POST", "streams/s/loads?wait=true", [{ n: 1 }]);
  await server.send("s", [{ n: 0 }, { n: "<img src=x>" }]);
  const page = await open(t, server, "#/layers");
  await shows(card(page, "Loads"), "landed");
  await card(page, "Rejects").getByText("<img src=x>").waitFor();
  await shows(card(page, "Views"), "failed");
  await card(page, "Views")
    .getByText(/by zero/i)
    .waitFor();
  assert.equal(await page.locator("main img").count(), 0);
});

async function withSums(t, options) {
  const server = await startServer(t);
  await server.sql("CREATE STREAM s (k TEXT, n BIGINT)");
  await server.send("s", [{ k: "a", n: 7 }]);
  await server.sql("CREATE MATERIALIZED VIEW sums AS SELECT k, sum(n) AS n FROM s GROUP BY k");
  return { server, page: await open(t, server, "#/layers", options) };
}

test("the total follows its view through replacements", async (t) => {
  const { server, page } = await withSums(t);
  await server.sql("CREATE MATERIALIZED VIEW zzz AS SELECT count(*) AS c FROM s");
  const total = page.locator(".equation > .total");
  await shows(total, "7");
  for (const factor of [10, 100]) {
    await server.sql(
      `CREATE OR REPLACE MATERIALIZED VIEW sums AS SELECT k, sum(n * ${factor}) AS more FROM s GROUP BY k`,
    );
    await shows(total, String(7 * factor));
    assert.deepEqual(await page.getByLabel("Total", { exact: true }).locator("option").allTextContents(), [
      "Sum of more",
      "Rows",
    ]);
    assert.equal(await page.locator(".plot").getByText("Batch landed").count(), 0);
  }
  assert.deepEqual(await page.getByRole("alert").allTextContents(), []);
});

test("each view is said to be recomputed or only extended", async (t) => {
  const { server, page } = await withSums(t);
  await click(page, "Start a full run");
  await shows(card(page, "Views"), "recomputed");
  await shows(card(page, "Batch runs"), "1 recomputed");
  await server.send("s", [{ k: "a", n: 1 }]);
  await click(page, "Incremental run");
  await shows(card(page, "Views"), "extended");
  await shows(card(page, "Batch runs"), "1 extended");
  await page.getByText("It only extended this view, so there is no drift figure.").waitFor();
  assert.equal(await card(page, "Batch runs").locator("tbody td:last-child").first().textContent(), "–");
});

test("the costs of views and statements are listed, as text", async (t) => {
  const { server, page } = await withSums(t);
  const slow = 'SELECT count(*) AS "<b>n</b>" FROM generate_series(1, 20000000)';
  await server.sql(slow);
  await shows(card(page, "Slowest statements"), slow);
  const row = card(page, "Costliest views").getByRole("row").filter({ hasText: "sums" });
  assert.match(await row.textContent(), /^sums[\d.]+ (B|KiB)0 B\d+ ms–$/);
});

test("the page's times are the viewer's, and name their zone", async (t) => {
  const { server, page } = await withSums(t, { timezoneId: "Asia/Tokyo", locale: "en-US" });
  const { started_at } = await server.call("POST", "batch-runs", { wait: true });
  const time = new Date(Date.parse(started_at) + 9 * 3_600_000).toISOString().slice(11, 19);
  await card(page, "Batch runs").getByText(`${time} GMT+9`).waitFor();
  await shows(page.locator(".plot"), "Time (GMT+9)");
});

test("a failed view or load is announced on every page", async (t) => {
  const server = await startServer(t);
  await server.sql("CREATE STREAM s (n BIGINT)");
  await server.sql("CREATE MATERIALIZED VIEW ratios AS SELECT sum(1 / n) AS r FROM s");
  const page = await open(t, server, "#/sql");
  const notices = card(page, "Needs attention");
  const [view, load] = [
    /the view ratios has failed: .*by zero/i,
    /the load into s .* has failed: .*many/,
  ].map((text) => notices.getByText(text));
  await server.send("s", [{ n: 0 }]);
  await view.waitFor();
  await server.call("POST", "streams/s/loads?wait=true", [{ n: "many" }]);
  await load.waitFor();

  await page.getByRole("link", { name: "Dashboards" }).click();
  await shows(page, "No dashboards yet");
  await click(notices, "Dismiss failed loads");
  await page.reload();
  await view.waitFor();
  assert.equal(await load.count(), 0);
  await notices.getByRole("link", { name: "Details" }).click();
  await shows(page.locator(".serving"), "1 failed");
  await server.sql("DROP VIEW ratios");
  await view.waitFor({ state: "detached" });
});

test("a sink that cannot deliver shows its lag and the reason", async (t) => {
  const { server, page } = await withSums(t);
  await server.sql(`CREATE SINK alerts FROM sums WITH (webhook = '${server.url}/nowhere')`);
  for (const text of ["sums to webhook", "failing", "1 event"])
    await shows(card(page, "Sources and sinks"), text);
  await card(page, "Sources and sinks")
    .getByText(/40[45]/)
    .waitFor();
});
