// Saves of a dashboard that overlap, lose their reply or are cancelled.

import assert from "node:assert/strict";
import { test } from "node:test";
import { card, catchNext, click, editor, open, run, shows, startServer } from "./harness.js";

const PATH = "v1/dashboards/d";
const panel = (title) => ({ title, sql: "SELECT 1" });

async function start(t, titles = ["First"]) {
  const server = await startServer(t);
  const saved = () => server.call("GET", "dashboards/d");
  await server.call("PUT", "dashboards/d", { title: "Board", panels: titles.map(panel) });
  const page = await open(t, server, "#/dashboards/d");
  return { server, page, saved, titles: async () => (await saved()).panels.map(({ title }) => title) };
}

const dialog = (page) => page.getByRole("dialog");
const closed = (page) => dialog(page).waitFor({ state: "detached" });
const titleField = (page) => dialog(page).getByLabel("Title", { exact: true });

async function draftPanel(page, title) {
  await click(page, "Add panel");
  await titleField(page).fill(title);
  await editor(page).fill("SELECT 2");
}

/** Presses a button whose write reaches the server, while the reply is lost. */
async function loseReply(page, action, path = PATH, method = "PUT") {
  const { caught } = await catchNext(page, method, path);
  await click(dialog(page), action);
  const route = await caught;
  assert((await route.fetch()).ok());
  await route.abort();
  await dialog(page).getByText("may or may not have been made").waitFor();
}

test("two overlapping saves keep both panels", async (t) => {
  const { server, page, titles } = await start(t);
  const other = await open(t, server, "#/dashboards/d");
  const { caught } = await catchNext(page, "PUT", PATH);
  await draftPanel(page, "Slow");
  await click(dialog(page), "Add");
  const route = await caught;
  await draftPanel(other, "Quick");
  await click(dialog(other), "Add");
  await closed(other);
  await route.continue();
  await shows(card(page, "Slow"), "2");
  assert.deepEqual(await titles(), ["First", "Quick", "Slow"]);
});

test("Settings keeps another tab's rename, and replaces it only after saying so", async (t) => {
  const { server, page, saved } = await start(t);
  const other = await open(t, server, "#/dashboards/d");
  const rename = async (title) => {
    await click(other, "Settings");
    await titleField(other).fill(title);
    await click(dialog(other), "Save");
    await other.getByRole("heading", { name: title }).waitFor();
  };
  await click(page, "Settings");
  await rename("Theirs");
  await dialog(page).getByLabel("Seconds between refreshes").fill("7");
  await click(dialog(page), "Save");
  await page.getByRole("heading", { name: "Theirs" }).waitFor();
  assert.equal((await saved()).refresh_seconds, 7);

  await click(page, "Settings");
  await rename("Theirs again");
  await titleField(page).fill("Mine");
  await click(dialog(page), "Save");
  await dialog(page).getByText("changed the title to “Theirs again”").waitFor();
  assert.equal((await saved()).title, "Theirs again");
  await click(dialog(page), "Save");
  await closed(page);
  assert.equal((await saved()).title, "Mine");
});

test("an edit finds its panel after others have moved it", async (t) => {
  const { server, page, titles } = await start(t, ["First", "Second"]);
  await click(page, "Edit: Second");
  await server.call("PUT", "dashboards/d", { title: "Board", panels: ["New", "First", "Second"].map(panel) });
  await titleField(page).fill("Edited");
  await click(dialog(page), "Save");
  await closed(page);
  assert.deepEqual(await titles(), ["New", "First", "Edited"]);
});

test("a dashboard that has changed since it was shown is not deleted", async (t) => {
  const { server, page, titles } = await start(t);
  await click(page, "Delete");
  await server.call("PUT", "dashboards/d", { title: "Board", panels: [panel("New")] });
  await click(dialog(page), "Delete");
  await dialog(page).getByText("Someone else has changed this dashboard").waitFor();
  assert.deepEqual(await titles(), ["New"]);
});

test("a retry after a lost reply adds or removes no second panel", async (t) => {
  const { page, titles } = await start(t, ["Twin", "Twin"]);
  await page.getByRole("button", { name: "Remove: Twin" }).first().click();
  await loseReply(page, "Remove");
  await click(dialog(page), "Remove");
  await closed(page);
  assert.deepEqual(await titles(), ["Twin"]);

  await draftPanel(page, "Once");
  await loseReply(page, "Add");
  assert.deepEqual(await dialog(page).getByRole("button").allTextContents(), ["Close", "Add"]);
  await titleField(page).fill("Only once");
  await click(dialog(page), "Add");
  await closed(page);
  assert.deepEqual(await titles(), ["Twin", "Only once"]);
});

test("a write that arrives after its retry adds no second panel", async (t) => {
  const { page, titles } = await start(t);
  const { caught } = await catchNext(page, "PUT", PATH);
  await draftPanel(page, "Once");
  await click(dialog(page), "Add");
  const route = await caught;
  await route.abort();
  await dialog(page).getByText("may or may not have been made").waitFor();
  await click(dialog(page), "Add");
  await closed(page);
  assert.equal((await page.request.fetch(route.request())).status(), 412);
  assert.deepEqual(await titles(), ["First", "Once"]);
});

test("a new dashboard is created once, and replaces none", async (t) => {
  const server = await startServer(t);
  const page = await open(t, server, "#/sql");
  await run(page, "SELECT 1");
  await click(page, "Save to dashboard");
  await titleField(page).fill("Mine");
  await dialog(page).getByLabel("Title of the new dashboard").fill("D");
  await loseReply(page, "Save");
  await click(dialog(page), "Save");
  await shows(card(page, "Mine"), "1");
  assert.equal((await server.call("GET", "dashboards/d")).panels.length, 1);

  const { caught } = await catchNext(page, "PUT", "v1/dashboards/e");
  await click(page, "New dashboard");
  await titleField(page).fill("E");
  await click(dialog(page), "Create");
  const route = await caught;
  await server.call("PUT", "dashboards/e", { title: "Theirs" });
  await route.continue();
  await page.waitForURL(/e-2$/);
  const names = (await server.call("GET", "dashboards")).map(({ id, title }) => `${id}: ${title}`);
  assert.deepEqual(names.sort(), ["d: D", "e-2: E", "e: Theirs"]);
});

test("Cancel stops a save, and is not offered once the write has left", async (t) => {
  const { server, page, titles } = await start(t);
  await draftPanel(page, "Cancelled");
  server.hang();
  await click(dialog(page), "Add");
  await click(dialog(page), "Cancel");
  await closed(page);
  server.resume();

  const { caught } = await catchNext(page, "PUT", PATH);
  await draftPanel(page, "Sent");
  await click(dialog(page), "Add");
  const route = await caught;
  assert(await dialog(page).getByRole("button", { name: "Cancel" }).isDisabled());
  for (let presses = 0; presses < 3; presses++) await page.keyboard.press("Escape");
  await shows(dialog(page), "Working…");
  await route.continue();
  await closed(page);
  assert.deepEqual(await titles(), ["First", "Sent"]);
});
