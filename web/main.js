// The list of runs, and which view the address asks for.

/** @import { Summary } from "./types.js" */
import { get, poll, problemOf } from "./api.js";
import { h, part, render, showProblem } from "./dom.js";
import { showNewRun } from "./new-run.js";
import { showRun } from "./run.js";
import { number, STATES } from "./words.js";

let view = new AbortController();
/** @type {Summary[]} */
let runs = [];

function currentRun() {
  return /^#run\/(\w+)$/.exec(location.hash)?.[1];
}

/** @param {Summary} run */
function item({ id, name, state, step, steps }) {
  const far = steps && state !== "finished" ? ` · ${Math.floor((100 * step) / steps)}%` : "";
  const length = state === "finished" ? ` · ${number(step)} steps` : "";
  const link = h(
    "a",
    { href: `#run/${id}`, "data-key": id, "aria-current": id === currentRun() && "page" },
    h("span", { class: "name" }, name),
    h("small", { class: `state ${state}` }, STATES[state], far, length),
  );
  return h("li", {}, link);
}

function showRuns() {
  render(part("runs"), [runs, currentRun()], () =>
    runs.length > 0
      ? runs.map(item)
      : [h("li", { class: "hint" }, "No runs yet in the folders that are served.")],
  );
}

const refresh = poll(async () => {
  try {
    runs = await get("runs");
    showRuns();
    showProblem(part("connection"), null);
  } catch (error) {
    showProblem(part("connection"), problemOf(error));
  }
});

function route() {
  view.abort();
  view = new AbortController();
  const id = currentRun();
  if (id) showRun(id, view.signal);
  else showNewRun(view.signal);
  showRuns();
}

addEventListener("hashchange", () => {
  route();
  refresh();
  scrollTo(0, 0);
  part("view").focus({ preventScroll: true });
});
part("skip").addEventListener("click", () => part("view").focus());
route();
