// Ties together everything that follows the slider: the map, the trends, and the message that is chosen.

import { html } from "#map/dom.js";
import { MeshMap } from "#map/map.js";
import { key } from "#page/chart.js";
import { card, note } from "#page/figures.js";
import { count, duration } from "#map/format.js";
import { History, largest } from "#page/history.js";
import { hotspots } from "#page/hotspots.js";
import { holderAt, journeys, traceOf, worstTime } from "#page/journeys.js";
import { Player } from "#page/player.js";
import { trends } from "#page/trends.js";

/** @import { Detail, Journey, Mesh, Run } from "#page/data.js" */

/**
 * @param {Run} run
 * @param {Detail} detail
 * @param {Mesh} mesh
 */
export function replay(run, detail, mesh) {
  const history = new History(mesh, detail.timeline, run.totals.ended_s);
  /** @type {Journey | undefined} */
  let chosen;

  const draw = () => {
    const { moment } = player;
    map.show({ ...history.stateAt(moment), holder: chosen && holderAt(chosen, history.moments[moment]) });
    charts.show(moment);
  };
  const player = new Player(history, draw);
  const charts = trends(history, (moment) => player.seek(moment));
  /** @type {MeshMap} */
  const map = new MeshMap(mesh, {
    describe: (target) => history.describe(target, player.moment),
    onPick(target) {
      charts.narrowTo(target);
      charts.show(player.moment);
    },
  });
  const reveal = (/** @type {number} */ moment) => {
    player.seek(moment);
    map.element.scrollIntoView({ block: "nearest" });
  };

  const list = journeys(run, detail, mesh, (journey) => {
    chosen = journey;
    map.trace(journey && traceOf(journey));
    if (!journey) return draw();
    reveal(history.momentAt(worstTime(journey)));
  });
  const spots = hotspots(history, (target, moment) => {
    map.pick(target);
    reveal(moment);
  });

  // The page opens on the worst moment, which is more informative than the first.
  const waiting = history.total(history.backlogs);
  charts.narrowTo(undefined);
  player.seek(waiting.indexOf(largest(waiting)));

  const parts = [finder(mesh, map), map.element, legend(), player.element, charts.element, footnote(history)];
  return {
    stage: html("div", { class: "stage" }, card("replay", "The mesh over time", ...parts), list),
    spots,
  };
}

/**
 * A search box that picks a site by its label. It also lets keyboard users reach a site's details.
 * @param {Mesh} mesh
 * @param {MeshMap} map
 */
function finder({ sites }, map) {
  const input = html("input", { type: "search", placeholder: "Find a site", "aria-label": "Find a site" });
  input.addEventListener("input", () => {
    const wanted = input.value.trim().toLowerCase();
    const find = (/** @type {(text: string) => boolean} */ matches) =>
      sites.findIndex(({ label, name }) => [label, name].some((text) => matches(text.toLowerCase())));
    const exact = find((text) => text === wanted);
    const index = exact >= 0 ? exact : find((text) => text.includes(wanted));
    input.setCustomValidity(index < 0 ? "No site has that in its name." : "");
    map.pick(wanted && index >= 0 ? { kind: "site", index } : undefined);
  });
  return input;
}

function legend() {
  return html(
    "p",
    { class: "legend" },
    key("idle", "up"),
    key("busy", "carrying"),
    key("busy", "up briefly", "dashed"),
    key("bad", "down", "dotted"),
    key("waiting", "messages waiting", "disc"),
    key("bad", "no link up", "disc"),
    key("bad", "site off", "ring"),
  );
}

/** @param {History} history */
function footnote({ moments, ended, timeline, mesh }) {
  const { total_moments, events, total_events } = timeline;
  const unplaced = mesh.sites.filter((site) => !site.position).length;
  return note(
    "Click a site or a link to chart it alone. Drag to pan; click the map, then scroll, to zoom.",
    moments.length > 1 && `Steps are about ${duration(ended / (moments.length - 1))} apart;`,
    moments.length > 1 && "load is the mean over a step, and the chart adds up both ways.",
    moments.length < total_moments &&
      `To bound this file's size, ${count(moments.length)} of ${count(total_moments)} samples are kept.`,
    events.length < total_events &&
      `The first ${count(events.length)} of ${count(total_events)} events are marked.`,
    unplaced > 0 &&
      unplaced < mesh.sites.length &&
      `Sites with no position (${count(unplaced)}) stand among their neighbours, or below the rest.`,
  );
}
