// Backlog, load and links up over time: of the whole mesh, or of the site or link that is picked.

import { html } from "#map/dom.js";
import { Chart, linear, linearTime } from "#page/chart.js";
import { count, rate } from "#map/format.js";
import { largest } from "#page/history.js";

/** @import { Target } from "#map/map.js" */
/** @import { History } from "#page/history.js" */

/**
 * @param {History} history
 * @param {(moment: number) => void} onSeek
 */
export function trends(history, onSeek) {
  const { mesh } = history;
  const backlog = trend(history, onSeek, { id: "backlog", title: "Messages waiting", colour: "waiting" });
  const load = trend(history, onSeek, { id: "load", title: "Link load", colour: "busy", spell: rate });
  const up = trend(history, onSeek, { id: "links-up", title: "Links up", colour: "idle" });
  const all = [backlog, load, up];
  return {
    element: html("div", { class: "trends" }, ...all.map(({ element }) => element)),

    /** @param {Target | undefined} target */
    narrowTo(target) {
      const ends = target?.kind === "link" ? mesh.links[target.index].ends : [target?.index];
      /** @type {(_: unknown, link: number) => boolean} */
      const itsLinks = (_, link) =>
        !target ||
        (target.kind === "link" ? link === target.index : mesh.links[link].ends.includes(target.index));
      const scope = target ? history.name(target) : "whole mesh";
      const states = history.states.filter(itsLinks);
      const site = target?.kind === "site" ? history.timeline.sites[target.index] : undefined;
      backlog.plot(
        scope,
        history.total(history.backlogs.filter((_, site) => !target || ends.includes(site))),
        target ? site && [site.peak_backlog, site.peak_backlog_at_s] : history.timeline.peak,
      );
      load.plot(scope, history.total(history.loads.filter(itsLinks)));
      up.plot(scope, history.total(states.map((link) => link.map((state) => Number(state === "up")))));
    },

    /** @param {number} moment */
    show(moment) {
      for (const one of all) one.show(moment);
    },
  };
}

/**
 * @param {History} history
 * @param {(moment: number) => void} onSeek
 * @param {{id: string, title: string, colour: string, spell?: (value: number) => string}} look
 */
function trend(history, onSeek, { id, title, colour, spell = count }) {
  const chart = new Chart(`${title} over time`, (time, event) => {
    if (event.buttons) onSeek(history.momentAt(time));
  });
  const [scope, now, peak] = [html("span", { class: "scope" }), html("b"), html("span")];
  const caption = html("figcaption", {}, html("h3", {}, title), scope, now, peak);
  /** @type {number[]} */
  let values = [];
  return {
    element: html("figure", { id }, caption, chart.element),

    /**
     * @param {string} of
     * @param {number[]} series
     * @param {[value: number, at: number]} [exact] The true peak, which may lie between two moments.
     */
    plot(of, series, exact) {
      values = series;
      scope.textContent = of;
      const most = exact?.[0] ?? largest(values);
      peak.textContent = `${exact ? "peak" : "up to"} ${spell(most)}`;
      /** @type {[number, number][]} */
      const points = values.map((value, moment) => [history.moments[moment], value]);
      if (exact) points.splice(history.momentAt(exact[1]), 0, [exact[1], most]);
      chart.plot(linearTime(history.ended), linear(most, spell), [{ points, colour, style: "area" }]);
    },

    /** @param {number} moment */
    show(moment) {
      now.textContent = spell(values[moment]);
      chart.moveCursor(history.moments[moment]);
    },
  };
}
