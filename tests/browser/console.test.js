// Tests the web console in a browser, against real agents.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { test } from "node:test";

import { attributes, has, openConsole, shows } from "./harness.js";
import { BINARY, newMesh, retailChain, until } from "./sites.js";

/** @import { Page } from "playwright-core" */

/** If treated as markup, this text would show an image, run a script, or end an attribute or a script. */
const MARKUP = `"'></script><img src=x onerror=alert(1)><b class=planted>&amp;`;

/** @param {Page} page */
const listed = (page) => attributes(page, "#sites li", "data-key");

test("the token is required, stays out of URLs and logs, and is cleared on sign-out", async (context) => {
  const hq = await newMesh(context).add("hq");
  await openConsole(
    hq,
    async (page) => {
      for (const wrong of ["not-the-token-of-this-site", "så ugyldig ✗"]) {
        await page.locator("#token").fill(wrong);
        await page.keyboard.press("Enter");
        await until(
          "the token field is cleared",
          async () => (await page.locator("#token").inputValue()) === "",
        );
        await shows(page, "[role=alert]", "not one of this site's");
      }
      await page.locator("#token").fill(` ${hq.token} `);
      await page.keyboard.press("Enter");
      await shows(page, "h1", "This site is healthy");
      await page.reload();
      await shows(page, "h1", "This site is healthy");
      assert.deepEqual(await page.evaluate(() => [document.cookie, localStorage.length]), ["", 0]);

      await page.getByRole("button", { name: "Sign out" }).click();
      await page.locator("#token").waitFor();
      assert.equal(await page.evaluate(() => sessionStorage.length), 0);
    },
    { signIn: false },
  );
  assert.ok(!hq.log.includes(hq.token));
});

test("an outage appears with its remedy, a waiting message is traced, and both clear", async (context) => {
  const mesh = newMesh(context);
  const hq = await mesh.add("hq");
  const relay = await mesh.add("relay", { peers: [hq] });
  const shop = await mesh.add("shop", { peers: [relay], leaf: true });
  await mesh.waitForRoutes();
  await openConsole(hq, async (page) => {
    await shows(page, "h1", "All 3 sites are healthy");
    await has(page, ".links .up", 2);

    await shop.stop();
    const id = await hq.run("send", "orders@shop", "two crates");
    await shows(page, "h1", "3 of 3 sites need attention");
    assert.equal((await listed(page))[0], "shop");
    await has(page, ".links .down", 1);
    await has(page, ".sites .gone", 1);
    await shows(page, ".labels text", "relay (1)");
    await page.locator("#sites [data-key=relay] > a").click();
    await shows(page, ".finding", /the link from relay to shop is down.*run waypost doctor at shop/);
    await page.locator("#sites [data-key=shop] > a").click();
    await shows(page, ".details h3", "What it said");

    await page.getByLabel("Trace a message").fill(id);
    await page.keyboard.press("Enter");
    await shows(page, "#trace h3", "in transit at relay");
    assert.deepEqual(await page.locator(".stops a").allTextContents(), ["hq", "relay", "shop"]);
    await has(page, ".way line", 2);
    const [holder] = await attributes(page, ".focus .holder", "cx");
    assert.equal(holder, (await attributes(page, ".sites circle", "cx"))[1]);

    await shop.start();
    assert.equal(await shop.run("recv", "orders"), "two crates");
    await page.getByRole("button", { name: "Ask again" }).click();
    await shows(page, "#trace h3", "delivered at shop");
    await shows(page, "h1", "All 3 sites are healthy");

    await until("the links show their traffic", async () => {
      await shop.run("send", "orders@hq", "more");
      return (await page.locator(".links .busy").count()) === 2;
    });

    await hq.stop();
    await shows(page, ".alarm", "The agent does not answer");
    await hq.start();
    await page.locator(".alarm").waitFor({ state: "hidden" });
  });
});

