// Tests the map of the mesh, which the console and the simulator's report share: its layout and its
// controls.

import assert from "node:assert/strict";
import { test } from "node:test";

import { layOut } from "#map/layout.js";
import { attributes, file, graphml, simulate, visit } from "./harness.js";

/** @import { Page } from "playwright-core" */
/** @import { Point } from "#map/graph.js" */

/** @type {(a: Point, b: Point) => number} */
const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);

/** @type {(...topology: Parameters<typeof graphml>) => string} */
const report = (sites, links) =>
  simulate(file("map.graphml", graphml(sites, links)), "--traffic", "all-pairs").html;

/** @param {Page} page */
async function sitesOn(page) {
  const [xs, ys] = await Promise.all(["cx", "cy"].map((axis) => attributes(page, ".sites circle", axis)));
  return xs.map((x, site) => ({ x: Number(x), y: Number(ys[site]) }));
}

const pacific = () =>
  report(
    [{ label: "Tokyo", at: [139.7, 35.7] }, { label: "ship" }, { label: "Seattle", at: [-122.3, 47.6] }],
    [
      [0, 1],
      [1, 2],
    ],
  );

test("positions are kept across the date line, and a site with none is placed between its neighbours", async () => {
  await visit(pacific(), async (page) => {
    const [tokyo, ship, seattle] = await sitesOn(page);
    assert.ok(tokyo.x < seattle.x && tokyo.y > seattle.y);
    assert.ok(distance(ship, { x: (tokyo.x + seattle.x) / 2, y: (tokyo.y + seattle.y) / 2 }) < 1);
    assert.ok((await page.locator(".graticule text").allTextContents()).includes("180°"));
  });
});

test("hovering gives details, and a click narrows the charts", async () => {
  await visit(pacific(), async (page) => {
    const [tokyo, ship] = await sitesOn(page);
    await page.hover(".mesh-map > svg", { position: ship });
    assert.match(await page.innerText(".tip"), /^ship[^]*2 of 2[^]*not given/);
    await page.click(".mesh-map > svg", {
      position: { x: (tokyo.x + ship.x) / 2, y: (tokyo.y + ship.y) / 2 },
    });
    assert.equal(await page.innerText("#load .scope"), "Tokyo – ship");
    await page.keyboard.press("Escape");
    assert.equal(await page.innerText("#load .scope"), "whole mesh");
  });
});

test("the map zooms and pans, by keyboard and by mouse", async () => {
  await visit(pacific(), async (page) => {
    const whole = await sitesOn(page);
    await page.press(".mesh-map > svg", "+");
    const near = await sitesOn(page);
    assert.ok(distance(near[0], near[2]) > 1.4 * distance(whole[0], whole[2]));
    await page.keyboard.press("ArrowRight");
    assert.ok((await sitesOn(page))[0].x < near[0].x);
    await page.dragAndDrop(".mesh-map > svg", ".mesh-map > svg", {
      sourcePosition: { x: 100, y: 50 },
      targetPosition: { x: 300, y: 50 },
    });
    assert.ok((await sitesOn(page))[0].x > near[0].x);
    await page.keyboard.press("0");
    assert.deepEqual(await sitesOn(page), whole);
    await page.mouse.wheel(0, -100);
    await page.locator(".zoomed").waitFor();
  });
});

test("labels do not overlap", async () => {
  const sites = Array.from({ length: 30 }, (_, site) => ({ label: `a rather long label ${site}` }));
  await visit(
    report(
      sites,
      sites.slice(1).map((_, leaf) => [0, leaf + 1]),
    ),
    async (page) => {
      const boxes = await page
        .locator(".labels text")
        .evaluateAll((all) =>
          all.map((one) => DOMRect.fromRect(/** @type {SVGTextElement} */ (one).getBBox()).toJSON()),
        );
      assert.ok(boxes.length >= 10);
      boxes.forEach((a, nth) => {
        for (const b of boxes.slice(0, nth)) {
          assert.ok(a.right <= b.left || b.right <= a.left || a.bottom <= b.top || b.bottom <= a.top);
        }
      });
    },
  );
});

/** For each shape: its name, its number of sites, and the earlier sites that each site is linked to. */
const SHAPES = /** @type {[string, number, (site: number) => number[]][]} */ ([
  ["a line", 200, (site) => [site - 1]],
  ["a star", 1001, () => [0]],
  ["a grid", 784, (site) => [site % 28 > 0 ? site - 1 : -1, site - 28]],
  ["hubs with spokes", 305, (site) => [site < 5 ? site - 1 : site % 5]],
  ["a mesh in pieces", 60, (site) => [site % 4 > 0 ? site - 1 : -1]],
]);

for (const [name, size, earlier] of SHAPES) {
  test(`the layout of ${name} is deterministic and keeps sites apart`, () => {
    const sites = Array.from({ length: size }, () => ({ label: "", position: null }));
    const links = sites.flatMap((_, a) =>
      earlier(a).flatMap((b) => (b >= 0 && b < a ? { ends: /** @type {[number, number]} */ ([a, b]) } : [])),
    );
    const { places } = layOut({ sites, links });
    assert.deepEqual(layOut({ sites, links }).places, places);
    assert.equal(places.filter(Boolean).length, size);
    places.forEach((a, site) =>
      assert.ok(
        places.slice(0, site).every((b) => distance(a, b) > 0.4),
        `site ${site}`,
      ),
    );
  });
}
