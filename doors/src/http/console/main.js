// The console's entry point. It asks for the token, and then keeps refreshing the view that the URL names. A
// hidden tab makes no requests.

import { button, fill, html } from "#map/dom.js";
import { count } from "#map/format.js";
import { call, Problem, token } from "#console/api.js";
import { configView } from "#console/config.js";
import { contractsView } from "#console/contracts.js";
import { deadView } from "#console/dead.js";
import { fleetView } from "#console/fleet.js";
import { logView } from "#console/log.js";
import { membersView } from "#console/members.js";
import { form, href, hrefAt, pill, prose, refreshNow, roughly } from "#console/parts.js";
import { patch } from "#console/patch.js";
import { queuesView } from "#console/queues.js";

/** @import { Status } from "#console/api.js" */
/** @import { Scope } from "#console/commands.js" */
/** @import { View } from "#console/parts.js" */

/** The milliseconds between refreshes: normally, and while health reports are arriving. */
const PAUSE = 2000;
const HURRIED = 400;

/** The pause is at least this many times as long as the refresh took, so a large mesh leaves the page responsive. */
const REST = 3;

/** The milliseconds after which an agent that has not answered is reported. */
const PATIENCE = 3000;

/** @type {Record<string, {label: string, isOfOneSite?: boolean, open?: (scope: Scope, here: Scope) => View}>} */
const TABS = {
  "": { label: "Fleet" },
  members: { label: "Members", open: membersView },
  queues: { label: "Queues", isOfOneSite: true, open: queuesView },
  dead: { label: "Dead letters", isOfOneSite: true, open: deadView },
  contracts: { label: "Contracts", isOfOneSite: true, open: contractsView },
  log: { label: "Log", isOfOneSite: true, open: logView },
  config: { label: "Config", isOfOneSite: true, open: configView },
};

/** @type {Record<number, string | undefined>} */
const REFUSALS = {
  401: "That token is not one of this site's, or has been revoked.",
  403:
    "That token is limited to some queues and topics, and the console shows the whole site. " +
    "Use one with no limits, such as the one in `http.token`.",
};

const logo = () => html("img", { src: "static/console/icon.svg", alt: "", width: 26, height: 26 });

/** @param {string} [complaint] */
function askForToken(complaint) {
  // The input has no name, so the token could not end up in a URL even if the form were submitted.
  const input = html("input", { type: "password", id: "token", required: true, autocomplete: "off" });
  const onSubmit = (/** @type {string} */ text) => {
    // A header can hold only visible ASCII, so any other text cannot be a token.
    if (!/^[!-~]+$/.test(text)) return askForToken(REFUSALS[401]);
    token.keep(text);
    run();
  };
  document.title = "waypost";
  fill(document.body, [
    html(
      "main",
      { class: "card gate" },
      html("h1", {}, logo(), "waypost"),
      html(
        "label",
        { for: "token" },
        ...prose("Paste a token, such as the one in `http.token` in the site's folder."),
      ),
      form(input, onSubmit, html("button", { class: "primary" }, "Open")),
      complaint && html("p", { class: "bad", role: "alert" }, ...prose(complaint)),
      html("small", {}, "The token is kept only in this tab, until you close it or sign out."),
    ),
  ]);
  input.focus();
}

function route() {
  try {
    return location.hash.split("/").slice(1).map(decodeURIComponent);
  } catch {
    return [];
  }
}

function flipTheme() {
  const { style } = document.documentElement;
  const isDark = style.colorScheme
    ? style.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("waypost-theme", (style.colorScheme = isDark ? "light" : "dark"));
}

/**
 * @param {string} current
 * @param {Pick<Scope, "site" | "isHere">} scope
 * @param {Status} status
 */
function tabs(current, scope, { dead }) {
  return Object.entries(TABS).map(([name, { label, isOfOneSite }]) =>
    html(
      "a",
      { href: isOfOneSite ? hrefAt(scope, name) : href(name), "aria-current": name === current && "page" },
      label,
      name === "dead" && scope.isHere && dead > 0 && pill("warning", count(dead)),
    ),
  );
}

/** Counts the user's moves. Asking for the view that is already shown counts too, and so gets a new answer. */
let visit = 0;

/** @param {string} hash */
function go(hash) {
  if (hash !== location.hash) return void (location.hash = hash);
  visit += 1;
  refreshNow();
}

