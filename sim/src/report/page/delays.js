// The distribution of delays: what share of the messages sent had arrived within any given time.

import { fill, html } from "#map/dom.js";
import { Chart, key, linear, linearTime, logarithmicTime } from "#page/chart.js";
import { PRIORITIES, submitted } from "#page/data.js";
import { card, note, tabs } from "#page/figures.js";
import { count, duration, percent } from "#map/format.js";

/** @import { Line } from "#page/chart.js" */
/** @import { Curve, Detail, Run } from "#page/data.js" */

/** @typedef {{name: string, curve: Curve, sent: number} & Omit<Line, "points">} Group */

/** The ratio of the greatest delay to the least beyond which the axis is logarithmic. */
const WIDE = 200;

/**
 * @param {Run} run
 * @param {Detail} detail
 * @param {Run[]} runs
 */
export function delays(run, { delays: curves }, runs) {
  const [sent, { delivered }] = [submitted(run.summary), run.summary];
  if (delivered === 0) {
    const reason = sent === 0 ? "Nothing was sent." : `Nothing arrived. ${paths(curves.least, sent)}`;
    return card("delays", "Delay", html("p", { class: "empty" }, reason));
  }
  const views = viewsOf(run, curves, runs);
  let groups = views[0][1];
  const legend = html("p", { class: "legend" });
  const read = (/** @type {number | undefined} */ time) => {
    chart.moveCursor(time);
    const share = (/** @type {Group} */ { curve, sent }) =>
      time === undefined ? "" : ` ${percent(curve.findLast(([delay]) => delay <= time)?.[1] ?? 0, sent)}`;
    fill(legend, [
      time !== undefined && html("b", {}, `Within ${duration(time)}`),
      ...groups.map(
        (group) =>
          group.name &&
          key(group.colour, group.name + (group.style === "thin" ? "" : share(group)), group.style),
      ),
    ]);
  };
  const chart = new Chart("The share of messages delivered within each delay", read);
  chart.element.addEventListener("pointerleave", () => read(undefined));

  const switcher = tabs(
    views.map(([name]) => name),
    (view) => {
      groups = views[view][1];
      plot(chart, groups);
      read(undefined);
    },
  );
  return card(
    "delays",
    "Delay",
    views.length > 1 && switcher,
    chart.element,
    legend,
    note(
      "The share of all messages that arrived within each time.",
      "The least possible is for a message of no size, routed with every outage known beforehand.",
      paths(curves.least, sent),
      curves.all.length < delivered &&
        `Each curve joins at most ${curves.all.length} evenly ranked messages.`,
    ),
  );
}

/**
 * @param {Curve} least
 * @param {number} sent
 */
function paths(least, sent) {
  const pathless = sent - (least.at(-1)?.[1] ?? 0);
  return pathless > 0 ? `For ${count(pathless)} of ${count(sent)}, no path opened before the run ended.` : "";
}

/**
 * The ways to group the messages that this report allows.
 * @param {Run} run
 * @param {Detail["delays"]} curves
 * @param {Run[]} runs
 */
function viewsOf(run, curves, runs) {
  const sent = submitted(run.summary);
  /** @type {Group} */
  const least = { name: "least possible", curve: curves.least, sent, colour: "faint", style: "dashed" };
  /** @type {[string, Group[]][]} */
  const views = [
    ["All", [{ name: "delivered", curve: curves.all, sent, colour: "busy", style: "area" }, least]],
  ];
  if (run.priorities.length > 1) {
    const groups = run.priorities.map(([name, summary]) => {
      return {
        name,
        curve: curves.priorities[PRIORITIES.indexOf(name)],
        sent: submitted(summary),
        colour: name,
      };
    });
    views.push(["By priority", groups]);
  }
  /** @type {Group[]} */
  const others = runs.flatMap(({ detail, summary }, index) =>
    detail && runs[index] !== run
      ? { name: "", curve: detail.delays.all, sent: submitted(summary), colour: "idle", style: "thin" }
      : [],
  );
  if (others.length > 0) {
    others[0].name = "other runs";
    views.push([
      "Against other runs",
      [...others, { name: "this run", curve: curves.all, sent, colour: "busy" }],
    ]);
  }
  return views;
}

/**
 * @param {Chart} chart
 * @param {Group[]} groups
 */
function plot(chart, groups) {
  const times = groups.flatMap(({ curve }) => curve.map(([delay]) => delay));
  const top = 1.03 * Math.max(...times);
  const bottom = Math.max(0.001, 0.8 * Math.min(...times.filter((time) => time > 0)));
  const lines = groups.map(({ curve, sent, colour, style }) => {
    /** @type {Line["points"]} */
    const points = [[0, 0]];
    let share = 0;
    for (const [delay, messages] of curve) {
      points.push([delay, share]);
      share = (100 * messages) / sent;
      points.push([delay, share]);
    }
    points.push([top, share]);
    return { points, colour, style };
  });
  const shares = linear(100, (share) => `${share}%`, [25]);
  chart.plot(top > WIDE * bottom ? logarithmicTime(bottom, top) : linearTime(top), shares, lines);
}
