// Which view the address asks for, and what holds for every view.

/** @import { Setup } from "./types.js" */
import { get } from "./api.js";
import { part } from "./dom.js";
import { showNewRun } from "./form/new-run.js";
import { showComparison } from "./runs/compare.js";
import { refreshRuns, showRuns } from "./runs/list.js";
import { showRun } from "./runs/run.js";

let view = new AbortController();

async function route() {
  view.abort();
  view = new AbortController();
  const { signal } = view;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  if (location.hash !== "#new") part("news").replaceChildren();
  showRuns();
  /** @type {Setup | null} */
  const setup = await get("setup").catch(() => null);
  if (signal.aborted) return;
  // The list of runs tells of a server that is gone.
  if (!setup) return void setTimeout(() => signal.aborted || route(), 1000);

  const [, name, given = ""] = /^#(\w+)(?:\/([\w,]*))?$/.exec(location.hash) ?? [];
  if (name === "run" && given) showRun(given, setup, signal);
  else if (name === "compare") showComparison(given.split(",").filter(Boolean), setup, signal);
  else showNewRun(setup, name === "new" ? given : "", signal);
}

addEventListener("hashchange", () => {
  route();
  refreshRuns();
  scrollTo(0, 0);
  part("view").focus({ preventScroll: true });
});

// A double click's second half would land on whatever the first has put in that place.
addEventListener(
  "click",
  (event) => {
    const control = event.target instanceof Element && event.target.closest("button, a, dialog");
    if (event.detail < 2 || !control || control.hasAttribute("data-repeats")) return;
    if (control instanceof HTMLDialogElement && control !== event.target) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);

part("skip").addEventListener("click", () => part("view").focus());
route();
