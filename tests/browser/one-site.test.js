// Tests the console's views of one site, for its own site and for others: that what they show is current, and
// that an action hits what the user meant.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { test } from "node:test";

import { downloads, has, openConsole, shows } from "./harness.js";
import { newMesh, until } from "./sites.js";

/** @import { Page } from "playwright-core" */
/** @import { Site } from "./sites.js" */

/** @type {(page: Page, name: string) => Promise<void>} */
const openTab = (page, name) => page.locator("body > header nav").getByRole("link", { name }).click();

/** @type {(site: Site, queue: string, bodies: string[]) => Promise<void>} */
async function makeDeadLetters(site, queue, bodies) {
  site.feed(bodies.join("\n"), "send", queue, "--lines");
  await site.run("serve", queue, "--timeout", "0s", "--", "sh", "-c", "exit 65");
}

/** @param {Site} site */
const deadAt = async (site) => JSON.parse(await site.run("status", "--json")).dead;

test("another site's queues, dead letters, log and config are shown, with their age", async (context) => {
  const mesh = newMesh(context);
  const hq = await mesh.add("hq");
  const shop = await mesh.add("shop", { peers: [hq], leaf: true });
  await hq.run("invite", "later", "--out", `${hq.dir}.later`);
  await makeDeadLetters(shop, "refunds", ["twelve kroner"]);
  writeFileSync(`${hq.dir}.fleet`, "[sites.'*'.queue.refunds]\nmax_attempts = 7");
  await hq.run("fleet", "apply", `${hq.dir}.fleet`);

  await openConsole(hq, async (page) => {
    await openTab(page, "Members");
    await shows(page, "#members [data-key=later]", /invited.*pending/);
    await shows(page, "#members [data-key=shop]", /leaf.*joined.*applied/);
    await page.locator("#members").getByRole("link", { name: "shop" }).click();
    await shows(page, ".place", "At shop");
    await openTab(page, "Config");
    await shows(page, "#config h3", "applied");
    await shows(page, "#config pre", "max_attempts = 7");
    await openTab(page, "Log");
    await shows(page, "#log pre", 'site "shop" is ready');

    await openTab(page, "Dead letters");
    await page.getByRole("link", { name: "refunds@shop" }).click();
    await shows(page, "#letter pre", "twelve kroner");
    await downloads(page, Buffer.from("twelve kroner"));
    await page.getByRole("button", { name: "Retry", exact: true }).click();
    await shows(page, "#dead", "No dead letters");
    await openTab(page, "Queues");
    await page.getByRole("link", { name: "refunds" }).click();
    await shows(page, ".message pre", "twelve kroner");
    await shows(page, "#queues .age", /As of \d+ s ago/);

    await shop.stop();
    await openTab(page, "Log");
    await shows(page, "#log", "Waiting for shop to answer");
    await shop.start();
    await shows(page, "#log pre", 'site "shop" is ready');
  });
});

test("an open queue follows its messages, shows all of them, and has a filter of its own", async (context) => {
  const hq = await newMesh(context).add("hq");
  await hq.run("send", "orders", "first");
  await hq.run("recv", "orders");
  for (let nth = 0; nth < 12; nth++) hq.feed(Buffer.alloc(900_000, "a"), "send", "scans");
  const odd = Buffer.from("a\0b\x1b[2J\u202e");
  await openConsole(hq, async (page) => {
    await page.goto(`${hq.url}/#/queues/orders`);
    await shows(page, "#messages", "No matching message is ready");
    hq.feed(odd, "send", "orders");
    await shows(page, ".message pre", String.raw`a\x00b\x1b[2J\u{202e}`);
    await downloads(page, odd);

    await page.getByLabel("Only the messages").fill("header.absent = 'x'");
    await page.keyboard.press("Enter");
    await has(page, ".message", 0);
    await page.getByRole("link", { name: "scans" }).click();
    await has(page, ".message", 12);
    assert.equal(await page.getByLabel("Only the messages").inputValue(), "");
    assert.equal(await page.locator(".outcome").textContent(), "");
    await downloads(page, Buffer.alloc(900_000, "a"));
  });
});

test("overdue messages count, a second trace is fresh, and a hung agent is reported", async (context) => {
  const mesh = newMesh(context);
  const hq = await mesh.add("hq", { tables: `[contract.alarm]\nexpected = "1s"\nmaximum = "2s"` });
  const shop = await mesh.add("shop", { peers: [hq] });
  await mesh.waitForRoutes();
  hq.feed("1\n2", "send", "alarms@shop", "--lines", "--qos", "alarm", "--ack", "delivered");
  shop.signal("SIGSTOP");
  hq.feed("1\n2\n3\n4\n5\n6\n7\n8", "send", "alarms@shop", "--lines", "--qos", "alarm");
  await openConsole(hq, async (page) => {
    await openTab(page, "Contracts");
    await shows(page, ".contract", /20% on time.*8overdue/);
    shop.signal("SIGCONT");

    const id = await hq.run("send", "orders@nowhere", "one");
    for (const state of ["waiting", "cancelled"]) {
      await page.getByLabel("Trace a message").fill(id);
      await page.keyboard.press("Enter");
      await shows(page, "#trace h3", state);
      if (state === "waiting") await hq.run("cancel", id);
    }

    hq.signal("SIGSTOP");
    await shows(page, ".alarm", /does not answer. What is shown is \d s old/);
    hq.signal("SIGCONT");
    await page.locator(".alarm").waitFor({ state: "hidden" });
  });
});

