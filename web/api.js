// Requests to the server.

/** @import { Problem } from "./types.js" */

/** The window gets this event when the server answers again. */
export const RECONNECTED = "reconnected";
let isLost = false;

export class Failure extends Error {
  /**
   * @param {Problem} problem
   * @param {number} status 0 if the server did not answer.
   * @param {string | null} [field] The field of the form that it is about.
   */
  constructor({ message, remedy }, status, field = null) {
    super(message);
    this.remedy = remedy;
    this.status = status;
    this.field = field;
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
  return settle(response?.ok ?? false, response?.status ?? 0, await response?.json().catch(() => null));
}

/**
 * The answer to a request, unless it is a refusal or there is none.
 * @param {boolean} isSound
 * @param {number} status
 * @param {any} answer
 */
export function settle(isSound, status, answer) {
  if (!answer || (!isSound && !answer.error)) {
    isLost = true;
    throw new Failure({ message: "the server does not answer", remedy: "start `lorakiln serve` again" }, 0);
  }
  if (!isSound) throw new Failure(answer.error, status, answer.field);
  if (isLost) setTimeout(() => dispatchEvent(new Event(RECONNECTED)));
  isLost = false;
  return answer;
}

/**
 * Why a picture did not load, or `null` if it would now.
 * @param {string} source
 */
export async function whyMissing(source) {
  const response = await fetch(source).catch(() => null);
  if (response?.ok) return null;
  const answer = await response?.json().catch(() => null);
  return Promise.resolve()
    .then(() => settle(false, response?.status ?? 0, answer))
    .then(() => null, problemOf);
}

/**
 * @param {unknown} error
 * @returns {Problem}
 */
export function problemOf(error) {
  return error instanceof Failure ? error : { message: String(error), remedy: "reload the page" };
}

/**
 * Makes a function that runs `work`, never twice at once. Calls in the meantime make one more run,
 * and each call lasts until a run that began after it has ended.
 * @param {() => Promise<void>} work
 */
export function inTurn(work) {
  let last = Promise.resolve();
  let isWaiting = false;
  const begin = () => {
    isWaiting = false;
    return work();
  };
  return () => {
    if (!isWaiting) last = last.then(begin, begin);
    isWaiting = true;
    return last;
  };
}

/**
 * Runs `work` now and each second while the tab is seen, until `signal`. Returns how to hurry it.
 * @param {() => Promise<void>} work
 * @param {AbortSignal} [signal]
 */
export function poll(work, signal) {
  const now = inTurn(async () => (signal?.aborted ? undefined : work()));
  const ifSeen = () => document.hidden || now();
  const timer = setInterval(ifSeen, 1000);
  document.addEventListener("visibilitychange", ifSeen, { signal });
  signal?.addEventListener("abort", () => clearInterval(timer));
  now();
  return now;
}
