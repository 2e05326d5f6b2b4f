// Tests the simulator's HTML report in a browser.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { test } from "node:test";
import { fileURLToPath } from "node:url";

import { attributes, file, graphml, simulate, visit } from "./harness.js";
import { BINARY } from "./sites.js";

/** @import { Page } from "playwright-core" */

/** Site 2 meets site 1 from 100 s to 200 s, and site 3 from 400 s to 500 s. Nothing gets from 3 to 1. */
const PLAN = file(
  "ferry.ionrc",
  ["+100 +200 1 2", "+100 +200 2 1", "+400 +500 2 3", "+400 +500 3 2"]
    .map((contact) => `a contact ${contact} 100000\n`)
    .join(""),
);
const ferry = (/** @type {string[]} */ ...args) =>
  simulate(PLAN, "--traffic", "all-pairs", "--until", "600s", ...args);

/**
 * @param {Page} page
 * @param {number} share The position, as a fraction of the run.
 */
async function slideTo(page, share) {
  const last = Number(await page.getAttribute("#slider", "max"));
  await page.fill("#slider", String(Math.round(share * last)));
}

/** The ends of the first line that matches a selector. @type {(page: Page, selector: string) => Promise<{x: number, y: number}[]>} */
const endsOf = (page, selector) =>
  page
    .locator(selector)
    .first()
    .evaluate((line) =>
      [1, 2].map((end) => ({
        x: Number(line.getAttribute(`x${end}`)),
        y: Number(line.getAttribute(`y${end}`)),
      })),
    );

const FERRY_SCENARIO = fileURLToPath(new URL("../../scenarios/ferry.toml", import.meta.url));

test("the report is deterministic", () => {
  assert.ok(ferry().html === ferry().html);
});

test("the headline agrees with the command's own figures", async () => {
  const { html, figures } = ferry();
  assert.deepEqual([figures[0].delivered, figures[0].sent], [5, 6]);
  await visit(html, async (page) => {
    assert.match(await page.innerText("#headline"), /83\.3%\s+5 of 6 messages[^]*1 still stored/);
    assert.match(await page.innerText("#priorities tbody"), /normal\s+83\.3%\s+6\s+5/);
    assert.equal(await page.locator("#delays .line").count(), 2);
    assert.equal(await page.locator("#violations").count(), 0);
  });
});

test("the slider changes links, backlogs and charts", async () => {
  await visit(ferry().html, async (page) => {
    const at = async (/** @type {number} */ seconds) => {
      await slideTo(page, seconds / 600);
      return [
        await attributes(page, ".links line", "class"),
        (await page.locator(".labels text").allTextContents()).sort(),
        await page.innerText("#backlog b"),
      ];
    };
    assert.deepEqual(await at(50), [["down", "down"], ["1 (2)", "2 (2)", "3 (2)"], "6"]);
    const cursor = await page.getAttribute("#load .cursor", "x1");
    assert.deepEqual(await at(150), [["up", "down"], ["1", "2 (2)", "3 (2)"], "4"]);
    assert.ok(Number(await page.getAttribute("#load .cursor", "x1")) > Number(cursor));
    assert.deepEqual(
      (await attributes(page, ".backlogs circle", "r")).map((r) => Number(r) > 0),
      [false, true, true],
    );
    assert.deepEqual((await at(450))[0], ["down", "up"]);

    await page.click("#backlog .chart", { position: { x: 1, y: 20 } });
    assert.equal(await page.inputValue("#slider"), "0");
  });
});

test("a site is drawn as off from its crash to its restart", async () => {
  const scenario = file(
    "crash.toml",
    `until = "10m"
     topology = { sites = ["hq", "shop"], links = [["hq", "shop"]] }
     event = [{ at = "2m", crash = "shop" }, { at = "6m", restart = "shop" }]
     traffic = [{ from = "hq", to = "shop", every = "30s" }]`,
  );
  await visit(simulate(scenario).html, async (page) => {
    await slideTo(page, 0.5);
    assert.deepEqual(await attributes(page, ".sites circle", "class"), ["alone", "off"]);
    assert.match(await page.innerText("#event"), /shop loses power/);
    await slideTo(page, 0.9);
    assert.deepEqual(await attributes(page, ".sites circle", "class"), ["", ""]);
  });
});

test("play advances, pauses, and stops at the end", async () => {
  await visit(ferry().html, async (page) => {
    await slideTo(page, 0.15);
    await page.press("#play", "Enter");
    await page.locator(".links .up").waitFor({ state: "attached" });
    await page.click("#play");
    assert.equal(await page.innerText("#play"), "Play");

    await slideTo(page, 0.98);
    await page.click("#play");
    await page.locator("#play", { hasText: "Play" }).waitFor();
    assert.equal(await page.innerText("#time"), "00:10:00");
  });
});

