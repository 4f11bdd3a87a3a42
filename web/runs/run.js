// The view of one run, live or over.

/** @import { Run, Setup } from "../types.js" */
import { Failure, get, poll, problemOf, send } from "../api.js";
import { action, find, h, mount, part, render, say, showProblem, spoken } from "../dom.js";
import { meters, placement } from "../memory.js";
import { Tasks } from "../tasks.js";
import { bytes, count, duration, number, progressWords, STATES } from "../words.js";
import { showActions } from "./actions.js";
import { chart } from "./chart.js";
import { showCopy } from "./downloads.js";
import { listenToGrid, showGrid } from "./grid.js";
import { allRuns, refreshRuns } from "./list.js";
import { listenForSheets, offerSheet, showSheet } from "./sheet.js";
import { listenForTrials, showTrials } from "./trials.js";

/**
 * @param {string} id
 * @param {Setup} setup
 * @param {AbortSignal} signal Fires when another view takes over.
 */
export function showRun(id, setup, signal) {
  mount("run-view");
  const problems = part("action-problem");
  const body = part("run");
  const tasks = new Tasks(signal);
  /** @type {Run} */
  let run;
  const refresh = poll(async () => {
    try {
      run = await get(`runs/${id}`);
      if (signal.aborted) return;
      if (body.hidden) showProblem(problems, null);
      body.hidden = false;
      showActions({ latest: () => run, act, refresh, tasks });
      show(run);
      showTasks();
    } catch (error) {
      // The list of runs tells of a server that is gone.
      if (signal.aborted || (error instanceof Failure && error.status === 0)) return;
      showProblem(problems, problemOf(error));
      render(part("actions"), null, () => []);
      body.hidden = true;
    }
  }, signal);

  // It lasts until the buttons are those of the new state, so that a second press does nothing.
  const act = action(problems, async (/** @type {string} */ verb) => {
    await send(`runs/${id}/${verb}`).finally(refresh);
    refreshRuns();
  });
  function showTasks() {
    if (body.hidden) return;
    showCopy(run, tasks);
    showSheet(run, tasks);
  }
  tasks.listen(showTasks);
  listenToGrid();
  listenForTrials(id, setup, refresh);
  listenForSheets(id, tasks);
}

/** @param {Run} run */
function show(run) {
  const { state, step, steps, plan } = run;
  const share = steps && state === "running" ? `${Math.floor((100 * step) / steps)}% ` : "";
  document.title = `${share}${run.name} · lorakiln`;
  say(part("run-name"), run.name);
  say(part("run-state"), STATES[state]);
  part("run-state").className = `state ${state}`;

  const bar = find("progress", HTMLProgressElement);
  bar.max = steps ?? 1;
  bar.value = step;
  say(part("run-step"), steps ? `Step ${number(step)} of ${number(steps)}` : "");
  say(part("run-task"), activity(run));
  say(part("run-time"), timing(run));

  showGrid(run);
  showTrials(run);
  offerSheet(run);
  render(part("loss"), [step, steps, run.held_out, run.curve.at(-1)], () => chart([run]));
  render(part("memory"), [plan, run.peak_vram_bytes, bytes(run.ram_bytes ?? 0)], () =>
    plan ? meters(plan, run) : [h("p", { class: "hint" }, "The plan is made as the run starts.")],
  );
  render(part("placement"), plan, () => (plan ? placement(plan) : []));
  render(part("happenings"), [run.notes, run.earlier_notes, run.error], () => happenings(run));
  say(part("run-out"), run.out ?? "");
  say(part("run-config"), run.config ?? "");
}

/** @param {Run} run */
function activity({ id, state, task, plan }) {
  const place = allRuns().find((listed) => listed.id === id)?.place ?? 1;
  if (state === "queued")
    return place > 1 ? `Waiting behind ${count(place - 1, "queued run")}` : "Waiting for its turn";
  if (state === "stopping") return "Finishing its step, and saving";
  if (task) return progressWords(task);
  return state === "running" && !plan ? "Starting" : "";
}

/**
 * Only a run that is under way has time left. That counts the samples that are still to be drawn.
 * @param {Run} run
 */
function timing({ state, seconds_per_step: each, seconds_spent, seconds_left }) {
  if (each === null) return "";
  const speed = each >= 1 ? `${each.toFixed(2)} s a step` : `${(1 / each).toFixed(1)} steps a second`;
  const isTimed = state === "running" && seconds_left;
  return `${isTimed ? `About ${duration(seconds_left)} left` : `${duration(seconds_spent)} of training`} · ${speed}`;
}

/**
 * The newest first.
 * @param {Run} run
 */
function happenings({ notes, earlier_notes, error, step }) {
  // A run that was cut off, or whose journal is damaged, has no note of it.
  const isNoted = !error || notes.some(({ text }) => text.endsWith(error.message));
  const all = isNoted ? notes : [...notes, { step, text: error.message, is_failure: true }];
  if (all.length === 0)
    return [h("li", { class: "hint" }, "Nothing has gone wrong, and nothing had to change.")];
  const lines = all.map(({ step, text, is_failure }) =>
    h(
      "li",
      { class: is_failure && "failure" },
      h("small", {}, step ? `Step ${number(step)}` : "Start"),
      h("span", {}, ...spoken(text)),
    ),
  );
  const rest = `And ${count(earlier_notes, "earlier note")}, which the journal and the report have.`;
  return [...lines.reverse(), earlier_notes > 0 && h("li", { class: "hint" }, rest)];
}