test("a retry hits only the chosen copy, or the matches of the search, among thousands", async (context) => {
  const hq = await newMesh(context).add("hq");
  hq.feed("x\n".repeat(6000), "send", "stale", "--lines", "--ttl", "1ms");
  await until("they have expired", async () => (await deadAt(hq)) === 6000);
  await openConsole(hq, async (page) => {
    await openTab(page, "Dead letters");
    await shows(page, "#dead .note", "200 of 6,000");
    await makeDeadLetters(hq, "refunds", ["one", "two", "three", "four"]);
    await shows(page, "#dead .note", "200 of 6,004");

    await page.getByLabel("Find by id").fill("REFUNDS");
    await has(page, "#dead tbody tr", 4);
    await page.getByRole("button", { name: "Retry", exact: true }).first().dblclick({ delay: 100 });
    await shows(page, ".outcome", "1 message sent again");
    await has(page, "#dead tbody tr", 3);
    page.once("dialog", (dialog) => dialog.accept());
    await page.getByRole("button", { name: "Retry all 3 matches" }).click();
    await shows(page, ".outcome", "3 messages sent again");
    assert.equal(await deadAt(hq), 6000);

    await hq.run("send", "orders@oslo,rome", "x", "--ttl", "1ms");
    await page.getByLabel("Find by id").fill("orders@");
    for (const to of ["orders@rome", "orders@oslo"]) {
      await page.getByRole("link", { name: to }).click();
      await shows(page, "#letter .finding", `Sent to ${to}`);
    }
    assert.equal(await page.locator(".outcome").textContent(), "");
    await page.locator("#dead .chosen").getByRole("button", { name: "Retry" }).click();
    await shows(page, ".outcome", "1 message sent again");
  });
});

test("on a phone, details open on the screen and no column is cut", async (context) => {
  const hq = await newMesh(context).add("hq");
  await makeDeadLetters(hq, "refunds-of-the-northern-region", Array(30).fill("body"));
  const id = await hq.run("send", "orders-of-the-northern-region", "body");
  /** @type {(page: Page, selector: string) => Promise<void>} */
  const isOnScreen = async (page, selector) => {
    await page.locator(selector).first().waitFor();
    const box = await page.locator(selector).first().boundingBox();
    assert.ok(
      box && box.x >= 0 && box.x + box.width <= 390 && box.y >= 0 && box.y + box.height <= 800,
      selector,
    );
    const cut = await page
      .locator("main, .scroll, body > header")
      .evaluateAll((all) => all.filter((it) => it.scrollWidth > it.clientWidth).length);
    assert.equal(cut, 0, selector);
  };
  await openConsole(
    hq,
    async (page) => {
      await openTab(page, "Dead letters");
      await isOnScreen(page, "#dead tbody button");
      await page.locator("#dead tbody a").nth(20).click();
      await isOnScreen(page, "#letter pre");
      await page.getByRole("link", { name: "Back" }).click();
      await isOnScreen(page, "#dead header input");
      await openTab(page, "Queues");
      await isOnScreen(page, "#queues [data-label='Unread for']");
      await page.getByRole("link", { name: "orders-of" }).click();
      await isOnScreen(page, ".message pre");
      await openTab(page, "Members");
      await isOnScreen(page, "#members [data-label='Fleet config']");
      await page.goto(`${hq.url}/#/trace/${id}`);
      await isOnScreen(page, "#trace h3");
    },
    { width: 390 },
  );
});

test("with 10,000 sites, the page draws a bounded number and finds any", async (context) => {
  const hq = await newMesh(context).add("hq");
  await openConsole(hq, async (page) => {
    // So many agents would not fit on one machine, so the test multiplies the one site in the API's response.
    const headers = { Authorization: `Bearer ${hq.token}` };
    const fleet = await (await fetch(`${hq.url}/v1/fleet`, { headers })).json();
    const names = Array.from({ length: 10_000 }, (_, nth) => `shop-${nth}`);
    const [own] = fleet.sites;
    fleet.sites = [
      ...names.map((site, nth) => ({ ...own, site, leaf: true, condition: nth < 5 ? "unreachable" : "ok" })),
      own,
    ];
    fleet.links = names.map((site) => ({ ends: ["hq", site], state: "up", down_s: null, bytes_per_s: null }));
    await page.route("**/v1/fleet", (route) => route.fulfill({ json: fleet }));

    await shows(page, "h1", "5 of 10,001 sites need attention");
    await has(page, ".sites circle", 6);
    await page.getByLabel("Find a site").fill("shop-9876");
    await page.locator("#sites [data-key=shop-9876] > a").click();
    await has(page, ".sites circle", 7);
    await page.unrouteAll({ behavior: "wait" });
  });
});
