// Numbers and states in words.

/** @import { Run } from "./types.js" */

export const STATES = {
  queued: "Queued",
  running: "Running",
  stopping: "Saving",
  stopped: "Stopped",
  failed: "Failed",
  finished: "Finished",
};

const numbers = new Intl.NumberFormat("en");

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