test("markup in headers, bodies, causes, filters and addresses is escaped", async (context) => {
  const hq = await newMesh(context).add("hq");
  await hq.run("send", "orders", MARKUP, "--header", `<i>note</i>=${MARKUP}`, "--order-key", MARKUP);
  execFileSync(BINARY, ["--dir", hq.dir, "send", "orders"], { input: Buffer.from([0xff, 0x3c, 0]) });
  await hq.run("send", "refunds", MARKUP);
  await hq.run("serve", "refunds", "--timeout", "1s", "--", "sh", "-c", "cat >&2; exit 65");
  await openConsole(hq, async (page) => {
    const assertEscaped = async () =>
      assert.equal(await page.locator(".planted, main img, main i:not([class])").count(), 0);
    await page.getByRole("link", { name: "Queues" }).click();
    await page.getByRole("link", { name: "orders" }).click();
    await has(page, ".message", 2);
    assert.deepEqual(await page.locator(".message pre").allTextContents(), [MARKUP, "ff 3c 00"]);
    assert.deepEqual(await page.locator(".headers > *").allTextContents(), ["<i>note</i>", MARKUP]);
    await shows(page, ".message small", MARKUP);
    await assertEscaped();

    await page.getByLabel("Only the messages").fill(MARKUP);
    await page.keyboard.press("Enter");
    await shows(page, "#messages", "Its messages cannot be shown");
    await assertEscaped();

    await page.getByRole("link", { name: "Dead letters" }).click();
    await page.getByRole("link", { name: "refunds@hq" }).click();
    await shows(page, "#letter pre", MARKUP);
    await assertEscaped();

    for (const view of ["site", "queues", "dead", "trace"]) {
      await page.goto(`${hq.url}/#/${view}/${encodeURIComponent(MARKUP)}`);
      await shows(page, "[aria-current]", { queues: "Queues", dead: "Dead" }[view] ?? "Fleet");
      await assertEscaped();
    }
    await shows(page, "#trace .id", MARKUP);
    await shows(page, "#trace", "It cannot be traced");
    await assertEscaped();
  });
});

test("markup in names and findings from other sites is escaped", async (context) => {
  const hq = await newMesh(context).add("hq");
  await openConsole(hq, async (page) => {
    // A real agent cannot have such a name, so the test alters the API's response.
    await page.route("**/v1/fleet", async (route) => {
      const fleet = await (await route.fetch()).json();
      const [own] = fleet.sites;
      const findings = [{ severity: "warning", kind: MARKUP, problem: MARKUP, remedy: `\`${MARKUP}\`` }];
      const health = { ...own.health, version: MARKUP, findings };
      fleet.sites.unshift({ ...own, site: MARKUP, condition: "warning", why: MARKUP, health });
      fleet.links.push({ ends: [MARKUP, "hq"], state: "up", down_s: null, bytes_per_s: null });
      await route.fulfill({ json: fleet });
    });
    await page.locator("#sites li > a").filter({ hasText: MARKUP }).click();
    for (const selector of [".finding b", ".finding code", ".details dd", ".tip b"])
      await shows(page, selector, MARKUP);
    await shows(page, ".labels text", MARKUP.slice(0, 20));
    assert.equal(await page.locator(".planted, main img").count(), 0);
    await page.unrouteAll({ behavior: "wait" });
  });
});

