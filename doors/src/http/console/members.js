// The members view: everyone who is invited, has joined or is revoked, and the state of each site's fleet config.

import { html } from "#map/dom.js";
import { count } from "#map/format.js";
import { call, orProblem, Problem } from "#console/api.js";
import { json } from "#console/commands.js";
import { partPill } from "#console/config.js";
import {
  cutShort,
  empty,
  hrefAt,
  onAction,
  pill,
  refreshNow,
  roughly,
  search,
  table,
} from "#console/parts.js";
import { patch } from "#console/patch.js";
import { Reading } from "#console/reading.js";

/** @import { Member, PartState } from "#console/api.js" */
/** @import { Scope } from "#console/commands.js" */
/** @import { View } from "#console/parts.js" */

/** @typedef {Member & {part?: PartState, text: string}} Row */

const ROWS = 200;

/** @type {Record<Member["state"], string>} */
const TONES = { joined: "ok", invited: "away", revoked: "critical" };

/**
 * @param {Scope} here
 * @returns {Promise<Row[]>}
 */
async function read(here) {
  /** @type {[Member[], PartState[] | Problem]} */
  const [members, parts] = await Promise.all([
    call("GET", ["members"]),
    orProblem(json(here, ["fleet", "status"])),
  ]);
  // A named token may see the members, but not the fleet config.
  const bySite = new Map(parts instanceof Problem ? [] : parts.map((part) => [part.site, part]));
  return members.map((member) => {
    const { site, role, admin, state, version } = member;
    const part = bySite.get(site);
    return {
      ...member,
      part,
      text: [site, role, admin ? "admin" : "", state, version, part?.state].join(" "),
    };
  });
}

/**
 * @param {Scope} _
 * @param {Scope} here
 * @returns {View}
 */
export function membersView(_, here) {
  /** @type {Reading<Row[]>} */
  const members = new Reading(here);
  const finder = search("Find by name, role, state or version", refreshNow);
  const list = html("div", { class: "scroll" });
  const element = html(
    "div",
    { class: "view single" },
    html("section", { class: "card", id: "members" }, html("header", {}, finder), list),
  );
  onAction(element, { again: () => members.again() });

  /** @param {Row} member */
  function row({ site, role, admin, state, version, last_heard_s, part }) {
    const canBeOpened = state === "joined" && role !== "client" && role !== "relay-only";
    const cells = [
      canBeOpened ? html("a", { href: hrefAt({ site, isHere: site === here.site }, "queues") }, site) : site,
      `${role ?? "–"}${admin ? ", admin" : ""}`,
      pill(TONES[state], state),
      version ?? "–",
      last_heard_s === null ? "–" : last_heard_s === 0 ? "now" : `${roughly(last_heard_s)} ago`,
      part ? partPill(part) : "–",
    ];
    return { key: site, cells };
  }

  /** @param {Row[]} all */
  function draw(all) {
    const words = finder.value.trim().toLowerCase().split(/\s+/);
    const matching = all.filter(({ text }) => words.every((word) => text.includes(word)));
    const totals = Object.keys(TONES).map(
      (state) => `${count(all.filter((it) => it.state === state).length)} ${state}`,
    );
    const columns = ["Member", "Role", "State", "Version", "Last heard", "Fleet config"];
    return [
      html("p", { class: "note" }, totals.join(" · ")),
      matching.length > 0 ? table(columns, matching.slice(0, ROWS).map(row)) : empty("No member matches"),
      cutShort(ROWS, matching.length),
    ];
  }

  return {
    element,
    refresh() {
      members.of("", read);
      patch(list, ...members.show("The members cannot be listed", draw));
    },
  };
}
