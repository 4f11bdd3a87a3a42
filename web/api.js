// Requests to the server.

/** @import { Problem } from "./types.js" */

export class Failure extends Error {
  /**
   * @param {Problem} problem
   * @param {number} status 0 if the server did not answer.
   */
  constructor({ message, remedy }, status) {
    super(message);
    this.remedy = remedy;
    this.status = status;
  }
}

/**
 * Relative, so that the page also works under a proxy's path.
 * @param {string} route
 * @param {Record<string, string>} [query]
 */
export function address(route, query) {
  return `api/${route}${query ? `?${new URLSearchParams(query)}` : ""}`;
}

/**
 * @template T
 * @param {string} route
 * @param {Record<string, string>} [query]
 * @returns {Promise<T>}
 */
export function get(route, query) {
  return ask(address(route, query), {});
}

/**
 * @template T
 * @param {string} route
 * @param {object} [body]
 * @returns {Promise<T>}
 */
export function send(route, body = {}, method = "POST") {
  const headers = { "Content-Type": "application/json" };
  return ask(address(route), { method, headers, body: JSON.stringify(body) });
}

/**
 * @param {string} url
 * @param {RequestInit} options
 */
async function ask(url, options) {
  const response = await fetch(url, options).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (response?.ok && answer) return answer;
  const silence = { message: "the server does not answer", remedy: "start `lorakiln serve` again" };
  throw new Failure(answer?.error ?? silence, answer?.error ? (response?.status ?? 0) : 0);
}

/**
 * @param {unknown} error
 * @returns {Problem}
 */
export function problemOf(error) {
  return error instanceof Failure ? error : { message: String(error), remedy: "reload the page" };
}

/**
 * Makes a function that runs `work`, never twice at once. Calls in the meantime make one more run.
 * @param {() => Promise<void>} work
 */
export function inTurn(work) {
  let busy = false;
  let again = false;
  return async () => {
    again = true;
    if (busy) return;
    busy = true;
    try {
      while (again) {
        again = false;
        await work();
      }
    } finally {
      busy = false;
    }
  };
}

/**
 * Runs `work` now and each second while the tab is seen, until `signal`. Returns how to hurry it.
 * @param {() => Promise<void>} work
 * @param {AbortSignal} [signal]
 */
export function poll(work, signal) {
  const now = inTurn(work);
  const ifSeen = () => document.hidden || now();
  const timer = setInterval(ifSeen, 1000);
  document.addEventListener("visibilitychange", ifSeen, { signal });
  signal?.addEventListener("abort", () => clearInterval(timer));
  now();
  return now;
}
