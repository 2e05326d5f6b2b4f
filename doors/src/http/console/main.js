// The console's entry point. It asks for the token, and then keeps refreshing the view that the URL names. A
// hidden tab makes no requests.

import { button, fill, html } from "#map/dom.js";
import { count } from "#map/format.js";
import { call, Problem, token } from "#console/api.js";
import { contractsView } from "#console/contracts.js";
import { deadView } from "#console/dead.js";
import { fleetView } from "#console/fleet.js";
import { form, href, pill, prose, refreshNow, roughly } from "#console/parts.js";
import { patch } from "#console/patch.js";
import { queuesView } from "#console/queues.js";

/** @import { Status } from "#console/api.js" */

/** The milliseconds between refreshes: normally, and while health reports are arriving. */
const PAUSE = 2000;
const HURRIED = 400;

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
 * @param {Status} status
 */
function tabs(current, { dead }) {
  const tab = (/** @type {string} */ name, /** @type {string} */ label) =>
    html(
      "a",
      { href: name ? href(name) : href(), "aria-current": name === current && "page" },
      label,
      name === "dead" && dead > 0 && pill("warning", count(dead)),
    );
  return [
    tab("", "Fleet"),
    tab("queues", "Queues"),
    tab("dead", "Dead letters"),
    tab("contracts", "Contracts"),
  ];
}

/**
 * Builds the page's frame, and returns the function that refreshes it. That returns the pause until the next
 * refresh.
 */
function frame() {
  const fleet = fleetView();
  const views = new Map(
    Object.entries({ queues: queuesView(), dead: deadView(), contracts: contractsView() }),
  );
  const [name, nav, main] = [html("b"), html("nav"), html("main")];
  const alarm = html("p", { class: "alarm", role: "alert", hidden: true });
  const id = html("input", {
    placeholder: "Trace a message by its id",
    "aria-label": "Trace a message by its id",
  });
  const signOut = () => {
    token.forget();
    location.reload();
  };
  const top = html(
    "header",
    {},
    html("a", { class: "brand", href: href() }, logo(), "waypost", name),
    nav,
    form(id, (id) => id && (location.hash = href("trace", id))),
    button({ "aria-label": "Switch between light and dark" }, flipTheme, "◐"),
    button({}, signOut, "Sign out"),
  );
  fill(document.body, [top, alarm, main]);

  /** @type {number | undefined} */
  let answered;
  return async () => {
    try {
      /** @type {Status} */
      const status = await call("GET", ["status"]);
      const wanted = route();
      const view = views.get(wanted[0]) ?? fleet;
      document.title = `${status.site} · waypost`;
      patch(name, status.site);
      patch(nav, ...tabs(view === fleet ? "" : wanted[0], status));
      if (main.firstChild !== view.element) fill(main, [view.element]);
      const outcome = await view.refresh(wanted, status);
      [answered, alarm.hidden] = [performance.now(), true];
      return outcome?.hurry ? HURRIED : PAUSE;
    } catch (error) {
      if (!(error instanceof Problem) || REFUSALS[error.status]) throw error;
      const age =
        answered !== undefined && ` What is shown is ${roughly((performance.now() - answered) / 1000)} old.`;
      patch(alarm, error.message, age, " Trying again…");
      alarm.hidden = false;
      return PAUSE;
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
addEventListener("hashchange", refreshNow);
document.addEventListener("visibilitychange", refreshNow);
document.documentElement.style.colorScheme = localStorage.getItem("waypost-theme") ?? "";
if (token.exists()) run();
else askForToken();
