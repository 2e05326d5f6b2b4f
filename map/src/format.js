// Formats numbers, durations and sizes, in the same way in every locale.

const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const ROUGH = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });

export const MINUTE = 60;
export const HOUR = 60 * MINUTE;
export const DAY = 24 * HOUR;

/** @param {number} value */
export const count = (value) => WHOLE.format(value);

/** @param {number} value */
const rough = (value) => ROUGH.format(value);

/**
 * @param {number} value
 * @param {string} noun
 */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/**
 * Formats a percentage. It never rounds to 0% or 100%, so one missing message in a million still shows.
 * @param {number} part
 * @param {number} whole
 */
export function percent(part, whole) {
  if (whole === 0) return "–";
  const share = (100 * part) / whole;
  if (share > 99.9 && part < whole) return ">99.9%";
  if (share < 0.1 && part > 0) return "<0.1%";
  return `${Number(share.toFixed(1))}%`;
}

/** @param {number | null} seconds */
export function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds === 0) return "0";
  if (seconds < 0.9995) return `${rough(seconds * 1000)} ms`;
  if (seconds < MINUTE) return `${rough(seconds)} s`;
  if (seconds < HOUR) return `${rough(seconds / MINUTE)} min`;
  if (seconds < 2 * DAY) return `${rough(seconds / HOUR)} h`;
  return `${rough(seconds / DAY)} d`;
}

/**
 * Formats a time within a simulated run, with a precision that suits the run's length.
 * @param {number} seconds
 * @param {number} ended
 */
export function clock(seconds, ended) {
  if (ended < 2 * MINUTE) return `${seconds.toFixed(ended < 10 ? 3 : 2)} s`;
  const time = new Date(seconds * 1000).toISOString().slice(11, 19);
  return ended < DAY ? time : `day ${Math.floor(seconds / DAY) + 1}, ${time.slice(0, 5)}`;
}

/**
 * @param {number} value
 * @param {string[]} units Each unit is a thousand times the previous one.
 */
function scaled(value, units) {
  let unit = 0;
  while (value >= 999.5 * 1000 ** unit && unit + 1 < units.length) unit += 1;
  return `${rough(value / 1000 ** unit)} ${units[unit]}`;
}

/** @param {number} value */
export const bytes = (value) => scaled(value, ["B", "kB", "MB", "GB", "TB"]);

/** @param {number} bits Bits per second. */
export const rate = (bits) => scaled(bits, ["bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"]);
