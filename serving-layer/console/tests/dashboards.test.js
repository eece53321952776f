import assert from "node:assert/strict";
import { test } from "node:test";
import { card, click, open, shows, startServer } from "./harness.js";

const COUNT = {
  title: "Counts",
  refresh_seconds: 1,
  panels: [{ title: "All", sql: "SELECT count(*) FROM s" }],
};

test("a query saved from the editor stays live, and can be edited and removed", async (t) => {
  const server = await startServer(t);
  await server.sql("CREATE STREAM s (n BIGINT)");
  await server.send("s", [{ n: 1000 }]);
  const page = await open(t, server, "#/sql");
  const dialog = page.getByRole("dialog");
  await page.getByRole("textbox", { name: "SQL" }).fill("SELECT sum(n) AS total FROM s");
  await click(page, "Run");
  await click(page, "Save to dashboard");
  await dialog.getByLabel("Title", { exact: true }).fill("Total");
  await dialog.getByLabel("Title of the new dashboard").fill("<b>My</b> sums");
  await click(dialog, "Save");
  await shows(card(page, "Total"), "1,000");
  await shows(page, "<b>My</b> sums");
  await server.send("s", [{ n: 234 }]);
  await shows(card(page, "Total"), "1,234");

  await click(page, "Edit: Total");
  await dialog.getByRole("textbox", { name: "SQL" }).fill("DELETE FROM s");
  await click(dialog, "Save");
  await dialog.getByText("must be a query").waitFor();
  await dialog.getByRole("textbox", { name: "SQL" }).fill("SELECT max(n) FROM s");
  await click(dialog, "Save");
  await shows(card(page, "Total"), "1,000");
  await page.reload();
  await shows(card(page, "Total"), "1,000");

  await click(page, "Remove: Total");
  await click(dialog, "Remove");
  await page.getByText("No panels yet").waitFor();
  await click(page, "Delete");
  await click(dialog, "Delete");
  await page.waitForURL(/#\/sql$/);
  assert.deepEqual(await server.call("GET", "dashboards"), []);
});

test("a panel says so when its figures are no longer current", async (t) => {
  const server = await startServer(t);
  await server.sql("CREATE STREAM s (n BIGINT)");
  await server.call("PUT", "dashboards/counts", COUNT);
  const page = await open(t, server, "");
  await shows(card(page, "All"), "0");
  await server.stop();
  await card(page, "All").getByText("cannot be reached. (Showing the result of").waitFor();
});

test("a token is asked for, and its role decides what is offered", async (t) => {
  const server = await startServer(t, { tokens: { admin: "aaa", write: "www", read: "rrr" } });
  await server.sql("CREATE STREAM s (n BIGINT)");
  await server.call("PUT", "dashboards/counts", COUNT);
  const page = await open(t, server, "");
  const signIn = async (token) => {
    await page.getByLabel("Token", { exact: true }).fill(token);
    await page.keyboard.press("Enter");
  };
  await signIn("wrong");
  await page.getByText("not one of this server's").waitFor();
  await signIn("www");
  await page.getByText("only sends events").waitFor();
  await signIn("rrr");
  await shows(card(page, "All"), "0");
  await page.reload();
  await shows(card(page, "All"), "0");
  assert.equal(await page.getByRole("button", { name: "Add panel" }).count(), 0);

  await click(page, "Sign out (read)");
  await signIn("aaa");
  await page.getByRole("button", { name: "Add panel" }).waitFor();
});

test("the demo opens with its dashboard, and fits a phone in the dark and the light", async (t) => {
  const server = await startServer(t, { command: "demo" });
  const page = await open(t, server, "", { viewport: { width: 360, height: 740 }, colorScheme: "dark" });
  const overflows = () => page.evaluate(() => document.documentElement.scrollWidth > innerWidth);
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  await shows(card(page, "Sales by category"), "kitchen");
  await page.waitForFunction(() => !document.querySelector("[aria-busy]"));
  assert.deepEqual(await page.getByRole("alert").allTextContents(), []);
  assert(!(await overflows()));

  const dark = await background();
  await click(page, "Switch to the light theme");
  assert.notEqual(await background(), dark);

  await click(page, "SQL: Longest active visits");
  await page.locator(".result").waitFor();
  assert(!(await overflows()));
  await page.getByRole("link", { name: "Layers" }).click();
  await shows(card(page, "Views"), "visits");
  assert(!(await overflows()));
});