/**
 * Builds the page's frame, and returns the function that refreshes it. That returns the pause until the next
 * refresh.
 */
function frame() {
  const [name, nav, main] = [html("b"), html("nav"), html("main")];
  const alarm = html("p", { class: "alarm", role: "alert", hidden: true });
  const input = (/** @type {string} */ label) =>
    html("input", { placeholder: label, "aria-label": label, spellcheck: "false" });
  const signOut = () => {
    token.forget();
    location.reload();
  };
  const top = html(
    "header",
    {},
    html("a", { class: "brand", href: href() }, logo(), "waypost", name),
    nav,
    form(input("Trace a message by its id"), (id) => id && go(href("trace", id))),
    button({ "aria-label": "Switch between light and dark" }, flipTheme, "◐"),
    button({}, signOut, "Sign out"),
  );
  const [siteName, otherSite] = [html("b"), input("Go to another site")];
  const switchSite = (/** @type {string} */ site) => {
    otherSite.value = "";
    go(hrefAt({ site: site.toLowerCase(), isHere: site === "" }, shown?.tab ?? "queues"));
  };
  const place = html(
    "section",
    { class: "place", hidden: true },
    html("span", {}, "At ", siteName),
    form(otherSite, switchSite),
  );
  fill(document.body, [top, place, alarm, main]);

  const fleet = fleetView();
  /** @type {{tab: string, site: string, view: View, leaving: AbortController} | undefined} */
  let shown;
  /** @param {Status} status */
  function show(status) {
    const whole = route();
    const [site, wanted] = whole[0] === "at" && whole[1] ? [whole[1], whole.slice(2)] : [status.site, whole];
    const [tab, isHere] = [Object.hasOwn(TABS, wanted[0]) ? wanted[0] : "", site === status.site];
    if (shown?.tab !== tab || shown.site !== site) {
      // Each view but the map starts afresh, so no answer, filter or result carries over from another.
      shown?.leaving.abort();
      const leaving = new AbortController();
      const { signal } = leaving;
      const view =
        TABS[tab].open?.({ site, isHere, signal }, { site: status.site, isHere: true, signal }) ?? fleet;
      shown = { tab, site, view, leaving };
      fill(main, [view.element]);
    }
    document.title = `${site} · waypost`;
    patch(name, status.site);
    patch(siteName, site);
    patch(nav, ...tabs(tab, { site, isHere }, status));
    place.hidden = !TABS[tab].isOfOneSite;
    place.classList.toggle("elsewhere", !isHere);
    return shown.view.refresh({ route: wanted, status, visit });
  }

  /** @type {number | undefined} */
  let answered;
  /** @param {string} why */
  function raiseAlarm(why) {
    const age =
      answered !== undefined && ` What is shown is ${roughly((performance.now() - answered) / 1000)} old.`;
    patch(alarm, why, age, " Trying again…");
    alarm.hidden = false;
  }
  return async () => {
    const began = performance.now();
    const watchdog = setInterval(() => raiseAlarm("The agent does not answer."), PATIENCE);
    try {
      const outcome = await show(await call("GET", ["status"]));
      [answered, alarm.hidden] = [performance.now(), true];
      return Math.max(outcome?.hurry ? HURRIED : PAUSE, REST * (answered - began));
    } catch (error) {
      if (!(error instanceof Problem) || REFUSALS[error.status]) throw error;
      raiseAlarm(error.message);
      return PAUSE;
    } finally {
      clearInterval(watchdog);
    }
  };
}

/** Ends the current pause between refreshes. */
let wake = () => {};

async function run() {
  const refresh = frame();
  try {
    for (;;) {
      const woken = new Promise((resolve) => (wake = () => resolve(undefined)));
      const timer = document.hidden ? undefined : setTimeout(wake, await refresh());
      await woken;
      clearTimeout(timer);
    }
  } catch (error) {
    if (!(error instanceof Problem)) throw error;
    token.forget();
    askForToken(REFUSALS[error.status]);
  }
}

addEventListener("refresh", () => wake());
addEventListener("hashchange", () => go(location.hash));
document.addEventListener("visibilitychange", refreshNow);
document.documentElement.style.colorScheme = localStorage.getItem("waypost-theme") ?? "";
if (token.exists()) run();
else askForToken();
