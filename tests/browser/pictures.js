// Takes the two pictures in docs/ again. Run it with `node tests/browser/pictures.js`.

import { chmodSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { openConsole, shows, simulate, visit } from "./harness.js";
import { newMesh, retailChain } from "./sites.js";

const docs = join(import.meta.dirname, "../../docs");

/** @param {number} count */
const lines = (count) => "a sale\n".repeat(count);

test("the console", async (context) => {
  const site = await retailChain(newMesh(context), ["north", "south", "east", "west", "coast", "hills"], 293);
  await site("shop-014").stop();
  site("hq").feed(lines(152), "send", "prices@shop-014", "--lines");
  site("shop-023").feed(lines(412), "send", "prices", "--lines");
  site("shop-031").feed(lines(36), "send", "sales@hg", "--lines");
  chmodSync(join(site("shop-008").dir, "site.key"), 0o644);
  await site("hills").stop();

  await openConsole(site("hq"), async (page) => {
    await page.setViewportSize({ width: 1440, height: 860 });
    for (const name of ["hills", "shop-008", "shop-014", "shop-023", "shop-031"])
      await shows(page, ".labels text", name);
    await page.screenshot({ path: join(docs, "console.png") });
  });
});

test("the report of a simulation", async () => {
  await visit(simulate("scenarios/ships.toml").html, async (page) => {
    await page.setViewportSize({ width: 1200, height: 1092 });
    await page.locator("#journeys li").first().click();
    await page.screenshot({ path: join(docs, "report.png") });
  });
});
