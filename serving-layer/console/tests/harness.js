// Starts the binary named by DOVETAIL and a headless Chromium, both for the length of one test.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { delimiter, join } from "node:path";
import { createInterface } from "node:readline";
import { after, before } from "node:test";
import { chromium } from "playwright-core";

/** How long a condition may take to come true, on a busy machine. */
const PATIENCE = 120_000;
const NEVER = "0 0 29 2 *";

let browser;

before(async () => {
  const onPath = process.env.PATH.split(delimiter).map((folder) => join(folder, "chromium"));
  const executablePath = process.env.CHROMIUM ?? onPath.find(existsSync);
  assert(executablePath, "put chromium on the PATH, or name it in CHROMIUM");
  browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
});

after(() => browser?.close());

/** A server on a free port, with a folder of its own. `tokens` maps roles to their tokens, and `more` are flags. */
export async function startServer(test, { command = "serve", tokens = {}, more = [] } = {}) {
  assert(process.env.DOVETAIL, "name the dovetail binary in DOVETAIL");
  const data = await mkdtemp(join(tmpdir(), "dovetail-console-"));
  const env = Object.fromEntries(
    Object.entries(tokens).map(([role, token]) => [`DOVETAIL_${role.toUpperCase()}_TOKEN`, token]),
  );
  const flags = ["--data", data, "--listen", "127.0.0.1:0", "--batch-schedule", NEVER, "--log", "warn"];
  const child = spawn(process.env.DOVETAIL, [command, ...flags, ...more], {
    env,
    stdio: ["ignore", "pipe", "inherit"],
  });
  const exited = once(child, "exit");
  const stop = () => (child.kill("SIGKILL"), exited);
  test.after(() => stop().then(() => rm(data, { recursive: true })));
  let url;
  for await (const line of createInterface(child.stdout)) {
    url = /^listening on (http\S+)/.exec(line)?.[1];
    if (url) break;
  }
  assert(url, "the server did not start");

  async function call(method, path, body) {
    const headers = { "Content-Type": "application/json", Authorization: `Bearer ${tokens.admin}` };
    const response = await fetch(`${url}/v1/${path}`, { method, headers, body: JSON.stringify(body) });
    const text = await response.text();
    assert(response.ok, text);
    return JSON.parse(text);
  }

  return {
    url,
    call,
    stop,
    /** Connections are still accepted, but nothing answers. */
    hang: () => child.kill("SIGSTOP"),
    resume: () => child.kill("SIGCONT"),
    sql: (sql) => call("POST", "sql", { sql }),
    send: (stream, events) => call("POST", `streams/${stream}/events?on_error=skip`, events),
  };
}

/** Opens the console. The test fails on a script error, a breach of the policy or a request to elsewhere. */
export async function open(test, server, path, options = {}) {
  const page = await browser.newPage({ viewport: { width: 1280, height: 900 }, ...options });
  page.setDefaultTimeout(PATIENCE);
  const faults = [];
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on(
    "console",
    (message) => /Content.Security.Policy/i.test(message.text()) && faults.push(message.text()),
  );
  page.on(
    "request",
    (request) =>
      [server.url, server.api].some((url) => url && request.url().includes(url)) ||
      faults.push(request.url()),
  );
  test.after(async () => {
    await page.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(`${server.url}/${path}`);
  return page;
}

/** Waits until `scope` shows this text as the whole of an element. */
export function shows(scope, text) {
  return scope.getByText(text, { exact: true }).first().waitFor();
}

export function click(scope, name) {
  return scope.getByRole("button", { name, exact: true }).click();
}

export function card(page, name) {
  return page.getByRole("region", { name, exact: true });
}

export const PHONE = { viewport: { width: 360, height: 740 }, hasTouch: true, isMobile: true };

export const editor = (page) => page.getByRole("textbox", { name: "SQL" });

/** Returns once the result or the error shows. */
export async function run(page, sql) {
  await editor(page).fill(sql);
  await editor(page).press("Control+Enter");
  await page.locator(".result, .query .problem:not(:empty)").waitFor();
}

/**
 * Takes the page's next request of this method and path off the network, once it is made.
 * @returns `caught`, a promise of its route. The test decides what becomes of it.
 */
export async function catchNext(page, method, path) {
  let take;
  const caught = new Promise((resolve) => (take = resolve));
  await page.route(`**/${path}`, (route) => {
    if (!take || route.request().method() !== method) return route.fallback();
    take(route);
    take = null;
  });
  return { caught };
}

/** Presses Tab until the focus is on `target`. */
export async function tabTo(page, target) {
  await target.waitFor();
  for (let presses = 0; presses < 60; presses++) {
    if (await target.evaluate((element) => element === document.activeElement)) return;
    await page.keyboard.press("Tab");
  }
  assert.fail(`Tab does not reach ${target}`);
}
