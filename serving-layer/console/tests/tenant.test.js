import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { test } from "node:test";
import { open, shows, startServer } from "./harness.js";

const SECRET = ["--jwt-secret", "a secret of this test, long enough"];
const EXAMPLE = new URL("../../../examples/usage-billing/", import.meta.url);
const dovetail = (...words) =>
  execFileSync(process.env.DOVETAIL, words, { cwd: EXAMPLE, env: {}, encoding: "utf8" });

test("a page of another origin shows one customer's usage as it grows", async (t) => {
  const pages = createServer((_, response) => {
    const page = readFileSync(new URL("usage.html", EXAMPLE), "utf8");
    response.setHeader("Content-Type", "text/html").end(page.replace(/(?<=DOVETAIL = ")[^"]+/, server.url));
  });
  await once(pages.listen(0, "127.0.0.1"), "listening");
  t.after(() => pages.close().closeAllConnections());
  const origin = `http://127.0.0.1:${pages.address().port}`;
  const server = await startServer(t, {
    tokens: { admin: "admin" },
    more: [...SECRET, "--cors-origin", origin],
  });
  for (const command of [
    "apply schema.sql",
    "apply policies.sql",
    "ingest customers customers.csv",
    "ingest tiers tiers.csv",
    "ingest usage usage.ndjson",
  ]) {
    dovetail(...command.split(" "), "--url", server.url, "--token", "admin");
  }

  const token = dovetail("token", "--claim", "customer=aoba", ...SECRET).trim();
  const site = { url: origin, api: server.url };
  const page = await open(t, site, `usage.html#token=${token}`);
  await shows(page, "Live");
  const used = (customer, tokens) => ({ request: customer, ts: "2026-03-02T00:00:00Z", customer, tokens });
  await server.send("usage", [used("cedar", 7), used("aoba", 2_000_000)]);
  await shows(page, "6,000,000");
  const cells = [
    "2026-04",
    "1,002,000",
    "2.51",
    "0.25",
    "2.76",
    "2026-03",
    "6,000,000",
    "15.00",
    "1.50",
    "16.50",
  ];
  assert.deepEqual(await page.getByRole("cell").allTextContents(), cells);

  await shows(await open(t, site, "usage.html#token=wrong"), "This link is not valid, or has expired");
});
