import assert from "node:assert/strict";
import { test } from "node:test";
import { open, PHONE, run, shows, startServer } from "./harness.js";

/** The texts in the plot that reach past its edge or into another text. */
function cutTexts(page) {
  return page.locator(".plot").evaluate((plot) => {
    const frame = plot.getBoundingClientRect();
    const texts = [...plot.querySelectorAll("text")].filter((text) => getComputedStyle(text).opacity !== "0");
    const boxes = texts.map((text) => text.getBoundingClientRect());
    const meet = (a, b) =>
      a !== b && a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    const isCut = (box) =>
      box.left < frame.left || box.right > frame.right || boxes.some((other) => meet(box, other));
    return texts.filter((_, at) => isCut(boxes[at])).map((text) => text.textContent);
  });
}

test("a bar's label is whole, on a desk and on a phone", async (t) => {
  const server = await startServer(t);
  const long = "a name that is far too long for a phone";
  for (const options of [{}, PHONE]) {
    const page = await open(t, server, "#/sql", options);
    for (const [rows, labels] of [
      ["('a', -1250.5), ('b', 90000.5), ('c', 3.5)", ["-1,250.5", "90,000.5", "3.5"]],
      [`('${long}', -1234567890123), ('b', -1)`, ["-1,234,567,890,123", "-1"]],
      ["('a', -1250.5, 1000000), ('b', 10.5, -7)", ["-1,250.5", "10.5", "1,000,000", "-7"]],
    ]) {
      await run(page, `SELECT * FROM (VALUES ${rows})`);
      for (const label of labels) await shows(page.locator(".plot"), label);
      assert.deepEqual(await cutTexts(page), [], rows);
    }
    // On a phone these have no room, and an axis stands in for them.
    await run(
      page,
      "SELECT column1, column2 AS a, column2 AS b FROM (VALUES ('a', -1234567890123456), ('b', 5))",
    );
    await page.locator(".bars .point").first().waitFor();
    assert.deepEqual(await cutTexts(page), []);
  }
});

test("a wall-clock time is shown and charted as written, and an instant in UTC", async (t) => {
  const page = await open(t, await startServer(t), "#/sql", { timezoneId: "America/New_York" });
  // New York has no 02:30 on this day, and a browser there would put it after 03:00.
  const hours = ["01:30", "02:30", "03:00"];
  for (const [suffix, title] of [
    ["", "at (wall-clock time)"],
    ["Z", "at (UTC)"],
  ]) {
    const times = hours.map((hour) => `2026-03-08T${hour}:00${suffix}`);
    const listed = times.map((time, n) => `(TIMESTAMP '${time}', ${n})`).join(", ");
    const at = suffix ? "at::TIMESTAMPTZ" : "at::TIMESTAMPTZ AT TIME ZONE 'UTC'";
    await run(page, `SELECT ${at} AS at, n FROM (VALUES ${listed}) t (at, n) ORDER BY n`);
    await shows(page.locator(".plot"), title);
    assert.deepEqual(await page.locator(".result td:first-child").allTextContents(), times);
    const middle = async (target) => {
      const { x, width } = await target.boundingBox();
      return x + width / 2;
    };
    for (const [at, hour] of hours.entries()) {
      const point = await middle(page.locator(".scatterlayer .point").nth(at));
      const tick = await middle(page.locator(".xtick text", { hasText: hour }));
      assert(Math.abs(point - tick) < 3, `${hour}: the point is at ${point}, its tick at ${tick}`);
    }
  }
});

test("a DECIMAL of no stated size is a number, and two columns may have one name", async (t) => {
  const page = await open(t, await startServer(t), "#/sql");
  const rows = [
    ["a", "1033.3333333333333333", "1.50"],
    ["b", "66.6666666666666667", "2.50"],
  ];
  const values = "(VALUES ('a', 3100, 1.5), ('b', 200, 2.5)) t (k, a, b)";
  await run(page, `SELECT k, a / 3.0 AS n, b::DECIMAL(10, 2) AS n FROM ${values} ORDER BY k`);
  assert.deepEqual(
    await page.locator(".result td.number").allTextContents(),
    rows.flatMap((row) => row.slice(1)),
  );
  for (const label of ["1,033.3333333333333333", "2.50"]) await shows(page.locator(".plot"), label);
  assert.deepEqual(await page.locator(".legendtext").allTextContents(), ["n", "n"]);
});

test("a long number stays on one line on a phone", async (t) => {
  const page = await open(t, await startServer(t), "#/sql", PHONE);
  await run(page, "SELECT CAST('-12345678901234567890.55' AS DECIMAL(30, 2))");
  const lines = await page.locator(".numbers strong").evaluate((figure) => {
    const range = new Range();
    range.selectNodeContents(figure);
    return range.getClientRects().length;
  });
  assert.equal(lines, 1);
});