test("browsing consumes no message, dead letters can be retried, and contracts show results", async (context) => {
  const tables = `[queue.log]\nretention = "1h"\n[contract.alarm]\nexpected = "1m"\nmaximum = "1h"`;
  const mesh = newMesh(context);
  const hq = await mesh.add("hq", { tables });
  await mesh.add("shop", { peers: [hq] });
  await mesh.waitForRoutes();
  await hq.run("send", "alarms@shop", "fire", "--qos", "alarm", "--ack", "delivered");
  const lines = Array.from({ length: 30 }, (_, total) => `{"total":${total}}\n`).join("");
  for (const queue of ["orders", "log"])
    execFileSync(BINARY, ["--dir", hq.dir, "send", queue, "--lines"], { input: lines });
  for (const body of ["one", "two", "three"]) await hq.run("send", "refunds", body);
  await hq.run("serve", "refunds", "--timeout", "1s", "--", "sh", "-c", "exit 65");

  await openConsole(hq, async (page) => {
    await page.goto(`${hq.url}/#/queues/log`);
    await shows(page, ".message pre", '{"total":29}');
    await page.getByRole("link", { name: "orders" }).click();
    await shows(page, ".message pre", '{"total":0}');
    await has(page, ".message", 20);
    await page.getByLabel("Only the messages").fill("body.total > 27");
    await page.keyboard.press("Enter");
    await has(page, ".message", 2);
    await page.getByRole("link", { name: "Trace" }).first().click();
    await shows(page, "#trace h3", "delivered at hq");
    assert.equal(JSON.parse(await hq.run("recv", "orders", "--json")).attempt, 1);

    await page.goto(`${hq.url}/#/queues/mistyped`);
    await shows(page, "#messages", "Choose a queue");
    assert.doesNotMatch(await hq.run("queue", "list"), /mistyped/);

    await page.getByRole("link", { name: "Dead letters" }).click();
    await has(page, "#dead tbody tr", 3);
    await page.getByRole("link", { name: "refunds@hq" }).nth(1).click();
    const body = await page.locator("#letter pre").textContent();
    await page.locator("#dead .chosen").getByRole("button", { name: "Retry" }).click();
    await has(page, "#dead tbody tr", 2);
    assert.equal(await hq.run("recv", "refunds"), body);
    page.once("dialog", (dialog) => dialog.accept());
    await page.getByRole("button", { name: "Retry all" }).click();
    await shows(page, ".outcome", "2 messages sent again");
    await shows(page, "#dead", "No dead letters");

    await page.getByRole("link", { name: "Contracts" }).click();
    await shows(page, ".contract", /alarm.*100% on time/);
  });
});

test("with 300 sites, unhealthy ones are listed first and labelled on the map", async (context) => {
  const site = await retailChain(newMesh(context), ["north", "south", "east", "west", "coast", "hills"], 293);
  await site("shop-123").run("send", "orders", "unread");
  await site("shop-200").stop();
  await site("hills").stop();

  await openConsole(site("hq"), async (page) => {
    await shows(page, "h1", "3 of 300 sites need attention");
    await shows(page, ".chips", "249healthy");
    assert.deepEqual((await listed(page)).slice(0, 4), ["hills", "shop-200", "shop-123", "shop-006"]);
    const third = await page.locator("#sites li").nth(2).boundingBox();
    assert.ok(third && third.y + third.height < 800);
    await shows(page, "#sites [data-key=shop-123]", "nobody reads the queue orders");
    for (const name of ["hills", "shop-200", "shop-123"]) await shows(page, ".labels text", name);
    await has(page, ".sites circle", 300);
    await has(page, ".links line", 299);

    await page.getByRole("button", { name: "cut off" }).click();
    await has(page, "#sites li", 48);
    await page.getByRole("button", { name: "cut off" }).click();
    await page.getByLabel("Find a site").fill("shop-29");
    await has(page, "#sites li", 4);

    // A refresh must not move the keyboard focus.
    await page.locator("#sites [data-key=shop-290] a").press("Enter");
    await page.getByRole("button", { name: "Ask now" }).focus();
    for (let refreshes = 0; refreshes < 2; refreshes++) await page.waitForResponse("**/v1/fleet");
    const asked = page.waitForResponse("**/v1/fleet?site=shop-290");
    await page.keyboard.press("Enter");
    assert.equal((await asked).status(), 200);

    await page.getByLabel("Find a site").fill("");
    await page.getByRole("button", { name: "Show the whole mesh" }).click();
    const mark = await page.locator(".sites .warn").boundingBox();
    assert.ok(mark);
    await page.mouse.click(mark.x + mark.width / 2, mark.y + mark.height / 2);
    await shows(page, "#sites .chosen", "shop-123");

    await page.setViewportSize({ width: 390, height: 800 });
    assert.ok(await page.locator("main").evaluate((main) => main.scrollWidth <= innerWidth));
  });
});
