// The harness of the browser tests. It opens simulator reports and site consoles in a real browser, and
// fails a test on any page error or unexpected request. The browser is Chromium, unless WAYPOST_BROWSER is "firefox".

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import {
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  rmSync,
  writeFileSync,
} from "node:fs";
import { readFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { delimiter, join } from "node:path";
import { after, before } from "node:test";
import { pathToFileURL } from "node:url";

import { chromium, firefox } from "playwright-core";

import { BINARY, until, WAIT_LIMIT } from "./sites.js";

/** @import { Browser, BrowserContextOptions, Page } from "playwright-core" */
/** @import { Site } from "./sites.js" */

const IS_FIREFOX = process.env.WAYPOST_BROWSER === "firefox";

const folder = mkdtempSync(join(tmpdir(), "waypost-browser-"));
const downloadsPath = join(folder, "downloads");
/** @type {Browser} */
let browser;

before(async () => {
  assert.ok(existsSync(BINARY), `${BINARY} is missing; run "cargo build" or set WAYPOST_BIN`);
  const names = IS_FIREFOX ? ["firefox-esr", "firefox"] : ["chromium", "chromium-browser"];
  const executablePath = (process.env.PATH ?? "")
    .split(delimiter)
    .flatMap((directory) => names.map((name) => join(directory, name)))
    .find(existsSync);
  assert.ok(
    executablePath,
    `there is no ${names[0]} on PATH; install it, as with: apt-get install ${names[0]}`,
  );
  mkdirSync(downloadsPath);
  // That channel drives an ordinary Firefox, through WebDriver BiDi. A page cannot be given a colour scheme
  // there, so all pages get the dark one. Later releases of Playwright try to, and so need a later Firefox.
  const firefoxUserPrefs = { "layout.css.prefers-color-scheme.content-override": 0 };
  browser = await (IS_FIREFOX
    ? firefox.launch({ executablePath, downloadsPath, firefoxUserPrefs, channel: "moz-firefox" })
    : chromium.launch({ executablePath, downloadsPath }));
});

after(async () => {
  await browser?.close();
  rmSync(folder, { recursive: true });
});

/**
 * Writes an input file, and returns its path.
 * @param {string} name
 * @param {string} text
 */
export function file(name, text) {
  writeFileSync(join(folder, name), text);
  return join(folder, name);
}

/**
 * Runs `waypost sim run`, and returns the HTML report and the figures that it printed for each run.
 * @param {string[]} args
 * @returns {{html: string, figures: Record<string, number>[]}}
 */
export function simulate(...args) {
  const report = join(folder, "out.html");
  const printed = execFileSync(BINARY, ["sim", "run", ...args, "--json", "--report", report], {
    encoding: "utf8",
    stdio: "pipe",
  });
  return {
    html: readFileSync(report, "utf8"),
    figures: printed
      .trim()
      .split("\n")
      .map((line) => JSON.parse(line)),
  };
}

/**
 * Opens a report and passes the page to `use`. Fails if the page raises an error or makes any request.
 * @param {string} html
 * @param {(page: Page) => Promise<void>} use
 * @param {BrowserContextOptions} options
 */
export async function visit(html, use, options = {}) {
  const url = pathToFileURL(file("page.html", html)).href;
  const page = await browser.newPage({ viewport: { width: 1280, height: 1000 }, offline: true, ...options });
  /** @type {string[]} */
  const errors = [];
  page.on("pageerror", (error) => errors.push(`${error.message}\n${error.stack}`));
  page.on("console", (message) => errors.push(message.text()));
  page.on("request", (request) => request.url() === url || errors.push(`requested ${request.url()}`));
  page.setDefaultTimeout(15_000);
  try {
    await page.goto(url);
    await page.locator(".labels text").first().waitFor();
    await use(page);
    assert.doesNotMatch(await page.locator("body").innerText(), /NaN|undefined|Infinity|null/);
  } finally {
    await page.close();
    assert.deepEqual(errors, []);
  }
}

/**
 * Opens a site's console and passes the page to `use`. Fails if the page raises an error, violates its
 * security policy, makes a request to another server, or puts the token in a URL.
 * @param {Site} site
 * @param {(page: Page) => Promise<void>} use
 */
export async function openConsole(site, use, { signIn = true, width = 1280 } = {}) {
  const page = await browser.newPage({ viewport: { width, height: 800 } });
  /** @type {string[]} */
  const errors = [];
  page.on("pageerror", (error) => errors.push(`${error.message}\n${error.stack}`));
  page.on("console", (message) => {
    // The browser logs each request that the API refuses. Those are expected, and the page handles them.
    if (!message.location().url.startsWith(`${site.url}/v1/`)) errors.push(message.text());
  });
  page.on("request", (request) => {
    const url = request.url().replace(/^blob:/, "");
    if (!url.startsWith(`${site.url}/`) || url.includes(site.token)) errors.push(`requested ${url}`);
  });
  page.setDefaultTimeout(WAIT_LIMIT);
  try {
    await page.goto(site.url);
    if (signIn) {
      await page.locator("#token").fill(site.token);
      await page.keyboard.press("Enter");
    }
    await use(page);
    assert.ok(!page.url().includes(site.token));
    assert.doesNotMatch(await page.locator("body").innerText(), /NaN|undefined|Infinity|null/);
  } finally {
    await page.close();
    assert.deepEqual(errors, []);
  }
}

/**
 * Builds a GraphML topology.
 * @param {{label: string, at?: [longitude: number, latitude: number]}[]} sites
 * @param {number[][]} links
 */
export function graphml(sites, links) {
  const escape = (/** @type {string} */ text) => text.replace(/[<>&]/g, (char) => `&#${char.charCodeAt(0)};`);
  const keys = ["label", "Longitude", "Latitude"];
  const nodes = sites.map(({ label, at = [] }, id) => {
    const data = [escape(label), ...at].map((value, key) => `<data key="${keys[key]}">${value}</data>`);
    return `<node id="n${id}">${data.join("")}</node>`;
  });
  return [
    '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">',
    ...keys.map((key) => `<key id="${key}" for="node" attr.name="${key}"/>`),
    '<graph edgedefault="undirected">',
    ...nodes,
    ...links.map(([a, b]) => `<edge source="n${a}" target="n${b}"/>`),
    "</graph></graphml>",
  ].join("\n");
}

/**
 * The attribute `name` of every element that matches `selector`.
 * @param {Page} page
 * @param {string} selector
 * @param {string} name
 */
export function attributes(page, selector, name) {
  return page
    .locator(selector)
    .evaluateAll((all, name) => all.map((one) => one.getAttribute(name) ?? ""), name);
}

/**
 * Presses the first Download button, and waits until the browser has saved these bytes.
 * @param {Page} page
 * @param {Buffer} bytes
 */
export async function downloads(page, bytes) {
  await page.getByRole("button", { name: "Download" }).first().click();
  // A browser renames a file when it is complete, so one that has just been listed may be gone.
  const read = (/** @type {string} */ name) => readFile(join(downloadsPath, name)).catch(() => Buffer.of());
  await until("the body is saved", async () =>
    (await Promise.all(readdirSync(downloadsPath).map(read))).some((saved) => saved.equals(bytes)),
  );
}

/** Waits until an element has a text. @type {(page: Page, selector: string, text: string | RegExp) => Promise<void>} */
export const shows = (page, selector, text) =>
  page.locator(selector).filter({ hasText: text }).first().waitFor();

/** Waits until there are so many elements. @type {(page: Page, selector: string, count: number) => Promise<void>} */
export const has = (page, selector, count) =>
  until(`there are ${count} of ${selector}`, async () => (await page.locator(selector).count()) === count);