test("choosing a slow message shows its path and where it waited", async () => {
  await visit(ferry().html, async (page) => {
    const message = page.locator("#slowest button", { hasText: "1 → 3" });
    await message.press("Enter");
    assert.deepEqual(await page.locator("#way h3 bdi").allInnerTexts(), ["1", "2", "3"]);
    assert.match(await page.innerText("#way"), /1\.67 min\s+The link to 2 was closed until 00:01:40\./);
    // The path runs beside the links, which keep their own colours.
    const [link, leg] = await Promise.all([".links line", ".way line"].map((line) => endsOf(page, line)));
    assert.ok(leg.every(({ x, y }) => link.every((end) => Math.hypot(x - end.x, y - end.y) > 5)));
    assert.equal(await page.locator(".links").evaluate((links) => getComputedStyle(links).opacity), "1");
    assert.equal(await page.locator(".way line").count(), 2);
    assert.match(
      (await page.locator(".labels text").allTextContents()).join(),
      /^2 \((4\.9\d|5(\.0\d)?) min\),1 \(1\.\d+ min\),3 \(delivered\)$/,
    );
    const [, relay] = await attributes(page, ".sites circle", "cx");
    assert.equal(await page.getAttribute(".holder", "cx"), relay);

    await message.click();
    assert.equal(await page.locator(".way *, #way, .holder").count(), 0);
  });
});

test("an undelivered message says how far it got", async () => {
  await visit(ferry().html, async (page) => {
    await page.click("#journeys .tab:has-text('Not delivered')");
    await page.click("#missing button");
    assert.match(await page.innerText("#missing"), /3 → 1\s+stored\s+last reached [23][^]*No path opened/);
  });
});

test("several runs are compared, and any one can be shown", async () => {
  const pair = file("pair.graphml", graphml([{ label: "north" }, { label: "south" }], [[0, 1]]));
  await visit(ferry(pair, "--seeds", "2").html, async (page) => {
    assert.equal(await page.locator("#runs tbody tr").count(), 2);
    assert.equal(await page.locator(".sites circle").count(), 3);
    await page.locator("#runs tbody button").last().click();
    await page.click("#seeds button:has-text('seed 2')");
    assert.match(await page.innerText("#about"), /pair\.graphml, seed 2/);
    assert.equal(await page.locator(".sites circle").count(), 2);
    assert.match(await page.innerText("#headline"), /2 of 2 messages/);
    await page.click("text=Against other runs");
    assert.equal(await page.locator("#delays .line").count(), 4);
  });
});

test("a sweep shows the same cells as the terminal, and can be sorted", async () => {
  const args = [
    FERRY_SCENARIO,
    "--set",
    "link.rate=20kbit/s",
    "--set",
    "sites.max_bytes=4MiB,1MiB,64MiB",
    "--seeds",
    "2",
  ];
  const printed = execFileSync(BINARY, ["sim", "run", ...args], { encoding: "utf8" })
    .trim()
    .split("\n")
    .slice(1);
  await visit(simulate(...args).html, async (page) => {
    for (const [row, line] of printed.entries()) {
      const cells = await page.locator("#runs tbody tr").nth(row).locator("td").allInnerTexts();
      assert.deepEqual(
        cells.map((cell) => cell.replace(/\n(.*)/, " ($1)")),
        line.split(/ {2,}/).slice(2),
      );
    }
    assert.ok((await page.locator("#runs .spread").count()) > 0);
    const order = async () =>
      (await page.locator("#runs tbody th").allInnerTexts()).map((name) => name.split("=").at(-1));
    await page.click("#runs thead >> text=Arrived");
    assert.equal((await order())[0], "1MiB");
    await page.click("#runs thead >> text=Arrived");
    assert.equal((await order())[2], "1MiB");
    await page.locator("#runs tbody button").last().click();
    assert.match(
      await page.innerText("#headline"),
      /Delivered\s+[1-9]?\d(\.\d)?%[^]*never accepted[^]*ran out of room/,
    );
    assert.match(await page.innerText("#sites tbody"), /of 1\.05 MB\s+day 1/);
  });
});

test("any message can be found, and one that has expired leaves the map", async () => {
  const { html, figures } = simulate(FERRY_SCENARIO, "--set", "traffic.ttl=70m");
  await visit(html, async (page) => {
    await page.click(`#journeys .tab:has-text('All: ${figures[0].sent}')`);
    await page.fill("#journeys input", `#${figures[0].sent}`);
    await page.click("#all button");
    assert.match(await page.innerText("#way"), /The link to \S+ was closed until \d\d:00:00\./);

    await page.fill("#journeys input", "");
    await page.click("#journeys .tab:has-text('Not delivered')");
    await page.click("#missing button:has-text('expired')");
    assert.equal(await page.locator(".holder").count(), 1);
    await slideTo(page, 1);
    assert.equal(await page.locator(".holder").count(), 0);
    assert.equal(await page.innerText("#backlog b"), "0");
  });
});

test("a burst between two steps is the peak of the chart", async () => {
  const scenario = file(
    "burst.toml",
    `topology = { sites = ["hq", "shop"], links = [["hq", "shop"]] }
     traffic = [{ from = "shop", start = "1234s", count = 500 }, { start = "9h" }]`,
  );
  await visit(simulate(scenario).html, async (page) => {
    assert.match(await page.innerText("#headline"), /Peak backlog\s+500/);
    assert.match(await page.innerText("#backlog figcaption"), /peak 500/);
  });
});

