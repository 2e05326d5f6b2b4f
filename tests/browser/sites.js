// Real sites for the console tests, each with its own agent.

import assert from "node:assert/strict";
import { execFile, execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

/** @import { ChildProcess } from "node:child_process" */

export const BINARY = resolve(
  process.env.WAYPOST_BIN ?? join(import.meta.dirname, "../../target/debug/waypost"),
);

/** The time-out of every wait, in milliseconds. It is generous because many tests share a machine. */
export const WAIT_LIMIT = 60_000;

/**
 * @param {string} what
 * @param {() => unknown} condition
 */
export async function until(what, condition) {
  const end = performance.now() + WAIT_LIMIT;
  while (!(await condition())) {
    assert.ok(performance.now() < end, `timed out waiting until ${what}`);
    await sleep(50);
  }
}

export class Site {
  /** The addresses on which the agent listens for links and for HTTP. The system chooses the ports. */
  address = "";
  url = "";
  log = "";
  /** @type {ChildProcess | undefined} */
  #agent;

  /**
   * @param {string} name
   * @param {string} dir
   */
  constructor(name, dir) {
    this.name = name;
    this.dir = dir;
  }

  get token() {
    return readFileSync(join(this.dir, "http.token"), "utf8").trim();
  }

  /** Runs a command, which must succeed, and returns its stdout. @param {string[]} args */
  async run(...args) {
    return (
      await promisify(execFile)(BINARY, ["--dir", this.dir, ...args], { timeout: WAIT_LIMIT })
    ).stdout.trim();
  }

  /** @param {(config: string) => string} change */
  configure(change) {
    const path = join(this.dir, "waypost.toml");
    writeFileSync(path, change(readFileSync(path, "utf8")));
  }

  /** Starts the agent. The first start writes the chosen ports into the config, for later starts. */
  async start() {
    const agent = (this.#agent = spawn(BINARY, ["--dir", this.dir, "agent"], {
      stdio: ["ignore", "ignore", "pipe"],
    }));
    const from = this.log.length;
    agent.stderr.on("data", (text) => (this.log += text));
    const servesHttp = /^\[http\]/m.test(readFileSync(join(this.dir, "waypost.toml"), "utf8"));
    await until(`${this.name} is ready`, () => {
      assert.equal(agent.exitCode, null, this.log);
      return (servesHttp ? /the HTTP API is at .*\n/ : /is ready.*\n/).test(this.log.slice(from));
    });
    this.address = /listening on (\S+)/.exec(this.log)?.[1] ?? "";
    this.url = /the HTTP API is at (\S+)/.exec(this.log)?.[1] ?? "";
    const taken = [this.address, this.url.replace("http://", "")].filter(Boolean);
    if (from === 0 && taken.length > 0)
      this.configure((config) => config.replaceAll("127.0.0.1:0", () => taken.shift() ?? ""));
  }

  /** Runs a command with this input. @type {(input: string | Buffer, ...args: string[]) => void} */
  feed = (input, ...args) =>
    void execFileSync(BINARY, ["--dir", this.dir, ...args], { input, stdio: ["pipe", "ignore", "inherit"] });

  /** @param {NodeJS.Signals} signal */
  signal(signal) {
    this.#agent?.kill(signal);
  }

  /** @param {NodeJS.Signals} signal */
  async stop(signal = "SIGTERM") {
    const agent = this.#agent;
    this.#agent = undefined;
    if (agent?.kill(signal)) await once(agent, "exit");
  }
}

/** A mesh whose first site serves the console. Every site reports trouble after only one second. */
export class Mesh {
  #folder = mkdtempSync(join(tmpdir(), "waypost-console-"));
  /** @type {Site[]} */
  #sites = [];

  /**
   * Starts a site. The first founds the mesh, and each later one dials `peers`.
   * @param {string} name
   * @param {{peers?: Site[], leaf?: boolean, tables?: string}} how
   */
  async add(name, { peers = [], leaf = false, tables = "" } = {}) {
    const site = new Site(name, join(this.#folder, name));
    const listen = leaf ? [] : ["--listen", "127.0.0.1:0"];
    if (this.#sites.push(site) === 1) {
      await site.run("init", "--site", name, ...listen, "--http", "127.0.0.1:0");
    } else {
      const invitation = `${site.dir}.invitation`;
      const dials = peers.map((peer) => `--peer=${peer.address}`);
      await this.#sites[0].run("invite", name, "--out", invitation, ...dials, ...(leaf ? ["--leaf"] : []));
      await site.run("join", invitation, ...listen);
    }
    site.configure((config) => `trouble_after = "1s"\n${config}\n${tables}\n`);
    await site.start();
    return site;
  }

  /** Waits until the first site has a live path to every other. */
  async waitForRoutes() {
    await until("every site can be reached", async () => {
      /** @type {{up: boolean}[]} */
      const routes = JSON.parse(await this.#sites[0].run("routes", "--json"));
      return routes.filter((route) => route.up).length === this.#sites.length - 1;
    });
  }

  async end() {
    await Promise.all(this.#sites.map((site) => site.stop("SIGKILL")));
    rmSync(this.#folder, { recursive: true });
  }
}

/** A mesh that ends with its test. @param {import("node:test").TestContext} context */
export function newMesh(context) {
  const mesh = new Mesh();
  context.after(() => mesh.end());
  return mesh;
}

/**
 * Starts a head office, hubs that dial it, and leaves that each dial one hub. Returns a lookup by name.
 * @param {Mesh} mesh
 * @param {string[]} hubs
 * @param {number} shops
 * @param {string} [tables] Further config for the head office.
 */
export async function retailChain(mesh, hubs, shops, tables) {
  const hq = await mesh.add("hq", { tables });
  const regions = await Promise.all(hubs.map((name) => mesh.add(name, { peers: [hq] })));
  const sites = new Map([hq, ...regions].map((site) => [site.name, site]));
  // The shops use a long keepalive, so that a small machine has CPU time left for the browser.
  for (let first = 0; first < shops; first += hubs.length) {
    const row = regions.slice(0, shops - first).map((hub, nth) =>
      mesh.add(`shop-${String(first + nth + 1).padStart(3, "0")}`, {
        peers: [hub],
        leaf: true,
        tables: `[[peer]]\naddress = "${hub.address}"\nkeepalive = "30s"`,
      }),
    );
    for (const shop of await Promise.all(row)) sites.set(shop.name, shop);
  }
  await mesh.waitForRoutes();
  return (/** @type {string} */ name) => sites.get(name) ?? assert.fail(`there is no ${name}`);
}
