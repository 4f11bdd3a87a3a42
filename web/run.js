// The view of one run, live or over.

/** @import { Run } from "./types.js" */
import { address, Failure, get, poll, problemOf, send } from "./api.js";
import { chart } from "./chart.js";
import { button, find, h, mount, part, render, say, showProblem } from "./dom.js";
import { download, showGrid } from "./grid.js";
import { meters, placement } from "./memory.js";
import { listenForTrials, showTrials } from "./trials.js";
import { bytes, count, duration, number, STATES, sentence } from "./words.js";

/**
 * @param {string} id
 * @param {AbortSignal} signal Fires when another view takes over.
 */
export function showRun(id, signal) {
  mount("run-view");
  const problems = part("action-problem");
  const body = part("run");
  const refresh = poll(async () => {
    try {
      /** @type {Run} */
      const run = await get(`runs/${id}`);
      if (signal.aborted) return;
      if (body.hidden) showProblem(problems, null);
      body.hidden = false;
      show(run, act);
    } catch (error) {
      // The list of runs tells of a server that is gone.
      if (error instanceof Failure && error.status === 0) return;
      showProblem(problems, problemOf(error));
      body.hidden = true;
    }
  }, signal);

  /** @param {string} action */
  async function act(action) {
    const failure = await send(`runs/${id}/${action}`).then(() => null, problemOf);
    showProblem(problems, failure);
    refresh();
  }
  listenForTrials(id, refresh);
}

/**
 * @param {Run} run
 * @param {(action: string) => void} act
 */
function show(run, act) {
  const { state, step, steps, plan } = run;
  const share = steps && state === "running" ? `${Math.floor((100 * step) / steps)}% ` : "";
  document.title = `${share}${run.name} · lorakiln`;
  say(part("run-name"), run.name);
  say(part("run-state"), STATES[state]);
  part("run-state").className = `state ${state}`;
  const result = state === "finished" ? run.columns.findLast(({ save }) => save) : undefined;
  render(part("actions"), [state, result, run.has_report, step > 0], () => [
    state === "running" &&
      step > 0 &&
      button({ "data-key": "save" }, () => act("save"), "Save and sample now"),
    ["queued", "running", "stopping"].includes(state) &&
      button(
        { "data-key": "act", "aria-disabled": state === "stopping" && "true" },
        () => act("stop"),
        "Stop",
      ),
    ["stopped", "failed"].includes(state) &&
      step > 0 &&
      button({ "data-key": "restart" }, () => act("restart"), "Start afresh"),
    // A caption that was edited meanwhile must not cost the steps so far.
    ["stopped", "failed"].includes(state) &&
      button({ "data-key": "act", class: "primary" }, () => act(step > 0 ? "continue" : "resume"), "Resume"),
    run.has_report &&
      h("a", { class: "button", href: address(`runs/${run.id}/report`), target: "_blank" }, "Report"),
    result &&
      download(
        run,
        result,
        { class: "button primary", "data-key": "act" },
        run.full ? "Download model" : "Download LoRA",
      ),
  ]);
  showProblem(part("run-problem"), run.error);

  const bar = find("progress", HTMLProgressElement);
  bar.max = steps ?? 1;
  bar.value = step;
  say(part("run-step"), steps ? `Step ${number(step)} of ${number(steps)}` : "");
  say(part("run-task"), activity(run));
  say(part("run-time"), timing(run));

  showGrid(run);
  showTrials(run);
  render(part("loss"), [step, steps, run.held_out, run.curve.at(-1)], () => chart(run));
  render(part("memory"), [plan, run.peak_vram_bytes, bytes(run.ram_bytes ?? 0)], () =>
    plan ? meters(plan, run) : [h("p", { class: "hint" }, "The plan is made as the run starts.")],
  );
  render(part("placement"), plan, () => (plan ? placement(plan) : []));
  render(part("happenings"), [run.notes, run.earlier_notes], () => happenings(run));
  say(part("run-out"), run.out ?? "");
  say(part("run-config"), run.config ?? "");
}

/** @param {Run} run */
function activity({ state, task, plan }) {
  if (state === "queued") return "Waiting for its turn";
  if (state === "stopping") return "Finishing its step, and saving";
  if (!task) return state === "running" && !plan ? "Starting" : "";
  const amount = task.unit === "bytes" ? bytes : number;
  return sentence(`${task.name}: ${amount(task.done)}${task.total ? ` of ${amount(task.total)}` : ""}`).slice(
    0,
    -1,
  );
}

/** @param {Run} run */
function timing({ state, step, steps, seconds_per_step: each, seconds_spent, seconds_left }) {
  if (each === null || steps === null) return "";
  const speed = each >= 1 ? `${each.toFixed(2)} s a step` : `${(1 / each).toFixed(1)} steps a second`;
  if (state === "finished") return `${duration(seconds_spent)} of training · ${speed}`;
  return `About ${duration(seconds_left ?? each * Math.max(0, steps - step))} left · ${speed}`;
}

/**
 * The newest first.
 * @param {Run} run
 */
function happenings({ notes, earlier_notes }) {
  if (notes.length === 0)
    return [h("li", { class: "hint" }, "Nothing has gone wrong, and nothing had to change.")];
  const lines = notes.map(({ step, text }) =>
    h("li", {}, h("small", {}, step ? `Step ${number(step)}` : "Start"), h("span", {}, sentence(text))),
  );
  const rest = `And ${count(earlier_notes, "earlier note")}, which the journal and the report have.`;
  return [...lines.reverse(), earlier_notes > 0 && h("li", { class: "hint" }, rest)];
}
