// A server that hangs, and requests that get lost.

import assert from "node:assert/strict";
import { test } from "node:test";
import { card, catchNext, open, run, shows, startServer } from "./harness.js";

const DATED = /Waiting for the server\. \(Showing the result of .*\d\d:\d\d:\d\d UTC\.\)/;

async function start(t, path, refresh_seconds = 1) {
  const server = await startServer(t);
  await server.sql("CREATE STREAM s (n BIGINT)");
  await server.send("s", [{ n: 7 }]);
  await server.sql("CREATE MATERIALIZED VIEW sums AS SELECT sum(n) AS n FROM s");
  const panels = [{ title: "Sum", sql: "SELECT n FROM sums" }];
  await server.call("PUT", "dashboards/d", { title: "Board", refresh_seconds, panels });
  return { server, page: await open(t, server, path, { timezoneId: "UTC", locale: "en-US" }) };
}

/** Waits until the element is drawn dimmed, or in full. */
async function awaitDimmed(target, dimmed) {
  const isSo = ([element, dimmed]) => {
    let opacity = 1;
    for (; element; element = element.parentElement) opacity *= getComputedStyle(element).opacity;
    return dimmed ? opacity < 0.6 : opacity === 1;
  };
  await target.page().waitForFunction(isSo, [await target.elementHandle(), dimmed]);
}

test("a hung server dims and dates a dashboard, however seldom it refreshes", async (t) => {
  const { server, page } = await start(t, "#/dashboards/d", 3600);
  const figure = card(page, "Sum").getByText("7", { exact: true });
  await figure.waitFor();
  server.hang();
  await card(page, "Sum").getByText(DATED).waitFor();
  await shows(page, "Not live");
  await awaitDimmed(figure, true);
  server.resume();
  await shows(page, "Live, every 60 min");
  await awaitDimmed(figure, false);
});

test("a hung server dims and dates the layers, which recover", async (t) => {
  const { server, page } = await start(t, "#/layers");
  await shows(page.locator(".equation > .total"), "7");
  await card(page, "Rejects").getByText("No event").waitFor();
  server.hang();
  const parts = await page.locator(".flow, .equation, .table").all();
  assert.ok(parts.length >= 7);
  for (const part of parts) await awaitDimmed(part, true);
  await page.locator(".pinned").getByText(DATED).waitFor();
  await card(page, "One total, through both layers").getByText(DATED).waitFor();
  server.resume();
  await server.send("s", [{ n: 1 }]);
  await shows(page.locator(".equation > .total"), "8");
  for (const part of parts) await awaitDimmed(part, false);
});

test("a panel whose request is never answered asks again", async (t) => {
  const { server, page } = await start(t, "#/dashboards/d");
  await shows(card(page, "Sum"), "7");
  await (
    await catchNext(page, "POST", "v1/sql")
  ).caught;
  await server.send("s", [{ n: 1 }]);
  await card(page, "Sum").getByText(DATED).waitFor();
  await shows(page, "1 panel not current");
  await shows(card(page, "Sum"), "8");
  await shows(page, "Live, every 1 s");
});

test("a page that is opened during an outage comes up by itself", async (t) => {
  const { server, page } = await start(t, "#/dashboards/d");
  await shows(card(page, "Sum"), "7");
  server.hang();
  await page.getByRole("link", { name: "Layers" }).click();
  await shows(page.locator("main > .blank"), "Waiting for the server.");
  assert.equal(await card(page, "Sum").count(), 0);
  server.resume();
  await shows(card(page, "Views"), "sums");

  await page.context().setOffline(true);
  await page.getByRole("link", { name: "SQL" }).click();
  await shows(page.locator("main > .blank"), "The server cannot be reached.");
  await page.context().setOffline(false);
  await shows(page.locator(".schema"), "sums");

  await page.context().setOffline(true);
  await page.locator(".schema").getByText("cannot be reached. (Showing the result of").waitFor();
  await page.context().setOffline(false);
  await awaitDimmed(page.locator(".schema").getByText("sums"), false);
});

test("a chart whose library did not load is drawn later", async (t) => {
  const page = await open(t, await startServer(t), "#/sql");
  const { caught } = await catchNext(page, "GET", "console/plotly.js");
  await run(page, "SELECT * FROM (VALUES ('a', 1), ('b', 2))");
  await (await caught).abort();
  await page.locator(".bars .point").first().waitFor();
});