for (const width of [360, 1280]) {
  test(`at a width of ${width}, neither a label nor the details cover their site`, async () => {
    const use = async (/** @type {Page} */ page) => {
      const names = ["clinic", "west-quay", "ferry", "east-quay", "laboratory"];
      const boxOf = (/** @type {string} */ selector, nth = 0) =>
        page
          .locator(selector)
          .nth(nth)
          .evaluate((element) => element.getBoundingClientRect().toJSON());
      /** @type {(a: DOMRect, b: DOMRect) => boolean} */
      const areApart = (a, b) =>
        a.right <= b.left || b.right <= a.left || a.bottom <= b.top || b.bottom <= a.top;
      let labelled = 0;
      for (const [site, name] of names.entries()) {
        await page.fill("[type=search]", name);
        const [tip, dot] = [await boxOf(".tip"), await boxOf(".sites circle", site)];
        assert.ok(areApart(tip, dot) && areApart(tip, await boxOf("#replay .legend")), name);
        // A label for which there is no room is left out, and the details name the site.
        const selector = `.labels text:has-text("${name}")`;
        if ((await page.locator(selector).count()) === 0) continue;
        const label = await boxOf(selector);
        assert.ok(
          areApart(label, tip) && areApart(label, dot) && areApart(label, await boxOf(".zoom")),
          name,
        );
        labelled += 1;
      }
      assert.ok(labelled >= (width < 400 ? 3 : names.length), `${labelled} sites have a label`);
    };
    await visit(simulate(FERRY_SCENARIO).html, use, { viewport: { width, height: 740 } });
  });
}

test("a broken promise is stated first, and its run is the one shown", async () => {
  // No input makes the agent violate a guarantee, so the test writes a violation into the last run's data.
  const html = ferry("--seeds", "2")
    .html.replace(/(.*)"violations":0/s, '$1"violations":3')
    .replace(/(.*)"violations":\[\]/s, '$1"violations":["entered twice"]');
  await visit(html, async (page) => {
    assert.match(
      await page.innerText("main > :first-child"),
      /broken in 1 of 2 runs[^]*entered twice[^]*and 2 more/,
    );
    assert.deepEqual(await attributes(page, "#seeds button", "aria-pressed"), ["false", "true"]);
  });
});

test("markup in labels is escaped", async () => {
  const labels = [
    "</script><script>window.hit=1</script>",
    '<img src=x onerror="window.hit=1">',
    "<!--<script>'\"&amp;{data}",
  ];
  const topology = file(
    "<u>&amp;.graphml",
    graphml(
      labels.map((label) => ({ label })),
      [
        [0, 1],
        [1, 2],
      ],
    ),
  );
  await visit(simulate(topology, "--traffic", "all-pairs", "--seeds", "2").html, async (page) => {
    for (const label of labels) {
      await page.fill("[type=search]", label);
      assert.equal(await page.innerText(".tip b"), label);
    }
    await page.click("#slowest button");
    assert.deepEqual((await page.locator("#way h3 bdi").allInnerTexts()).sort(), labels.toSorted());
    assert.ok((await page.innerText("#runs")).includes("<u>&amp;"));
    assert.equal(await page.locator("body :is(img, script, u)").count(), 0);
    assert.equal(await page.evaluate("window.hit"), undefined);
  });
});

test("a run in which nothing arrives says so", async () => {
  const apart = file("apart.graphml", graphml([{ label: "a" }, { label: "b" }], []));
  await visit(simulate(apart, "--traffic", "all-pairs").html, async (page) => {
    assert.match(await page.innerText("#delays"), /Nothing arrived\. For 2 of 2, no path opened/);
  });
});

test("a run in which nothing is sent says so", async () => {
  const alone = file("alone.graphml", graphml([{ label: "a" }], []));
  await visit(simulate(alone).html, async (page) => {
    assert.match(await page.innerText("#headline"), /nothing was sent/);
    await slideTo(page, 0.98);
    await page.click("#play");
    await page.locator("#play", { hasText: "Play" }).waitFor();
  });
});

test("a run with no traffic shows its links as up", async () => {
  const pair = file("idle.graphml", graphml([{ label: "a" }, { label: "b" }], [[0, 1]]));
  await visit(simulate(pair).html, async (page) => {
    assert.deepEqual(await attributes(page, ".links line", "class"), ["up"]);
  });
});

test("the report fits a narrow screen, follows a dark theme, and can be switched to light", async () => {
  const phone = { viewport: { width: 360, height: 740 }, colorScheme: /** @type {const} */ ("dark") };
  await visit(
    ferry("--seeds", "2").html,
    async (page) => {
      const red = () =>
        page.evaluate(() => Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)));
      await page.click("#slowest button");
      const { scrollWidth, clientWidth } = await page
        .locator("html")
        .evaluate(({ scrollWidth, clientWidth }) => ({ scrollWidth, clientWidth }));
      assert.ok(scrollWidth === clientWidth && clientWidth <= 360);
      assert.ok((await red()) < 50);
      await page.click("#theme");
      assert.ok((await red()) > 200);
    },
    phone,
  );
});
