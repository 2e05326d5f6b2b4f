// The fleet view: a summary of the mesh's health, the map, and beside it the list of sites or a message's
// trace.

import { html } from "#map/dom.js";
import { count, counted } from "#map/format.js";
import { call, orProblem, Problem } from "#console/api.js";
import { Drawing, legend } from "#console/drawing.js";
import { bar, cutShort, empty, href, onAction, perSecond, refreshNow, search } from "#console/parts.js";
import { patch } from "#console/patch.js";
import { CONDITIONS, siteRow } from "#console/site.js";
import { tracePanel } from "#console/trace.js";

/** @import { Condition, Fleet, Trace } from "#console/api.js" */
/** @import { View } from "#console/parts.js" */

/** The most sites that are listed. The worst come first, and a search finds the others. */
const ROWS = 500;

/** For how many milliseconds the fleet's health counts as current. */
const RECENT = 15_000;

const NAMES = /** @type {Condition[]} */ (Object.keys(CONDITIONS));

/** @returns {View} */
export function fleetView() {
  /** @type {Fleet | undefined} */
  let fleet;
  /** @type {string | undefined} */
  let picked;
  /** If set, only sites in this condition are listed. @type {string | undefined} */
  let only;
  /**
   * The current trace. Tracing uses the links, so it is not repeated at each refresh.
   * @type {{id: string, visit: number, began: number, answer?: Trace | Problem} | undefined}
   */
  let traced;
  /** @type {string | undefined} */
  let scrolledTo;
  let fetchedAt = 0;

  const summary = html("section", { class: "summary" });
  const drawing = new Drawing((site) => {
    if (site !== undefined || !traced) location.hash = site === undefined ? href() : href("site", site);
  });
  const finder = search("Find a site by name or problem", () => draw());
  const list = html("div", { class: "scroll" });
  const sites = html("section", { class: "card", id: "sites" }, html("header", {}, finder), list);
  const trace = html("section", { class: "card", id: "trace", hidden: true });
  const map = html("section", { class: "card", id: "map" }, drawing.element, drawing.note, legend());
  const element = html("div", { class: "view" }, summary, html("div", { class: "split" }, map, sites, trace));
  onAction(element, {
    only(condition) {
      only = only === condition ? undefined : condition;
      draw();
    },
    ask: (site) => orProblem(call("GET", ["fleet"], { site })),
    trace: () => (traced = undefined),
  });

  function draw() {
    if (!fleet) return;
    const { site: here } = fleet;
    patch(summary, ...summarise(fleet, only));
    drawing.show(fleet, picked, traced?.answer instanceof Problem ? undefined : traced?.answer);
    [sites.hidden, trace.hidden] = [traced !== undefined, traced === undefined];
    element.classList.toggle("open", traced !== undefined);
    if (traced) return patch(trace, ...tracePanel(traced, fleet));

    const words = finder.value.trim().toLowerCase();
    const matching = fleet.sites.filter(
      ({ site, condition, why }) =>
        site === picked ||
        ((!only || condition === only) && `${site} ${why ?? ""}`.toLowerCase().includes(words)),
    );
    const shown = matching.filter(({ site }, nth) => nth < ROWS || site === picked);
    const rows = shown.map((site) =>
      siteRow(site, { isOpen: site.site === picked, isHere: site.site === here }),
    );
    patch(
      list,
      rows.length > 0 ? html("ul", {}, ...rows) : empty("No site matches"),
      cutShort(ROWS, matching.length),
    );
    if (picked !== scrolledTo) list.querySelector(".chosen")?.scrollIntoView({ block: "nearest" });
    scrolledTo = picked;
  }

  /**
   * @param {string} id
   * @param {number} visit
   */
  async function startTrace(id, visit) {
    const started = (traced = /** @type {NonNullable<typeof traced>} */ ({
      id,
      visit,
      began: performance.now(),
    }));
    started.answer = await orProblem(call("GET", ["trace", id]));
    refreshNow();
  }

  return {
    element,
    async refresh({ route: [kind, name], visit }) {
      picked = kind === "site" ? name : undefined;
      if (kind !== "trace" || !name) traced = undefined;
      else if (traced?.id !== name || traced.visit !== visit) startTrace(name, visit);
      // The last answer is dimmed unless it is recent, since the user may have been in another view for hours.
      element.classList.toggle("outdated", performance.now() - fetchedAt > RECENT);
      draw();
      const latest = (fleet = /** @type {Fleet} */ (await call("GET", ["fleet"])));
      fetchedAt = performance.now();
      element.classList.remove("outdated");
      draw();
      return { hurry: latest.asking > 0 };
    },
  };
}

/**
 * @param {Fleet} fleet
 * @param {string | undefined} only
 */
function summarise({ sites, links }, only) {
  const having = (/** @type {Condition} */ condition) =>
    sites.filter((site) => site.condition === condition).length;
  const grave = having("critical") + having("unreachable");
  const troubled = grave + having("warning");
  const unheard = sites.length - troubled - having("ok");
  const headline =
    troubled > 0
      ? `${count(troubled)} of ${counted(sites.length, "site")} ${troubled === 1 ? "needs" : "need"} attention`
      : unheard > 0
        ? `No trouble at the ${counted(having("ok"), "site")} that answered`
        : sites.length === 1
          ? "This site is healthy"
          : `All ${count(sites.length)} sites are healthy`;
  const chips = NAMES.filter((name) => having(name) > 0 || name === only).map((name) =>
    html(
      "button",
      {
        type: "button",
        "data-key": name,
        "data-action": "only",
        value: name,
        "aria-pressed": String(name === only),
      },
      html("i", { class: `dot ${name}` }),
      html("b", {}, count(having(name))),
      CONDITIONS[name].name,
    ),
  );
  const sum = (/** @type {number[]} */ values) => values.reduce((sum, value) => sum + value, 0);
  const inState = (/** @type {string} */ state) => links.filter((link) => link.state === state).length;
  const rates = sites.flatMap((site) => site.rates ?? []);
  const holding = (/** @type {(site: Fleet["sites"][0]) => number} */ amount) => [
    count(sum(sites.map(amount))),
    `at ${counted(sites.filter(amount).length, "site")}`,
  ];
  const tiles = [
    ["Links up", `${count(inState("up"))} of ${count(links.length)}`, `${count(inState("down"))} down`],
    // Messages in transit are not added, because they are also in their origin's outbox.
    ["Waiting", ...holding(({ health }) => (health ? health.outbox + health.ready : 0))],
    rates.length > 0
      ? [
          "Sent",
          perSecond(sum(rates.map((it) => it.sent))),
          `${perSecond(sum(rates.map((it) => it.acknowledged)))} consumed`,
        ]
      : ["Sent", "–", "measuring"],
    ["Dead letters", ...holding((site) => site.health?.dead ?? 0)],
  ];
  return [
    html(
      "div",
      { class: "card verdict" },
      html("h1", { class: grave > 0 ? "bad" : troubled > 0 ? "warn" : unheard === 0 && "good" }, headline),
      bar(NAMES.map((name) => [name, having(name)])),
      html("div", { class: "chips" }, ...chips),
    ),
    ...tiles.map(([name, value, note]) =>
      html(
        "div",
        { class: "card tile" },
        html("small", {}, name),
        html("b", {}, value),
        html("small", {}, note),
      ),
    ),
  ];
}
