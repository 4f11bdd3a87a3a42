// The list of runs, which every view has beside it.

/** @import { Summary } from "../types.js" */
import { get, poll, problemOf } from "../api.js";
import { h, part, render, say, showProblem } from "../dom.js";
import { date, lastPart, number, STATES } from "../words.js";

/** @type {Summary[]} */
let runs = [];

export function allRuns() {
  return runs;
}

/** @param {Summary} run */
function stateOf({ state, step, steps, place }) {
  if (state === "queued") return place === 1 ? "Queued · next" : `Queued · place ${place}`;
  if (state === "finished") return `Finished · ${number(step)} steps`;
  return steps ? `${STATES[state]} · ${Math.floor((100 * step) / steps)}%` : STATES[state];
}

/** @param {Summary} run */
function item({ id, name, folder, time }) {
  const link = h(
    "a",
    {
      href: `#run/${id}`,
      "data-key": id,
      "aria-current": location.hash === `#run/${id}` && "page",
      title: folder,
    },
    h("span", { class: "whole-name" }, name),
    h("small", { class: "state" }),
    h("small", {}, time > 0 && date(time)),
    h("small", {}, `In ${lastPart(folder)}`),
  );
  return h("li", {}, link);
}

export function showRuns() {
  const list = part("runs");
  // A link that is replaced would lose a click, so a run's progress is put into the one that it has.
  render(list, [runs.map(({ id, name, time }) => [id, name, time]), location.hash], () =>
    runs.length > 0
      ? runs.map(item)
      : [h("li", { class: "hint" }, "No runs yet in the folders that are served.")],
  );
  list.querySelectorAll(".state").forEach((label, place) => {
    label.className = `state ${runs[place].state}`;
    say(label, stateOf(runs[place]));
  });
  part("compare").hidden = runs.length < 2;
}

export const refreshRuns = poll(async () => {
  try {
    runs = await get("runs");
    showRuns();
    showProblem(part("connection"), null);
  } catch (error) {
    showProblem(part("connection"), problemOf(error));
  }
});
