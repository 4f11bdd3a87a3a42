// Numbers and states in words.

/** @import { Progress, Run } from "./types.js" */

export const STATES = {
  queued: "Queued",
  running: "Running",
  stopping: "Saving",
  stopped: "Stopped",
  failed: "Failed",
  finished: "Finished",
};

const numbers = new Intl.NumberFormat("en");
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const lists = new Intl.ListFormat("en-GB");

/** Puts img2 before img10. */
export const naturally = new Intl.Collator("en", { numeric: true }).compare;

/** @param {number} milliseconds Since 1970. */
export function date(milliseconds) {
  return dates.format(milliseconds);
}

/** @param {string[]} names */
export function listed(names) {
  return lists.format(names);
}

/** @param {string} path */
export function lastPart(path) {
  return path.split(/[\\/]/).findLast((part) => /[^.]/.test(part)) ?? "";
}

/** @param {number} value */
export function number(value) {
  return numbers.format(value);
}

/**
 * @param {number} value
 * @param {string} noun
 */
export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/**
 * Rounded up, as on the command line.
 * @param {number} value
 */
export function bytes(value) {
  const mib = Math.ceil(value / 2 ** 20);
  return mib < 1024 ? `${mib} MiB` : `${(Math.ceil(mib / 10.24) / 100).toFixed(2)} GiB`;
}

/** @param {number} seconds */
export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/**
 * A forecast's time, with no more digits than it deserves.
 * @param {number} seconds
 */
export function roughly(seconds) {
  const hours = seconds / 3600;
  if (hours < 1.5) return count(Math.max(1, Math.round(seconds / 60)), "minute");
  if (hours < 48) return count(hours < 5 ? Math.round(2 * hours) / 2 : Math.round(hours), "hour");
  return count(Math.round(hours / 24), "day");
}

/** @param {Progress} progress */
export function progressWords({ name, done, total, unit }) {
  const amount = unit === "bytes" ? bytes : number;
  return sentence(`${name}: ${amount(done)}${total ? ` of ${amount(total)}` : ""}`).slice(0, -1);
}

/**
 * One of the program's messages, with a capital and a full stop.
 * @param {string} text
 */
export function sentence(text) {
  const start = text.startsWith("lorakiln") ? text : text.charAt(0).toUpperCase() + text.slice(1);
  return /[.?!]$/.test(text) ? start : `${start}.`;
}

/**
 * @param {Run} run
 * @param {number} step
 */
export function stepName(run, step) {
  return step === 0 ? run.origin : `Step ${number(step)}`;
}
