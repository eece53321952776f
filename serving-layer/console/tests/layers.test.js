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
