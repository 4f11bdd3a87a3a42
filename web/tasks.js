// The server's longer jobs beside training, such as writing captions, and how each is shown.

/** @import { Task } from "./types.js" */
/** @import { Child } from "./dom.js" */
import { get, poll, send } from "./api.js";
import { button, h, notes, render, say, showProblem } from "./dom.js";
import { count, progressWords } from "./words.js";

export class Tasks {
  /** @param {AbortSignal} signal */
  constructor(signal) {
    /** @type {Task[]} */
    this.all = [];
    /** @type {(() => void)[]} */
    this.listeners = [];
    this.refresh = poll(async () => {
      const all = await get("tasks").catch(() => this.all);
      if (signal.aborted || JSON.stringify(all) === JSON.stringify(this.all)) return;
      this.all = all;
      for (const listener of this.listeners) listener();
    }, signal);
  }

  /** @param {() => void} listener It is called whenever a task has changed. */
  listen(listener) {
    this.listeners.push(listener);
  }

  /**
   * @param {Task["kind"]} kind
   * @param {string | undefined} subject
   */
  of(kind, subject) {
    return this.all.find((task) => task.kind === kind && task.subject === subject);
  }

  /**
   * @param {string} route
   * @param {object} request
   * @returns {Promise<number>}
   */
  async start(route, request) {
    const { number } = await send(route, request);
    await this.refresh();
    return number;
  }

  /**
   * Shows a task's progress, its failure, or what it has made.
   * @param {Element} element
   * @param {Task | undefined} task
   * @param {(task: Task) => Child[]} result
   */
  show(element, task, result) {
    if (task?.is_running) {
      const { number, progress } = task;
      const stop = () => send(`tasks/${number}/stop`).then(this.refresh, this.refresh);
      return showProgress(element, number, progress ? progressWords(progress) : "Starting", progress, stop);
    }
    render(element, task, () => {
      if (!task) return [];
      if (task.error?.kind === "Interrupted") return [h("p", { class: "hint" }, "It was called off.")];
      const problem = h("div");
      showProblem(problem, task.error);
      return [
        ...(task.error ? [problem] : result(task)),
        notes(count(task.notices.length, "note"), task.notices),
      ];
    });
  }
}

/**
 * A bar with a button. The button stays in place, as one that is replaced would lose a click.
 * @param {Element} element
 * @param {number} job It tells this job from an earlier one in the same place.
 * @param {string} words
 * @param {{ done: number, total: number } | null} amount
 * @param {() => unknown} cancel
 */
export function showProgress(element, job, words, amount, cancel) {
  render(element, job, () => [
    h(
      "div",
      { class: "task" },
      h("span"),
      button({}, cancel, "Call off"),
      h("progress", { "aria-label": "Progress" }),
    ),
  ]);
  const [label, bar] = [element.querySelector("span"), element.querySelector("progress")];
  if (label) say(label, words);
  if (bar && amount?.total) Object.assign(bar, { max: amount.total, value: amount.done });
  else bar?.removeAttribute("value");
}
